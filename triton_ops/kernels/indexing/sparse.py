"""A table's gradient as the indices and values of a COO tensor."""

from __future__ import annotations

import torch
from torch import Tensor

from triton_ops._runtime.replay import replayed
from triton_ops.kernels.engines.segments import RowGradients
from triton_ops.kernels.indexing.plan import copy_rows


@replayed
def sparse_rows(gradients: RowGradients) -> Tensor:
    """The indices of the sparse gradient, one for each entry.

    Leaving dropped entries out would synchronise. They add zeros to a row that is there anyway,
    so that an optimizer does not touch the padding row. If every entry is dropped they go to the
    padding row, where our optimizers ignore zeros.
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
