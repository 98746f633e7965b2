"""What the backward pass of `embedding_bag` needs besides the sums over rows."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from triton_ops._runtime.dtypes import TRITON_DTYPES, compute_dtype, index_dtype
from triton_ops._runtime.launch import allocate, launch
from triton_ops._runtime.layout import Layout, ceil_div
from triton_ops._runtime.library import operator
from triton_ops._runtime.tuning import Tunable
from triton_ops.kernels.indexing.bag_kernels import owners_kernel, weight_gradient_kernel
from triton_ops.kernels.segments import RowGradients
from triton_ops.kernels.segments.numbering import Matrix, axes_of, tile_columns

_OWNERS = Tunable("indexing.owners", {"block": 256, "warps": 4}, small={"block": 64, "warps": 1})
_DOTS = Tunable(
    "indexing.dots",
    {"block": 2048, "columns": 512, "warps": 4},
    small={"block": 256, "columns": 16, "warps": 1},
    candidates=[{"block": block, "columns": 512, "warps": 4} for block in (1024, 2048, 4096)],
)


def _owner_dtype(bags: int) -> torch.dtype:
    return torch.int32 if bags < 2**31 else torch.int64


def _fake_owners(offsets: Tensor, sizes: Tensor, count: int, bags: int, mean: bool, _: bool) -> Any:
    return offsets.new_empty(count, dtype=_owner_dtype(bags)), sizes.new_empty(count if mean else 0)


@operator("bag_owners", _fake_owners, has_plain_path=True)
def bag_owners(
    offsets: Tensor, sizes: Tensor, count: int, bags: int, mean: bool, kernels: bool
) -> tuple[Tensor, Tensor]:
    """Each entry's bag, or −1 past the last, and for a mean its share of that bag."""
    device, dtype = offsets.device, _owner_dtype(bags)
    if not kernels:
        starts = offsets.new_zeros(count + 1).index_add_(0, offsets, torch.ones_like(offsets))
        owners = starts[:count].cumsum(0) - 1
        shares = torch.cat([sizes.clamp_min(1).reciprocal(), sizes.new_ones(1)])
        return owners.masked_fill(owners == bags, -1).to(dtype), shares.take(owners[: count * mean])
    config, (offset_count,), (stride,) = _OWNERS.on(device), offsets.shape, offsets.stride()
    owners, shares = (
        allocate((count,), dtype, device),
        allocate((count * mean,), sizes.dtype, device),
    )
    launch(
        owners_kernel, (ceil_div(count, config["block"]),), device,
        offsets, sizes if mean else None, owners, shares if mean else None,
        stride, offset_count, count, bags, max(offset_count - 1, 0).bit_length(),
        INDEX=index_dtype(max(count, 2 * offset_count * max(stride, 1))),
        BLOCK=config["block"], num_warps=config["warps"],
    )  # fmt: skip
    return owners, shares


def composed_weight_gradient(table: Tensor, gradients: RowGradients) -> Tensor:
    """`weight_gradient` from PyTorch's operators."""
    rows, terms = gradients.entries()
    dropped = (rows < 0)[:, None]
    found = table.index_select(0, rows.clamp_min(0)).masked_fill(dropped, 0)
    products = found * terms.masked_fill(dropped, 0)
    return products.sum(1).reshape(gradients.indices.shape).to(table.dtype)


@operator(
    "bag_weight_gradient",
    lambda table, indices, *_: table.new_empty(indices.shape),
    has_plain_path=True,
)
def weight_gradient(
    table: Tensor,
    indices: Tensor,
    values: Tensor,
    sources: Tensor | None,
    padding: int,
    kernels: bool,
) -> Tensor:
    """The gradient of `per_sample_weights`. The arguments are as in `RowGradients`."""
    gradients = RowGradients(indices, values, table.shape[0], padding, sources)
    if not kernels:
        return composed_weight_gradient(table, gradients)
    device = table.device
    layouts = (Layout.of(table), Layout.of(indices), Layout.of(values))
    grid, geometry, meta = _plan(*layouts, gradients.entry_axes, device)
    out = allocate(indices.shape, table.dtype, device)
    arguments = (table, indices, values, sources, out, padding, *geometry)
    launch(weight_gradient_kernel, grid, device, *arguments, **meta)
    return out


def _plan(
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
