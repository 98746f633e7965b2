"""Plans and launches the lookups."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from triton_ops._runtime.dtypes import TRITON_DTYPES, compute_dtype, index_dtype
from triton_ops._runtime.launch import ASSERTING, allocate, launch
from triton_ops._runtime.layout import Ints, Layout, ceil_div, dense_layout
from triton_ops._runtime.tuning import Tunable
from triton_ops.kernels.common.addressing import Matrix, axes_of
from triton_ops.kernels.common.splitting import ONE_WAVE, split, tile_columns
from triton_ops.kernels.indexing.kernels import gather_kernel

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
_GATHER_SCALARS = 8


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
    shape, grid, geometry, meta = plan_gather(
        Layout.of(table), Layout.of(indices), first, last, device
    )
    out = allocate(shape, table.dtype, device)
    meta = meta | ASSERTING if asserting else meta
    launch(
        gather_kernel, grid, device, table, indices, weights, out, *geometry, WRAPS=wraps, **meta
    )
    return out


class _GatherPlan(NamedTuple):
    shape: Ints
    grid: tuple[int]
    geometry: tuple[Any, ...]
    meta: dict[str, Any]


def plan_gather(
    table: Layout, indices: Layout, first: int, last: int, device: torch.device
) -> _GatherPlan:
    shape = (*table.shape[:first], *indices.shape, *table.shape[last:])
    out = dense_layout(shape, table.dtype, [])
    source = Matrix.of(table, first, last)
    target = Matrix.of(out, first, first + len(indices.shape))
    multiple, config = min(source.multiple, target.multiple), _GATHER.on(device)

    block = config["bytes"] // table.dtype.itemsize
    if multiple == 1 or source.columns[0] != 1:
        block = min(block, _GATHER_SCALARS * 32 * config["warps"])
    # Where the indices run along the output's innermost axis, so should the tile.
    most = _GATHER_SCALARS if target.rows == (1,) else config["columns"]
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
    return _GatherPlan(shape, grid, (*axes, indices.numel, source.height, source.width), meta)


# A bag is split among programs only if each still has `steps` tiles of it.
_BAGS = Tunable(
    "indexing.bags",
    {"block": 2048, "columns": 256, "steps": 16, "warps": 4},
    small={"block": 128, "columns": 16, "steps": 2, "warps": 1},
    candidates=[
        {"block": each * 32 * warps, "columns": 256, "steps": 16, "warps": warps}
        for warps in (2, 4)
        for each in (8, 16, 32)
    ],
)
# Each scalar access holds an address in registers.
_BAGS_SCALARS = 4


class _BagsPlan(NamedTuple):
    parts: int
    grid: tuple[int]
    geometry: tuple[Any, ...]
    meta: dict[str, Any]


def plan_bags(layouts: tuple[Any, ...], bags: int, device: torch.device) -> _BagsPlan:
    table, indices, offsets, weights = layouts
    config, matrix, count = _BAGS.on(device), Matrix.of(table, 0, 1), indices.numel
    run = matrix.multiple if matrix.columns == (1,) else 1
    block = min(config["block"], _BAGS_SCALARS * run * 32 * config["warps"])
    columns = tile_columns(matrix.width, min(config["columns"], block))
    length = ceil_div(count, bags)
    # Three sizes of tile, so that ragged batches seldom compile: for short, middling and long bags.
    entries = min(1 if length < 8 else 4 if length < 128 else block, block // columns)
    group = block // (columns * entries)
    programs = ceil_div(bags, group) * ceil_div(matrix.width, columns)
    parts = split(length // (entries * config["steps"]), programs, device, ONE_WAVE).parts

    reaches = (each.reach for each in (table, indices, offsets, weights) if each)
    reach = max(count + parts * entries, parts * bags * matrix.width, matrix.height, *reaches)
    meta = {
        "MULTIPLE": matrix.multiple,
        "COMPUTE": TRITON_DTYPES[compute_dtype(table.dtype)],
        "INDEX": index_dtype(reach),
        "BAGS": group,
        "ENTRIES": entries,
        "COLUMNS": columns,
        "num_warps": config["warps"],
        **ASSERTING,
    }
    axes = (matrix.rows, matrix.columns, axes_of(indices), axes_of(weights))
    bounds = (*offsets.strides, *offsets.shape) if offsets else (1, 0)
    sizes = (length, count, bags, parts, matrix.height, matrix.width)
    return _BagsPlan(parts, (programs * parts,), (*axes, *bounds, *sizes), meta)


_DOTS = Tunable(
    "indexing.dots",
    {"block": 2048, "columns": 512, "warps": 4},
    small={"block": 256, "columns": 16, "warps": 1},
    candidates=[{"block": block, "columns": 512, "warps": 4} for block in (1024, 2048, 4096)],
)


def plan_dots(
    table: Layout, indices: Layout, values: Layout, entry_axes: int, device: torch.device
) -> tuple[tuple[int], tuple[Any, ...], dict[str, Any]]:
    config, own, g = _DOTS.on(device), Matrix.of(table, 0, 1), Matrix.of(values, 0, entry_axes)
    columns = tile_columns(own.width, config["columns"])
    rows = config["block"] // columns
    reach = max(table.reach, own.height, indices.numel, indices.reach, values.reach)
    meta = {
        "MULTIPLE": min(own.multiple, g.multiple),
        "COMPUTE": TRITON_DTYPES[compute_dtype(table.dtype)],
        "INDEX": index_dtype(reach),
        "ROWS": rows,
        "COLUMNS": columns,
        "num_warps": config["warps"],
    }
    axes = (own.rows, own.columns, axes_of(indices), g.rows, g.columns)
    return (ceil_div(indices.numel, rows),), (*axes, indices.numel, own.height, own.width), meta
