"""RoI align as in Mask R-CNN's box head: 7×7 bins of 2×2 samples, on a map of stride 4."""

from __future__ import annotations

import torch
from torch import Tensor

import triton_ops
from triton_ops.perf.workloads.base.kinds import COUNTED, TINY, Budget, Maker, Operator

_SCALE = 0.25


def _inputs(make: Maker, channels_last: bool) -> list[Tensor | int]:
    if make.size <= TINY:
        shape, boxes_each, bins = (2, 2, 3, 2), 1, 2
    elif make.size < COUNTED:
        shape, boxes_each, bins = (2, 5, 6, 8), 2, 2
    elif make.size < 2**22:
        shape, boxes_each, bins = (max(make.size // 2**14, 1), 64, 16, 16), 2, 7
    else:
        shape, boxes_each, bins = (make.size // 2**22, 256, 128, 128), 128, 7
    count, (height, width) = shape[0] * boxes_each, shape[2:]
    limits = torch.tensor([width, height], device=make.device) / _SCALE

    def fractions(low: float, high: float) -> Tensor:
        return make.uniform(count, 2, low=low, high=high, grad=False, dtype=torch.bfloat16).float()

    corners = fractions(0, 0.75) * limits
    sides = fractions(0.05, 0.25 if make.size >= 2**22 else 0.75) * limits
    images = torch.arange(count, device=make.device)[:, None] // boxes_each
    boxes = torch.cat([images, corners, corners + sides], 1)
    x = make.normal(*shape, channels_last=channels_last)
    return [x, boxes.to(torch.promote_types(x.dtype, torch.float32)), bins]


def _torchvision(x: Tensor, boxes: Tensor, bins: int) -> Tensor:
    """torchvision wants one dtype for both tensors, and widens them itself under autocast."""
    from torchvision.ops import roi_align

    return roi_align(x.to(boxes.dtype), boxes, bins, _SCALE, 2, True).to(x.dtype)


def _floor(x: Tensor, boxes: Tensor, bins: int) -> float:
    """The backward pass reads g and the boxes, and writes dx."""
    return len(boxes) * x.shape[1] * bins**2 * x.itemsize + boxes.nbytes + x.nbytes


# Samples fall anywhere, and a channel's 49 bins start at no multiple of 16 bytes. The kernels
# gather from the caches and work out weights as they go, so a stream's limits do not apply.
_GATHERING = Budget(launches=2, wide_share=None, instructions_per_byte=None)

WORKLOADS = [
    Operator(
        name="roi_align",
        variant=variant,
        inputs=lambda make, variant=variant: _inputs(make, bool(variant)),  # type: ignore[misc]
        ours=lambda x, boxes, bins: triton_ops.roi_align(x, boxes, bins, _SCALE, 2, True),
        eager=_torchvision,
        floor=_floor,
        # What the forward pass must read depends on where the boxes lie.
        counted=("backward",),
        budget=_GATHERING,
    )
    for variant in ("", "channels_last")
]
