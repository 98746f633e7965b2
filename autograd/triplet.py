"""`triplet_margin_loss`."""

from __future__ import annotations

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from triton_ops._runtime.backend import (
    KERNELS,
    PYTORCH,
    choose_path,
    uses_kernels,
)
from triton_ops._runtime.dtypes import compute_dtype
from triton_ops._runtime.layout import broadcast_shape
from triton_ops._runtime.traced_float import as_float
from triton_ops.autograd import loss_support as support
from triton_ops.autograd.function import KernelFunction
from triton_ops.autograd.support import distinct
from triton_ops.formulas import triplet as formulas
from triton_ops.kernels.pointwise import Result, as_operator, evaluate, gradients_to

_NAME = "triplet_margin_loss"
_SUMMANDS = (formulas.near_summand, formulas.far_summand, formulas.cross_summand)
_FACTORS = (formulas.near_factor, formulas.far_factor, formulas.cross_factor)
_GRADIENTS = (formulas.loss_danchor, formulas.loss_dpositive, formulas.loss_dnegative)


def _sums(
    elements: tuple[Any, ...], norm: int, swap: bool, compute: torch.dtype, path: int
) -> list[Tensor]:
    """One number a row for each pair, from one read of the inputs."""
    anchor, positive, negative, *_ = elements
    shapes = {"anchor": anchor.shape, "positive": positive.shape, "negative": negative.shape}
    rows = (*broadcast_shape(_NAME, shapes)[:-1], 1)
    results = [Result(summand, rows, compute) for summand in _SUMMANDS[: 2 + swap]]
    return [sums.squeeze(-1) for sums in evaluate(results, elements, compute, (norm,), path)]


def _three(pairs: list[Tensor]) -> list[Any]:
    """Without `swap`, a number stands in for the third pair."""
    return [*pairs, 0.0][:3]


def _value(
    anchor: Tensor,
    positive: Tensor,
    negative: Tensor,
    margin: float,
    p: float,
    eps: float,
    norm: int,
    swap: bool,
    reduction: str,
    dtype: torch.dtype,
    path: int,
) -> list[Tensor]:
    """The loss, then the sums that the backward pass reads."""
    compute = compute_dtype(dtype)
    sums = _sums((anchor, positive, negative, eps, p), norm, swap, compute, path)
    count = sums[0].numel() if reduction == "mean" else 1
    result = Result(formulas.loss, sums[0].shape if reduction == "none" else (), dtype)
    (loss,) = evaluate([result], (*_three(sums), margin, p, count), compute, (norm, swap), path)
    return [loss + math.nan if count == 0 else loss, *sums]


def _gradients(
    anchor: Tensor,
    positive: Tensor,
    negative: Tensor,
    near: Tensor,
    far: Tensor,
    cross: Tensor | None,
    margin: float,
    p: float,
    eps: float,
    norm: int,
    swap: bool,
    reduction: str,
    g: Tensor,
    wanted: list[bool],
    path: int,
) -> list[Tensor]:
    elements, compute, options = (anchor, positive, negative, eps, p), near.dtype, (norm, swap)
    sums = [each for each in (near, far, cross) if each is not None]
    if path == PYTORCH:
        # The saved sums do not carry their derivatives.
        sums = _sums(elements, norm, swap, compute, path)
    count = near.numel() if reduction == "mean" else 1
    results = [Result(factor, near.shape, compute) for factor in _FACTORS[: len(sums)]]
    factors = evaluate(results, (*_three(sums), margin, p, count, g), compute, options, path)
    inputs: tuple[Any, ...] = (*elements, *_three([factor.unsqueeze(-1) for factor in factors]))
    return evaluate(gradients_to(elements[:3], _GRADIENTS, wanted), inputs, compute, options, path)


_value_operator = as_operator("triplet", _value)
_gradients_operator = as_operator("triplet_backward", _gradients)


def _checked_options(
    anchor: Tensor,
    positive: Tensor,
    negative: Tensor,
    margin: float,
    p: float,
    eps: float,
    swap: bool,
    reduction: str,
    squared: bool,
) -> tuple[Any, ...]:
    """Check the arguments, and give those of `_value` from `margin` to `dtype`."""
    named = {"anchor": anchor, "positive": positive, "negative": negative}
    device = support.check_operands(_NAME, named)
    support.check_reduction(_NAME, reduction)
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
    dtype = support.loss_dtype([t.dtype for t in named.values()], device)
    numbers = (as_float(margin), as_float(p), 0.0 if squared else as_float(eps))
    return (*numbers, formulas.NORMS.index(kind), bool(swap), reduction, dtype)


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
        triplet = (anchor, positive, negative)
        options = _checked_options(*triplet, margin, p, eps, swap, reduction, squared)
        if feature := _lacks_kernel(*triplet, p, swap):
            raise NotImplementedError(
                f"{_NAME} {feature} has no Triton kernel; call triton_ops.{_NAME}"
            )
        ctx.options, ctx.path = options[:-1], int(uses_kernels(anchor.device))
        loss, *sums = _value_operator(*triplet, *options, ctx.path)  # type: ignore[call-arg]
        ctx.save_for_backward(*triplet, *[*sums, None][:3])
        return loss

    @staticmethod
    def backward(ctx: Any, g: Tensor) -> tuple[Tensor | None, ...]:
        inputs = (*ctx.saved_tensors, *ctx.options, g)
        return support.wanted_gradients(ctx, (0, 1, 2), _gradients_operator, _gradients, *inputs)


def _by_pytorch(
    triplet: tuple[Tensor, ...], margin: float, p: float, eps: float, *options: Any
) -> Tensor:
    norm, swap, reduction, dtype = options
    anchor, positive, negative = (t.to(compute_dtype(dtype)) for t in triplet)
    if formulas.NORMS[norm] != "squared":
        loss = F.triplet_margin_loss(
            anchor, positive, negative, margin, p, eps, swap, reduction=reduction
        )
    else:
        loss = F.triplet_margin_with_distance_loss(
            anchor, positive, negative, distance_function=lambda x, y: (x - y).square().sum(-1),
            margin=margin, swap=swap, reduction=reduction,
        )  # fmt: skip
    return loss.to(dtype)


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
    triplet = (anchor, positive, negative)
    reduction = support.chosen_reduction(size_average, reduce, reduction)
    arguments = (*triplet, margin, p, eps, swap, reduction, squared)
    if isinstance(anchor, Tensor) and isinstance(positive, Tensor) and isinstance(negative, Tensor):
        lacking = _lacks_kernel(*triplet, p, swap)
        if choose_path(_NAME, anchor, dtypes=None, lacking=lacking) != KERNELS:
            return _by_pytorch(triplet, *_checked_options(*arguments))
    return TripletMarginLoss.apply(*distinct(*arguments))
