"""The pools' registered operators."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from triton_ops._runtime.dtypes import compute_dtype
from triton_ops._runtime.layout import Layout, with_strides
from triton_ops._runtime.library import operator
from triton_ops.formulas.pooling import scaled
from triton_ops.kernels.common.images import image_strides
from triton_ops.kernels.engines.pointwise import map_into
from triton_ops.kernels.pooling.geometry import Pool, unflattened, winner_dtype
from triton_ops.kernels.pooling.plan import plan_pool


def _fake(like: Tensor, pool: Pool, backward: bool, dtype: torch.dtype | None = None) -> Tensor:
    size = (pool.height, pool.width) if backward else (pool.out_height, pool.out_width)
    shape = (*like.shape[:-2], *size)
    return like.new_empty_strided(shape, image_strides(shape, pool.channels_last), dtype=dtype)


def _fake_maxima(x: Tensor, numbers: Sequence[int], record: bool, locate: bool) -> list[Tensor]:
    pool = unflattened(numbers)
    dtypes = [x.dtype, *[winner_dtype(pool)] * record, *[torch.int64] * locate]
    return [_fake(x, pool, False, dtype) for dtype in dtypes]


@operator("max_pool2d", _fake_maxima)
def maxima(x: Tensor, pool: list[int], record: bool, locate: bool) -> list[Tensor]:
    """The maxima, then their taps if `record`, then their indices in the plane if `locate`."""
    device = x.device
    plan = plan_pool(Layout.of(x), device, tuple(pool), True, False, locate)
    out = plan.allocate(device)
    winners = plan.allocate(device, winner_dtype(unflattened(pool))) if record else None
    indices = plan.allocate(device, torch.int64) if locate else None
    plan.run(x, out, winners, indices)
    return [each for each in (out, winners, indices) if each is not None]


@operator("max_pool2d_backward", lambda g, record, x, pool: _fake(g, unflattened(pool), True))
def maxima_backward(g: Tensor, record: Tensor, x: Tensor | None, pool: list[int]) -> Tensor:
    """dx, from the winning taps; or, for every tie, from the maxima and `x`."""
    plan = plan_pool(Layout.of(g), g.device, tuple(pool), True, True, x is not None)
    dx = plan.allocate(g.device)
    # A saved-tensor hook may hand a tensor back in another layout.
    record = with_strides(record, image_strides(record.shape, unflattened(pool).channels_last))
    plan.run(g, dx, record, None if x is None else with_strides(x, plan.result.strides))
    return dx


@operator("avg_pool2d", lambda source, pool, backward: _fake(source, unflattened(pool), backward))
def means(source: Tensor, pool: list[int], backward: bool) -> Tensor:
    """The means of x's windows; or, `backward`, dx from g."""
    plan = plan_pool(Layout.of(source), source.device, tuple(pool), False, backward, False)
    result = plan.allocate(source.device)
    if plan.kernel is None:
        whole = unflattened(pool)
        factor = 1 / (whole.divisor or whole.height * whole.width)
        map_into((result,), (scaled,), (source, factor), compute_dtype(source.dtype))
    else:
        plan.run(source, result, None, None)
    return result
