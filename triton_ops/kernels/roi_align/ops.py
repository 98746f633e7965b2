"""RoI align's registered operator, which serves both directions and both paths."""

from __future__ import annotations

import math

from torch import Tensor

from triton_ops._runtime.checks import check_indices
from triton_ops._runtime.devices import on_host
from triton_ops._runtime.launch import allocate
from triton_ops._runtime.library import operator
from triton_ops._runtime.torch_compat import is_fake
from triton_ops.kernels.common.images import image_strides
from triton_ops.kernels.roi_align import plain
from triton_ops.kernels.roi_align.plain import Sampling
from triton_ops.kernels.roi_align.plan import resample_into


@operator("roi_align", has_plain_path=True)
def resample(
    source: Tensor, boxes: Tensor, scale: float, sampling: list[int], backward: bool, kernels: bool
) -> Tensor:
    """The output from x; or, `backward`, dx from g. `sampling` holds a `Sampling`'s fields."""
    fields, channels = Sampling(*sampling), source.shape[1]
    if backward:
        shape = (fields.batch, channels, fields.height, fields.width)
    else:
        shape = (boxes.shape[0], channels, fields.out_height, fields.out_width)
    strides = image_strides(shape, backward and fields.channels_last)
    if is_fake(source):
        return source.new_empty_strided(shape, strides)
    if not backward:
        _check_batch_indices(boxes, fields.batch)
    if kernels:
        result = allocate(shape, source.dtype, source.device, strides)
        resample_into(result, source, boxes, scale, fields, backward)
        return result
    result = source.new_empty_strided(shape, strides)
    if source.numel() == 0 or result.numel() == 0 or source.is_meta:
        return result.zero_()
    (plain.backward if backward else plain.forward)(source, boxes, scale, fields, result)
    return result


def _check_batch_indices(boxes: Tensor, batch: int) -> None:
    if on_host(boxes):
        # NaN is in no range, and NumPy has no bfloat16.
        indices = boxes.detach()[:, 0].double().nan_to_num(-math.inf)
        check_indices("roi_align", "boxes' batch index", indices, 0, batch)
