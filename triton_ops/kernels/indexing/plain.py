"""The lookups and their gradients from PyTorch's operators."""

from __future__ import annotations

import torch
from torch import Tensor

from triton_ops._runtime.dtypes import compute_dtype
from triton_ops.kernels.engines.segments import RowGradients


def plain_bag_sums(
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


def composed_weight_gradient(table: Tensor, gradients: RowGradients) -> Tensor:
    """`weight_gradient` from PyTorch's operators."""
    rows, terms = gradients.entries()
    dropped = (rows < 0)[:, None]
    found = table.index_select(0, rows.clamp_min(0)).masked_fill(dropped, 0)
    products = found * terms.masked_fill(dropped, 0)
    return products.sum(1).reshape(gradients.indices.shape).to(table.dtype)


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


def over_frequency(gradients: RowGradients) -> RowGradients:
    """Divide each entry by the number of entries that its row has."""
    rows = gradients.rows() + 1
    counts = rows.new_zeros(gradients.height + 1).index_add_(0, rows, torch.ones_like(rows))
    counts = counts[rows].view(gradients.indices.shape).to(compute_dtype(gradients.values.dtype))
    weights = 1 if gradients.weights is None else gradients.weights
    return gradients._replace(weights=weights / counts)
