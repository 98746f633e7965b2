"""`swiglu` and `geglu`."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from triton_ops._runtime.backend import transforming_eagerly
from triton_ops._runtime.checks import check_floats
from triton_ops.autograd._common.arguments import distinct
from triton_ops.autograd._common.elementwise import ElementwiseFunction, Transformable, run_forward
from triton_ops.autograd._common.function import replay_if_recorded
from triton_ops.autograd._common.public import public
from triton_ops.autograd.activations import gelu_form
from triton_ops.formulas.gates import KINDS, gated, gated_dgate, gated_dup
from triton_ops.kernels.elementwise.ops import Elementwise

__all__ = ["Geglu", "Swiglu", "geglu", "swiglu"]

_SWIGLU, _GEGLU = (Elementwise(n, gated, (gated_dgate, gated_dup)) for n in ("swiglu", "geglu"))


def _arguments(name: str, gate: Tensor, up: Tensor, approximate: str = "") -> tuple[Any, ...]:
    operands = check_floats(name, "gate", gate), check_floats(name, "up", up)
    kind = "silu" if name == "swiglu" else gelu_form(name, approximate, *operands)
    return gate, up, KINDS.index(kind)


class Swiglu(ElementwiseFunction):
    """`Swiglu.apply(gate, up)`; see `triton_ops.swiglu`."""

    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor) -> Tensor:
        return run_forward(ctx, _SWIGLU, _arguments("swiglu", gate, up))


class Geglu(ElementwiseFunction):
    """`Geglu.apply(gate, up, approximate="none")`; see `triton_ops.geglu`."""

    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor, approximate: str = "none") -> Tensor:
        return run_forward(ctx, _GEGLU, _arguments("geglu", gate, up, approximate))


@public()
def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    """silu(gate)·up. Only the two arguments are saved for the backward pass."""
    if (out := replay_if_recorded(Swiglu, gate, up)) is not None:
        return out
    if transforming_eagerly():
        return Transformable.apply(_SWIGLU, *_arguments("swiglu", gate, up))
    return Swiglu.apply(*distinct(gate, up))


@public()
def geglu(gate: Tensor, up: Tensor, approximate: str = "none") -> Tensor:
    """gelu(gate, approximate)·up. Only the two tensors are saved for the backward pass."""
    if (out := replay_if_recorded(Geglu, gate, up, approximate)) is not None:
        return out
    if transforming_eagerly():
        return Transformable.apply(_GEGLU, *_arguments("geglu", gate, up, approximate))
    return Geglu.apply(*distinct(gate, up), approximate)
