"""Finds what a module computes, by running a copy of it on small random CPU tensors.

A probe may use only analytic operators. Two analytic functions that agree on random inputs agree
everywhere, while a clamp or a branch could hide from any sample.
"""

from __future__ import annotations

import contextlib
import copy
import functools
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from triton_ops._runtime import torch_compat as compat
from triton_ops._runtime.backend import use_backend
from triton_ops.nn._fusing.kinds import is_constant, original_class
from triton_ops.nn._fusing.part import Finding

_MOVES = """_to_copy _unsafe_view alias cat clone copy detach empty empty_like expand lift_fresh
    ones_like permute scalar_tensor select slice split split_with_sizes squeeze stack transpose
    unbind unsqueeze view"""
_ARITHMETIC = "add div erf exp gelu mul neg pow reciprocal rsqrt rsub sigmoid silu sqrt sub tanh"
_REDUCTIONS = "_fused_rms_norm linalg_vector_norm mean native_layer_norm std sum var var_mean"
REDUCTIONS = frozenset(_REDUCTIONS.split())
_ANALYTIC = frozenset(f"{_MOVES} {_ARITHMETIC} {_REDUCTIONS}".split())
_EVERY_MODULE_HAS = frozenset(vars(nn.Module()))
# Of a row's largest value. Dividing by n − 1 for n is noticed in rows of up to 50,000.
_TOLERANCE = 1e-5


class Mismatch(Exception):
    """Its message completes the sentence "It …"."""


class Settings:
    """The attributes of a module with no children, on which its probes depended."""

    def __init__(self, module: nn.Module) -> None:
        self.cls, parameters = original_class(module), compat.own_parameters(module)
        self.parameters = {name: p if p is None else p.shape for name, p in parameters.items()}
        own = _own_attributes(module)
        self.constants = {n: copy.copy(v) for n, v in own.items() if _is_plain_data(v)}
        self.objects = {n: v for n, v in own.items() if n not in self.constants}
        self._absent = [name for name, shape in self.parameters.items() if shape is None]

    def hold(self, module: nn.Module) -> bool:
        for name, value in self.constants.items():
            if getattr(module, name, ...) != value:
                return False
        for name in self._absent:
            if getattr(module, name, ...) is not None:
                return False
        if self.objects and not torch.compiler.is_compiling():
            return all(getattr(module, name, ...) is value for name, value in self.objects.items())
        return True

    def function(self, training: bool) -> Callable[..., Tensor]:
        """The module's `forward` as a function of its input and its parameters, with no hooks."""
        names = [name for name, shape in self.parameters.items() if shape is not None]

        def call(x: Tensor, *parameters: Tensor) -> Tensor:
            stand_in = self.cls.__new__(self.cls)
            nn.Module.__init__(stand_in)
            vars(stand_in).update(copy.deepcopy(self.constants), **self.objects, training=training)
            given = dict.fromkeys(self.parameters) | dict(zip(names, parameters, strict=True))
            compat.own_parameters(stand_in).update(given)
            before = len(vars(stand_in))
            result = stand_in.forward(x)
            if len(vars(stand_in)) != before or not self.hold(stand_in):
                raise Mismatch("changes its own attributes")
            return result

        return call


def _own_attributes(module: nn.Module) -> dict[str, Any]:
    return {
        name: value
        for name, value in vars(module).items()
        if name not in _EVERY_MODULE_HAS and not name.startswith("_fused")
    }


def _is_plain_data(value: Any) -> bool:
    return is_constant(tuple(value) if type(value) in (list, torch.Size) else value)


def is_leaf(module: nn.Module) -> bool:
    """Whether a module holds no children, buffers or collections, which a probe could not copy."""
    collections = (
        isinstance(value, (list, dict, set)) and not _is_plain_data(value)
        for value in _own_attributes(module).values()
    )
    return not (any(True for _ in module.children()) or [*module.buffers()] or any(collections))


def once_for_equal_settings(probe: Callable[[Settings], Finding]) -> Callable[[Any], Finding]:
    """A model has dozens of norms that differ only in their weights."""
    found: dict[Any, Finding] = {}

    @functools.wraps(probe)
    def recognise(module: nn.Module) -> Finding:
        settings = Settings(module)
        if settings.objects:
            return probe(settings)
        key = (settings.cls, settings.cls.forward, repr((settings.constants, settings.parameters)))
        if key not in found:
            found[key] = probe(settings)
        return found[key]

    return recognise


@contextlib.contextmanager
def probing() -> Iterator[Callable[..., Tensor]]:
    """Sets the caller's modes aside, and gives a function from a shape to random values."""
    generator = torch.Generator().manual_seed(0)
    with (
        compat.without_modes(),
        compat.without_torch_function(),
        compat.without_autocast(),
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved),
        torch.random.fork_rng(devices=[]),
        use_backend("torch"),
        warnings.catch_warnings(),
    ):
        warnings.simplefilter("ignore")
        yield lambda *shape: torch.randn(shape, generator=generator, dtype=torch.float32)


class Probe(compat.LightDispatchMode):
    """Runs a function. It keeps the names of its `operators`, and the `numbers` they were given."""

    def __init__(self) -> None:
        self.operators: list[str] = []
        self.numbers: list[float] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.operators.append(func.overloadpacket.__name__.rstrip("_"))
        self.numbers += [each for each in args if type(each) is float]
        return func(*args, **(kwargs or {}))

    def results(self, function: Callable[..., Any], inputs: Sequence[Tensor]) -> list[Tensor]:
        """The function's values, and then the gradients of a fixed mixture of them."""
        leaves = [each.clone().requires_grad_() for each in inputs]
        copies = [each.clone() for each in leaves]
        compat.push_mode(self)
        try:
            found = function(*copies)
        except Mismatch:
            raise
        except Exception as error:
            raise Mismatch(f"raised {error!r:.120} on a probe") from error
        finally:
            compat.pop_mode(None)
        if other := next((each for each in self.operators if each not in _ANALYTIC), None):
            raise Mismatch(f"uses {other}, which a probe cannot vouch for")
        values = list(found) if type(found) is tuple else [found]
        if not all(isinstance(each, Tensor) and each.requires_grad for each in values):
            raise Mismatch("returns something other than tensors with gradients")
        if any(map(compat.version_of, copies)):
            raise Mismatch("writes to its input")
        mixture = [torch.arange(t.numel()).view(t.shape).sin().to(t.dtype) for t in values]
        return [*values, *torch.autograd.grad(values, leaves, mixture, materialize_grads=True)]


def first_match(
    candidates: Mapping[Any, Callable[..., Any]], inputs: Sequence[Tensor], wanted: Sequence[Tensor]
) -> Any:
    """The key of the first candidate that gives the `wanted` results of a probe, or `None`."""
    for key, candidate in candidates.items():
        with contextlib.suppress(Mismatch):
            found = Probe().results(candidate, inputs)
            if len(found) == len(wanted) and all(map(_agree, found, wanted)):
                return key
    return None


def _agree(found: Tensor, wanted: Tensor) -> bool:
    if found.shape != wanted.shape or found.dtype != wanted.dtype:
        return False
    size = wanted.abs().amax(-1, keepdim=True)
    return bool(((found - wanted).abs() <= _TOLERANCE * size).all())
