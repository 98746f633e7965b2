"""`fuse` and `unfuse`.

A fused block is the same object with the same state, under a subclass that has a new `forward`.
Its pickle names only `_blank_fused` and the original class, and holds the state of a plain block.
The trace is made afresh on loading, so any release can load it.
"""

from __future__ import annotations

import dataclasses
import functools
import inspect
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from triton_ops._runtime.torch_compat import has_global_module_hooks
from triton_ops.nn._fusing.kinds import method_of
from triton_ops.nn._fusing.program import REWRITES, Program
from triton_ops.nn._fusing.tracer import Outcome

_PROGRAMS = "_fused_programs"
# Enough for training and evaluation, each with and without a hook.
_PROGRAMS_KEPT = 4


class Fused(NamedTuple):
    """A batch norm's name in the model, and what it is fused into, such as `"relu(bn + bn)"`."""

    name: str
    pattern: str


class Skipped(NamedTuple):
    name: str
    reason: str


@dataclasses.dataclass(frozen=True)
class FuseReport:
    """`fused` has an entry for each place, and `skipped` one for each batch norm left alone."""

    fused: list[Fused]
    skipped: list[Skipped]

    def __str__(self) -> str:
        lines = [f"{len(self.fused)} fused, {len(self.skipped)} skipped"]
        lines += [f"  fused {name}: {pattern}" for name, pattern in self.fused]
        lines += [f"  skipped {name}: {reason}" for name, reason in self.skipped]
        return "\n".join(lines)


def fuse(model: nn.Module) -> FuseReport:
    """Run each batch norm, with the sum and activation after it, as one `batch_norm_act`.

    Changes `model` in place, and keeps its modules, parameters, hooks and `state_dict`.
    """
    _check_model("fuse", model)
    names = {module: name for name, module in model.named_modules()}
    wanted = {each: name for each, name in names.items() if isinstance(each, (*REWRITES.values(),))}
    places, reasons, covered = dict[Any, str](), dict[Any, str](), set()
    # An outer block comes last, since it knows better what became of a result returned to it.
    for block in reversed(names):
        inside = [each for each in block.modules() if each in wanted]
        if not inside or not list(block.children()) or type(block).forward is nn.Module.forward:
            continue
        if isinstance(found := _make_fused(block), str):
            reason = f"the forward of {type(block).__name__} {found}"
            found = [([each], False, reason) for each in inside if each not in reasons]
        for modules, fused, text in found:
            (places if fused else reasons)[modules[0]] = text
            covered.update(modules * fused)
    left = [each for each in wanted if each not in covered]
    return FuseReport(
        [Fused(name, places[each]) for each, name in wanted.items() if each in places],
        [Skipped(names[m], reasons.get(m, "no forward was seen to call it")) for m in left],
    )


def unfuse(model: nn.Module) -> None:
    """Give every fused block in `model` its own class back."""
    _check_model("unfuse", model)
    blocks = [module for module in model.modules() if hasattr(type(module), "_class_before_fuse")]
    for block in blocks:
        if "_class_before_fuse" not in vars(type(block)):
            raise RuntimeError(
                f"unfuse: the class of a {type(block).__name__} was replaced again after fuse, "
                "as FSDP2 and parametrizations do; undo that first"
            )
    for block in blocks:
        block.__dict__.pop(_PROGRAMS, None)
        block.__class__ = type(block).__bases__[0]


def _check_model(operator: str, model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"{operator}: model must be a Module, but got {type(model).__name__}")


def _make_fused(block: nn.Module) -> list[Outcome] | str:
    """The outcomes, or the end of a sentence that says why the block's forward is left alone."""
    cls = vars(type(block)).get("_class_before_fuse", type(block))
    if hasattr(cls, "_class_before_fuse"):
        return "was fused, and then its class was replaced"
    if "forward" in block.__dict__:
        return "is set on the instance"
    if cls.__reduce_ex__ is not object.__reduce_ex__ or cls.__reduce__ is not object.__reduce__:
        return "belongs to a class with its own way of pickling"
    programs, found = _first_programs(block)
    if programs[0].run is not None:
        block.__class__ = _fused_class(cls)
        block.__dict__[_PROGRAMS] = programs
    return found


def _first_programs(block: nn.Module) -> tuple[list[Program], list[Outcome] | str]:
    """Traced before any call, since a block cannot be traced from inside `torch.compile`."""
    forward, arity = method_of(block, "forward"), 1
    if inspect.isfunction(forward):
        arity = forward.__code__.co_argcount - len(forward.__defaults__ or ()) - 1
    programs = [Program()]
    found = programs[0].trace(block, [torch.empty(0)] * arity)
    if programs[0].depends_on_types:  # DenseNet's layers take a tensor or a list of them.
        programs.append(Program())
        programs[1].trace(block, [[]] * arity)
    return programs, found


def _program_for(block: nn.Module, args: Sequence[Any]) -> Program | None:
    """A program that holds for the block as it is now, traced again if it has changed."""
    for each in args:
        if not isinstance(each[0] if type(each) is list and each else each, Tensor):
            return None
    programs = block.__dict__.get(_PROGRAMS, ())
    for program in programs:
        if program.arity != len(args):
            return None
        if program.holds(block, args):
            return program
    if torch.compiler.is_compiling():
        return None
    program = Program()
    program.trace(block, args)
    block.__dict__[_PROGRAMS] = [program, *programs][:_PROGRAMS_KEPT]
    return program


@functools.cache
def _fused_class(base: Any) -> Any:
    @functools.wraps(base.forward)
    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        # `torch.jit.trace` would not see the kernels, and global hooks would not see the modules.
        tracing = torch.jit.is_tracing()  # type: ignore[attr-defined]
        if not (kwargs or tracing or has_global_module_hooks()):
            program = _program_for(self, args)
            if program is not None and program.run is not None:
                return program.run(None, program.objects, self, *args)
        return base.forward(self, *args, **kwargs)

    def __getstate__(self: nn.Module) -> Any:
        state = base.__getstate__(self)
        if isinstance(state, dict):
            return {key: value for key, value in state.items() if key != _PROGRAMS}
        return state

    def __setstate__(self: nn.Module, state: Any) -> None:
        base.__setstate__(self, state)
        self.__dict__[_PROGRAMS] = _first_programs(self)[0]

    def __reduce_ex__(self: nn.Module, protocol: int) -> Any:
        if type(self) is not fused:
            return object.__reduce_ex__(self, protocol)
        return _blank_fused, (base,), self.__getstate__()

    members = {each.__name__: each for each in (__getstate__, __setstate__, __reduce_ex__)}
    members |= {"forward": forward, "_fused_forward": forward, "_class_before_fuse": base}
    members |= {"_get_name": lambda self: f"Fused{base._get_name(self)}"}
    # The name stays, since sharding and offloading policies choose blocks by it.
    fused = type(base)(base.__name__, (base,), {"__module__": __name__, **members})
    return fused


def _blank_fused(base: Any) -> nn.Module:
    """Pickles name this function. Its module, name and argument must never change."""
    return base.__new__(_fused_class(base))
