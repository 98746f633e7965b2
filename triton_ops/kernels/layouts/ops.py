"""The registered operators of the blocked layouts."""

from __future__ import annotations

from torch import Tensor

from triton_ops._runtime.launch import allocate
from triton_ops._runtime.library import operator
from triton_ops._runtime.torch_compat import is_fake
from triton_ops.kernels.common.images import image_strides
from triton_ops.kernels.layouts.plan import blocked_shape, copy_blocks


@operator("to_blocks")
def to_blocks(x: Tensor, fractal: bool) -> Tensor:
    out = allocate(blocked_shape(x.shape, fractal), x.dtype, x.device)
    if not is_fake(out):
        copy_blocks(x, out, x.shape, fractal=fractal, pack=True, row_major=False)
    return out


@operator("from_blocks")
def from_blocks(x: Tensor, shape: list[int], fractal: bool, channels_last: bool) -> Tensor:
    out = allocate(shape, x.dtype, x.device, image_strides(shape, True) if channels_last else None)
    if not is_fake(out):
        row_major = fractal or channels_last
        copy_blocks(x, out, tuple(shape), fractal=fractal, pack=False, row_major=row_major)
    return out
