"""`normal_kl`."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from triton_ops._runtime.backend import PYTORCH, choose_path, uses_kernels
from triton_ops.autograd._common import losses
from triton_ops.autograd._common.arguments import distinct
from triton_ops.autograd._common.function import KernelFunction, replay_if_recorded
from triton_ops.autograd._common.public import public
from triton_ops.kernels.distance_losses.ops import (
    normal_kl_gradient_passes,
    normal_kl_gradients,
    normal_kl_passes,
    normal_kl_value,
)

__all__ = ["NormalKl", "normal_kl"]


def _checked_dtype(mean: Tensor, scale: Tensor) -> torch.dtype:
    device = losses.check_operands("normal_kl", {"mean": mean, "scale": scale})
    # As in PyTorch's arithmetic, a 0-d tensor does not widen a float that has axes.
    with_axes = [t.dtype for t in (mean, scale) if t.dim() and t.is_floating_point()]
    return losses.loss_dtype(with_axes or [mean.dtype, scale.dtype], device)


class NormalKl(KernelFunction):
    """`NormalKl.apply(mean, scale)`; see `triton_ops.normal_kl`."""

    @staticmethod
    def forward(ctx: Any, mean: Tensor, scale: Tensor) -> Tensor:
        dtype = _checked_dtype(mean, scale)
        ctx.path = int(uses_kernels(mean.device))
        ctx.save_for_backward(mean, scale)
        return normal_kl_value(mean, scale, dtype, ctx.path)

    @staticmethod
    def backward(ctx: Any, g: Tensor) -> tuple[Tensor | None, ...]:
        inputs = (*ctx.saved_tensors, g)
        return losses.loss_gradients(
            ctx, (0, 1), normal_kl_gradients, normal_kl_gradient_passes, *inputs
        )


@public()
def normal_kl(mean: Tensor, scale: Tensor) -> Tensor:
    """KL(N(μ, diag s²) ‖ N(0, I)) = ½ Σ (μ² + s² − 1 − ln s²), summed over the last axis.

    `mean` and `scale` broadcast. `scale` is the standard deviation, not its logarithm.
    """
    if (out := replay_if_recorded(NormalKl, mean, scale)) is not None:
        return out
    if choose_path("normal_kl", mean, dtypes=None) == PYTORCH:
        return normal_kl_passes(mean, scale, _checked_dtype(mean, scale), PYTORCH)
    return NormalKl.apply(*distinct(mean, scale))
