"""Huber, smooth L1, triplet and KL losses, each with its reduction."""

from __future__ import annotations

import functools

import torch
import torch.nn.functional as F
from torch import Tensor

import triton_ops
from triton_ops.perf.workloads.base.kinds import COUNTED, Budget, Maker, Operator


def _floor(*inputs: Tensor) -> float:
    """Each input is read in both directions, and each gradient is written."""
    return sum((2 + t.requires_grad) * t.nbytes for t in inputs)


def _regression(make: Maker) -> tuple[Tensor, Tensor]:
    return make.normal(*make.matrix()), make.normal(*make.matrix(), grad=False)


def _masked_regression(make: Maker) -> tuple[Tensor, ...]:
    shape = make.matrix()
    return make.normal(*shape), make.normal(*shape), make.indices(*shape, below=4) > 0


def _masked_smooth_l1(x: Tensor, target: Tensor, mask: Tensor) -> Tensor:
    return torch.where(mask, F.smooth_l1_loss(x, target, reduction="none"), 0).sum() / mask.sum()


def _features(make: Maker) -> tuple[int, int]:
    """A batch of embeddings, or of a variational autoencoder's codes."""
    return (make.size // 256, 256) if make.size >= COUNTED else make.matrix()


def _normal_kl(mean: Tensor, scale: Tensor) -> Tensor:
    return 0.5 * (mean.square() + scale.square() - 1 - scale.square().log()).sum(-1)


_row = functools.partial(Operator, floor=_floor, budget=Budget(launches=6, registers=64))

WORKLOADS = [
    _row(name="huber_loss", inputs=_regression, ours=triton_ops.huber_loss, eager=F.huber_loss),
    _row(
        name="smooth_l1_loss",
        inputs=_masked_regression,
        ours=lambda x, target, mask: triton_ops.smooth_l1_loss(x, target, mask=mask),
        eager=_masked_smooth_l1,
        # The mask of 16 bytes of a 16-bit input is only 8 bytes.
        budget=Budget(launches=6, registers=64, wide_share=0.7),
    ),
    _row(
        name="triplet_margin_loss",
        inputs=lambda make: [make.normal(*_features(make)) for _ in range(3)],
        ours=triton_ops.triplet_margin_loss,
        eager=F.triplet_margin_loss,
    ),
    _row(
        name="normal_kl",
        inputs=lambda make: (make.normal(*_features(make)), make.uniform(*_features(make))),
        ours=triton_ops.normal_kl,
        eager=_normal_kl,
    ),
]
