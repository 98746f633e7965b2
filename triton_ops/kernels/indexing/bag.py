"""The forward pass of `embedding_bag`: the sum or the mean of each bag of rows."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from triton_ops._runtime.checks import check_indices
from triton_ops._runtime.devices import on_host
from triton_ops._runtime.dtypes import TRITON_DTYPES, compute_dtype, index_dtype
from triton_ops._runtime.language import jit, tl
from triton_ops._runtime.launch import ASSERTING, allocate, launch
from triton_ops._runtime.layout import Layout, ceil_div
from triton_ops._runtime.library import operator
from triton_ops._runtime.recording import on_every_call
from triton_ops._runtime.tuning import Tunable
from triton_ops.formulas.elementary import identity
from triton_ops.kernels.indexing.bag_kernels import bag_kernel
from triton_ops.kernels.pointwise import map_into
from triton_ops.kernels.segments.numbering import Matrix, axes_of, tile_columns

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
_ENOUGH_PROGRAMS = 1024
# Each scalar access holds an address in registers.
_SCALARS_A_THREAD = 4


def bag_count(indices: Tensor, offsets: Tensor | None, include_last_offset: bool) -> int:
    return indices.shape[0] if offsets is None else offsets.shape[0] - int(include_last_offset)


def _fake_sums(table: Tensor, indices: Tensor, offsets: Any, *rest: Any) -> tuple[Tensor, Tensor]:
    _, _, mean, include_last_offset, _ = rest
    bags = bag_count(indices, offsets, include_last_offset)
    sizes = table.new_empty(bags if mean else 0, dtype=compute_dtype(table.dtype))
    return table.new_empty(bags, table.shape[1]), sizes


@operator("bag_sums", _fake_sums, has_plain_path=True)
def bag_sums(
    table: Tensor,
    indices: Tensor,
    offsets: Tensor | None,
    weights: Tensor | None,
    padding: int,
    mean: bool,
    include_last_offset: bool,
    kernels: bool,
) -> tuple[Tensor, Tensor]:
    """Each bag's sum or mean, and for a mean how many entries it had, padding aside."""
    (height, width), device = table.shape, table.device
    bags, compute = bag_count(indices, offsets, include_last_offset), compute_dtype(table.dtype)
    if height == 0 and indices.numel():
        raise RuntimeError("embedding_bag: input has indices, but weight has no rows")
    check_indices("embedding_bag", "index", indices, 0, height, error=RuntimeError)
    if offsets is not None and on_host(offsets) and offsets.numel():
        _check_offsets(offsets, indices.numel())
    if bags == 0 or width == 0 or indices.numel() == 0:
        return table.new_zeros(bags, width), table.new_zeros(bags * mean, dtype=compute)
    if not kernels:
        return _plain_sums(table, indices, offsets, weights, padding, mean, bags)

    layouts = tuple([t if t is None else Layout.of(t) for t in (table, indices, offsets, weights)])
    parts, grid, geometry, meta = _plan(layouts, bags, device)
    out = sums = allocate((bags, width), table.dtype, device)
    sizes = held = allocate((bags * mean,), compute, device)
    if parts > 1:
        sums = allocate((parts, bags, width), compute, device)
        held = allocate((parts, bags * mean), compute, device)
    launch(
        bag_kernel, grid, device, table, indices, offsets, weights, sums, held if mean else None,
        padding, *geometry, DIVIDES=mean and parts == 1, **meta,
    )  # fmt: skip
    if parts > 1 and mean:
        map_into([sizes], (identity,), [held], compute)
        map_into([out], (_over_size,), [sums, sizes[:, None]], compute)
    elif parts > 1:
        map_into([out], (identity,), [sums], compute)
    return out, sizes


@jit
def _over_size(total: tl.tensor, size: tl.tensor) -> tl.tensor:
    return total / tl.maximum(size, 1)


@on_every_call
def _check_offsets(offsets: Tensor, count: int) -> None:
    """As `check_indices`, this leaves a GPU's tensors to the kernel."""
    starts = offsets.numpy()
    if starts[0] != 0:
        raise RuntimeError(f"embedding_bag: offsets[0] has to be 0, but got {starts[0]}")
    for i in np.flatnonzero(starts[1:] < starts[:-1])[:1]:
        raise RuntimeError(
            f"embedding_bag: offsets must not fall, but offsets[{i}] is {starts[i]} "
            f"and offsets[{i + 1}] is {starts[i + 1]}"
        )
    if starts[-1] > count:
        raise RuntimeError(
            f"embedding_bag: offsets[-1] can not be greater than input's length {count}, "
            f"but got {starts[-1]}"
        )


def _plain_sums(
    table: Tensor,
    indices: Tensor,
    offsets: Tensor | None,
    weights: Tensor | None,
    padding: int,
    mean: bool,
    bags: int,
) -> tuple[Tensor, Tensor]:
    dtype, compute, count = table.dtype, compute_dtype(table.dtype), indices.numel()
    if offsets is None:
        offsets = torch.arange(0, count, indices.shape[1], device=table.device)
    indices, padded = indices.flatten(), None if padding < 0 else padding
    if dtype != compute:
        # PyTorch may round to 16 bits before it divides. Widen only the rows that are read.
        table, places = table.index_select(0, indices), torch.arange(count + 1, device=table.device)
        table = torch.nn.functional.pad(table.to(compute), (0, 0, 0, 1))
        indices, padded = places[:-1].masked_fill(indices == padding, count), count
    weights = None if weights is None else weights.flatten().to(compute)
    # A last offset is taken for one more bag, which then holds any entries after it.
    out, _, sizes, _ = torch.embedding_bag(
        table.detach(), indices, offsets, False, int(mean), False, weights, False, padded
    )
    return out[:bags].to(dtype), sizes[: bags * mean].to(compute)


class _Plan(NamedTuple):
    parts: int
    grid: tuple[int]
    geometry: tuple[Any, ...]
    meta: dict[str, Any]


def _plan(layouts: tuple[Any, ...], bags: int, device: torch.device) -> _Plan:
    table, indices, offsets, weights = layouts
    config, matrix, count = _BAGS.on(device), Matrix.of(table, 0, 1), indices.numel
    run = matrix.multiple if matrix.columns == (1,) else 1
    block = min(config["block"], _SCALARS_A_THREAD * run * 32 * config["warps"])
    columns = tile_columns(matrix.width, min(config["columns"], block))
    length = ceil_div(count, bags)
    # Three sizes of tile, so that ragged batches seldom compile: for short, middling and long bags.
    entries = min(1 if length < 8 else 4 if length < 128 else block, block // columns)
    group = block // (columns * entries)
    programs = ceil_div(bags, group) * ceil_div(matrix.width, columns)
    parts = max(min(_ENOUGH_PROGRAMS // programs, length // (entries * config["steps"])), 1)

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
    return _Plan(parts, (programs * parts,), (*axes, *bounds, *sizes), meta)
