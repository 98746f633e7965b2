"""`conv2d`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from triton_ops._runtime.backend import KERNELS, all_strided, choose_path
from triton_ops._runtime.library import spread
from triton_ops.autograd._common.arguments import checked_for_kernels, distinct
from triton_ops.autograd._common.conv_arguments import Pair, checked_conv_options
from triton_ops.autograd._common.function import KernelFunction
from triton_ops.autograd._common.gradients import gradients_on, padded
from triton_ops.autograd._common.products import autocast, in_dtype
from triton_ops.autograd._common.public import public
from triton_ops.kernels.convolution.ops import (
    composed_gradients,
    conv_gradients,
    convolve,
    flattened,
    plain_convolve,
)

__all__ = ["Conv2d", "conv2d"]


class Conv2d(KernelFunction):
    """`Conv2d.apply(input, weight, bias=None, stride=1, padding=0, dilation=1, groups=1)`.

    See `triton_ops.conv2d`.
    """

    @staticmethod
    def forward(
        ctx: Any,
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: Pair = 1,
        padding: Pair | str = 0,
        dilation: Pair = 1,
        groups: int = 1,
    ) -> Tensor:
        x, w, bias = autocast(input, weight, bias)
        options = checked_conv_options(x, w, bias, stride, padding, dilation, groups)
        ctx.kernels, ctx.numbers = checked_for_kernels("conv2d", x), flattened(options)
        ctx.save_for_backward(input, weight)
        if ctx.kernels:
            return convolve(x, w, bias, ctx.numbers)
        return plain_convolve(x, w, bias, options)

    @staticmethod
    def backward(ctx: Any, g: Tensor) -> Sequence[Tensor | None]:
        wanted = [*ctx.needs_input_grad, False][:3]
        inputs: Any = (g, *in_dtype(g.dtype, *ctx.saved_tensors), ctx.numbers, wanted)
        found = gradients_on(ctx.kernels, conv_gradients, composed_gradients, *inputs)
        return padded(ctx, *spread(found, wanted))


@public()
def conv2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Pair = 1,
    padding: Pair | str = 0,
    dilation: Pair = 1,
    groups: int = 1,
) -> Tensor:
    """`torch.nn.functional.conv2d`, whose `padding` may also be (top, bottom, left, right)."""
    input, weight, bias = autocast(input, weight, bias)
    if choose_path("conv2d", input, weight, bias) == KERNELS:
        return Conv2d.apply(*distinct(input, weight, bias), stride, padding, dilation, groups)
    if not all_strided(input, weight, bias):
        return F.conv2d(input, weight, bias, stride, padding, dilation, groups)
    options = checked_conv_options(input, weight, bias, stride, padding, dilation, groups)
    return plain_convolve(input, weight, bias, options)
