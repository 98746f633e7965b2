"""Copies the rows that indices name."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from triton_ops._runtime.checks import check_indices
from triton_ops._runtime.dtypes import index_dtype
from triton_ops._runtime.language import jit, tl
from triton_ops._runtime.launch import ASSERTING, allocate, launch
from triton_ops._runtime.layout import Ints, Layout, ceil_div, dense_layout
from triton_ops._runtime.library import operator
from triton_ops._runtime.tuning import Tunable
from triton_ops.kernels.blocks import known_multiple, narrow, widen
from triton_ops.kernels.segments.numbering import Matrix, axes_of, locate, tile_columns

_GATHER = Tunable(
    "indexing.gather",
    {"bytes": 8192, "columns": 1024, "warps": 4},
    small={"bytes": 512, "columns": 16, "warps": 1},
    candidates=[
        {"bytes": each * 32 * warps, "columns": 1024, "warps": warps}
        for warps in (4, 8)
        for each in (32, 64, 128)
    ],
)
# Each scalar access holds an address in registers.
_SCALARS_A_THREAD = 8


@jit(do_not_specialize=["count", "height", "width"])
def gather_kernel(
    table: tl.tensor,
    indices: tl.tensor,
    weights: tl.tensor,
    out: tl.tensor,
    row_axes: tl.tuple,
    column_axes: tl.tuple,
    index_axes: tl.tuple,
    out_row_axes: tl.tuple,
    out_column_axes: tl.tuple,
    count: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    WRAPS: tl.constexpr,
    MULTIPLE: tl.constexpr,
    INDEX: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Each program reads ROWS indices, and copies COLUMNS columns of their rows to `out`.

    An index out of range gives zeros. `weights`, if any, are one for each index, and contiguous.
    """
    program = tl.program_id(0).to(INDEX)
    groups = tl.cdiv(count, ROWS)
    entry = program % groups * ROWS + tl.arange(0, ROWS)[:, None]
    columns = program // groups * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    inside, in_width = entry < count, columns < known_multiple(width, MULTIPLE)

    row = tl.load(indices + locate(entry, index_axes), inside, 0)
    if WRAPS:
        row = tl.where(row < 0, row + height, row)
    in_range = (row >= 0) & (row < height)
    tl.device_assert(in_range, "an index is out of range")
    used = inside & in_range

    table += locate(row.to(INDEX), row_axes, MULTIPLE)
    value = tl.load(table + locate(columns, column_axes, MULTIPLE, True), used & in_width, 0)
    if weights is not None:
        value = narrow(widen(value) * widen(tl.load(weights + entry, used, 0.0)), value.dtype)
    out += locate(entry, out_row_axes, MULTIPLE) + locate(columns, out_column_axes, MULTIPLE, True)
    tl.store(out, value, inside & in_width)


def copy_rows(
    table: Tensor,
    indices: Tensor,
    first: int,
    last: int,
    *,
    weights: Tensor | None = None,
    wraps: bool = False,
    asserting: bool = False,
) -> Tensor:
    """Put the axes of `indices` in place of the table's axes from `first` to before `last`."""
    device = table.device
    shape, grid, geometry, meta = _plan(Layout.of(table), Layout.of(indices), first, last, device)
    out = allocate(shape, table.dtype, device)
    meta = meta | ASSERTING if asserting else meta
    launch(
        gather_kernel, grid, device, table, indices, weights, out, *geometry, WRAPS=wraps, **meta
    )
    return out


class _Plan(NamedTuple):
    shape: Ints
    grid: tuple[int]
    geometry: tuple[Any, ...]
    meta: dict[str, Any]


def _plan(table: Layout, indices: Layout, first: int, last: int, device: torch.device) -> _Plan:
    shape = (*table.shape[:first], *indices.shape, *table.shape[last:])
    out = dense_layout(shape, table.dtype, [])
    source = Matrix.of(table, first, last)
    target = Matrix.of(out, first, first + len(indices.shape))
    multiple, config = min(source.multiple, target.multiple), _GATHER.on(device)

    block = config["bytes"] // table.dtype.itemsize
    if multiple == 1 or source.columns[0] != 1:
        block = min(block, _SCALARS_A_THREAD * 32 * config["warps"])
    # Where the indices run along the output's innermost axis, so should the tile.
    most = _SCALARS_A_THREAD if target.rows == (1,) else config["columns"]
    columns = tile_columns(source.width, min(most, block))
    rows = block // columns

    axes = (source.rows, source.columns, axes_of(indices), target.rows, target.columns)
    meta = {
        "MULTIPLE": multiple,
        "INDEX": index_dtype(max(table.numel, table.reach, indices.reach, out.reach)),
        "ROWS": rows,
        "COLUMNS": columns,
        "num_warps": config["warps"],
    }
    grid = (ceil_div(indices.numel, rows) * ceil_div(source.width, columns),)
    return _Plan(shape, grid, (*axes, indices.numel, source.height, source.width), meta)


def _fake_gather(_: str, table: Tensor, indices: Tensor, dim: int | None, *rest: Any) -> Tensor:
    if dim is None:
        return table.new_empty(indices.shape)
    return table.new_empty((*table.shape[:dim], *indices.shape, *table.shape[dim + 1 :]))


@operator("gather", _fake_gather, has_plain_path=True)
def gather(
    name: str, table: Tensor, indices: Tensor, dim: int | None, wraps: bool, kernels: bool
) -> Tensor:
    """The table's slices along `dim`, or with `None` its elements in row-major order."""
    height = table.numel() if dim is None else table.shape[dim]
    if height == 0 and indices.numel():
        raise IndexError(
            f"{name}: cannot take an index from a tensor of shape {tuple(table.shape)}"
        )
    check_indices(name, "index", indices, -height if wraps else 0, height)
    if kernels:
        first, last = (0, table.dim()) if dim is None else (dim, dim + 1)
        return copy_rows(table, indices, first, last, wraps=wraps, asserting=True)
    if dim is None:
        return torch.take(table, indices.long())
    if indices.dim() == 1:
        return torch.index_select(table, dim, indices).contiguous()
    return torch.embedding(table, indices)
