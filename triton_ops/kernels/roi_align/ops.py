"""RoI align's registered operator, which serves both directions and both paths."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from triton_ops._runtime.checks import check_indices
from triton_ops._runtime.devices import on_host
from triton_ops._runtime.launch import allocate, launch
from triton_ops._runtime.layout import Layout
from triton_ops._runtime.library import operator
from triton_ops.kernels.roi_align import plain
from triton_ops.kernels.roi_align.kernels import (
    roi_align_backward_kernel,
    roi_align_kernel,
    sort_boxes_kernel,
)
from triton_ops.kernels.roi_align.plain import Sampling
from triton_ops.kernels.roi_align.plan import plan_roi_align, result_layout


def _fake(
    source: Tensor, boxes: Tensor, scale: float, sampling: Any, backward: bool, _: bool
) -> Tensor:
    result = result_layout(source.shape, boxes.shape[0], Sampling(*sampling), backward)
    return source.new_empty_strided(*result)


@operator("roi_align", _fake, has_plain_path=True)
def resample(
    source: Tensor, boxes: Tensor, scale: float, sampling: list[int], backward: bool, kernels: bool
) -> Tensor:
    """The output from x; or, `backward`, dx from g. `sampling` holds a `Sampling`'s fields."""
    device, fields = source.device, Sampling(*sampling)
    (shape, strides), launches = plan_roi_align(
        Layout.of(source), Layout.of(boxes), device, fields, backward
    )
    if not backward:
        _check_batch_indices(boxes, fields.batch)
    if not kernels:
        result = source.new_empty_strided(shape, strides)
        if source.numel() == 0 or result.numel() == 0 or source.is_meta:
            return result.zero_()
        (plain.backward if backward else plain.forward)(source, boxes, scale, fields, result)
        return result

    result = allocate(shape, source.dtype, device, strides)
    grid, geometry, meta = launches[-1]
    if not backward:
        launch(roi_align_kernel, grid, device, source, boxes, result, *geometry, scale, **meta)
        return result
    # No image lists a box whose batch index is out of range.
    table = allocate((5, boxes.shape[0]), torch.int32, device, filled=False)
    ranges = allocate((fields.batch, 2), torch.int32, device)
    lists, sort = (boxes, table, ranges), launches[0]
    launch(sort_boxes_kernel, sort.grid, device, *lists, *sort.geometry, scale, **sort.meta)
    launch(
        roi_align_backward_kernel, grid, device, source, *lists, result, *geometry, scale, **meta
    )
    return result


def _check_batch_indices(boxes: Tensor, batch: int) -> None:
    if on_host(boxes):
        # NaN is in no range, and NumPy has no bfloat16.
        indices = boxes.detach()[:, 0].double().nan_to_num(-math.inf)
        check_indices("roi_align", "boxes' batch index", indices, 0, batch)
