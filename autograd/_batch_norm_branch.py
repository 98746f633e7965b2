"""One batch norm's arguments: their checks, and both passes in PyTorch's own operators."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from triton_ops._runtime.checks import check_dtype, check_tensor, check_writable, common_device
from triton_ops._runtime.dtypes import compute_dtype, short_name
from triton_ops.formulas import batch_norm as formulas
from triton_ops.formulas.on_torch import on_torch

_VECTORS = ("weight", "bias", "running_mean", "running_var")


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


def norm_of(module: Any) -> Norm:
    """What calling a `torch.nn` batch norm would do."""
    mean, variance, batches = module.running_mean, module.running_var, None
    training = module.training
    if training and module.track_running_stats:
        batches = module.num_batches_tracked
    elif training:
        mean = variance = None
    training = training or (mean is None and variance is None)
    momentum = 0.0 if module.momentum is None and batches is None else module.momentum
    return Norm(module.weight, module.bias, mean, variance, batches, training, momentum, module.eps)


def check_branch(operator: str, name: str, x: Tensor, norm: Norm) -> None:
    """`name` is the argument that x came as."""
    dtype, device = check_tensor(operator, name, x).dtype, x.device
    check_dtype(operator, name, dtype)
    if x.dim() < 2:
        if x.numel() == 0:
            return
        raise IndexError(
            f"{operator}: {name} must have shape (N, C, ...), but got {tuple(x.shape)}"
        )
    channels = x.shape[1]
    for label, t in zip(_VECTORS, norm[:4], strict=True):
        if t is None:
            continue
        if check_tensor(operator, label, t).shape != (channels,):
            raise RuntimeError(
                f"{operator}: {name} of shape {tuple(x.shape)} has {channels} channels, so {label} "
                f"should contain {channels} elements, but has shape {tuple(t.shape)}"
            )
        if t.dtype != dtype and t.dtype != compute_dtype(dtype):
            fitting = " or ".join(map(short_name, dict.fromkeys((dtype, compute_dtype(dtype)))))
            raise RuntimeError(
                f"{operator}: {label} must be {fitting} for {short_name(dtype)} {name}, "
                f"but is {short_name(t.dtype)}"
            )
        if t.device != device:
            common_device(operator, {name: device, label: t.device})
    _check_statistics(operator, norm)
    if norm.training and channels and x.numel() == channels:
        raise ValueError(
            f"{operator}: Expected more than 1 value per channel when training, "
            f"got {name} size {tuple(x.shape)}"
        )
    if norm.eps < 0 or (norm.training and norm.eps == 0):
        fitting = "positive during training" if norm.training else "non-negative"
        raise ValueError(f"{operator}: eps must be {fitting}, but got {norm.eps}")


def _check_statistics(operator: str, norm: Norm) -> None:
    mean, variance = norm.running_mean, norm.running_var
    if mean is None or variance is None:
        if not norm.training:
            raise RuntimeError(
                f"{operator}: running_mean and running_var must be defined in evaluation mode"
            )
        if mean is not variance:
            raise ValueError(f"{operator}: give both running_mean and running_var, or neither")
    elif norm.training and (mean.stride(0) == 0 or variance.stride(0) == 0):
        check_writable(operator, "running_mean", mean)
        check_writable(operator, "running_var", variance)


def check_constant_statistics(operator: str, *norms: Norm) -> None:
    if any(t is not None and t.requires_grad for norm in norms for t in norm[2:4]):
        raise RuntimeError(
            f"{operator} is not differentiable with respect to running_mean or running_var, "
            "but one of them requires grad"
        )


def plain_forward(x: Tensor, norm: Norm, dtype: torch.dtype) -> Tensor:
    """`F.batch_norm`, in `dtype`, which is no narrower than x."""
    momentum = norm.momentum
    if norm.batches is not None:
        norm.batches.add_(1)
        if momentum is None:
            momentum = 1 / float(norm.batches)
    # PyTorch keeps the batch statistics in the parameters' dtype, so widen 16-bit parameters.
    compute = compute_dtype(dtype)
    weight, bias, mean, variance = [None if t is None else t.to(compute) for t in norm[:4]]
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
