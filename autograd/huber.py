"""`huber_loss` and `smooth_l1_loss`."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from triton_ops._runtime.backend import KERNELS, PYTORCH, choose_path, uses_kernels
from triton_ops._runtime.checks import check_dtype, warn
from triton_ops._runtime.dtypes import short_name
from triton_ops._runtime.layout import broadcast_shape
from triton_ops._runtime.traced_float import as_float
from triton_ops.autograd._common import losses
from triton_ops.autograd._common.arguments import distinct
from triton_ops.autograd._common.function import KernelFunction, replay_if_recorded
from triton_ops.autograd._common.public import public
from triton_ops.kernels.distance_losses.ops import (
    huber_gradient_passes,
    huber_gradients,
    huber_name,
    huber_passes,
    huber_shape,
    huber_value,
)

__all__ = ["HuberLoss", "SmoothL1Loss", "huber_loss", "smooth_l1_loss"]


def _checked_dtype(
    x: Tensor, target: Tensor, weight: Any, mask: Any, width: float, smooth: bool, reduction: str
) -> torch.dtype:
    """Check the arguments, and give the result's dtype."""
    name = huber_name(smooth)
    given = {"input": x, "target": target, "weight": weight, "mask": mask}
    device = losses.check_operands(name, given, optional=("weight", "mask"))
    losses.check_reduction(name, reduction)
    if smooth and not width >= 0:
        raise RuntimeError(f"{name} does not support negative values for beta, but got {width}")
    if not smooth and not width > 0:
        raise RuntimeError(
            f"{name} does not support non-positive values for delta, but got {width}"
        )
    shape = huber_shape(x, target, smooth)
    if weight is not None and weight.shape != x.shape:
        raise ValueError(
            f"{name}: weight must have the shape of input, {tuple(x.shape)}, "
            f"but got {tuple(weight.shape)}"
        )
    if mask is not None:
        if mask.dtype != torch.bool:
            raise RuntimeError(
                f"{name}: mask must have dtype bool, but got {short_name(mask.dtype)}"
            )
        if broadcast_shape(name, {"the loss": shape, "mask": mask.shape}) != shape:
            raise RuntimeError(
                f"{name}: mask must broadcast to the loss's shape {shape}, "
                f"but has shape {tuple(mask.shape)}"
            )
    # PyTorch's Huber loss has the dtype of its input, whatever the target's.
    dtype = torch.promote_types(x.dtype, target.dtype) if smooth else x.dtype
    check_dtype(name, "input", dtype)
    return losses.loss_dtype([dtype] if weight is None else [dtype, weight.dtype], device)


def _forward(ctx: Any, x: Tensor, target: Tensor, weight: Any, mask: Any, *options: Any) -> Tensor:
    dtype = _checked_dtype(x, target, weight, mask, *options)
    ctx.options, ctx.path = options, int(uses_kernels(x.device))
    loss, *count = huber_value(x, target, weight, mask, *options, dtype, ctx.path)  # type: ignore[call-arg]
    ctx.save_for_backward(x, target, weight, mask, count[0] if count else None)
    return loss


class _HuberFamily(KernelFunction):
    @staticmethod
    def backward(ctx: Any, g: Tensor) -> tuple[Tensor | None, ...]:
        # Smooth L1 has no weight. Its mask is in that place, and never wants a gradient.
        inputs, places = (*ctx.saved_tensors, *ctx.options, g), (0, 1, 4)
        return losses.loss_gradients(ctx, places, huber_gradients, huber_gradient_passes, *inputs)


class HuberLoss(_HuberFamily):
    """`HuberLoss.apply(input, target, reduction="mean", delta=1.0, weight=None, mask=None)`."""

    @staticmethod
    def forward(
        ctx: Any,
        input: Tensor,
        target: Tensor,
        reduction: str = "mean",
        delta: float = 1.0,
        weight: Tensor | None = None,
        mask: Tensor | None = None,
    ) -> Tensor:
        return _forward(ctx, input, target, weight, mask, as_float(delta), False, reduction)


class SmoothL1Loss(_HuberFamily):
    """`SmoothL1Loss.apply(input, target, reduction="mean", beta=1.0, mask=None)`."""

    @staticmethod
    def forward(
        ctx: Any,
        input: Tensor,
        target: Tensor,
        reduction: str = "mean",
        beta: float = 1.0,
        mask: Tensor | None = None,
    ) -> Tensor:
        return _forward(ctx, input, target, None, mask, as_float(beta), True, reduction)


def _loss(
    x: Tensor, target: Tensor, weight: Any, mask: Any, width: float, smooth: bool, reduction: str
) -> Tensor:
    """Either loss, on whichever path suits. `width` is δ, or β if `smooth`."""
    function, extras = (SmoothL1Loss, (mask,)) if smooth else (HuberLoss, (weight, mask))
    given = (x, target, reduction, width, *extras)
    tensors = isinstance(x, Tensor) and isinstance(target, Tensor)
    warns = tensors and not torch.compiler.is_compiling() and x.shape != target.shape
    if not warns and (out := replay_if_recorded(function, *given)) is not None:
        return out
    arguments = (x, target, weight, mask, float(width), smooth, reduction)
    path = choose_path(huber_name(smooth), x, dtypes=None)
    # PyTorch's own loss is as accurate where it has no 16-bit sum and no mixture of dtypes.
    native = path != KERNELS and tensors and mask is None and weight is None
    if native and x.dtype == target.dtype and x.dtype in (torch.float32, torch.float64):
        _checked_dtype(*arguments)
        if smooth:
            return F.smooth_l1_loss(x, target, reduction=reduction, beta=width)
        return F.huber_loss(x, target, reduction, width)
    if warns:
        warn(
            f"Using a target size ({target.shape}) that is different to the input size "
            f"({x.shape}). The two are broadcast, which is seldom what is meant."
        )
    if path == PYTORCH:
        return huber_passes(*arguments, _checked_dtype(*arguments), PYTORCH)[0]
    return function.apply(*distinct(*given))


@public()
def huber_loss(
    input: Tensor,
    target: Tensor,
    reduction: str = "mean",
    delta: float = 1.0,
    weight: Tensor | None = None,
    *,
    mask: Tensor | None = None,
) -> Tensor:
    """½e² where |e| < δ and δ(|e| − ½δ) elsewhere, for e = input − target, as in PyTorch.

    `mask` is a bool tensor that broadcasts to the loss. Where it is false, an element adds nothing,
    even if it is NaN, and the mean does not count it.
    """
    return _loss(input, target, weight, mask, delta, False, reduction)


@public()
def smooth_l1_loss(
    input: Tensor,
    target: Tensor,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    beta: float = 1.0,
    *,
    mask: Tensor | None = None,
) -> Tensor:
    """½e²/β where |e| < β and |e| − ½β elsewhere, for e = input − target, as in PyTorch.

    `mask` is as in `huber_loss`.
    """
    reduction = losses.chosen_reduction(size_average, reduce, reduction)
    return _loss(input, target, None, mask, beta, True, reduction)
