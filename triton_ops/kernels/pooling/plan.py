"""Chooses each pool's kernel and blocks, and launches it."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from triton_ops._runtime.dtypes import TRITON_DTYPES, compute_dtype, index_dtype
from triton_ops._runtime.language import JitFunction, tl
from triton_ops._runtime.launch import allocate, launch
from triton_ops._runtime.layout import Ints, Layout, ceil_div, vector_multiple
from triton_ops._runtime.tuning import Tunable
from triton_ops.formulas.pooling import WindowAxis
from triton_ops.kernels.common.images import image_strides
from triton_ops.kernels.pooling.geometry import Pool, span, unflattened
from triton_ops.kernels.pooling.kernels import (
    pool_strips_backward_kernel,
    pool_strips_kernel,
    pool_windows_backward_kernel,
    pool_windows_kernel,
)

# The largest kernel and stride that are unrolled. Each such window is compiled for itself.
_UNROLLED = 3


def _tunable(name: str) -> Tunable:
    """A thread takes one vector. With more, the winners' bytes would lie otherwise than floats."""
    candidates = [{"threads": 32 * warps, "warps": warps} for warps in (2, 4, 8)]
    default, small = {"threads": 128, "warps": 4}, {"threads": 32, "warps": 1}
    return Tunable(name, default, small=small, candidates=candidates)


_FORWARD, _BACKWARD = _tunable("pool.forward"), _tunable("pool.backward")


class _Plan(NamedTuple):
    """One launch. `result` is the output's or the input gradient's layout."""

    result: Layout
    # `None` for an average of the whole image, which is the pointwise engine's work.
    kernel: JitFunction | None
    # How many tensors the kernel takes.
    arity: int
    grid: tuple[int]
    geometry: tuple[Any, ...]
    meta: dict[str, Any]

    def allocate(self, device: torch.device, dtype: torch.dtype | None = None) -> Tensor:
        return allocate(self.result.shape, dtype or self.result.dtype, device, self.result.strides)

    def run(self, *tensors: Tensor | None) -> None:
        device = tensors[0].device  # type: ignore[union-attr]
        launch(self.kernel, self.grid, device, *tensors[: self.arity], *self.geometry, **self.meta)


def _in_whole_pixels(along: WindowAxis) -> WindowAxis:
    """An adaptive pool whose output divides its input is an ordinary one."""
    if along.kernel % along.parts:
        return along
    return along._replace(
        kernel=along.kernel // along.parts, stride=along.stride // along.parts, parts=1
    )


def _is_small(along: WindowAxis) -> bool:
    return max(along.kernel, along.stride) <= _UNROLLED and along.dilation == along.parts == 1


def _takes_all(along: WindowAxis, size: int, windows: int) -> bool:
    return windows == 1 and along.kernel == size and along.before == 0


def _vector(source: Layout, pool: Pool, along_columns: bool) -> int:
    """How many elements can move at once, along the innermost axis of both tensors."""
    inner, sizes = (
        (1, source.shape[1:2]) if pool.channels_last else (3, (pool.width, pool.out_width))
    )
    if source.strides[inner] != 1 or not (pool.channels_last or along_columns):
        return 1
    others = source.strides[:inner] + source.strides[inner + 1 :]
    return min(vector_multiple(math.gcd(*sizes, *others)), 16 // source.dtype.itemsize)


def plan_pool(
    given: Layout, device: torch.device, numbers: Ints, maximum: bool, backward: bool, looped: bool
) -> _Plan:
    """Plan a pass that reads `given`, x or g. `looped` asks for what only the loops can do."""
    pool = unflattened(numbers)
    rows, columns = _in_whole_pixels(pool.rows), _in_whole_pixels(pool.columns)
    size = (pool.height, pool.width) if backward else (pool.out_height, pool.out_width)
    shape = (*given.shape[:-2], *size)
    result = Layout(shape, image_strides(shape, pool.channels_last), given.dtype)
    whole = _takes_all(rows, pool.height, pool.out_height)
    if whole and _takes_all(columns, pool.width, pool.out_width) and not maximum:
        return _Plan(result, None, 0, (0,), (), {})

    batched = (1, *given.shape)[-4:]
    source = Layout(batched, given.strides_in(batched), given.dtype)
    unrolled = _is_small(rows) and _is_small(columns) and not looped
    # A strip of dx is stored as one block, whose width must be a power of 2.
    vector = _vector(source, pool, unrolled and columns.stride <= 2)
    run = 1 if pool.channels_last else vector
    cell = (rows.stride, run * columns.stride) if unrolled and backward else (1, run)
    lanes = math.prod(batched[:2]) * ceil_div(size[0], cell[0]) * ceil_div(size[1], cell[1])

    config = (_BACKWARD if backward else _FORWARD).on(device)
    # Without vectors, two lanes to a thread keep more loads in flight.
    block = config["threads"] * (2 if vector == 1 else vector // run)
    pixels = max(pool.height * pool.width, pool.out_height * pool.out_width)
    reaches = [source.reach, math.prod(batched[:2]) * pixels, rows.kernel * columns.kernel]
    reaches += [
        (extent + each.before + each.stride + span(each)) * each.parts
        for each, extent in ((rows, pool.height), (columns, pool.width))
    ]
    meta = {
        "MAXIMUM": maximum,
        "COUNT_PADDING": bool(pool.count_padding),
        "CHANNELS_LAST": bool(pool.channels_last),
        "VECTOR": vector,
        "COMPUTE": TRITON_DTYPES[compute_dtype(given.dtype)],
        "INDEX": index_dtype(max(reaches)),
        "LANES": block,
        "num_warps": config["warps"],
    }
    grid = (ceil_div(lanes, block),)
    geometry = (source.strides, *batched[:2], *pool[2:6], pool.divisor or None)
    if unrolled:
        kernel = pool_strips_backward_kernel if backward else pool_strips_kernel
        constants = [WindowAxis(*map(tl.constexpr, along)) for along in (rows, columns)]
        return _Plan(result, kernel, 3, grid, (*geometry, *constants, run), meta)
    kernel = pool_windows_backward_kernel if backward else pool_windows_kernel
    return _Plan(result, kernel, 4, grid, (*geometry, rows, columns), meta)
