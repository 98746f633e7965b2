"""Losses on the distance between tensors."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from triton_ops.autograd.huber import huber_loss, smooth_l1_loss
from triton_ops.autograd.triplet import triplet_margin_loss

__all__ = ["HuberLoss", "SmoothL1Loss", "TripletMarginLoss"]


class HuberLoss(torch.nn.HuberLoss):
    """`torch.nn.HuberLoss`, on `triton_ops.huber_loss`. A call may give a `mask`."""

    def forward(self, input: Tensor, target: Tensor, *, mask: Tensor | None = None) -> Tensor:
        return huber_loss(input, target, self.reduction, self.delta, mask=mask)


class SmoothL1Loss(torch.nn.SmoothL1Loss):
    """`torch.nn.SmoothL1Loss`, on `triton_ops.smooth_l1_loss`. A call may give a `mask`."""

    def forward(self, input: Tensor, target: Tensor, *, mask: Tensor | None = None) -> Tensor:
        return smooth_l1_loss(input, target, reduction=self.reduction, beta=self.beta, mask=mask)


class TripletMarginLoss(torch.nn.TripletMarginLoss):
    """`torch.nn.TripletMarginLoss`, on `triton_ops.triplet_margin_loss`, with its `squared`."""

    def __init__(self, *args: Any, squared: bool = False, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.squared = squared

    def forward(self, anchor: Tensor, positive: Tensor, negative: Tensor) -> Tensor:
        options = (self.margin, self.p, self.eps, self.swap)
        return triplet_margin_loss(
            anchor, positive, negative, *options, reduction=self.reduction, squared=self.squared
        )
