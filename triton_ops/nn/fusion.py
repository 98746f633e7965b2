"""`fuse` and `unfuse`.

A fused block is the same object with the same state, under a subclass that has a new `forward`.
Its pickle names only `_blank_fused` and the original class, and holds the state of a plain block.
The trace is made afresh on loading, so any release can load it.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from triton_ops._runtime.torch_compat import (
    BatchNormBase,
    has_global_module_hooks,
)
from triton_ops.nn._fusing.bytecode import Untraceable
from triton_ops.nn._fusing.kinds import kind_of, original_class
from triton_ops.nn._fusing.patterns import RETURNED
from triton_ops.nn._fusing.program import Analysis, Program, analyse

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
    norms = [module for module in names if isinstance(module, BatchNormBase)]
    reasons = dict.fromkeys(norms, "no forward was seen to call it")
    places: dict[nn.Module, Fused] = {}
    covered = set()
    for block in names:
        inside = [each for each in block.modules() if each in reasons and each is not block]
        if not inside or isinstance(block, (nn.ModuleList, nn.ModuleDict)):
            continue
        try:
            analysis = _make_fused(block)
        except Untraceable as error:
            reason = f"the forward of {type(block).__name__} {error}"
            reasons |= dict.fromkeys(inside, reason)
            continue
        for norm, reason in analysis.reasons:
            # An outer block knows better what became of a result that was returned to it.
            if norm in reasons and (reason != RETURNED or reasons[norm].startswith("no forward")):
                reasons[norm] = reason
        for match in analysis.matches:
            fused = [step.callee.known for step in match.norms if step.callee]
            places.setdefault(fused[0], Fused(names.get(fused[0], ""), match.pattern))
            covered.update(fused)
    return FuseReport(
        [places[norm] for norm in norms if norm in places],
        [Skipped(names[n], _own_reason(n) or reasons[n]) for n in norms if n not in covered],
    )


def unfuse(model: nn.Module) -> None:
    """Give every fused block in `model` its own class back."""
    _check_model("unfuse", model)
    blocks = [module for module in model.modules() if hasattr(type(module), "_class_before_fuse")]
    for block in blocks:
        if original_class(block) is type(block):
            raise RuntimeError(
                f"unfuse: the class of a {type(block).__name__} was replaced again after fuse, "
                "as FSDP2 and parametrizations do; undo that first"
            )
    for block in blocks:
        block.__dict__.pop(_PROGRAMS, None)
        block.__class__ = original_class(block)


def _check_model(operator: str, model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"{operator}: model must be a Module, but got {type(model).__name__}")


def _own_reason(norm: nn.Module) -> str | None:
    kind = kind_of(norm)
    if kind == "hooked":
        return "it has hooks, or a forward set on the instance"
    return None if kind == "norm" else f"it is a {type(norm).__name__}, not a plain batch norm"


def _make_fused(block: nn.Module) -> Analysis:
    cls = original_class(block)
    if "forward" in block.__dict__:
        raise Untraceable("is set on the instance")
    if cls.__reduce_ex__ is not object.__reduce_ex__ or cls.__reduce__ is not object.__reduce__:
        raise Untraceable("belongs to a class with its own way of pickling")
    if cls is type(block) and hasattr(cls, "_class_before_fuse"):
        raise Untraceable("was fused, and then its class was replaced")
    analysis = analyse(block)
    if analysis.matches:
        block.__class__ = _fused_class(cls)
        block.__dict__[_PROGRAMS] = [analysis.program]
    return analysis


def _program_for(block: nn.Module) -> Program | None:
    """A program that holds for the block as it is now, traced again if it has changed."""
    for program in block.__dict__.get(_PROGRAMS, ()):
        if program.holds(block):
            return program
    if not torch.compiler.is_compiling():
        with contextlib.suppress(Untraceable):
            program = analyse(block).program
            block.__dict__[_PROGRAMS] = [program, *block.__dict__.get(_PROGRAMS, ())][
                :_PROGRAMS_KEPT
            ]
            return program
    return None


@functools.cache
def _fused_class(base: Any) -> Any:
    @functools.wraps(base.forward)
    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        # `torch.jit.trace` would not see the kernels, and global hooks would not see the modules.
        tracing = torch.jit.is_tracing()  # type: ignore[attr-defined]
        if not (kwargs or tracing or has_global_module_hooks()):
            program = _program_for(self)
            tensors = all(isinstance(each, Tensor) for each in args)
            if program is not None and tensors and len(args) == program.arity:
                return program.run(self, *args)
        return base.forward(self, *args, **kwargs)

    def __getstate__(self: nn.Module) -> Any:
        state = base.__getstate__(self)
        if isinstance(state, dict):
            return {key: value for key, value in state.items() if key != _PROGRAMS}
        return state

    def __setstate__(self: nn.Module, state: Any) -> None:
        base.__setstate__(self, state)
        _program_for(self)  # Now, since it cannot be traced from inside `torch.compile`.

    def __reduce_ex__(self: nn.Module, protocol: int) -> Any:
        if type(self) is not fused:
            return object.__reduce_ex__(self, protocol)
        return _blank_fused, (base,), self.__getstate__()

    members = {each.__name__: each for each in (__getstate__, __setstate__, __reduce_ex__)}
    members |= {"forward": forward, "_get_name": lambda self: f"Fused{base._get_name(self)}"}
    # The name stays, since sharding and offloading policies choose blocks by it.
    fused = type(base)(
        base.__name__, (base,), {"__module__": __name__, "_class_before_fuse": base, **members}
    )
    return fused


def _blank_fused(base: Any) -> nn.Module:
    """Pickles name this function. Its module, name and argument must never change."""
    return base.__new__(_fused_class(base))
