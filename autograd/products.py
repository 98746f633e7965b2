"""`matmul` and `linear`. A linear layer is the product with the transposed weight."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from triton_ops._runtime.backend import KERNELS, all_strided, choose_path
from triton_ops._runtime.dtypes import compute_dtype
from triton_ops._runtime.launch import allocate, allocate_like
from triton_ops._runtime.layout import Ints, broadcast_shape
from triton_ops._runtime.library import operator
from triton_ops.autograd.bias_add import bias_add
from triton_ops.autograd.function import KernelFunction
from triton_ops.autograd.product_support import autocast, check_alike, checked_for_kernels, in_dtype
from triton_ops.autograd.support import (
    cast,
    distinct,
    gradients_on,
    into,
    spread,
)
from triton_ops.formulas.activations import ACTIVATIONS, COARSE_GELU, Activation, activation_named
from triton_ops.formulas.on_torch import on_torch
from triton_ops.kernels.pointwise import map_into
from triton_ops.kernels.products.matmul import multiply_into

# These have the same slope at their value as at their argument, so the value is all that is saved.
_SLOPE_FROM_VALUE = ("relu", "relu6")


def _formulas(activation: str | None, dtype: torch.dtype) -> Activation:
    return COARSE_GELU if activation == "gelu" and dtype.itemsize == 2 else ACTIVATIONS[activation]


def _product_shape(a: Tensor, b: Tensor) -> Ints:
    """Raises if the batches do not broadcast."""
    a_batch, b_batch = tuple(a.shape[:-2]), tuple(b.shape[:-2])
    batch = a_batch or b_batch
    if a_batch and b_batch and a_batch != b_batch:
        batch = broadcast_shape("matmul", {"input's batch": a_batch, "other's batch": b_batch})
    return (*batch, *a.shape[-2:-1], *b.shape[1:][-1:])


def _as_matrices(a: Tensor, b: Tensor, *results: Tensor) -> list[Tensor]:
    """Views in which a vector `a` is a row and a vector `b` a column, and of results to match."""
    if b.dim() == 1:
        b, results = b.unsqueeze(-1), tuple(t.unsqueeze(-1) for t in results)
    if a.dim() == 1:
        a, results = a.unsqueeze(-2), tuple(t.unsqueeze(-2) for t in results)
    return [a, b, *results]


def _fake_product(a: Tensor, b: Tensor, bias: Any, activation: Any, both: bool) -> list[Tensor]:
    return [a.new_empty(_product_shape(a, b)) for _ in range(1 + both)]


@operator("product", _fake_product)
def _product(
    a: Tensor, b: Tensor, bias: Tensor | None, activation: str | None, both: bool
) -> list[Tensor]:
    """activation(a·b + bias), and with `both` the activation's argument too."""
    shape = _product_shape(a, b)
    results = [allocate(shape, a.dtype, a.device) for _ in range(1 + both)]
    a, b, out, *preactivation = _as_matrices(a, b, *results)
    if bias is not None and bias.numel() == 1:
        bias = bias.expand(b.shape[-1])
    multiply_into(out, a, b, bias, _formulas(activation, a.dtype).value, *preactivation)
    return results


def _fake_gradients(g: Tensor, a: Tensor, b: Tensor, bias: Any, *rest: Any) -> list[Tensor]:
    return [allocate_like(t) for t, want in zip((a, b, bias), rest[-1], strict=True) if want]


@operator("product_backward", _fake_gradients)
def _fused_gradients(
    g: Tensor,
    a: Tensor,
    b: Tensor,
    bias: Tensor | None,
    preactivation: Tensor | None,
    activation: str | None,
    wanted: list[bool],
) -> list[Tensor]:
    da, db, dbias = (
        allocate_like(t) if t is not None and want else None
        for t, want in zip((a, b, bias), wanted, strict=True)
    )
    # One pass takes g back through the activation and sums it for the bias.
    inputs, outputs = (g, g), [] if dbias is None else [dbias]
    if preactivation is not None:
        inputs = (g, preactivation)
        if da is not None or db is not None:
            g = allocate_like(preactivation)
            outputs.append(g)
    if outputs:
        formulas = (_formulas(activation, g.dtype).gradient,) * len(outputs)
        map_into(outputs, formulas, inputs, compute_dtype(g.dtype))

    left, right, g = _as_matrices(a, b, g)
    if da is not None:
        multiply_into(da if a.dim() > 1 else da.unsqueeze(0), g, right.mT)
    if db is not None:
        multiply_into(db if b.dim() > 1 else db.unsqueeze(1), left.mT, g)
    return [t for t in (da, db, dbias) if t is not None]


def _composed_gradients(
    g: Tensor, a: Tensor, b: Tensor, bias: Any, _: Any, activation: str | None, wanted: list[bool]
) -> list[Tensor]:
    if activation is not None:
        z, wide = a @ b if bias is None else a @ b + bias, compute_dtype(g.dtype)
        g = on_torch(ACTIVATIONS[activation].gradient)(g.to(wide), z.to(wide)).to(g.dtype)
    left, right, rows = _as_matrices(a, b, g)
    found = []
    if wanted[0]:
        found.append((rows @ right.mT).sum_to_size(left.shape).reshape(a.shape))
    if wanted[1]:
        if right.dim() == 2:
            count = math.prod(left.shape[:-1])
            left, rows = left.reshape(count, left.shape[-1]), rows.reshape(count, rows.shape[-1])
        found.append((left.mT @ rows).sum_to_size(right.shape).reshape(b.shape))
    if wanted[2]:
        found.append(g.sum_to_size(bias.shape))
    return found


def _gradients(
    ctx: Any, wanted: list[bool], g: Tensor, *saved: Tensor | None
) -> list[Tensor | None]:
    """`saved` are a, b, the bias and the activation's argument."""
    inputs: Any = (g, *in_dtype(g.dtype, *saved), ctx.activation, wanted)
    return spread(gradients_on(ctx.kernels, _fused_gradients, _composed_gradients, *inputs), wanted)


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
        _product_shape(input, other)


class Matmul(KernelFunction):
    """`Matmul.apply(input, other)`; see `triton_ops.matmul`."""

    @staticmethod
    def forward(ctx: Any, input: Tensor, other: Tensor) -> Tensor:
        a, b = autocast(input, other)
        _check_matmul(a, b)
        ctx.kernels, ctx.activation = checked_for_kernels("matmul", a), None
        ctx.save_for_backward(input, other)
        return _product(a, b, None, None, False)[0] if ctx.kernels else a @ b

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
    results = _product(input, weight.t(), bias, activation, both)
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
