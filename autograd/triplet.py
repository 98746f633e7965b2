"""`triplet_margin_loss`."""

from __future__ import annotations

import math
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from triton_ops._runtime.backend import KERNELS, choose_path, uses_kernels
from triton_ops._runtime.dtypes import compute_dtype
from triton_ops._runtime.traced_float import as_float
from triton_ops.autograd._common import losses
from triton_ops.autograd._common.arguments import distinct
from triton_ops.autograd._common.function import KernelFunction, replay_if_recorded
from triton_ops.autograd._common.public import public
from triton_ops.formulas import triplet
from triton_ops.kernels.distance_losses.ops import (
    triplet_gradient_passes,
    triplet_gradients,
    triplet_value,
)

__all__ = ["TripletMarginLoss", "triplet_margin_loss"]

_NAME = "triplet_margin_loss"


def _checked_options(three: tuple[Tensor, ...], *options: Any) -> tuple[Any, ...]:
    """Check the arguments, and give those of `triplet_passes` from `margin` to `dtype`."""
    anchor, positive, negative = three
    margin, p, eps, swap, reduction, squared = options
    named = {"anchor": anchor, "positive": positive, "negative": negative}
    device = losses.check_operands(_NAME, named)
    losses.check_reduction(_NAME, reduction)
    if not margin > 0:
        raise ValueError(f"{_NAME}: margin must be greater than 0, got {margin}")
    if not anchor.dim() == positive.dim() == negative.dim():
        raise RuntimeError(
            f"{_NAME}: anchor, positive and negative must have the same number of dimensions, "
            f"but got {anchor.dim()}, {positive.dim()} and {negative.dim()}"
        )
    if squared and p != 2:
        raise ValueError(f"{_NAME}: squared=True needs p = 2, but got {p}")
    kind = "squared" if squared else "euclidean" if p == 2 else "taxicab" if p == 1 else "any power"
    dtype = losses.loss_dtype([t.dtype for t in named.values()], device)
    numbers = (as_float(margin), as_float(p), 0.0 if squared else as_float(eps))
    return (*numbers, triplet.NORMS.index(kind), bool(swap), reduction, dtype)


def _lacks_kernel(anchor: Tensor, positive: Tensor, negative: Tensor, p: float, swap: bool) -> str:
    """The feature that the formulas do not cover, if there is one."""
    if not 0 < p < math.inf:
        return f"with p = {p}"
    # The formulas sum every pair over the same width.
    narrow = [t.dim() > 0 and t.shape[-1] == 1 for t in (anchor, positive, negative)]
    if sum(narrow) == 2 and (swap or narrow[0]):
        return "with one pair of width 1 beside a wider one"
    return ""


class TripletMarginLoss(KernelFunction):
    """`TripletMarginLoss.apply(anchor, positive, negative, margin=1.0, p=2, eps=1e-6, ...)`.

    Then come `swap`, `reduction` and `squared`; see `triton_ops.triplet_margin_loss`.
    """

    @staticmethod
    def forward(
        ctx: Any,
        anchor: Tensor,
        positive: Tensor,
        negative: Tensor,
        margin: float = 1.0,
        p: float = 2,
        eps: float = 1e-6,
        swap: bool = False,
        reduction: str = "mean",
        squared: bool = False,
    ) -> Tensor:
        three = (anchor, positive, negative)
        options = _checked_options(three, margin, p, eps, swap, reduction, squared)
        if feature := _lacks_kernel(*three, p, swap):
            raise NotImplementedError(
                f"{_NAME} {feature} has no Triton kernel; call triton_ops.{_NAME}"
            )
        ctx.options, ctx.path = options[:-1], int(uses_kernels(anchor.device))
        loss, *sums = triplet_value(*three, *options, ctx.path)  # type: ignore[call-arg]
        ctx.save_for_backward(*three, *[*sums, None][:3])
        return loss

    @staticmethod
    def backward(ctx: Any, g: Tensor) -> tuple[Tensor | None, ...]:
        inputs = (*ctx.saved_tensors, *ctx.options, g)
        return losses.loss_gradients(
            ctx, (0, 1, 2), triplet_gradients, triplet_gradient_passes, *inputs
        )


def _plain(three: tuple[Tensor, ...], *options: Any) -> Tensor:
    margin, p, eps, norm, swap, reduction, dtype = options
    anchor, positive, negative = (t.to(compute_dtype(dtype)) for t in three)
    if triplet.NORMS[norm] != "squared":
        loss = F.triplet_margin_loss(
            anchor, positive, negative, margin, p, eps, swap, reduction=reduction
        )
    else:
        loss = F.triplet_margin_with_distance_loss(
            anchor, positive, negative, distance_function=lambda x, y: (x - y).square().sum(-1),
            margin=margin, swap=swap, reduction=reduction,
        )  # fmt: skip
    return loss.to(dtype)


@public()
def triplet_margin_loss(
    anchor: Tensor,
    positive: Tensor,
    negative: Tensor,
    margin: float = 1.0,
    p: float = 2,
    eps: float = 1e-6,
    swap: bool = False,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    *,
    squared: bool = False,
) -> Tensor:
    """max(0, margin + ‖a − p + ε‖ − ‖a − n + ε‖) over the last axis, as in PyTorch.

    With `squared` it is max(0, margin + ‖a − p‖² − ‖a − n‖²), and `eps` is not used.
    """
    three = (anchor, positive, negative)
    reduction = losses.chosen_reduction(size_average, reduce, reduction)
    options = (margin, p, eps, swap, reduction, squared)
    if (out := replay_if_recorded(TripletMarginLoss, *three, *options)) is not None:
        return out
    if isinstance(anchor, Tensor) and isinstance(positive, Tensor) and isinstance(negative, Tensor):
        lacking = _lacks_kernel(*three, p, swap)
        if choose_path(_NAME, anchor, dtypes=None, lacking=lacking) != KERNELS:
            return _plain(three, *_checked_options(three, *options))
    return TripletMarginLoss.apply(*distinct(*three), *options)
