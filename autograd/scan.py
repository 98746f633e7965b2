"""`cumsum`."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from triton_ops._runtime.backend import KERNELS, choose_path
from triton_ops._runtime.checks import check_tensor
from triton_ops.autograd.arguments import checked_dim
from triton_ops.autograd.function import KernelFunction
from triton_ops.autograd.rowwise import chosen_dtype, readable_as, widened
from triton_ops.autograd.support import cast, gradients_on, into, padded
from triton_ops.kernels.reductions import scan


def _cumsum_arguments(x: Any, dim: int, dtype: Any) -> tuple[int, torch.dtype]:
    axis = checked_dim("cumsum", dim, check_tensor("cumsum", "input", x).dim())
    if dtype is None and not (x.is_floating_point() or x.is_complex()):
        dtype = torch.int64
    return axis, chosen_dtype("cumsum", x, dtype, autocasts=True)


def _plain_cumsum(x: Tensor, dim: int, dtype: torch.dtype) -> Tensor:
    # On a CPU, PyTorch already sums 16-bit floats in float32.
    x = x.to(dtype)
    return torch.cumsum(x, dim, dtype=dtype) if x.is_cpu else cast(widened(x).cumsum(dim), dtype)


class Cumsum(KernelFunction):
    """`Cumsum.apply(input, dim, dtype=None)`; see `triton_ops.cumsum`."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, dim: int, dtype: Any = None) -> Tensor:
        dim, dtype = _cumsum_arguments(x, dim, dtype)
        ctx.dim, ctx.dtype, ctx.kernels = (
            dim,
            x.dtype,
            choose_path("cumsum", x, dtype=dtype) == KERNELS,
        )
        if ctx.kernels:
            return scan(readable_as(x, dtype), dim, False, dtype)
        return _plain_cumsum(x, dim, dtype)

    @staticmethod
    def backward(ctx: Any, g: Tensor) -> tuple[Tensor | None, ...]:
        dim, dtype = ctx.dim, ctx.dtype

        def composed(g: Tensor) -> list[Tensor]:
            return [widened(g).flip(dim).cumsum(dim).flip(dim).to(dtype)]

        return padded(
            ctx, *gradients_on(ctx.kernels, lambda g: [scan(g, dim, True, dtype)], composed, g)
        )


def cumsum(
    input: Tensor, dim: int, *, dtype: torch.dtype | None = None, out: Tensor | None = None
) -> Tensor:
    """The running sums along `dim`, as `torch.cumsum`, added in at least float32."""
    dtype = out.dtype if dtype is None and out is not None else dtype
    dim, dtype = _cumsum_arguments(input, dim, dtype)
    run = Cumsum.apply if choose_path("cumsum", input, dtype=dtype) == KERNELS else _plain_cumsum
    return into("cumsum", out, run(input, dim, dtype))
