"""`softmax` and `log_softmax`."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from triton_ops._runtime.backend import KERNELS, choose_path
from triton_ops._runtime.checks import check_dtype, check_tensor, warn
from triton_ops._runtime.dtypes import readable_as, widened
from triton_ops.autograd._common.arguments import checked_dim, chosen_dtype, into
from triton_ops.autograd._common.function import KernelFunction, replay_if_recorded
from triton_ops.autograd._common.gradients import input_gradient, padded
from triton_ops.autograd._common.public import public
from triton_ops.kernels.softmax.ops import softmax_pass

__all__ = ["LogSoftmax", "Softmax", "log_softmax", "softmax"]


def _arguments(name: str, x: Any, dim: int | None, dtype: Any) -> tuple[int, torch.dtype]:
    rank = check_tensor(name, "input", x).dim()
    if dim is None:
        dim = 0 if rank in (0, 1, 3) else 1
        if not torch.compiler.is_compiling():
            warn(f"{name}: the implicit choice of dim is deprecated; pass dim={dim}")
    dtype = chosen_dtype(name, x, dtype, autocasts=True)
    check_dtype(name, "input", dtype)
    return checked_dim(name, dim, rank), dtype


def _plain(name: str, x: Tensor, dim: int, dtype: torch.dtype) -> Tensor:
    return (torch.log_softmax if name == "log_softmax" else torch.softmax)(x, dim, dtype)


def _forward(ctx: Any, name: str, x: Tensor, dim: int | None, dtype: Any) -> Tensor:
    dim, dtype = _arguments(name, x, dim, dtype)
    dims, log = [dim] if x.dim() else [], name == "log_softmax"
    ctx.kernels, ctx.call = choose_path(name, x, dtype=dtype) == KERNELS, (dims, log, x.dtype)
    if ctx.kernels:
        y = softmax_pass([readable_as(x, dtype)], dims, log, dtype)
    else:
        y = _plain(name, x, dim, dtype)
    ctx.save_for_backward(y)
    return y


class _SoftmaxFamily(KernelFunction):
    @staticmethod
    def backward(ctx: Any, g: Tensor) -> tuple[Tensor | None, ...]:
        dims, log, dtype = ctx.call

        def fused(g: Tensor, y: Tensor) -> Tensor:
            return softmax_pass([y, g], dims, log, dtype)

        def composed(g: Tensor, y: Tensor) -> Tensor:
            g, y = widened(g), widened(y)
            if log:
                return (g - y.exp() * g.sum(dims, keepdim=True)).to(dtype)
            return (y * (g - (y * g).sum(dims, keepdim=True))).to(dtype)

        return padded(ctx, input_gradient(ctx.kernels, fused, composed, g, *ctx.saved_tensors))


class Softmax(_SoftmaxFamily):
    """`Softmax.apply(input, dim=None, dtype=None)`; see `triton_ops.softmax`."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, dim: int | None = None, dtype: Any = None) -> Tensor:
        return _forward(ctx, "softmax", x, dim, dtype)


class LogSoftmax(_SoftmaxFamily):
    """`LogSoftmax.apply(input, dim=None, dtype=None)`; see `triton_ops.log_softmax`."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, dim: int | None = None, dtype: Any = None) -> Tensor:
        return _forward(ctx, "log_softmax", x, dim, dtype)


def _call(function: Any, name: str, x: Tensor, dim: int | None, dtype: Any) -> Tensor:
    if choose_path(name, x, dtypes=None) == KERNELS:
        return function.apply(x, dim, dtype)
    return _plain(name, x, *_arguments(name, x, dim, dtype))


@public(torch.softmax)
def softmax(
    input: Tensor,
    dim: int | None = None,
    dtype: torch.dtype | None = None,
    *,
    out: Tensor | None = None,
    _stacklevel: int = 3,
) -> Tensor:
    """exp(x) / Σ exp(x) along `dim`, as `torch.softmax`. A wider `dtype` costs no copy of x."""
    if (y := replay_if_recorded(Softmax, input, dim, dtype)) is None:
        y = _call(Softmax, "softmax", input, dim, dtype)
    return y if out is None else into("softmax", out, y)


@public(torch.log_softmax)
def log_softmax(
    input: Tensor,
    dim: int | None = None,
    dtype: torch.dtype | None = None,
    *,
    out: Tensor | None = None,
    _stacklevel: int = 3,
) -> Tensor:
    """x − ln Σ exp(x) along `dim`, as `torch.log_softmax`. The arguments are those of `softmax`."""
    if (y := replay_if_recorded(LogSoftmax, input, dim, dtype)) is None:
        y = _call(LogSoftmax, "log_softmax", input, dim, dtype)
    return y if out is None else into("log_softmax", out, y)
