"""`to_nc1hwc0`, `to_fractal_nz` and their inverses. Each is the other's derivative."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from triton_ops._runtime.backend import uses_kernels
from triton_ops._runtime.checks import check_dtype, check_tensor
from triton_ops._runtime.dtypes import FLOATS, INTEGERS
from triton_ops.autograd._common.function import KernelFunction
from triton_ops.autograd._common.gradients import gradients_on
from triton_ops.kernels.common.images import integer, is_channels_last
from triton_ops.kernels.layouts.kernels import BLOCK
from triton_ops.kernels.layouts.ops import from_blocks, to_blocks
from triton_ops.kernels.layouts.plain import plain_from_blocks, plain_to_blocks
from triton_ops.kernels.layouts.plan import blocked_shape


def _checked_shape(name: str, x: Tensor, form: str, rank: int) -> Sequence[int]:
    """x's shape, which has `rank` dimensions, or more if `form` starts with a batch of any rank."""
    check_dtype(name, "x", check_tensor(name, "x", x).dtype, FLOATS + INTEGERS)
    if x.dim() < rank or (x.dim() > rank and "..." not in form):
        raise RuntimeError(f"{name}: x must be {form}, but got shape {tuple(x.shape)}")
    return x.shape


def _check_fit(name: str, argument: str, x: Tensor, shape: list[int], fractal: bool) -> None:
    if any(size < 0 for size in shape) or blocked_shape(shape, fractal) != tuple(x.shape):
        raise RuntimeError(
            f"{name}: {argument} asks for a result of shape {tuple(shape)}, which takes "
            f"{blocked_shape(shape, fractal)} in blocks of {BLOCK}, but x is {tuple(x.shape)}"
        )


def _pack(ctx: Any, x: Tensor, fractal: bool) -> Tensor:
    ctx.kernels = uses_kernels(x.device)
    ctx.unblocked = (list(x.shape), fractal, not fractal and is_channels_last(x))
    return (to_blocks if ctx.kernels else plain_to_blocks)(x, fractal)


def _pack_backward(ctx: Any, g: Tensor) -> Tensor | None:
    unblocked = ctx.unblocked
    return gradients_on(
        ctx.kernels,
        lambda g: [from_blocks(g, *unblocked)],
        lambda g: [plain_from_blocks(g, *unblocked)],
        g,
    )[0]


def _unpack(ctx: Any, x: Tensor, shape: list[int], fractal: bool) -> Tensor:
    ctx.kernels = uses_kernels(x.device)
    return (from_blocks if ctx.kernels else plain_from_blocks)(x, shape, fractal, False)


def _unpack_backward(ctx: Any, g: Tensor, fractal: bool) -> Tensor | None:
    return gradients_on(
        ctx.kernels, lambda g: [to_blocks(g, fractal)], lambda g: [plain_to_blocks(g, fractal)], g
    )[0]


class ToNc1hwc0(KernelFunction):
    """`ToNc1hwc0.apply(x)`; see `triton_ops.to_nc1hwc0`."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        _checked_shape("to_nc1hwc0", x, "(N, C, H, W)", 4)
        return _pack(ctx, x, False)

    @staticmethod
    def backward(ctx: Any, g: Tensor) -> Tensor | None:
        return _pack_backward(ctx, g)


class FromNc1hwc0(KernelFunction):
    """`FromNc1hwc0.apply(x, channels)`; see `triton_ops.from_nc1hwc0`."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, channels: int) -> Tensor:
        batch, _, height, width, _ = _checked_shape("from_nc1hwc0", x, "(N, C1, H, W, 16)", 5)
        shape = [batch, integer("from_nc1hwc0", "channels", channels), height, width]
        _check_fit("from_nc1hwc0", "channels", x, shape, False)
        return _unpack(ctx, x, shape, False)

    @staticmethod
    def backward(ctx: Any, g: Tensor) -> tuple[Tensor | None, None]:
        return _unpack_backward(ctx, g, False), None


class ToFractalNz(KernelFunction):
    """`ToFractalNz.apply(x)`; see `triton_ops.to_fractal_nz`."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        _checked_shape("to_fractal_nz", x, "(..., m, n)", 2)
        return _pack(ctx, x, True)

    @staticmethod
    def backward(ctx: Any, g: Tensor) -> Tensor | None:
        return _pack_backward(ctx, g)


class FromFractalNz(KernelFunction):
    """`FromFractalNz.apply(x, size)`; see `triton_ops.from_fractal_nz`."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, size: Sequence[int]) -> Tensor:
        batch = _checked_shape("from_fractal_nz", x, "(..., n1, m1, 16, 16)", 4)[:-4]
        if not isinstance(size, (tuple, list)) or len(size) != 2:
            raise TypeError(f"from_fractal_nz: size must be a pair (m, n), but got {size!r}")
        shape = [*batch, *[integer("from_fractal_nz", "size", each) for each in size]]
        _check_fit("from_fractal_nz", "size", x, shape, True)
        return _unpack(ctx, x, shape, True)

    @staticmethod
    def backward(ctx: Any, g: Tensor) -> tuple[Tensor | None, None]:
        return _unpack_backward(ctx, g, True), None


def to_nc1hwc0(x: Tensor) -> Tensor:
    """out[n, p, h, w, b] = x[n, 16p + b, h, w], with zeros past the last channel."""
    return ToNc1hwc0.apply(x)


def from_nc1hwc0(x: Tensor, channels: int) -> Tensor:
    """The contiguous (N, channels, H, W) tensor that `to_nc1hwc0` turns into x."""
    return FromNc1hwc0.apply(x, channels)


def to_fractal_nz(x: Tensor) -> Tensor:
    """out[..., p, q, a, b] = x[..., 16q + a, 16p + b], with zeros past the last row and column."""
    return ToFractalNz.apply(x)


def from_fractal_nz(x: Tensor, size: Sequence[int]) -> Tensor:
    """The contiguous matrices of `size` (m, n) that `to_fractal_nz` turns into x."""
    return FromFractalNz.apply(x, size)
