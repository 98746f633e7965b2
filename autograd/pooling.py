"""`max_pool2d`, `avg_pool2d` and `adaptive_avg_pool2d`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Literal

import torch.nn.functional as F
from torch import Tensor

from triton_ops._runtime.backend import KERNELS, choose_path
from triton_ops._runtime.dtypes import compute_dtype
from triton_ops.autograd._common.arguments import checked_for_kernels
from triton_ops.autograd._common.function import KernelFunction
from triton_ops.autograd._common.gradients import input_gradient, padded
from triton_ops.autograd._common.public import public
from triton_ops.kernels.pooling import ops, plain
from triton_ops.kernels.pooling.geometry import (
    Pool,
    adaptive_pool,
    as_arguments,
    flattened,
    sliding_pool,
    span,
    unflattened,
)

__all__ = [
    "AdaptiveAvgPool2d",
    "AvgPool2d",
    "MaxPool2d",
    "adaptive_avg_pool2d",
    "avg_pool2d",
    "max_pool2d",
]

Sizes = int | Sequence[int]
Ties = Literal["first", "all"]


class MaxPool2d(KernelFunction):
    """`MaxPool2d.apply(input, kernel_size, stride=None, padding=0, dilation=1, ceil_mode=False,
    return_indices=False, ties="first")`; see `triton_ops.max_pool2d`."""

    @staticmethod
    def forward(
        ctx: Any,
        input: Tensor,
        kernel_size: Sizes,
        stride: Sizes | None = None,
        padding: Sizes = 0,
        dilation: Sizes = 1,
        ceil_mode: bool = False,
        return_indices: bool = False,
        ties: Ties = "first",
    ) -> Any:
        if ties not in ("first", "all"):
            raise ValueError(f"max_pool2d: ties must be 'first' or 'all', but got {ties!r}")
        ctx.kernels = checked_for_kernels("max_pool2d", input)
        pool = sliding_pool("max_pool2d", input, kernel_size, stride, padding, dilation, ceil_mode)
        ctx.pool = flattened(pool)
        record, locate = ties == "first" and ctx.needs_input_grad[0], bool(return_indices)
        if ctx.kernels:
            found = ops.maxima(input, ctx.pool, record, locate)
        else:
            found = plain.maxima(input, pool, record, locate)
        if record:
            ctx.save_for_backward(found[1], None)
        else:
            ctx.save_for_backward(found[0], input)
        if not locate:
            return found[0]
        ctx.mark_non_differentiable(found[-1])
        # Or autograd would fill a gradient for the indices, at eight bytes each.
        ctx.set_materialize_grads(False)
        return found[0], found[-1]

    @staticmethod
    def backward(ctx: Any, g: Tensor | None, *_: Any) -> tuple[Tensor | None, ...]:
        if g is None:
            return padded(ctx, None)
        inputs = (g, *ctx.saved_tensors, ctx.pool)
        dx = input_gradient(ctx.kernels, ops.maxima_backward, _plain_max_gradient, *inputs)
        return padded(ctx, dx)


def _plain_max_gradient(g: Tensor, record: Tensor, x: Tensor | None, numbers: list[int]) -> Tensor:
    return plain.maxima_backward(g, record, x, unflattened(numbers))


def _means(ctx: Any, input: Tensor, pool: Pool) -> Tensor:
    ctx.pool = flattened(pool)
    return ops.means(input, ctx.pool, False) if ctx.kernels else plain.means(input, pool)


class _AveragePool(KernelFunction):
    @staticmethod
    def backward(ctx: Any, g: Tensor) -> tuple[Tensor | None, ...]:
        def composed(g: Tensor, numbers: list[int], _: bool) -> Tensor:
            return plain.means_backward(g, unflattened(numbers))

        return padded(ctx, input_gradient(ctx.kernels, ops.means, composed, g, ctx.pool, True))


class AvgPool2d(_AveragePool):
    """`AvgPool2d.apply(input, kernel_size, stride=None, padding=0, ceil_mode=False,
    count_include_pad=True, divisor_override=None)`; see `triton_ops.avg_pool2d`."""

    @staticmethod
    def forward(
        ctx: Any,
        input: Tensor,
        kernel_size: Sizes,
        stride: Sizes | None = None,
        padding: Sizes = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        divisor_override: int | None = None,
    ) -> Tensor:
        ctx.kernels = checked_for_kernels("avg_pool2d", input)
        options = (ceil_mode, count_include_pad, divisor_override)
        pool = sliding_pool("avg_pool2d", input, kernel_size, stride, padding, 1, *options)
        return _means(ctx, input, pool)


class AdaptiveAvgPool2d(_AveragePool):
    """`AdaptiveAvgPool2d.apply(input, output_size)`; see `triton_ops.adaptive_avg_pool2d`."""

    @staticmethod
    def forward(ctx: Any, input: Tensor, output_size: int | Sequence[int | None]) -> Tensor:
        ctx.kernels = checked_for_kernels("adaptive_avg_pool2d", input)
        return _means(ctx, input, adaptive_pool("adaptive_avg_pool2d", input, output_size))


def _pytorch_supports(pool: Pool) -> bool:
    """PyTorch pads evenly, and its backward pass writes astray if a window's taps all miss."""
    return all(
        along.before == along.after <= along.kernel // 2 and along.dilation <= size
        for along, size in ((pool.rows, pool.height), (pool.columns, pool.width))
    )


def _for_accumulation(input: Tensor, pool: Pool) -> Tensor:
    """The input, widened if PyTorch would add the gradients of overlapping windows in 16 bits."""
    overlap = any(
        span(along) > along.stride or along.kernel % along.parts != 0
        for along in (pool.rows, pool.columns)
    )
    return input.to(compute_dtype(input.dtype)) if overlap and input.requires_grad else input


@public()
def max_pool2d(
    input: Tensor,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
    *,
    ties: Ties = "first",
) -> Any:
    """`torch.nn.functional.max_pool2d`, where `padding` may also be (top, bottom, left, right).

    Of equal maxima in a window the first takes the gradient, or with `ties="all"` each takes the
    whole of it. Returns the maxima, or with `return_indices` the maxima and their indices.
    """
    if choose_path("max_pool2d", input) != KERNELS and ties == "first":
        pool = sliding_pool("max_pool2d", input, kernel_size, stride, padding, dilation, ceil_mode)
        if _pytorch_supports(pool):
            x = _for_accumulation(input, pool)
            run: Any = F.max_pool2d_with_indices if return_indices else F.max_pool2d
            found = run(x, *as_arguments(pool), ceil_mode)
            return (found[0].to(input.dtype), found[1]) if return_indices else found.to(input.dtype)
    return MaxPool2d.apply(
        input, kernel_size, stride, padding, dilation, ceil_mode, return_indices, ties
    )


@public()
def avg_pool2d(
    input: Tensor,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Tensor:
    """`torch.nn.functional.avg_pool2d`, where `padding` may also be (top, bottom, left, right)."""
    options = (ceil_mode, count_include_pad, divisor_override)
    if choose_path("avg_pool2d", input) != KERNELS:
        pool = sliding_pool("avg_pool2d", input, kernel_size, stride, padding, 1, *options)
        if _pytorch_supports(pool):
            out = F.avg_pool2d(_for_accumulation(input, pool), *as_arguments(pool)[:3], *options)
            return out.to(input.dtype)
    return AvgPool2d.apply(input, kernel_size, stride, padding, *options)


@public()
def adaptive_avg_pool2d(input: Tensor, output_size: int | Sequence[int | None]) -> Tensor:
    """`torch.nn.functional.adaptive_avg_pool2d`. A size of `None` keeps the input's."""
    if choose_path("adaptive_avg_pool2d", input) != KERNELS:
        pool = adaptive_pool("adaptive_avg_pool2d", input, output_size)
        # PyTorch's backward pass refuses an empty output.
        if pool.out_height * pool.out_width > 0:
            size = (pool.out_height, pool.out_width)
            return F.adaptive_avg_pool2d(_for_accumulation(input, pool), size).to(input.dtype)
    return AdaptiveAvgPool2d.apply(input, output_size)
