"""The registered operators of the lookups and their gradients."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor

from triton_ops._runtime.checks import check_indices
from triton_ops._runtime.devices import on_host
from triton_ops._runtime.dtypes import compute_dtype, index_dtype
from triton_ops._runtime.launch import allocate, launch
from triton_ops._runtime.layout import Layout, ceil_div
from triton_ops._runtime.library import operator
from triton_ops._runtime.recording import on_every_call
from triton_ops._runtime.tuning import Tunable
from triton_ops.formulas.elementary import identity
from triton_ops.kernels.engines.pointwise import map_into
from triton_ops.kernels.engines.segments import RowGradients, dense_gradient
from triton_ops.kernels.indexing.kernels import (
    bag_kernel,
    over_size,
    owners_kernel,
    weight_gradient_kernel,
)
from triton_ops.kernels.indexing.plain import (
    composed_dense,
    composed_weight_gradient,
    plain_bag_sums,
)
from triton_ops.kernels.indexing.plan import copy_rows, plan_bags, plan_dots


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
        return plain_bag_sums(table, indices, offsets, weights, padding, mean, bags)

    layouts = tuple([t if t is None else Layout.of(t) for t in (table, indices, offsets, weights)])
    parts, grid, geometry, meta = plan_bags(layouts, bags, device)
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
        map_into([out], (over_size,), [sums, sizes[:, None]], compute)
    elif parts > 1:
        map_into([out], (identity,), [sums], compute)
    return out, sizes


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


_OWNERS = Tunable("indexing.owners", {"block": 256, "warps": 4}, small={"block": 64, "warps": 1})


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
    grid, geometry, meta = plan_dots(*layouts, gradients.entry_axes, device)
    out = allocate(indices.shape, table.dtype, device)
    arguments = (table, indices, values, sources, out, padding, *geometry)
    launch(weight_gradient_kernel, grid, device, *arguments, **meta)
    return out


def _fake_dense(indices: Tensor, values: Tensor, *rest: Any) -> Tensor:
    *fields, dim, _ = rest
    gradients = RowGradients(indices, values, *fields)
    shape = gradients.row_shape
    return values.new_empty((*shape[:dim], gradients.height, *shape[dim:]))


@operator("table_gradient", _fake_dense, has_plain_path=True)
def dense(
    indices: Tensor,
    values: Tensor,
    height: int,
    padding_idx: int,
    sources: Tensor | None,
    weights: Tensor | None,
    wraps: bool,
    dim: int,
    kernels: bool,
) -> Tensor:
    """The dense gradient, from the fields of a `RowGradients`."""
    gradients = RowGradients(indices, values, height, padding_idx, sources, weights, wraps)
    return (dense_gradient if kernels else composed_dense)(gradients, dim)
