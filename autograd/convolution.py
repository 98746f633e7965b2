"""`conv2d`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from triton_ops._runtime.backend import KERNELS, all_strided, choose_path
from triton_ops._runtime.dtypes import compute_dtype
from triton_ops._runtime.launch import allocate, allocate_like
from triton_ops._runtime.layout import Ints
from triton_ops._runtime.library import operator
from triton_ops.autograd.conv_arguments import (
    Pair,
    checked_sweep,
    output_shape,
)
from triton_ops.autograd.function import KernelFunction
from triton_ops.autograd.product_support import autocast, checked_for_kernels, in_dtype
from triton_ops.autograd.support import distinct, gradients_on, spread
from triton_ops.formulas.elementary import identity
from triton_ops.kernels.images import image_strides, is_channels_last
from triton_ops.kernels.pointwise import map_into
from triton_ops.kernels.products.conv import (
    Sweep,
    convolve_into,
    input_gradient_into,
    packed,
    weight_gradient_into,
)


def _flat(sweep: Sweep) -> list[int]:
    """An operator's schema holds only flat lists."""
    return [*sweep.stride, *sweep.padding, *sweep.dilation, sweep.groups]


def _unflat(numbers: Sequence[int]) -> Sweep:
    return Sweep(tuple(numbers[:2]), tuple(numbers[2:6]), tuple(numbers[6:8]), numbers[8])


def _batched(images: Tensor) -> Tensor:
    return images if images.dim() == 4 else images.unsqueeze(0)


def _strides(shape: Sequence[int], x: Tensor, weight: Tensor) -> Ints:
    """Of the output and of the input's gradient: channels-last if either operand is."""
    return image_strides(shape, is_channels_last(_batched(x)) or is_channels_last(weight))


def _fake_convolve(x: Tensor, weight: Tensor, bias: Any, numbers: list[int]) -> Tensor:
    shape = output_shape(x, weight, _unflat(numbers))
    return x.new_empty_strided(shape, _strides(shape, x, weight))


@operator("conv2d", _fake_convolve)
def _convolve(x: Tensor, weight: Tensor, bias: Tensor | None, numbers: list[int]) -> Tensor:
    sweep = _unflat(numbers)
    shape = output_shape(x, weight, sweep)
    out = allocate(shape, x.dtype, x.device, _strides(shape, x, weight))
    x, weight = packed(_batched(x), sweep.groups), packed(weight, sweep.groups)
    convolve_into(_batched(out), x, weight, bias, sweep)
    return out


def _fake_gradients(g: Tensor, x: Tensor, weight: Tensor, _: Any, wanted: Any) -> list[Tensor]:
    dx = x.new_empty_strided(x.shape, _strides(x.shape, x, weight))
    found = (dx, allocate_like(weight), g.new_empty(weight.shape[0]))
    return [t for t, want in zip(found, wanted, strict=True) if want]


@operator("conv2d_backward", _fake_gradients)
def _fused_gradients(
    g: Tensor, x: Tensor, weight: Tensor, numbers: list[int], wanted: list[bool]
) -> list[Tensor]:
    sweep, found = _unflat(numbers), []
    if wanted[0] or wanted[1]:
        packed_g = packed(_batched(g), sweep.groups)
    if wanted[0]:
        found.append(allocate(x.shape, x.dtype, x.device, _strides(x.shape, x, weight)))
        input_gradient_into(_batched(found[-1]), packed_g, weight, sweep)
    if wanted[1]:
        found.append(allocate_like(weight))
        weight_gradient_into(found[-1], packed_g, packed(_batched(x), sweep.groups), sweep)
    if wanted[2]:
        found.append(allocate(weight.shape[:1], g.dtype, g.device))
        map_into((found[-1],), (identity,), (g.movedim(-3, -1),), compute_dtype(g.dtype))
    return found


def _evenly_padded(x: Tensor, sweep: Sweep) -> tuple[Tensor, tuple[int, int]]:
    """PyTorch pads opposite sides alike, so what one side has over the other is added here."""
    top, bottom, left, right = sweep.padding
    down, across = min(top, bottom), min(left, right)
    if top != bottom or left != right:
        x = F.pad(x, (left - across, right - across, top - down, bottom - down))
    return x, (down, across)


def _plain(x: Tensor, weight: Tensor, bias: Tensor | None, sweep: Sweep) -> Tensor:
    x, padding = _evenly_padded(x, sweep)
    return F.conv2d(x, weight, bias, sweep.stride, padding, sweep.dilation, sweep.groups)


def _composed_gradients(
    g: Tensor, x: Tensor, weight: Tensor, numbers: list[int], wanted: list[bool]
) -> list[Tensor]:
    sweep = _unflat(numbers)
    padded, (down, across) = _evenly_padded(_batched(x), sweep)
    dx, dw, dbias = torch.ops.aten.convolution_backward(
        _batched(g), padded, weight, weight.shape[:1], sweep.stride, (down, across),
        sweep.dilation, False, (0, 0), sweep.groups, wanted,
    )  # fmt: skip
    if wanted[0]:
        dx = dx.narrow(2, sweep.padding[0] - down, x.shape[-2])
        dx = dx.narrow(3, sweep.padding[2] - across, x.shape[-1]).reshape(x.shape)
    return [t for t, want in zip((dx, dw, dbias), wanted, strict=True) if want]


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
        sweep = checked_sweep(x, w, bias, stride, padding, dilation, groups)
        ctx.kernels, ctx.numbers = checked_for_kernels("conv2d", x), _flat(sweep)
        ctx.save_for_backward(input, weight)
        return _convolve(x, w, bias, ctx.numbers) if ctx.kernels else _plain(x, w, bias, sweep)

    @staticmethod
    def backward(ctx: Any, g: Tensor) -> Sequence[Tensor | None]:
        wanted = [*ctx.needs_input_grad, False][:3]
        inputs: Any = (g, *in_dtype(g.dtype, *ctx.saved_tensors), ctx.numbers, wanted)
        found = gradients_on(ctx.kernels, _fused_gradients, _composed_gradients, *inputs)
        return (*spread(found, wanted), None, None, None, None)[: len(ctx.needs_input_grad)]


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
    sweep = checked_sweep(input, weight, bias, stride, padding, dilation, groups)
    return _plain(input, weight, bias, sweep)
