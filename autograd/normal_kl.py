"""`normal_kl`."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from triton_ops._runtime.backend import (
    PYTORCH,
    choose_path,
    uses_kernels,
)
from triton_ops._runtime.dtypes import compute_dtype
from triton_ops._runtime.layout import broadcast_shape
from triton_ops.autograd import loss_support as support
from triton_ops.autograd.function import KernelFunction
from triton_ops.autograd.support import distinct
from triton_ops.formulas import normal_kl as formulas
from triton_ops.kernels.pointwise import Result, as_operator, evaluate, gradients_to


def _value(mean: Tensor, scale: Tensor, dtype: torch.dtype, path: int) -> Tensor:
    shape = broadcast_shape("normal_kl", {"mean": mean.shape, "scale": scale.shape})
    result = Result(formulas.term, (*shape[:-1], 1), dtype)
    (sums,) = evaluate([result], (mean, scale), compute_dtype(dtype), (), path)
    # A Function's output cannot be written to if it is a view.
    return sums.squeeze(-1) if path == PYTORCH else sums.squeeze(-1).detach()


def _gradients(
    mean: Tensor, scale: Tensor, g: Tensor, wanted: list[bool], path: int
) -> list[Tensor]:
    results = gradients_to((mean, scale), (formulas.term_dmean, formulas.term_dscale), wanted)
    return evaluate(results, (mean, scale, g.unsqueeze(-1)), compute_dtype(g.dtype), (), path)


_value_operator = as_operator("normal_kl", _value)
_gradients_operator = as_operator("normal_kl_backward", _gradients)


def _checked_dtype(mean: Tensor, scale: Tensor) -> torch.dtype:
    device = support.check_operands("normal_kl", {"mean": mean, "scale": scale})
    # As in PyTorch's arithmetic, a 0-d tensor does not widen a float that has axes.
    with_axes = [t.dtype for t in (mean, scale) if t.dim() and t.is_floating_point()]
    return support.loss_dtype(with_axes or [mean.dtype, scale.dtype], device)


class NormalKl(KernelFunction):
    """`NormalKl.apply(mean, scale)`; see `triton_ops.normal_kl`."""

    @staticmethod
    def forward(ctx: Any, mean: Tensor, scale: Tensor) -> Tensor:
        dtype = _checked_dtype(mean, scale)
        ctx.path = int(uses_kernels(mean.device))
        ctx.save_for_backward(mean, scale)
        return _value_operator(mean, scale, dtype, ctx.path)

    @staticmethod
    def backward(ctx: Any, g: Tensor) -> tuple[Tensor | None, ...]:
        inputs = (*ctx.saved_tensors, g)
        return support.wanted_gradients(ctx, (0, 1), _gradients_operator, _gradients, *inputs)


def normal_kl(mean: Tensor, scale: Tensor) -> Tensor:
    """KL(N(μ, diag s²) ‖ N(0, I)) = ½ Σ (μ² + s² − 1 − ln s²), summed over the last axis.

    `mean` and `scale` broadcast. `scale` is the standard deviation, not its logarithm.
    """
    if choose_path("normal_kl", mean, dtypes=None) == PYTORCH:
        return _value(mean, scale, _checked_dtype(mean, scale), PYTORCH)
    return NormalKl.apply(*distinct(mean, scale))
