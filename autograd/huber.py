"""`huber_loss` and `smooth_l1_loss`."""

from __future__ import annotations

import warnings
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
from triton_ops._runtime.checks import check_dtype
from triton_ops._runtime.dtypes import short_name
from triton_ops._runtime.layout import broadcast_shape
from triton_ops._runtime.traced_float import as_float
from triton_ops.autograd._common import losses as support
from triton_ops.autograd._common.arguments import distinct
from triton_ops.autograd._common.function import KernelFunction
from triton_ops.kernels.distance_losses.ops import (
    huber_gradient_passes,
    huber_gradients,
    huber_name,
    huber_passes,
    huber_shape,
    huber_value,
)


def _checked_dtype(
    x: Tensor, target: Tensor, weight: Any, mask: Any, width: float, smooth: bool, reduction: str
) -> torch.dtype:
    """Check the arguments, and give the result's dtype."""
    name = huber_name(smooth)
    given = {"input": x, "target": target, "weight": weight, "mask": mask}
    optional = ("weight", "mask")
    device = support.check_operands(
        name, {key: t for key, t in given.items() if t is not None or key not in optional}
    )
    support.check_reduction(name, reduction)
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
    return support.loss_dtype([dtype] if weight is None else [dtype, weight.dtype], device)


def _forward(ctx: Any, x: Tensor, target: Tensor, weight: Any, mask: Any, *options: Any) -> Tensor:
    dtype = _checked_dtype(x, target, weight, mask, *options)
    ctx.options, ctx.path = options, int(uses_kernels(x.device))
    loss, *count = huber_value(x, target, weight, mask, *options, dtype, ctx.path)  # type: ignore[call-arg]
    ctx.save_for_backward(x, target, weight, mask, count[0] if count else None)
    return loss


def _backward(ctx: Any, g: Tensor) -> tuple[Tensor | None, ...]:
    # Smooth L1 has no weight. Its mask is in that place, and never wants a gradient.
    inputs, places = (*ctx.saved_tensors, *ctx.options, g), (0, 1, 4)
    return support.wanted_gradients(ctx, places, huber_gradients, huber_gradient_passes, *inputs)


class HuberLoss(KernelFunction):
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

    @staticmethod
    def backward(ctx: Any, g: Tensor) -> tuple[Tensor | None, ...]:
        return _backward(ctx, g)


class SmoothL1Loss(KernelFunction):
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

    @staticmethod
    def backward(ctx: Any, g: Tensor) -> tuple[Tensor | None, ...]:
        return _backward(ctx, g)


def _warn_of_broadcast(input: object, target: object) -> None:
    if torch.compiler.is_compiling():
        return
    if isinstance(input, Tensor) and isinstance(target, Tensor) and input.shape != target.shape:
        warnings.warn(
            f"Using a target size ({target.shape}) that is different to the input size "
            f"({input.shape}). The two are broadcast, which is seldom what is meant.",
            stacklevel=3,
        )


def _composed(*arguments: Any) -> Tensor:
    return huber_passes(*arguments, _checked_dtype(*arguments), PYTORCH)[0]  # type: ignore[call-arg]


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
    arguments = (input, target, weight, mask, float(delta), False, reduction)
    path = choose_path("huber_loss", input, dtypes=None)
    if (
        path != KERNELS
        and mask is None
        and weight is None
        and support.pytorch_is_as_good(input, target)
    ):
        _checked_dtype(*arguments)
        return F.huber_loss(input, target, reduction, delta)
    _warn_of_broadcast(input, target)
    if path == PYTORCH:
        return _composed(*arguments)
    return HuberLoss.apply(*distinct(input, target, reduction, delta, weight, mask))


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
    reduction = support.chosen_reduction(size_average, reduce, reduction)
    arguments = (input, target, None, mask, float(beta), True, reduction)
    path = choose_path("smooth_l1_loss", input, dtypes=None)
    if path != KERNELS and mask is None and support.pytorch_is_as_good(input, target):
        _checked_dtype(*arguments)
        return F.smooth_l1_loss(input, target, reduction=reduction, beta=beta)
    _warn_of_broadcast(input, target)
    if path == PYTORCH:
        return _composed(*arguments)
    return SmoothL1Loss.apply(*distinct(input, target, reduction, beta, mask))
