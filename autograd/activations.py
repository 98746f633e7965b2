"""The activations of `torch.nn.functional`, with `sigmoid` and `tanh`."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from triton_ops._runtime.backend import transforming_eagerly
from triton_ops._runtime.checks import check_tensor
from triton_ops.autograd._common.arguments import NUMBER, into, refuse_bool
from triton_ops.autograd._common.elementwise import ElementwiseFunction, Transformable, run_forward
from triton_ops.autograd._common.function import replay_if_recorded
from triton_ops.autograd._common.public import public
from triton_ops.formulas import activations as formulas
from triton_ops.kernels.elementwise.ops import Elementwise

__all__ = [
    "Elu",
    "Gelu",
    "Hardsigmoid",
    "Hardswish",
    "Relu",
    "Relu6",
    "Sigmoid",
    "Silu",
    "Softsign",
    "Tanh",
    "elu",
    "gelu",
    "hardsigmoid",
    "hardswish",
    "relu",
    "relu6",
    "sigmoid",
    "silu",
    "softsign",
    "tanh",
]


def _from_table(name: str, **options: Any) -> Elementwise:
    value, gradient = formulas.ACTIVATIONS[name]
    return Elementwise(name, value, (gradient,), **options)


class Relu(ElementwiseFunction):
    """`Relu.apply(input)`; see `triton_ops.relu`."""

    _operator = Elementwise(
        "relu", formulas.relu, (formulas.relu_dx_from_value,), integers="keep", native=torch.relu
    )


class Relu6(ElementwiseFunction):
    """`Relu6.apply(input)`; see `triton_ops.relu6`."""

    _operator = _from_table("relu6", integers="keep", native=functional.relu6)


class Hardsigmoid(ElementwiseFunction):
    """`Hardsigmoid.apply(input)`; see `triton_ops.hardsigmoid`."""

    _operator = _from_table("hardsigmoid", integers="refuse", native=functional.hardsigmoid)


class Hardswish(ElementwiseFunction):
    """`Hardswish.apply(input)`; see `triton_ops.hardswish`."""

    _operator = _from_table("hardswish", integers="refuse")


class Softsign(ElementwiseFunction):
    """`Softsign.apply(input)`; see `triton_ops.softsign`."""

    _operator = _from_table("softsign")


class Elu(ElementwiseFunction):
    """`Elu.apply(input, alpha=1.0)`; see `triton_ops.elu`."""

    _operator = Elementwise(
        "elu",
        formulas.scaled_elu,
        (formulas.scaled_elu_dx, None),
        integers="refuse",
        native=functional.elu,
    )
    _defaults = (1.0,)


class Silu(ElementwiseFunction):
    """`Silu.apply(input)`; see `triton_ops.silu`."""

    _operator = _from_table("silu", integers="refuse")


class Sigmoid(ElementwiseFunction):
    """`Sigmoid.apply(input)`; see `triton_ops.sigmoid`."""

    _operator = _from_table("sigmoid")


class Tanh(ElementwiseFunction):
    """`Tanh.apply(input)`; see `triton_ops.tanh`."""

    _operator = _from_table("tanh", native=torch.tanh)


_GELUS = {
    "none": _from_table("gelu", integers="refuse"),
    "tanh": _from_table("gelu_tanh", integers="refuse"),
    "16-bit": Elementwise("gelu (16-bit)", formulas.coarse_gelu, (formulas.coarse_gelu_dx,)),
}


def gelu_form(operator: str, approximate: str, *operands: Tensor) -> str:
    """`approximate`, or `"16-bit"` where a coarser formula rounds to the same results."""
    if approximate not in ("none", "tanh"):
        raise RuntimeError(
            f"{operator}: approximate argument must be either 'none' or 'tanh', "
            f"but got {approximate!r}"
        )
    coarse = operands[0].dtype in (torch.float16, torch.bfloat16) and approximate == "none"
    return "16-bit" if coarse and operands[-1].dtype == operands[0].dtype else approximate


def _gelu_operator(input: Tensor, approximate: str) -> Elementwise:
    return _GELUS[gelu_form("gelu", approximate, check_tensor("gelu", "input", input))]


class Gelu(ElementwiseFunction):
    """`Gelu.apply(input, approximate="none")`; see `triton_ops.gelu`."""

    @staticmethod
    def forward(ctx: Any, input: Tensor, approximate: str = "none") -> Tensor:
        return run_forward(ctx, _gelu_operator(input, approximate), (input,))


@public(functional.relu)
def relu(input: Tensor, inplace: bool = False) -> Tensor:
    """max(x, 0), with gradient 0 at 0."""
    refuse_bool("relu", input)
    return Relu._call_in_place(input) if inplace else Relu._call(input)


@public()
def relu6(input: Tensor, inplace: bool = False) -> Tensor:
    """min(max(x, 0), 6), with gradient 0 at both kinks."""
    refuse_bool("relu6", input)
    return Relu6._call_in_place(input) if inplace else Relu6._call(input)


@public()
def hardsigmoid(input: Tensor, inplace: bool = False) -> Tensor:
    """relu6(x + 3)/6, with gradient 0 at both kinks."""
    return Hardsigmoid._call_in_place(input) if inplace else Hardsigmoid._call(input)


@public()
def hardswish(input: Tensor, inplace: bool = False) -> Tensor:
    """x·hardsigmoid(x), with gradient 0 at −3 and 1 at 3."""
    return Hardswish._call_in_place(input) if inplace else Hardswish._call(input)


@public(functional.softsign)
def softsign(input: Tensor) -> Tensor:
    """x/(1 + |x|)."""
    return Softsign._call(input)


@public(functional.elu)
def elu(input: Tensor, alpha: float = 1.0, inplace: bool = False) -> Tensor:
    """x above 0, and α·(eˣ − 1) elsewhere."""
    if not inplace and (out := replay_if_recorded(Elu, input, alpha)) is not None:
        return out
    check_tensor("elu", "input", input)
    if not isinstance(alpha, NUMBER):
        raise TypeError(f"elu: alpha must be a number, but got {type(alpha).__name__}")
    return Elu._call_in_place(input, alpha) if inplace else Elu._call(input, alpha)


@public(functional.gelu)
def gelu(input: Tensor, approximate: str = "none") -> Tensor:
    """x·Φ(x); or with `approximate="tanh"`, ½x·(1 + tanh(√(2/π)·(x + 0.044715x³)))."""
    if transforming_eagerly():
        return Transformable.apply(_gelu_operator(input, approximate), input)
    return Gelu.apply(input, approximate)


@public(functional.silu)
def silu(input: Tensor, inplace: bool = False) -> Tensor:
    """x·sigmoid(x)."""
    return Silu._call_in_place(input) if inplace else Silu._call(input)


@public(torch.sigmoid)
def sigmoid(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """1/(1 + e⁻ˣ). The gradient comes from x, so it lasts where the value has rounded to 1."""
    return into("sigmoid", out, Sigmoid._call(input))


@public(torch.tanh)
def tanh(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """tanh x. The gradient comes from x, so it lasts where the value has rounded to ±1."""
    return into("tanh", out, Tanh._call(input))
