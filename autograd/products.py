"""`matmul` and `linear`. A linear layer is the product with the transposed weight."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from triton_ops._runtime.backend import KERNELS, all_strided, choose_path
from triton_ops._runtime.dtypes import cast, compute_dtype
from triton_ops._runtime.library import spread
from triton_ops.autograd._common.arguments import distinct, into
from triton_ops.autograd._common.function import KernelFunction
from triton_ops.autograd._common.gradients import gradients_on
from triton_ops.autograd._common.products import (
    autocast,
    check_alike,
    checked_for_kernels,
    in_dtype,
)
from triton_ops.autograd.bias_add import bias_add
from triton_ops.formulas.activations import activation_named
from triton_ops.formulas.on_torch import on_torch
from triton_ops.kernels.matmul.ops import (
    composed_gradients,
    product,
    product_gradients,
    product_shape,
)

# These have the same slope at their value as at their argument, so the value is all that is saved.
_SLOPE_FROM_VALUE = ("relu", "relu6")


def _gradients(
    ctx: Any, wanted: list[bool], g: Tensor, *saved: Tensor | None
) -> list[Tensor | None]:
    """`saved` are a, b, the bias and the activation's argument."""
    inputs: Any = (g, *in_dtype(g.dtype, *saved), ctx.activation, wanted)
    return spread(gradients_on(ctx.kernels, product_gradients, composed_gradients, *inputs), wanted)


def _check_matmul(input: Tensor, other: Tensor) -> None:
    check_alike("matmul", {"input": input, "other": other})
    if input.dim() == 0 or other.dim() == 0:
        raise RuntimeError(
            "matmul: input and other need to be at least 1D, "
            f"but they are {input.dim()}D and {other.dim()}D"
        )
    depth = other.shape[-2 if other.dim() > 1 else 0]
    if input.shape[-1] != depth:
        raise RuntimeError(
            f"matmul: shapes {tuple(input.shape)} and {tuple(other.shape)} cannot be multiplied: "
            f"input has {input.shape[-1]} columns, and other has {depth} rows"
        )
    if input.dim() > 2 and other.dim() > 2:
        product_shape(input, other)


class Matmul(KernelFunction):
    """`Matmul.apply(input, other)`; see `triton_ops.matmul`."""

    @staticmethod
    def forward(ctx: Any, input: Tensor, other: Tensor) -> Tensor:
        a, b = autocast(input, other)
        _check_matmul(a, b)
        ctx.kernels, ctx.activation = checked_for_kernels("matmul", a), None
        ctx.save_for_backward(input, other)
        return product(a, b, None, None, False)[0] if ctx.kernels else a @ b

    @staticmethod
    def backward(ctx: Any, g: Tensor) -> tuple[Tensor | None, ...]:
        wanted = [*ctx.needs_input_grad, False]
        return tuple(_gradients(ctx, wanted, g, *ctx.saved_tensors, None, None)[:2])


def matmul(input: Tensor, other: Tensor, *, out: Tensor | None = None) -> Tensor:
    """`torch.matmul`: vectors, matrices and batches that broadcast, read where they lie."""
    input, other = autocast(input, other)
    if choose_path("matmul", input, other) == KERNELS:
        return into("matmul", out, Matmul.apply(*distinct(input, other)))
    if all_strided(input, other):
        _check_matmul(input, other)
    return into("matmul", out, torch.matmul(input, other))


def _check_linear(input: Tensor, weight: Tensor, bias: Tensor | None) -> None:
    check_alike("linear", {"input": input, "weight": weight}, {"bias": bias})
    if input.dim() == 0 or weight.dim() not in (1, 2) or input.shape[-1] != weight.shape[-1]:
        raise RuntimeError(
            f"linear: shapes {tuple(input.shape)} and {tuple(weight.shape)} cannot be multiplied: "
            "input must be (*, in_features), and weight (out_features, in_features)"
        )
    if bias is not None and bias.shape != weight.shape[:-1]:
        shape = (*input.shape[:-1], *weight.shape[:-1])
        sizes = zip(bias.shape[::-1], shape[::-1], strict=False)
        if bias.dim() > len(shape) or any(own != 1 and own != size for own, size in sizes):
            raise RuntimeError(
                f"linear: bias has shape {tuple(bias.shape)}, but must broadcast to {shape}"
            )


def _is_per_feature(bias: Any, weight: Any) -> bool:
    """Whether the epilogue can add the bias: one number for each output feature, or for all."""
    both = isinstance(bias, Tensor) and isinstance(weight, Tensor)
    return not both or bias.dim() < weight.dim() or bias.shape == (1,)


def _linear(
    input: Tensor, weight: Tensor, bias: Tensor | None, activation: str | None, tracked: bool
) -> tuple[Tensor, Tensor | None, bool]:
    """The value, what the activation's gradient reads if `tracked`, and whether kernels ran."""
    formula = activation_named("linear", activation).value
    input, weight, bias = autocast(input, weight, bias)
    _check_linear(input, weight, bias)
    if bias is not None and not _is_per_feature(bias, weight):
        raise NotImplementedError(
            f"Linear.apply: bias must have one number for each output feature, but has shape "
            f"{tuple(bias.shape)}; triton_ops.linear takes any that broadcasts"
        )
    if not checked_for_kernels("linear", input):
        z = input @ weight.t() if bias is None else input @ weight.t() + bias
        if activation is not None:
            z = cast(on_torch(formula)(z.to(compute_dtype(z.dtype))), z.dtype)
        return z, None, False
    both = tracked and activation is not None and activation not in _SLOPE_FROM_VALUE
    results = product(input, weight.t(), bias, activation, both)
    return results[0], None if activation is None else results[-1], True


class Linear(KernelFunction):
    """`Linear.apply(input, weight, bias=None, activation=None)`; see `triton_ops.linear`."""

    @staticmethod
    def forward(
        ctx: Any,
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        activation: str | None = None,
    ) -> Tensor:
        tracked = any(ctx.needs_input_grad)
        out, preactivation, ctx.kernels = _linear(input, weight, bias, activation, tracked)
        ctx.activation = activation
        ctx.save_for_backward(input, weight, bias, preactivation)
        return out

    @staticmethod
    def backward(ctx: Any, g: Tensor) -> Sequence[Tensor | None]:
        input, weight, bias, preactivation = ctx.saved_tensors
        wanted = [*ctx.needs_input_grad, False][:3]
        dx, dw, dbias = _gradients(ctx, wanted, g, input, weight.t(), bias, preactivation)
        return (dx, None if dw is None else dw.t(), dbias, None)[: len(ctx.needs_input_grad)]


def linear(
    input: Tensor, weight: Tensor, bias: Tensor | None = None, *, activation: str | None = None
) -> Tensor:
    """activation(input·weightᵀ + bias), with the bias and the activation in the product's kernel.

    `activation` is one of the names that `bias_add` takes.
    """
    input, weight, bias = autocast(input, weight, bias)
    if choose_path("linear", input, weight, bias) != KERNELS:
        activation_named("linear", activation)
        if all_strided(input, weight, bias):
            _check_linear(input, weight, bias)
        out = F.linear(input, weight, bias)
        return (
            out if activation is None else bias_add(out, out.new_zeros(()), activation=activation)
        )
    if bias is not None and not _is_per_feature(bias, weight):
        _check_linear(input, weight, bias)
        return bias_add(linear(input, weight), bias, activation=activation)
    return Linear.apply(*distinct(input, weight, bias), activation)
