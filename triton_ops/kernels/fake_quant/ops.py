"""The forward and backward passes, as PyTorch operators."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from triton_ops._runtime.dtypes import compute_dtype
from triton_ops._runtime.launch import allocate, allocate_as, launch
from triton_ops._runtime.layout import Layout
from triton_ops._runtime.library import operator
from triton_ops.formulas.elementary import identity
from triton_ops.kernels.engines.pointwise import map_into
from triton_ops.kernels.fake_quant.kernels import quantise_kernel, route_kernel
from triton_ops.kernels.fake_quant.plan import Plan, matrix_of, plan


def _readable(tensor: Tensor, planned: Plan) -> Tensor:
    if not planned.needs_copy:
        return tensor
    copy = allocate_as(planned.matrix.layout, tensor.device)
    map_into([copy], (identity,), [tensor], compute_dtype(tensor.dtype))
    return copy


def _from(tensor: Tensor | None, offset: int) -> Tensor | None:
    """The rest of a single row, `offset` elements into its memory."""
    if tensor is None or offset == 0:
        return tensor
    return tensor.as_strided((Layout.of(tensor).reach + 1,), (1,))[offset:]


def _fake_quantise(
    x: Tensor, low: Tensor, high: Tensor, axis: int | None, first: int, last: int, bits: int
) -> tuple[Tensor, Tensor]:
    matrix = matrix_of(Layout.of(x), axis)
    marks = x.new_empty(matrix.marks_shape(bits), dtype=torch.uint8)
    return x.new_empty_strided(x.shape, matrix.layout.strides), marks


@operator("fake_quant", _fake_quantise)
def quantise(
    x: Tensor, low: Tensor, high: Tensor, axis: int | None, first: int, last: int, bits: int
) -> tuple[Tensor, Tensor]:
    """The value, and marks of 0, 1 or 2 `bits`, for the integers `first` to `last`."""
    device, layout = x.device, Layout.of(x)
    planned = plan(layout, axis, layout.strides, bits, device)
    matrix, x = planned.matrix, _readable(x, planned)
    y = allocate_as(matrix.layout, device)
    marks = allocate(planned.marks_shape, torch.uint8, device)
    limits = (matrix.channels, *((low.stride(0), high.stride(0)) if low.dim() else (0, 0)))
    for left, _, grid, geometry, meta in planned.pieces:
        source = _from(x, left * planned.column_stride)
        targets = _from(y, left), _from(marks, left * bits // 8) if bits else None
        arguments = (source, low, high, *targets, *geometry, *limits, first, last)
        launch(quantise_kernel, grid, device, *arguments, **meta)
    return y, marks


def _fake_route(
    g: Tensor, marks: Tensor, strides: list[int], axis: int | None, to_x: bool, to_limits: bool
) -> list[Tensor]:
    found: list[Any] = [g.new_empty_strided(g.shape, strides)] if to_x else []
    channels = 1 if axis is None else g.shape[axis]
    return found + ([g.new_empty((2, channels), dtype=compute_dtype(g.dtype))] if to_limits else [])


@operator("fake_quant_backward", _fake_route)
def route(
    g: Tensor, marks: Tensor, strides: list[int], axis: int | None, to_x: bool, to_limits: bool
) -> list[Tensor]:
    """dx, with the value's `strides`, then the limits' gradients stacked; each if it is wanted.

    The marks must have two bits with `to_limits`, and one without.
    """
    device, compute, bits = g.device, compute_dtype(g.dtype), 1 + to_limits
    like = Layout(tuple(g.shape), tuple(strides), g.dtype)
    planned = plan(like, axis, g.stride(), bits, device)
    matrix, g = planned.matrix, _readable(g, planned)
    dx = allocate_as(like, device) if to_x else None
    parts = None
    if to_limits:
        repeats = 1 if matrix.by_column else matrix.rows // max(matrix.channels, 1)
        parts = allocate((planned.walks, 2, repeats, matrix.channels), compute, device)
    for left, first_walk, grid, geometry, meta in planned.pieces:
        sources = _from(g, left * planned.column_stride), _from(marks, left * bits // 8)
        targets = _from(dx, left), _from(parts, 2 * first_walk)
        launch(route_kernel, grid, device, *sources, *targets, *geometry, **meta)
    found = [] if dx is None else [dx]
    if parts is not None:
        sums = parts
        if parts.numel() != 2 * matrix.channels:
            sums = allocate((2, 1, matrix.channels), compute, device)
            map_into([sums], (identity,), [parts], compute)
        found.append(sums.view(2, matrix.channels))
    return found


def unpacked(marks: Tensor, like: Layout, axis: int | None, bits: int) -> Tensor:
    """One mark for each element of the value, which lies as `like` does."""
    shifts = torch.arange(0, 8, bits, dtype=torch.uint8, device=marks.device)
    rows = ((marks[:, :, None] >> shifts) & (2**bits - 1)).flatten(1)
    return (
        rows[:, : matrix_of(like, axis).columns].contiguous().as_strided(like.shape, like.strides)
    )
