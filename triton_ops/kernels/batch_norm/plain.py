"""Both passes of one batch norm in PyTorch's own operators."""

from __future__ import annotations

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from triton_ops._runtime.dtypes import compute_dtype
from triton_ops.formulas import batch_norm as formulas
from triton_ops.formulas.on_torch import on_torch


class Norm(NamedTuple):
    """`training` asks for batch statistics. `batches` counts the running ones' updates."""

    weight: Tensor | None = None
    bias: Tensor | None = None
    running_mean: Tensor | None = None
    running_var: Tensor | None = None
    batches: Tensor | None = None
    training: bool = False
    momentum: float | None = None
    eps: float = 0.0


def plain_forward(x: Tensor, norm: Norm, dtype: torch.dtype) -> Tensor:
    """`F.batch_norm`, in `dtype`, which is no narrower than x."""
    momentum = norm.momentum
    if norm.batches is not None:
        norm.batches.add_(1)
        if momentum is None:
            momentum = 1 / float(norm.batches)
    # PyTorch keeps the batch statistics in the parameters' dtype, so widen 16-bit parameters.
    compute = compute_dtype(dtype)
    # Its backward pass on a CPU also ignores these tensors' strides.
    weight, bias, mean, variance = [
        t if t is None else t.to(compute).contiguous() for t in norm[:4]
    ]
    if not norm.training and mean is not None and variance is not None and torch.is_grad_enabled():
        # A training call before the backward pass would move them, with no error.
        mean, variance = mean.clone(), variance.clone()
    if weight is None and compute != dtype:
        weight = x.new_ones(x.shape[1:2], dtype=compute)
    out = F.batch_norm(
        x.to(dtype), mean, variance, weight, bias, norm.training, momentum or 0.0, norm.eps
    )
    for running, moved in ((norm.running_mean, mean), (norm.running_var, variance)):
        if norm.training and running is not None and moved is not None and moved is not running:
            running.copy_(moved)
    return out


class Composed:
    """A batch norm and its gradients from differentiable operators, for the higher derivatives."""

    def __init__(
        self,
        x: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        table: Tensor,
        training: bool,
        eps: float,
    ) -> None:
        self._axes, self._training = [0, *range(2, x.dim())], training
        x, along = x.to(table.dtype), (-1, *[1] * (x.dim() - 2))
        if training:
            variance, mean = torch.var_mean(x, self._axes, correction=0, keepdim=True)
            self._rho = on_torch(formulas.inverse_deviation)(variance, eps)
        else:
            mean, self._rho = table[0].reshape(along), table[1].reshape(along)
        self._centred = x - mean
        self._scale = self._rho if weight is None else self._rho * weight.reshape(along)
        self._bias = 0.0 if bias is None else bias.reshape(along)

    def value(self) -> Tensor:
        return on_torch(formulas.normalised)(self._centred, self._scale, self._bias)

    def gradients(self, d: Tensor) -> list[Tensor]:
        """To x, the weight and the bias."""
        sum_d = d.sum(self._axes, keepdim=True)
        sum_d_centred = (d * self._centred).sum(self._axes, keepdim=True)
        if self._training:
            count = d.numel() // d.shape[1]
            fit = on_torch(formulas.corrections)(sum_d, sum_d_centred, self._rho, count)
            dx = on_torch(formulas.input_gradient)(d, self._centred, self._scale, *fit)
        else:
            dx = d * self._scale
        return [dx, (sum_d_centred * self._rho).reshape(-1), sum_d.reshape(-1)]
