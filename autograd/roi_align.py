"""`roi_align`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from triton_ops._runtime.backend import uses_kernels
from triton_ops._runtime.checks import check_floats, common_device
from triton_ops._runtime.dtypes import compute_dtype
from triton_ops._runtime.traced_float import as_float
from triton_ops.autograd._common.function import KernelFunction
from triton_ops.autograd._common.gradients import first_order, padded
from triton_ops.autograd._common.public import public
from triton_ops.kernels.common.images import integer, is_channels_last, pair
from triton_ops.kernels.roi_align.ops import resample

__all__ = ["RoiAlign", "roi_align"]

Boxes = Tensor | Sequence[Tensor]


def _checked_boxes(name: str, boxes: Any, columns: int, input: Tensor) -> Tensor:
    check_floats("roi_align", name, boxes)
    if boxes.dim() != 2 or boxes.shape[1] != columns:
        # torchvision asserts this.
        raise AssertionError(
            f"roi_align: {name} must have shape (K, {columns}), but got {tuple(boxes.shape)}"
        )
    common_device("roi_align", {"input": input.device, name: boxes.device})
    return boxes


def _with_batch_indices(boxes: Boxes, input: Tensor) -> Tensor:
    """The boxes as rows of (batch index, x1, y1, x2, y2)."""
    if not isinstance(boxes, (list, tuple)):
        return _checked_boxes("boxes", boxes, 5, input)
    rows = []
    for i, each in enumerate(boxes):
        each = _checked_boxes(f"boxes[{i}]", each, 4, input)
        # bfloat16 cannot count past 256 images.
        rows.append(F.pad(each.to(compute_dtype(each.dtype)), (1, 0), value=i))
    return torch.cat(rows) if rows else input.new_empty(0, 5)


class RoiAlign(KernelFunction):
    """`RoiAlign.apply(input, boxes, output_size, spatial_scale=1.0, sampling_ratio=-1,
    aligned=False)`; see `triton_ops.roi_align`."""

    @staticmethod
    def forward(
        ctx: Any,
        input: Tensor,
        boxes: Boxes,
        output_size: int | Sequence[int],
        spatial_scale: float = 1.0,
        sampling_ratio: int = -1,
        aligned: bool = False,
    ) -> Tensor:
        check_floats("roi_align", "input", input)
        if input.dim() != 4 or 0 in input.shape[2:]:
            raise RuntimeError(
                "roi_align: input must be (N, C, H, W) with H and W above 0, "
                f"but got shape {tuple(input.shape)}"
            )
        boxes = _with_batch_indices(boxes, input)
        batch, _, height, width = input.shape
        size = pair("roi_align", "output_size", output_size, 1)
        ratio = integer("roi_align", "sampling_ratio", sampling_ratio)
        flags = 1 if aligned else 0, 1 if is_channels_last(input) else 0
        ctx.scale, ctx.kernels = as_float(spatial_scale), uses_kernels(input.device)
        ctx.sampling = [batch, height, width, *size, ratio, *flags]
        ctx.save_for_backward(boxes)
        return resample(input, boxes, ctx.scale, ctx.sampling, False, ctx.kernels)

    @staticmethod
    def backward(ctx: Any, g: Tensor) -> tuple[Tensor | None, ...]:
        if not ctx.needs_input_grad[0]:
            return padded(ctx)
        options = (ctx.scale, ctx.sampling, True, ctx.kernels)
        (dx,) = first_order(
            lambda g, boxes: [resample(g, boxes, *options)],
            lambda g, boxes: [_Resample.apply(g, boxes, *options)],
            g,
            *ctx.saved_tensors,
        )
        return padded(ctx, dx)


class _Resample(torch.autograd.Function):
    """The operator is linear, so each direction is the other's derivative, at every order."""

    @staticmethod
    def forward(ctx: Any, source: Tensor, boxes: Tensor, *options: Any) -> Tensor:
        ctx.save_for_backward(boxes)
        ctx.options = options
        # The dispatcher takes a batched gradient apart.
        return torch.ops.triton_ops.roi_align(source, boxes, *options)

    @staticmethod
    def backward(ctx: Any, g: Tensor) -> tuple[Tensor | None, ...]:
        scale, sampling, backward, kernels = ctx.options
        found = _Resample.apply(g, *ctx.saved_tensors, scale, sampling, not backward, kernels)
        return padded(ctx, found)


@public()
def roi_align(
    input: Tensor,
    boxes: Boxes,
    output_size: int | Sequence[int],
    spatial_scale: float = 1.0,
    sampling_ratio: int = -1,
    aligned: bool = False,
) -> Tensor:
    """`torchvision.ops.roi_align`, with a bitwise repeatable gradient.

    `boxes` holds rows of (batch index, x1, y1, x2, y2), or is a list with one tensor of (x1, y1,
    x2, y2) for each image. They may have any float dtype, and get no gradient. The result is
    (boxes, channels, *output_size) in the dtype of `input`.
    """
    return RoiAlign.apply(input, boxes, output_size, spatial_scale, sampling_ratio, aligned)
