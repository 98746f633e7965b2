"""Checks `conv2d`'s arguments, and says what shape and layout they make."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from triton_ops._runtime.layout import Ints
from triton_ops.autograd._common.products import check_alike
from triton_ops.kernels.common.images import integer, pair
from triton_ops.kernels.convolution.ops import padded_sides, spans_of
from triton_ops.kernels.convolution.plan import ConvOptions

Pair = int | Sequence[int]


def checked_conv_options(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Pair,
    padding: Pair | str,
    dilation: Pair,
    groups: int,
) -> ConvOptions:
    check_alike("conv2d", {"input": input, "weight": weight}, {"bias": bias})
    groups, _ = pair("conv2d", "groups", integer("conv2d", "groups", groups), 1)
    _check_channels(input, weight, bias, groups)
    strides, dilations = (
        pair("conv2d", "stride", stride, 1),
        pair("conv2d", "dilation", dilation, 1),
    )
    spans = spans_of(weight, dilations)
    options = ConvOptions(strides, _four_sides(padding, spans, strides), dilations, groups)
    height, width = padded_sides(input, options)
    if height < spans[0] or width < spans[1]:
        raise RuntimeError(
            f"conv2d: the padded input is {height} x {width}, but must be no smaller than the "
            f"dilated kernel, which is {spans[0]} x {spans[1]}"
        )
    return options


def _check_channels(input: Tensor, weight: Tensor, bias: Tensor | None, groups: int) -> None:
    if input.dim() not in (3, 4) or weight.dim() != 4:
        raise RuntimeError(
            "conv2d: expected a 3D (unbatched) or 4D input and a 4D weight, "
            f"but got shapes {tuple(input.shape)} and {tuple(weight.shape)}"
        )
    filters, channels, down, across = weight.shape
    if filters < groups or filters % groups != 0 or down == 0 or across == 0:
        raise RuntimeError(
            f"conv2d: weight has shape {tuple(weight.shape)}, but needs a kernel that is not empty "
            f"and a positive multiple of groups={groups} as its output channels"
        )
    if input.shape[-3] != channels * groups:
        raise RuntimeError(
            f"conv2d: given groups={groups} and weight of shape {tuple(weight.shape)}, expected "
            f"input to have {channels * groups} channels, but it has {input.shape[-3]}"
        )
    if (input.shape[-2] == 0 or input.shape[-1] == 0) and 0 not in input.shape[:-2]:
        raise RuntimeError(
            f"conv2d: input has shape {tuple(input.shape)}, but may be empty only in its batch or "
            "its channels"
        )
    if bias is not None and bias.shape != (filters,):
        raise RuntimeError(
            f"conv2d: expected bias to have shape ({filters},), but got {tuple(bias.shape)}"
        )


def _four_sides(padding: Pair | str, spans: Ints, stride: Ints) -> Ints:
    if not isinstance(padding, str):
        sides: Any = padding if isinstance(padding, (tuple, list)) else (padding,)
        if len(sides) not in (1, 2, 4):
            raise RuntimeError(f"conv2d: padding must have 1 or 2 or 4 values, but got {padding}")
        axes = (sides[:2], sides[2:]) if len(sides) == 4 else (sides[0], sides[-1])
        return pair("conv2d", "padding", axes[0], 0) + pair("conv2d", "padding", axes[1], 0)
    if padding == "valid":
        return 0, 0, 0, 0
    if padding != "same":
        raise RuntimeError(f"conv2d: padding must be 'valid', 'same' or ints, but got {padding!r}")
    if stride != (1, 1):
        raise RuntimeError(f"conv2d: padding='same' needs a stride of 1, but got {stride}")
    return (spans[0] - 1) // 2, spans[0] // 2, (spans[1] - 1) // 2, spans[1] // 2
