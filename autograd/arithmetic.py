"""`abs`, `cos`, `erf`, `reciprocal`, `minimum`, `maximum` and `axpby`."""

from __future__ import annotations

import torch
from torch import Tensor

from triton_ops._runtime.checks import check_tensor
from triton_ops._runtime.dtypes import autocast_dtype, autocast_to
from triton_ops.autograd._common.arguments import into, refuse_bool
from triton_ops.autograd._common.elementwise import ElementwiseFunction
from triton_ops.autograd._common.public import public
from triton_ops.formulas import arithmetic as formulas
from triton_ops.formulas import normal
from triton_ops.kernels.elementwise.ops import Elementwise
from triton_ops.kernels.engines.pointwise import Operand

__all__ = [
    "Abs",
    "Axpby",
    "Cos",
    "Erf",
    "Maximum",
    "Minimum",
    "Reciprocal",
    "abs",
    "axpby",
    "cos",
    "erf",
    "maximum",
    "minimum",
    "reciprocal",
]


class Abs(ElementwiseFunction):
    """`Abs.apply(input)`; see `triton_ops.abs`."""

    _operator = Elementwise(
        "abs", formulas.absolute, (formulas.absolute_dx,), integers="keep", native=torch.abs
    )


class Cos(ElementwiseFunction):
    """`Cos.apply(input)`; see `triton_ops.cos`."""

    _operator = Elementwise("cos", formulas.cos, (formulas.cos_dx,), native=torch.cos)


class Erf(ElementwiseFunction):
    """`Erf.apply(input)`; see `triton_ops.erf`."""

    _operator = Elementwise("erf", normal.erf, (normal.erf_dx,))


class Reciprocal(ElementwiseFunction):
    """`Reciprocal.apply(input)`; see `triton_ops.reciprocal`."""

    _operator = Elementwise(
        "reciprocal", formulas.reciprocal, (formulas.reciprocal_dx,), native=torch.reciprocal
    )


class Minimum(ElementwiseFunction):
    """`Minimum.apply(input, other)`; see `triton_ops.minimum`."""

    _operator = Elementwise(
        "minimum",
        formulas.minimum,
        (formulas.share_if_less, formulas.share_if_greater),
        integers="keep",
        native=torch.minimum,
    )


class Maximum(ElementwiseFunction):
    """`Maximum.apply(input, other)`; see `triton_ops.maximum`."""

    _operator = Elementwise(
        "maximum",
        formulas.maximum,
        (formulas.share_if_greater, formulas.share_if_less),
        integers="keep",
        native=torch.maximum,
    )


class Axpby(ElementwiseFunction):
    """`Axpby.apply(x, y, alpha, beta)`, with fixed coefficients; see `triton_ops.axpby`."""

    _operator = Elementwise(
        "axpby", formulas.axpby, (formulas.axpby_dx, formulas.axpby_dy, None, None)
    )


class _LearnedAxpby(ElementwiseFunction):
    """Saves x and y, which only the coefficients' gradients read."""

    _operator = Elementwise(
        "axpby (learned)",
        formulas.axpby,
        (formulas.times_alpha, formulas.times_beta, formulas.times_x, formulas.times_y),
    )


@public(torch.abs)
def abs(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """|x|, of floats or integers, with gradient 0 at 0."""
    refuse_bool("abs", input)
    return into("abs", out, Abs._call(input))


@public(torch.cos)
def cos(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """cos x."""
    return into("cos", out, Cos._call(input))


@public(torch.erf)
def erf(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """The error function."""
    return into("erf", out, Erf._call(input))


@public(torch.reciprocal)
def reciprocal(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """1/x. As in PyTorch, autocast runs it in float32 everywhere but on the CPU."""
    check_tensor("reciprocal", "input", input)
    if out is None and not input.is_cpu and autocast_dtype(input.device) is not None:
        input = autocast_to(torch.float32, input)
    return into("reciprocal", out, Reciprocal._call(input))


@public(torch.minimum)
def minimum(input: Tensor, other: Tensor, *, out: Tensor | None = None) -> Tensor:
    """The smaller of two tensors, or NaN if either is. A tie splits the gradient evenly."""
    check_tensor("minimum", "input", input)
    check_tensor("minimum", "other", other)
    return into("minimum", out, Minimum._call(input, other))


@public(torch.maximum)
def maximum(input: Tensor, other: Tensor, *, out: Tensor | None = None) -> Tensor:
    """The larger of two tensors, or NaN if either is. A tie splits the gradient evenly."""
    check_tensor("maximum", "input", input)
    check_tensor("maximum", "other", other)
    return into("maximum", out, Maximum._call(input, other))


@public()
def axpby(x: Operand, y: Operand, alpha: Operand, beta: Operand) -> Tensor:
    """αx + βy. Each argument is a number or a tensor, and the tensors broadcast."""
    learned = any(isinstance(each, Tensor) for each in (alpha, beta))
    return (_LearnedAxpby if learned else Axpby)._call(x, y, alpha, beta)
