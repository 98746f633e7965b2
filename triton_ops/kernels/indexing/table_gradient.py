"""Builds a table's gradient from `RowGradients`: dense or sparse, by kernels or by PyTorch."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from triton_ops._runtime.dtypes import compute_dtype
from triton_ops._runtime.library import operator
from triton_ops._runtime.replay import replayed
from triton_ops.kernels.indexing.gather import copy_rows
from triton_ops.kernels.segments import RowGradients, dense_gradient


def composed_dense(gradients: RowGradients, dim: int) -> Tensor:
    """`dense_gradient` from PyTorch's operators, for indices that are in range."""
    terms, height, row_shape = gradients.terms(), gradients.height, gradients.row_shape
    drops = gradients.padding_idx >= 0 or gradients.sources is not None
    if drops or gradients.wraps:
        # Dropped entries go to a spare row, since counting them would synchronise.
        rows = gradients.rows()
        rows = torch.where(rows < 0, height, rows)
    else:
        rows = gradients.indices.flatten().long()
    table = terms.new_zeros((*row_shape[:dim], height + drops, *row_shape[dim:]))
    # Each is the one that adds in a fixed order on its device.
    if table.is_cpu:
        table.index_add_(dim, rows, terms.movedim(0, dim))
    else:
        table.movedim(dim, 0).index_put_((rows,), terms, accumulate=True)
    table = table.narrow(dim, 0, height) if drops else table
    return table.to(gradients.values.dtype)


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


@replayed
def sparse_rows(gradients: RowGradients) -> Tensor:
    """The indices of the sparse gradient, one for each entry.

    Leaving dropped entries out would synchronise. They add zeros to a row that is there anyway,
    so that an optimizer does not touch the padding row.
    """
    if gradients.padding_idx < 0 and gradients.sources is None:
        return gradients.indices.flatten().long()
    rows = gradients.rows()
    if rows.numel() == 0:
        return rows
    stand_in = rows.amax()
    stand_in = torch.where(stand_in < 0, max(gradients.padding_idx, 0), stand_in)
    return torch.where(rows < 0, stand_in, rows)


def sparse_values(gradients: RowGradients, kernels: bool) -> Tensor:
    """The values that go with `sparse_rows`, for a table of two axes."""
    indices, values, _, padding_idx, sources, weights, _ = gradients
    count = indices.numel()
    if padding_idx < 0 and sources is None and weights is None:
        return values.reshape(count, gradients.width)
    if not kernels:
        rows, terms = gradients.entries()
        # On the CPU, listing the dropped entries is free, and saves a pass over the others.
        if values.is_cpu and sources is not None:
            return terms.index_fill_(0, (rows < 0).nonzero()[:, 0], 0).to(values.dtype)
        return torch.where(rows[:, None] < 0, 0, terms).to(values.dtype)
    return _gathered_values(gradients)


@replayed
def _gathered_values(gradients: RowGradients) -> Tensor:
    indices, values, _, padding_idx, sources, weights, _ = gradients
    count = indices.numel()
    sources = torch.arange(count, device=values.device) if sources is None else sources.flatten()
    if padding_idx >= 0:
        sources = sources.masked_fill(indices.flatten() == padding_idx, -1)
    weights = None if weights is None else weights.contiguous()
    return copy_rows(values, sources, 0, gradients.entry_axes, weights=weights)


def over_frequency(gradients: RowGradients) -> RowGradients:
    """Divide each entry by the number of entries that its row has."""
    rows = gradients.rows() + 1
    counts = rows.new_zeros(gradients.height + 1).index_add_(0, rows, torch.ones_like(rows))
    counts = counts[rows].view(gradients.indices.shape).to(compute_dtype(gradients.values.dtype))
    weights = 1 if gradients.weights is None else gradients.weights
    return gradients._replace(weights=weights / counts)
