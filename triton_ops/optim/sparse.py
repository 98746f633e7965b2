"""The step of one parameter whose gradient names only some of its rows."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from triton_ops._runtime.backend import uses_kernels
from triton_ops._runtime.checks import check_indices
from triton_ops._runtime.torch_compat import (
    coo_indices,
    coo_values,
)
from triton_ops.kernels.engines.multi_tensor import sparse as rows
from triton_ops.kernels.engines.multi_tensor.batch import Entry
from triton_ops.kernels.engines.multi_tensor.settings import Scaling, Settings
from triton_ops.kernels.engines.segments import RowGradients
from triton_ops.optim import plain
from triton_ops.optim.planning import Job, Request, entry_of, prepared
from triton_ops.optim.sharding import Spread, is_sharded
from triton_ops.optim.state import COMPENSATION, State


def sparse_job(
    request: Request,
    parameter: Tensor,
    gradient: Tensor | RowGradients,
    state: Mapping[Tensor, State],
    fresh: dict[Tensor, State],
) -> Job:
    """`gradient` is a COO tensor, or an embedding's description of one."""
    name = request.optimizer
    if is_sharded(parameter) or parameter.is_complex():
        kind = "complex" if parameter.is_complex() else "sharded"
        raise NotImplementedError(f"{name}: a {kind} parameter cannot take a sparse gradient")
    if isinstance(gradient, Tensor):
        own = prepared(request, parameter, gradient, state, fresh)
        for size, indices in zip(gradient.shape, coo_indices(gradient), strict=False):
            check_indices(name, "a sparse gradient's index", indices, 0, size)
        kernels = not request.differentiable and uses_kernels(parameter.device)
        entry = entry_of(request.schema, parameter, gradient, own)
        named = rows_of(gradient) if kernels else None
    else:
        own = prepared(request, parameter, None, state, fresh)
        entry, named = entry_of(request.schema, parameter, None, own), gradient
    return _SparseJob(
        entry, named, request.settings, COMPENSATION in request.schema.keys(parameter)
    )


def rows_of(gradient: Tensor) -> RowGradients:
    """A COO tensor, with its sparse axes numbered as one."""
    indices, sizes = coo_indices(gradient), gradient.shape[: gradient.sparse_dim()]
    if len(sizes) == 1:
        return RowGradients(indices[0], coo_values(gradient), sizes[0])
    numbers = indices.new_zeros(indices.shape[1])
    for size, index in zip(sizes, indices, strict=True):
        # An index out of range must not pass for another row's.
        inside = (numbers >= 0) & (index >= 0) & (index < size)
        numbers = torch.where(inside, numbers * size + index, -2)
    return RowGradients(numbers, coo_values(gradient), math.prod(sizes))


class _SparseJob(NamedTuple):
    entry: Entry
    # None on the plain path.
    named: RowGradients | None
    settings: Settings
    kahan: bool

    def square_sums(self) -> Iterator[tuple[Spread, Tensor]]:
        named = self.named
        yield (), plain.square_sum(self.entry.gradient) if named is None else rows.square_sum(named)

    def run(self, scaling: Scaling) -> None:
        if self.named is None:
            plain.update(self.entry, self.settings, scaling, kahan=self.kahan)
        else:
            rows.update_rows(self.entry, self.named, self.settings, scaling, kahan=self.kahan)
            torch.autograd.graph.increment_version(self.entry.operands)
