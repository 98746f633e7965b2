"""The pools' registered operators."""

from __future__ import annotations

import torch
from torch import Tensor

from triton_ops._runtime.launch import allocate
from triton_ops._runtime.layout import with_strides
from triton_ops._runtime.library import operator
from triton_ops._runtime.torch_compat import is_fake
from triton_ops.kernels.common.images import image_strides
from triton_ops.kernels.pooling.geometry import Pool, unflattened, winner_dtype
from triton_ops.kernels.pooling.plan import run_pool


def _result(like: Tensor, pool: Pool, backward: bool, dtype: torch.dtype | None = None) -> Tensor:
    size = (pool.height, pool.width) if backward else (pool.out_height, pool.out_width)
    shape = (*like.shape[:-2], *size)
    return allocate(
        shape, dtype or like.dtype, like.device, image_strides(shape, pool.channels_last)
    )


@operator("max_pool2d")
def maxima(x: Tensor, numbers: list[int], record: bool, locate: bool) -> list[Tensor]:
    """The maxima, then their taps if `record`, then their indices in the plane if `locate`."""
    pool = unflattened(numbers)
    dtypes = (x.dtype, record and winner_dtype(pool), locate and torch.int64)
    found = [_result(x, pool, False, dtype) if dtype else None for dtype in dtypes]
    if not is_fake(x):
        run_pool((x, *found), pool, maximum=True, backward=False)
    return [each for each in found if each is not None]


@operator("max_pool2d_backward")
def maxima_backward(g: Tensor, record: Tensor, x: Tensor | None, numbers: list[int]) -> Tensor:
    """dx, from the winning taps; or, for every tie, from the maxima and `x`."""
    dx = _result(g, pool := unflattened(numbers), True)
    if not is_fake(dx):
        # A saved-tensor hook may hand a tensor back in another layout.
        record = with_strides(record, image_strides(record.shape, pool.channels_last))
        x = None if x is None else with_strides(x, dx.stride())
        run_pool((g, dx, record, x), pool, maximum=True, backward=True)
    return dx


@operator("avg_pool2d")
def means(source: Tensor, numbers: list[int], backward: bool) -> Tensor:
    """The means of x's windows; or, `backward`, dx from g."""
    result = _result(source, pool := unflattened(numbers), backward)
    if not is_fake(result):
        run_pool((source, result), pool, maximum=False, backward=backward)
    return result
