"""Plans and launches the sort and the sums."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from triton_ops._runtime.dtypes import compute_dtype, index_dtype
from triton_ops._runtime.language import JitFunction
from triton_ops._runtime.launch import ASSERTING, allocate, launch
from triton_ops._runtime.layout import Layout, ceil_div
from triton_ops._runtime.tuning import Tunable
from triton_ops.kernels.common.addressing import Axes, Matrix, axes_of
from triton_ops.kernels.common.splitting import tile_columns
from triton_ops.kernels.engines.segments.gradients import RowGradients
from triton_ops.kernels.engines.segments.kernels import keys_kernel, segments_kernel

_KEYS = Tunable("segments.keys", {"block": 512, "warps": 4}, small={"block": 64, "warps": 1})
# A lane leaves up to two pieces for its `steps` entries, so a shorter walk moves more bytes.
_SUMS = Tunable(
    "segments.sums",
    {"block": 1024, "columns": 1024, "steps": 32, "warps": 4},
    small={"block": 256, "columns": 16, "steps": 6, "warps": 1},
    candidates=[
        {"block": block, "columns": columns, "steps": steps, "warps": 4}
        for block, columns in ((1024, 256), (1024, 1024), (2048, 1024))
        for steps in (16, 32, 64)
    ],
)


def sum_rows(
    gradients: RowGradients,
    sink: JitFunction,
    arguments: tuple[Any, ...],
    *,
    asserting: bool = False,
) -> Tensor:
    """Sum the entries of each row, and hand the sums to `sink` inside the kernel.

    `sink(rows, columns, mask, sums, *arguments)` is a jit function. `rows` is an int64 column,
    `columns` numbers a row's elements in row-major order, and `mask` and `sums` are tiles, the
    latter in float32 (float64 for float64 values). Over all calls, the mask is true exactly once
    for each element of each row that has an entry. Elsewhere `rows` and `sums` mean nothing.

    The order of the additions depends only on the indices and the tuning table. Nothing
    synchronises, and the cost does not depend on the table's height. With `asserting`, an index
    out of range trips a device assertion besides being dropped.

    Returns the entries' rows in order, with −1 for those that were dropped.
    """
    indices, values, height, padding, sources, weights, wraps = gradients
    device = values.device
    layouts = tuple([t if t is None else Layout.of(t) for t in (indices, values, sources, weights)])
    plan = _plan(layouts, gradients.entry_axes, device)
    keys = allocate((plan.entries,), torch.int32 if height < 2**31 else torch.int64, device)
    meta = plan.meta | ASSERTING if asserting else plan.meta
    launch(
        keys_kernel, plan.grid, device, indices, plan.index_axes, sources, plan.source_axes, keys,
        plan.entries, height, padding, WRAPS=wraps, **meta,
    )  # fmt: skip
    rows, places = torch.sort(keys, stable=True)

    keys = rows
    for grid, geometry, meta, count in plan.levels:
        piece_keys = allocate((count,), keys.dtype, device)
        piece_places = allocate((count,), torch.int64, device)
        pieces = allocate((count, plan.width), compute_dtype(values.dtype), device, filled=False)
        launch(
            segments_kernel, grid, device, sink, arguments, keys, places, values, sources, weights,
            piece_keys, piece_places, pieces, *geometry, **meta,
        )  # fmt: skip
        keys, places, values, sources, weights = piece_keys, piece_places, pieces, None, None
    return rows


class _Level(NamedTuple):
    """One launch of `segments_kernel`, and the number of pieces that it leaves."""

    grid: tuple[int]
    geometry: tuple[Any, ...]
    meta: dict[str, Any]
    pieces: int


class _Plan(NamedTuple):
    entries: int
    width: int
    grid: tuple[int]
    index_axes: Axes
    source_axes: Axes
    meta: dict[str, Any]
    levels: list[_Level]


def _plan(layouts: tuple[Any, ...], entry_axes: int, device: torch.device) -> _Plan:
    indices, values, sources, weights = layouts
    count, width = indices.numel, math.prod(values.shape[entry_axes:])
    config = _KEYS.on(device)
    reach = max(count, indices.reach, sources.reach if sources else 0)
    meta = {"INDEX": index_dtype(reach), "BLOCK": config["block"], "num_warps": config["warps"]}
    grid = (ceil_div(count, config["block"]),)
    levels = _levels(count, width, values, sources, weights, entry_axes, device)
    return _Plan(count, width, grid, axes_of(indices), axes_of(sources), meta, levels)


def _levels(
    count: int,
    width: int,
    values: Layout,
    sources: Layout | None,
    weights: Layout | None,
    entry_axes: int,
    device: torch.device,
) -> list[_Level]:
    """Each level sums the pieces of the one before, until one lane walks them all."""
    if count == 0 or width == 0:
        return []
    config = _SUMS.on(device)
    matrix = Matrix.of(values, 0, entry_axes)
    # Where entries lie side by side, a program that keeps to a few columns finds them in cache.
    side_by_side = matrix.rows[0] == 1 and matrix.columns[0] > 1
    columns = tile_columns(width, 2 if side_by_side else config["columns"])
    # Narrow rows get a lane for each thread: more would only make the programs fewer.
    lanes = min(config["block"] // columns, 32 * config["warps"])
    # A walk of twice the length is quicker than another launch.
    steps = count if count <= 2 * config["steps"] else config["steps"]
    walks = ceil_div(count, steps)
    left = 2 * (walks - 1)
    pieces = Layout((left, width), (width, 1), compute_dtype(values.dtype))
    reaches = (each.reach for each in (values, sources, weights) if each)
    reach = max(count + lanes * steps, pieces.numel + width, *reaches)
    meta = {
        "MULTIPLE": matrix.multiple,
        "INDEX": index_dtype(reach),
        "LANES": lanes,
        "COLUMNS": columns,
        "num_warps": config["warps"],
    }
    grid = (ceil_div(walks, lanes) * ceil_div(width, columns),)
    geometry = (
        matrix.rows,
        matrix.columns,
        axes_of(sources),
        axes_of(weights),
        count,
        steps,
        width,
    )
    rest = _levels(left, width, pieces, None, None, 1, device)
    return [_Level(grid, geometry, meta, left), *rest]
