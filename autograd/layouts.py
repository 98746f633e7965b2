"""`to_nc1hwc0`, `to_fractal_nz` and their inverses. Each is the other's derivative."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from triton_ops._runtime.backend import uses_kernels
from triton_ops._runtime.checks import check_dtype, check_tensor
from triton_ops._runtime.dtypes import FLOATS, INTEGERS
from triton_ops.autograd._common.function import KernelFunction
from triton_ops.autograd._common.gradients import input_gradient, padded
from triton_ops.autograd._common.public import public
from triton_ops.kernels.common.images import integer, is_channels_last
from triton_ops.kernels.layouts.kernels import BLOCK
from triton_ops.kernels.layouts.ops import from_blocks, to_blocks
from triton_ops.kernels.layouts.plain import plain_from_blocks, plain_to_blocks
from triton_ops.kernels.layouts.plan import blocked_shape

__all__ = [
    "FromFractalNz",
    "FromNc1hwc0",
    "ToFractalNz",
    "ToNc1hwc0",
    "from_fractal_nz",
    "from_nc1hwc0",
    "to_fractal_nz",
    "to_nc1hwc0",
]


def _checked_shape(name: str, x: Tensor, form: str, rank: int) -> Sequence[int]:
    """x's shape, which has `rank` dimensions, or more if `form` starts with a batch of any rank."""
    check_dtype(name, "x", check_tensor(name, "x", x).dtype, FLOATS + INTEGERS)
    if x.dim() < rank or (x.dim() > rank and "..." not in form):
        raise RuntimeError(f"{name}: x must be {form}, but got shape {tuple(x.shape)}")
    return x.shape


def _to_blocks(ctx: Any, x: Tensor, fractal: bool) -> Tensor:
    ctx.kernels, ctx.was_blocked = uses_kernels(x.device), False
    ctx.inverse_options = (list(x.shape), fractal, not fractal and is_channels_last(x))
    return (to_blocks if ctx.kernels else plain_to_blocks)(x, fractal)


def _from_blocks(ctx: Any, label: str, x: Tensor, shape: list[int], fractal: bool) -> Tensor:
    """`label` names the operator and the argument that gave the shape."""
    if any(size < 0 for size in shape) or blocked_shape(shape, fractal) != tuple(x.shape):
        raise RuntimeError(
            f"{label} asks for a result of shape {tuple(shape)}, which takes "
            f"{blocked_shape(shape, fractal)} in blocks of {BLOCK}, but x is {tuple(x.shape)}"
        )
    ctx.kernels, ctx.was_blocked, ctx.inverse_options = uses_kernels(x.device), True, (fractal,)
    return (from_blocks if ctx.kernels else plain_from_blocks)(x, shape, fractal, False)


class _Conversion(KernelFunction):
    @staticmethod
    def backward(ctx: Any, g: Tensor) -> tuple[Tensor | None, ...]:
        fused: Any = to_blocks if ctx.was_blocked else from_blocks
        plain: Any = plain_to_blocks if ctx.was_blocked else plain_from_blocks
        return padded(ctx, input_gradient(ctx.kernels, fused, plain, g, *ctx.inverse_options))


class ToNc1hwc0(_Conversion):
    """`ToNc1hwc0.apply(x)`; see `triton_ops.to_nc1hwc0`."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        _checked_shape("to_nc1hwc0", x, "(N, C, H, W)", 4)
        return _to_blocks(ctx, x, False)


class FromNc1hwc0(_Conversion):
    """`FromNc1hwc0.apply(x, channels)`; see `triton_ops.from_nc1hwc0`."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, channels: int) -> Tensor:
        batch, _, height, width, _ = _checked_shape("from_nc1hwc0", x, "(N, C1, H, W, 16)", 5)
        shape = [batch, integer("from_nc1hwc0", "channels", channels), height, width]
        return _from_blocks(ctx, "from_nc1hwc0: channels", x, shape, False)


class ToFractalNz(_Conversion):
    """`ToFractalNz.apply(x)`; see `triton_ops.to_fractal_nz`."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        _checked_shape("to_fractal_nz", x, "(..., m, n)", 2)
        return _to_blocks(ctx, x, True)


class FromFractalNz(_Conversion):
    """`FromFractalNz.apply(x, size)`; see `triton_ops.from_fractal_nz`."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, size: Sequence[int]) -> Tensor:
        batch = _checked_shape("from_fractal_nz", x, "(..., n1, m1, 16, 16)", 4)[:-4]
        if not isinstance(size, (tuple, list)) or len(size) != 2:
            raise TypeError(f"from_fractal_nz: size must be a pair (m, n), but got {size!r}")
        shape = [*batch, *[integer("from_fractal_nz", "size", each) for each in size]]
        return _from_blocks(ctx, "from_fractal_nz: size", x, shape, True)


@public()
def to_nc1hwc0(x: Tensor) -> Tensor:
    """out[n, p, h, w, b] = x[n, 16p + b, h, w], with zeros past the last channel."""
    return ToNc1hwc0.apply(x)


@public()
def from_nc1hwc0(x: Tensor, channels: int) -> Tensor:
    """The contiguous (N, channels, H, W) tensor that `to_nc1hwc0` turns into x."""
    return FromNc1hwc0.apply(x, channels)


@public()
def to_fractal_nz(x: Tensor) -> Tensor:
    """out[..., p, q, a, b] = x[..., 16q + a, 16p + b], with zeros past the last row and column."""
    return ToFractalNz.apply(x)


@public()
def from_fractal_nz(x: Tensor, size: Sequence[int]) -> Tensor:
    """The contiguous matrices of `size` (m, n) that `to_fractal_nz` turns into x."""
    return FromFractalNz.apply(x, size)
