"""Cuts the logits into chunks that fit a budget of bytes. It always allows one row."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from triton_ops._runtime.dtypes import compute_dtype
from triton_ops._runtime.launch import allocate
from triton_ops._runtime.layout import ceil_div
from triton_ops._runtime.tuning import Tunable

# By default a chunk takes `bytes`, or more if it would have fewer than `rows`. Each chunk adds to
# the weight's whole gradient, and with fewer rows that traffic outlasts the product. A slice of the
# vocabulary does the same to the input's gradient, and so has at least `columns`.
_CHUNK = Tunable(
    "output_head",
    {"bytes": 2**29, "rows": 2048, "columns": 1024},
    small={"bytes": 2**11, "rows": 8, "columns": 16},
)


class Chunks(NamedTuple):
    """The most rows and columns of a chunk."""

    rows: int
    columns: int

    def scratch(self, like: Tensor) -> Tensor:
        return allocate((self.rows, _padded(self.columns)), like.dtype, like.device, filled=False)


def spans(total: int, step: int) -> list[slice]:
    return [slice(start, min(start + step, total)) for start in range(0, total, step)]


def _padded(columns: int) -> int:
    """cuBLAS's fast kernels need rows that start on 16 bytes, and are best on 128."""
    multiple = 64 if columns > 64 else 8
    return ceil_div(columns, multiple) * multiple


def _rounded_down(count: int, multiple: int) -> int:
    return count // multiple * multiple or count


def _budget(weight: Tensor, scratch_bytes: int | None) -> int:
    config = _CHUNK.on(weight.device)
    row = _padded(len(weight)) * weight.itemsize
    return max(config["bytes"], config["rows"] * row) if scratch_bytes is None else scratch_bytes


def _sum_bytes(weight: Tensor) -> int:
    return weight.numel() * compute_dtype(weight.dtype).itemsize


def holds_weight_gradient(weight: Tensor, scratch_bytes: int | None) -> bool:
    """Whether the budget has room for the sum of the weight's gradient, and for chunks beside it.

    With chunks under an eighth of its size, adding to it would cost more than a fourth product.
    """
    if scratch_bytes is None:
        return True
    left = scratch_bytes - _sum_bytes(weight)
    return left >= _sum_bytes(weight) // 8 and left >= _padded(weight.shape[0]) * weight.itemsize


def whole_rows(x: Tensor, weight: Tensor, scratch_bytes: int | None, summing: bool) -> Chunks:
    """`summing` says that the sum of the weight's gradient is held too."""
    budget = _budget(weight, scratch_bytes)
    if summing and scratch_bytes is not None:
        budget -= _sum_bytes(weight)
    rows = budget // (_padded(len(weight)) * weight.itemsize)
    return Chunks(max(len(x) if rows >= len(x) else _rounded_down(rows, 128), 1), len(weight))


def vocabulary_slices(
    x: Tensor, weight: Tensor, scratch_bytes: int | None, staged: torch.dtype | None
) -> Chunks:
    """A slice of the weight's gradient is summed in the dtype `staged`, if not where it belongs."""
    budget = _budget(weight, scratch_bytes)
    staging = weight.shape[1] * staged.itemsize if staged else 0
    columns = budget // max(len(x) * x.itemsize + staging, 1)
    if columns < (fewest := _CHUNK.on(x.device)["columns"]):
        columns = max(columns, min(fewest, budget // (2 * max(staging, x.itemsize))), 8)
    columns = min(_rounded_down(columns // 8 * 8, 64), len(weight))
    rows = (budget - columns * staging) // (_padded(columns) * x.itemsize)
    return Chunks(max(min(rows, len(x)), 1), columns)
