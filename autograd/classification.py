"""`cross_entropy` and `nll_loss`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from triton_ops._runtime.backend import KERNELS, choose_path, transforming_eagerly
from triton_ops._runtime.dtypes import cast, compute_dtype, widened
from triton_ops._runtime.library import spread
from triton_ops.autograd._common.arguments import distinct
from triton_ops.autograd._common.class_loss_arguments import (
    Options,
    checked_options,
    refuse_weight_gradient,
)
from triton_ops.autograd._common.function import KernelFunction
from triton_ops.autograd._common.gradients import gradients_on, padded
from triton_ops.autograd._common.public import public
from triton_ops.formulas.classification import weighted
from triton_ops.formulas.on_torch import on_torch
from triton_ops.kernels.classification.ops import (
    class_axis,
    class_loss,
    cross_entropy_backward,
    nll_loss_backward,
)

__all__ = ["CrossEntropy", "NllLoss", "cross_entropy", "nll_loss"]

_weighted = on_torch(weighted)


def _along_classes(weight: Tensor | None, like: Tensor, rank: int) -> Tensor:
    if weight is None:
        return like.new_ones(())
    return weight.to(like.dtype).reshape(-1, *[1] * (rank - 1 - class_axis(rank)))


def _plain(x: Tensor, target: Tensor, weight: Tensor | None, options: Options) -> Tensor:
    """PyTorch's operators, in at least float32, and with no 0·∞."""
    kind, ignored, reduction, smoothing, dtype = options
    axis = class_axis(x.dim())
    x = x.to(compute_dtype(dtype))
    if x.dim() > 2:
        # PyTorch's backward pass refuses a channels-last input.
        x = x.contiguous()
    if weight is None and kind != "soft" and smoothing < 1:
        # No factor here can be 0, so PyTorch's own loss is ours.
        arguments = (x, target.long(), None, None, ignored, None, reduction)
        if kind == "likelihood":
            return cast(F.nll_loss(*arguments), dtype)
        return cast(F.cross_entropy(*arguments, smoothing), dtype)

    log_p = x if kind == "likelihood" else x.log_softmax(axis)
    weights, each = _along_classes(weight, x, x.dim()), smoothing / max(x.shape[axis], 1)
    if kind == "soft":
        q = weights * (target.to(x.dtype) * (1 - smoothing) + each)
        losses = -_weighted(q, log_p).sum(axis)
        shares = torch.ones_like(losses)
    else:
        target = target.long()
        losses = F.nll_loss(log_p, target, ignore_index=ignored, reduction="none")
        live = (target != ignored).reshape(losses.shape)
        shares = live.to(x.dtype)
        if weight is not None:
            shares = shares * weight.take(target.reshape(losses.shape) * live)
        losses = _weighted(shares * (1 - smoothing), losses)
        if kind == "smoothed":
            losses = losses - torch.where(live, each * _weighted(weights, log_p).sum(axis), 0)
    if reduction == "none":
        return cast(losses, dtype)
    return cast(losses.sum() / shares.sum() if reduction == "mean" else losses.sum(), dtype)


def _composed_gradients(
    g: Tensor,
    x: Any,
    target: Tensor,
    weight: Tensor | None,
    shape: Sequence[int],
    options: Options,
    wanted: Sequence[bool],
) -> list[Tensor]:
    """The gradients in g's arithmetic dtype: p·Σq − q to x, as in `formulas.classification`."""
    kind, ignored, reduction, smoothing, _ = options
    axis, g = class_axis(len(shape)), widened(g)
    g = g.unsqueeze(axis) if g.dim() else g
    weights, each = _along_classes(weight, g, len(shape)), smoothing / max(shape[axis], 1)
    if kind == "soft":
        g = g / (x.numel() // max(shape[axis], 1)) if reduction == "mean" else g
        t = target.to(g.dtype)
    else:
        target = target.long().reshape([1 if i == axis else n for i, n in enumerate(shape)])
        classes = torch.arange(shape[axis], device=g.device)
        live = target != ignored
        t = (live & (target == classes.view(-1, *[1] * (len(shape) - 1 - axis)))).to(g.dtype)
        if reduction == "mean":
            # With nothing live, a divisor of 0 would put 0/0 into the second derivative.
            g = g / torch.where(live.any(), (t * weights).sum(), 1)
        g = torch.where(live, g, 0)
    if kind == "likelihood":
        return [torch.where(t != 0, -g * weights, 0)]
    log_p, t = x.to(g.dtype).log_softmax(axis), t * (1 - smoothing) + each
    found = []
    if wanted[0]:
        q = weights * t
        found.append(g * (log_p.exp() * q.sum(axis, keepdim=True) - q))
    if wanted[1]:
        found.append(-_weighted(g * (1 - smoothing) * weights, log_p))
    if wanted[2]:
        found.append(-_weighted(g * t, log_p).sum_to_size(weights.shape).reshape(-1))
    return found


def _forward(ctx: Any, name: str, x: Tensor, target: Tensor, weight: Any, *rest: Any) -> Tensor:
    options = checked_options(name, x, target, weight, *rest)
    wanted = [*ctx.needs_input_grad, False][:3]
    ctx.kernels, ctx.options, ctx.wanted = choose_path(name, x) == KERNELS, options, wanted
    ctx.like = (list(x.shape), list(x.stride()), x.dtype)
    if ctx.kernels:
        loss, *state = class_loss(options.kind, x, target, weight, *options[1:], wanted)
    else:
        loss, state = _plain(x, target, weight, options), []
    ctx.save_for_backward(None if options.kind == "likelihood" else x, target, weight, *state)
    return loss


class _ClassLoss(KernelFunction):
    @staticmethod
    def backward(ctx: Any, g: Tensor) -> tuple[Tensor | None, ...]:
        options, wanted, (shape, strides, dtype) = ctx.options, ctx.wanted, ctx.like
        kind, ignored, reduction, smoothing, _ = options
        if wanted[2] and kind != "soft":
            refuse_weight_gradient("nll_loss" if kind == "likelihood" else "cross_entropy")

        def fused(g: Tensor, x: Any, target: Tensor, weight: Any, *rest: Tensor) -> list[Tensor]:
            divisors = int(reduction == "mean")
            incoming, state = [g, *rest[:divisors]], list(rest[divisors:])
            if kind == "likelihood":
                return [nll_loss_backward(incoming, target, weight, ignored, shape, strides, dtype)]
            return cross_entropy_backward(
                kind, incoming, x, target, weight, state, ignored, smoothing, wanted
            )

        def composed(g: Tensor, x: Any, target: Tensor, weight: Any, *_: Tensor) -> list[Tensor]:
            found = _composed_gradients(g, x, target, weight, shape, options, wanted)
            dtypes = (dtype, target.dtype, dtype if weight is None else weight.dtype)
            chosen = [each for each, want in zip(dtypes, wanted, strict=True) if want]
            return [t.to(each) for t, each in zip(found, chosen, strict=True)]

        inputs = (g, *ctx.saved_tensors)
        found = gradients_on(ctx.kernels, fused, composed, *inputs)
        return padded(ctx, *spread(found, wanted))


class CrossEntropy(_ClassLoss):
    """`apply` takes the arguments of `triton_ops.cross_entropy`, in order."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        target: Tensor,
        weight: Tensor | None = None,
        size_average: bool | None = None,
        ignore_index: int = -100,
        reduce: bool | None = None,
        reduction: str = "mean",
        label_smoothing: float = 0.0,
    ) -> Tensor:
        rest = (size_average, ignore_index, reduce, reduction, label_smoothing)
        return _forward(ctx, "cross_entropy", x, target, weight, *rest)


class NllLoss(_ClassLoss):
    """`apply` takes the arguments of `triton_ops.nll_loss`, in order."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        target: Tensor,
        weight: Tensor | None = None,
        size_average: bool | None = None,
        ignore_index: int = -100,
        reduce: bool | None = None,
        reduction: str = "mean",
    ) -> Tensor:
        rest = (size_average, ignore_index, reduce, reduction, 0.0)
        return _forward(ctx, "nll_loss", x, target, weight, *rest)


def _call(name: str, x: Tensor, target: Tensor, weight: Any, *rest: Any) -> Tensor:
    kernels = choose_path(name, x, dtypes=None) == KERNELS
    # Where `_plain` silences 0·∞, autograd would give a soft target 0 in place of ∞.
    learned = isinstance(target, Tensor) and target.requires_grad
    if not kernels and not (learned and not transforming_eagerly()):
        return _plain(x, target, weight, checked_options(name, x, target, weight, *rest))
    if isinstance(weight, Tensor) and weight.requires_grad:
        # Inside a Function grad mode is off, so only here can the check refuse this weight.
        checked_options(name, x, target, weight, *rest)
    if name == "nll_loss":
        return NllLoss.apply(x, target, weight, *rest[:-1])
    return CrossEntropy.apply(*distinct(x, target, weight), *rest)


@public(F.cross_entropy)
def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    """The cross entropy of logits against class indices or probabilities, as in PyTorch.

    The logits are read once in each direction, and neither copied nor overwritten.
    """
    rest = (size_average, ignore_index, reduce, reduction, label_smoothing)
    return _call("cross_entropy", input, target, weight, *rest)


@public(F.nll_loss)
def nll_loss(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    """The negative log likelihood of class indices under log-probabilities, as in PyTorch."""
    rest = (size_average, ignore_index, reduce, reduction, 0.0)
    return _call("nll_loss", input, target, weight, *rest)
