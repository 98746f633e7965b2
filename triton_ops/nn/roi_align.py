"""RoI align as a module."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from triton_ops.autograd.roi_align import Boxes, roi_align

__all__ = ["RoIAlign"]


class RoIAlign(torch.nn.Module):
    """`torchvision.ops.RoIAlign` on `triton_ops.roi_align`."""

    def __init__(
        self,
        output_size: int | Sequence[int],
        spatial_scale: float,
        sampling_ratio: int,
        aligned: bool = False,
    ) -> None:
        super().__init__()
        self.output_size, self.spatial_scale = output_size, spatial_scale
        self.sampling_ratio, self.aligned = sampling_ratio, aligned

    def forward(self, input: Tensor, rois: Boxes) -> Tensor:
        options = (self.spatial_scale, self.sampling_ratio, self.aligned)
        return roi_align(input, rois, self.output_size, *options)

    def extra_repr(self) -> str:
        names = ("output_size", "spatial_scale", "sampling_ratio", "aligned")
        return ", ".join(f"{name}={getattr(self, name)}" for name in names)
