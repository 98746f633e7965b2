"""`mean`, `var`, `amax`, `amin` and `cumsum`."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from triton_ops._runtime.backend import KERNELS, choose_path, transforming_eagerly
from triton_ops._runtime.checks import check_dtype, check_tensor, warn
from triton_ops._runtime.dtypes import cast, readable_as, widened
from triton_ops._runtime.traced_float import as_float
from triton_ops.autograd._common.arguments import checked_axes, checked_dim, chosen_dtype, into
from triton_ops.autograd._common.function import KernelFunction
from triton_ops.autograd._common.gradients import gradients_on, input_gradient, padded
from triton_ops.autograd._common.public import public
from triton_ops.kernels.engines.rows import reduced_shape
from triton_ops.kernels.reductions.ops import reduce, reduce_backward, scan

__all__ = ["Amax", "Amin", "Cumsum", "Mean", "Var", "amax", "amin", "cumsum", "mean", "var"]

Dims = int | Sequence[int] | None


def _check_inexact(name: str, dtype: torch.dtype) -> None:
    if not dtype.is_complex:
        check_dtype(name, "input", dtype)


def _length(shape: Sequence[int], dims: Sequence[int]) -> int:
    return math.prod([shape[dim] for dim in dims])


def _plain(
    name: str, x: Tensor, dims: list[int], keepdim: bool, dtype: torch.dtype, option: float
) -> Tensor:
    """`option` is the correction of `var`, or 1 if an extreme splits g among its ties."""
    if name == "mean":
        return torch.mean(x.to(dtype), dims, keepdim)
    if name == "var":
        found = torch.var(widened(x), dims, correction=option, keepdim=keepdim)
        return found if x.is_complex() else cast(found, dtype)
    return (torch.amax if name == "amax" else torch.amin)(x, dims, keepdim)


def _composed_gradient(
    name: str, g: Tensor, x: Any, dims: list[int], option: float, shape: Sequence[int]
) -> Tensor:
    g = widened(g).reshape(reduced_shape(shape, dims, True))
    if name == "mean":
        return (g / _length(shape, dims)).expand(shape)
    if name == "var":
        freedom = _length(shape, dims) - option
        deviation = widened(x) - widened(x).mean(dims, keepdim=True)
        return 2 * g * deviation / freedom if freedom > 0 else g * deviation.abs() * math.inf
    extreme = _plain(name, x, dims, True, x.dtype, option)
    tied = x == extreme
    share = g / tied.sum(dims, keepdim=True) if option else g
    return torch.where(extreme != extreme, math.nan, torch.where(tied, share, 0))


class _Reduction(KernelFunction):
    @staticmethod
    def backward(ctx: Any, g: Tensor) -> tuple[Tensor | None, ...]:
        name, dims, option, shape, strides, dtype = ctx.call

        def fused(g: Tensor, *saved: Tensor) -> list[Tensor]:
            return [reduce_backward(name, g, list(saved), dims, option, shape, strides, dtype)]

        def composed(g: Tensor, x: Tensor | None = None, *_: Tensor) -> list[Tensor]:
            return [_composed_gradient(name, g, x, dims, option, shape).to(dtype)]

        return padded(ctx, *gradients_on(ctx.kernels, fused, composed, g, *ctx.saved_tensors))


def _forward(ctx: Any, *arguments: Any) -> Tensor:
    """Takes the arguments of `_plain`."""
    name, x, dims, keepdim, dtype, option = arguments
    ctx.kernels = choose_path(name, x, dtype=dtype) == KERNELS
    ctx.call = (name, dims, option, list(x.shape), list(x.stride()), x.dtype)
    if ctx.kernels:
        source, tracked = readable_as(x, dtype), ctx.needs_input_grad[0]
        out, *state = reduce(name, source, dims, keepdim, dtype, option, tracked)
    else:
        out, state = _plain(*arguments), []
    ctx.save_for_backward(*([] if name == "mean" else [x, *state]))
    return out


def _mean_dtype(x: Any, dtype: Any) -> torch.dtype:
    dtype = chosen_dtype("mean", check_tensor("mean", "input", x), dtype)
    _check_inexact("mean", dtype)
    return dtype


def _mean_arguments(x: Any, dim: Dims, keepdim: bool, dtype: Any) -> tuple[Any, ...]:
    dtype = _mean_dtype(x, dtype)
    return "mean", x, checked_axes("mean", dim, x.dim()), bool(keepdim), dtype, 0.0


class Mean(_Reduction):
    """`Mean.apply(input, dim=None, keepdim=False, dtype=None)`; see `triton_ops.mean`."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, dim: Dims = None, keepdim: bool = False, dtype: Any = None
    ) -> Tensor:
        return _forward(ctx, *_mean_arguments(x, dim, keepdim, dtype))


@public(torch.mean)
def mean(
    input: Tensor,
    dim: Dims = None,
    keepdim: bool = False,
    *,
    dtype: torch.dtype | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """The mean over `dim`, or over everything, as `torch.mean`."""
    dtype = out.dtype if dtype is None and out is not None else dtype
    if choose_path("mean", input, dtype=_mean_dtype(input, dtype)) == KERNELS:
        return into("mean", out, Mean.apply(input, dim, keepdim, dtype))
    return into("mean", out, _plain(*_mean_arguments(input, dim, keepdim, dtype)))


def _var_arguments(
    x: Any, dim: Any, unbiased: bool | None, keepdim: bool, correction: Any
) -> tuple[Any, ...]:
    _check_inexact("var", check_tensor("var", "input", x).dtype)
    if isinstance(dim, bool) and unbiased is None:
        dim, unbiased = None, dim
    if correction is None:
        correction = 1 if unbiased is None or unbiased else 0
    elif unbiased is not None:
        raise TypeError("var: give unbiased or correction, not both")
    elif not isinstance(correction, (int, float)):
        raise TypeError(f"var: correction must be a number, but got {type(correction).__name__}")
    return "var", x, checked_axes("var", dim, x.dim()), bool(keepdim), x.dtype, as_float(correction)


class Var(_Reduction):
    """`Var.apply(input, dim=None, unbiased=None, keepdim=False, correction=None)`."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        dim: Dims = None,
        unbiased: bool | None = None,
        keepdim: bool = False,
        correction: float | None = None,
    ) -> Tensor:
        arguments = _var_arguments(x, dim, unbiased, keepdim, correction)
        out = _forward(ctx, *arguments)
        length, correction = _length(x.shape, arguments[2]), arguments[-1]
        if ctx.kernels and not torch.compiler.is_compiling() and length <= correction:
            warn(
                f"var: degrees of freedom is <= 0; correction ({correction:g}) should be less "
                f"than the number of elements reduced ({length})"
            )
        return out


@public(torch.var)
def var(
    input: Tensor,
    dim: Dims = None,
    unbiased: bool | None = None,
    keepdim: bool = False,
    *,
    correction: float | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """Σ(x − mean)² / (n − correction) over `dim`, as `torch.var`. The correction defaults to 1."""
    _check_inexact("var", check_tensor("var", "input", input).dtype)
    if choose_path("var", input) == KERNELS:
        return into("var", out, Var.apply(input, dim, unbiased, keepdim, correction))
    return into("var", out, _plain(*_var_arguments(input, dim, unbiased, keepdim, correction)))


def _extreme_arguments(name: str, x: Any, dim: Dims, keepdim: bool, ties: str) -> tuple[Any, ...]:
    dims = checked_axes(name, dim, check_tensor(name, "input", x).dim())
    if ties not in ("split", "all"):
        raise ValueError(f"{name}: ties must be 'split' or 'all', but got {ties!r}")
    for axis in dims:
        if x.shape[axis] == 0:
            error = RuntimeError if dim is None or dim == () or dim == [] else IndexError
            raise error(
                f"{name}: expected reduction dim {axis} to have non-zero size, "
                f"but input has shape {tuple(x.shape)}"
            )
    return name, x, dims, bool(keepdim), x.dtype, float(ties == "split")


class Amax(_Reduction):
    """`Amax.apply(input, dim=(), keepdim=False, ties="split")`; see `triton_ops.amax`."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, dim: Dims = (), keepdim: bool = False, ties: str = "split"
    ) -> Tensor:
        return _forward(ctx, *_extreme_arguments("amax", x, dim, keepdim, ties))


class Amin(_Reduction):
    """`Amin.apply(input, dim=(), keepdim=False, ties="split")`; see `triton_ops.amin`."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, dim: Dims = (), keepdim: bool = False, ties: str = "split"
    ) -> Tensor:
        return _forward(ctx, *_extreme_arguments("amin", x, dim, keepdim, ties))


def _extreme(name: str, x: Tensor, dim: Dims, keepdim: bool, ties: str) -> Tensor:
    # PyTorch's own gradient counts ties in 16 bits, so the plain path takes ours too.
    if not transforming_eagerly():
        return (Amax if name == "amax" else Amin).apply(x, dim, keepdim, ties)
    arguments = _extreme_arguments(name, x, dim, keepdim, ties)
    choose_path(name, x)
    if ties == "all":
        raise NotImplementedError(f"{name}: torch.func and forward-mode AD need ties='split'")
    return _plain(name, widened(x), *arguments[2:]).to(x.dtype)


@public(torch.amax)
def amax(
    input: Tensor,
    dim: Dims = (),
    keepdim: bool = False,
    *,
    ties: str = "split",
    out: Tensor | None = None,
) -> Tensor:
    """The maximum over `dim`, or NaN where there is one, as `torch.amax`.

    Equal maxima share the gradient evenly; with `ties="all"` each gets the whole of it.
    """
    return into("amax", out, _extreme("amax", input, dim, keepdim, ties))


@public(torch.amin)
def amin(
    input: Tensor,
    dim: Dims = (),
    keepdim: bool = False,
    *,
    ties: str = "split",
    out: Tensor | None = None,
) -> Tensor:
    """The minimum over `dim`. The arguments are those of `amax`."""
    return into("amin", out, _extreme("amin", input, dim, keepdim, ties))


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
        ctx.dim, ctx.dtype = dim, x.dtype
        ctx.kernels = choose_path("cumsum", x, dtype=dtype) == KERNELS
        if ctx.kernels:
            return scan(readable_as(x, dtype), dim, False, dtype)
        return _plain_cumsum(x, dim, dtype)

    @staticmethod
    def backward(ctx: Any, g: Tensor) -> tuple[Tensor | None, ...]:
        def composed(g: Tensor, dim: int, _: bool, dtype: torch.dtype) -> Tensor:
            return widened(g).flip(dim).cumsum(dim).flip(dim).to(dtype)

        return padded(ctx, input_gradient(ctx.kernels, scan, composed, g, ctx.dim, True, ctx.dtype))


@public(torch.cumsum, since="2.12")
def cumsum(
    input: Tensor, dim: int, *, dtype: torch.dtype | None = None, out: Tensor | None = None
) -> Tensor:
    """The running sums along `dim`, as `torch.cumsum`, added in at least float32."""
    dtype = out.dtype if dtype is None and out is not None else dtype
    dim, dtype = _cumsum_arguments(input, dim, dtype)
    run = Cumsum.apply if choose_path("cumsum", input, dtype=dtype) == KERNELS else _plain_cumsum
    return into("cumsum", out, run(input, dim, dtype))
