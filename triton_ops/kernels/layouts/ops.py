"""The registered operators of the blocked layouts."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor

from triton_ops._runtime.launch import allocate
from triton_ops._runtime.library import operator
from triton_ops.kernels.common.images import image_strides
from triton_ops.kernels.layouts.plan import blocked_shape, copy_blocks


def _blocked(x: Tensor, fractal: bool) -> Tensor:
    return allocate(blocked_shape(x.shape, fractal), x.dtype, x.device)


@operator("to_blocks", _blocked)
def to_blocks(x: Tensor, fractal: bool) -> Tensor:
    out = _blocked(x, fractal)
    copy_blocks(x, out, x.shape, fractal=fractal, pack=True, row_major=False)
    return out


def _unblocked(x: Tensor, shape: Sequence[int], fractal: bool, channels_last: bool) -> Tensor:
    return allocate(shape, x.dtype, x.device, image_strides(shape, True) if channels_last else None)


@operator("from_blocks", _unblocked)
def from_blocks(x: Tensor, shape: list[int], fractal: bool, channels_last: bool) -> Tensor:
    out, row_major = _unblocked(x, shape, fractal, channels_last), fractal or channels_last
    copy_blocks(x, out, tuple(shape), fractal=fractal, pack=False, row_major=row_major)
    return out
