"""Copies between a matrix and its blocked form, in which the columns come in blocks of 16.

NC1HWC0 and FRACTAL_NZ are both that form. In the first, the rows are the pixels and the columns are
the channels. In the second, the rows are padded to a multiple of 16 too.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from triton_ops._runtime.dtypes import index_dtype
from triton_ops._runtime.language import jit, tl
from triton_ops._runtime.launch import allocate, launch
from triton_ops._runtime.layout import (
    Ints,
    Layout,
    ceil_div,
    ceil_power_of_2,
    vector_multiple,
)
from triton_ops._runtime.library import operator
from triton_ops._runtime.tuning import Tunable
from triton_ops.kernels.blocks import known_multiple
from triton_ops.kernels.images import image_strides, in_format

BLOCK = 16
_BLOCK = tl.constexpr(BLOCK)

_TILE = Tunable(
    "blocked.copy",
    {"bytes": 8192, "columns": 64, "warps": 4},
    small={"bytes": 1024, "columns": 16, "warps": 1},
    candidates=[
        {"bytes": size, "columns": columns, "warps": warps}
        for size, warps in ((4096, 4), (8192, 4), (16384, 8))
        for columns in (32, 64)
    ],
)


@jit
def _offset(
    index: tl.tensor, sizes: tl.tuple, strides: tl.tuple, MULTIPLE: tl.constexpr
) -> tl.tensor:
    """Where an index over several axes points. They are innermost first; `sizes` omits the last."""
    offset = tl.zeros_like(index)
    for axis in tl.static_range(len(sizes)):
        offset += index % sizes[axis] * known_multiple(strides[axis], MULTIPLE)
        index //= sizes[axis]
    return offset + index * known_multiple(strides[len(sizes)], MULTIPLE)


@jit(do_not_specialize=["rows", "padded_rows", "columns"])
def blocked_copy_kernel(
    source: tl.tensor,
    target: tl.tensor,
    batch_sizes: tl.tuple,
    batch_strides: tl.tuple,
    row_sizes: tl.tuple,
    row_strides: tl.tuple,
    column_strides: tl.tuple,
    rows: tl.tensor,
    padded_rows: tl.tensor,
    columns: tl.tensor,
    PACK: tl.constexpr,
    ROW_MAJOR: tl.constexpr,
    ROW_VECTOR: tl.constexpr,
    COLUMN_VECTOR: tl.constexpr,
    INDEX: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Each program copies one tile of one matrix: into blocks with zeros if PACK, else out of them.

    The strides are the source's, and the target is dense. The matrix has vectors along its rows or
    along its columns, and their length divides its other strides.
    """
    program = tl.program_id(0).to(INDEX)
    column = program % tl.cdiv(columns, COLUMNS) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    program //= tl.cdiv(columns, COLUMNS)
    row = program % tl.cdiv(padded_rows, ROWS) * ROWS + tl.arange(0, ROWS)[:, None]
    matrix = program // tl.cdiv(padded_rows, ROWS)
    block, lane, blocks = column // _BLOCK, column % _BLOCK, tl.cdiv(columns, _BLOCK)
    rows, columns = known_multiple(rows, ROW_VECTOR), known_multiple(columns, COLUMN_VECTOR)
    inside = (row < rows) & (column < columns)

    if PACK:
        offset = _offset(matrix, batch_sizes, batch_strides, ROW_VECTOR * COLUMN_VECTOR)
        offset += _offset(row, row_sizes, row_strides, COLUMN_VECTOR)
        offset += column * known_multiple(column_strides[0], ROW_VECTOR)
        values = tl.load(source + offset, inside, 0)
        offset = ((matrix * blocks + block) * padded_rows + row) * _BLOCK + lane
        tl.store(target + offset, values, (row < padded_rows) & (block < blocks))
    else:
        offset = _offset(matrix, batch_sizes, batch_strides, 1)
        offset += _offset(row, row_sizes, row_strides, 1)
        offset += block * column_strides[1] + lane * column_strides[0]
        values = tl.load(source + offset, (row < rows) & (block < blocks))
        if ROW_MAJOR:
            offset = (matrix * rows + row) * columns + column
        else:
            offset = (matrix * columns + column) * rows + row
        tl.store(target + offset, values, inside)


def blocked_shape(shape: Sequence[int], fractal: bool) -> Ints:
    """The shape that a tensor takes in FRACTAL_NZ, or else in NC1HWC0."""
    if fractal:
        blocks = [(size + BLOCK - 1) // BLOCK for size in (shape[-1], shape[-2])]
        return (*shape[:-2], *blocks, BLOCK, BLOCK)
    return (shape[0], (shape[1] + BLOCK - 1) // BLOCK, shape[2], shape[3], BLOCK)


def _walk(source: Layout, axes: Sequence[int]) -> tuple[Ints, Ints]:
    """`_offset`'s sizes and strides for some axes, with neighbours merged where they can be."""
    sizes: list[int] = []
    strides: list[int] = []
    for axis in reversed(axes):
        size, stride = source.shape[axis], source.strides[axis]
        if sizes and stride == sizes[-1] * strides[-1]:
            sizes[-1] *= size
        elif size != 1:
            sizes.append(size)
            strides.append(stride)
    return tuple(sizes[:-1]), tuple(strides) or (0,)


class _Plan(NamedTuple):
    grid: tuple[int]
    geometry: tuple[Any, ...]
    meta: dict[str, Any]


def _plan(
    source: Layout, device: torch.device, shape: Ints, fractal: bool, pack: bool, row_major: bool
) -> _Plan:
    """`shape` is the unblocked tensor's. `row_major` says how an unblocked target lies."""
    batch_axes = range(len(shape) - 2) if fractal else range(1)
    after = len(batch_axes)
    if fractal:
        rows, columns, padded_rows = shape[-2], shape[-1], ceil_div(shape[-2], BLOCK) * BLOCK
    else:
        rows, columns, padded_rows = shape[2] * shape[3], shape[1], shape[2] * shape[3]
    row_axes: Ints
    column_axes: Ints
    if pack:
        row_axes, column_axes = ((after,), (after + 1,)) if fractal else ((2, 3), (1,))
    else:
        row_axes, column_axes = (after + 1, after + 2), (after + 3, after)
    batch, along_rows = _walk(source, batch_axes), _walk(source, row_axes)
    column_strides = tuple(source.strides_in(source.shape)[axis] for axis in column_axes)

    row_vector = column_vector = 1
    if not pack and row_major:
        column_vector = vector_multiple(columns)
    elif not pack:
        row_vector = vector_multiple(rows)
    elif column_strides == (1,):
        column_vector = vector_multiple(math.gcd(columns, *along_rows[1], *batch[1]))
    elif along_rows[1] == (1,):
        row_vector = vector_multiple(math.gcd(rows, *column_strides, *batch[1]))

    config = _TILE.on(device)
    wide = max(min(config["columns"], ceil_power_of_2(columns)), BLOCK)
    high = max(min(config["bytes"] // source.dtype.itemsize // wide, ceil_power_of_2(rows)), BLOCK)
    matrices = math.prod(shape[:after])
    meta = {
        "PACK": pack,
        "ROW_MAJOR": row_major,
        "ROW_VECTOR": row_vector,
        "COLUMN_VECTOR": column_vector,
        "INDEX": index_dtype(max(source.reach, math.prod(blocked_shape(shape, fractal)))),
        "ROWS": high,
        "COLUMNS": wide,
        "num_warps": config["warps"],
    }
    grid = (matrices * ceil_div(padded_rows, high) * ceil_div(columns, wide),)
    return _Plan(grid, (*batch, *along_rows, column_strides, rows, padded_rows, columns), meta)


def _fake_blocks(x: Tensor, fractal: bool) -> Tensor:
    return x.new_empty(blocked_shape(x.shape, fractal))


@operator("to_blocks", _fake_blocks)
def to_blocks(x: Tensor, fractal: bool) -> Tensor:
    layout, device = Layout.of(x), x.device
    grid, geometry, meta = _plan(layout, device, layout.shape, fractal, True, False)
    out = allocate(blocked_shape(layout.shape, fractal), x.dtype, device)
    launch(blocked_copy_kernel, grid, device, x, out, *geometry, **meta)
    return out


def _fake_unblocked(x: Tensor, shape: Sequence[int], fractal: bool, channels_last: bool) -> Tensor:
    return (
        x.new_empty_strided(shape, image_strides(shape, True))
        if channels_last
        else x.new_empty(shape)
    )


@operator("from_blocks", _fake_unblocked)
def from_blocks(x: Tensor, shape: list[int], fractal: bool, channels_last: bool) -> Tensor:
    device, row_major = x.device, fractal or channels_last
    grid, geometry, meta = _plan(Layout.of(x), device, tuple(shape), fractal, False, row_major)
    out = allocate(shape, x.dtype, device, image_strides(shape, True) if channels_last else None)
    launch(blocked_copy_kernel, grid, device, x, out, *geometry, **meta)
    return out


def plain_to_blocks(x: Tensor, fractal: bool) -> Tensor:
    shape = blocked_shape(x.shape, fractal)
    if fractal:
        padded = F.pad(x, (0, -x.shape[-1] % BLOCK, 0, -x.shape[-2] % BLOCK))
        blocks = padded.reshape(*shape[:-4], shape[-3], BLOCK, shape[-4], BLOCK).movedim(-2, -4)
    else:
        padded = F.pad(x, (0, 0, 0, 0, 0, -x.shape[1] % BLOCK))
        blocks = padded.reshape(*shape[:2], BLOCK, *shape[2:4]).movedim(2, -1)
    return blocks.clone(memory_format=torch.contiguous_format)


def plain_from_blocks(
    x: Tensor, shape: Sequence[int], fractal: bool, channels_last: bool
) -> Tensor:
    if fractal:
        padded = x.movedim(-4, -2).reshape(*shape[:-2], x.shape[-3] * BLOCK, x.shape[-4] * BLOCK)
        kept = padded.narrow(-2, 0, shape[-2]).narrow(-1, 0, shape[-1])
    else:
        padded = x.movedim(-1, 2).reshape(shape[0], x.shape[1] * BLOCK, *shape[2:])
        kept = padded.narrow(1, 0, shape[1])
    return in_format(kept, channels_last)
