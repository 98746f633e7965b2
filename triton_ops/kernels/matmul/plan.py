"""Plans and launches a matrix product."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from triton_ops._runtime.dtypes import compute_dtype, index_dtype
from triton_ops._runtime.language import JitFunction
from triton_ops._runtime.launch import allocate, launch
from triton_ops._runtime.layout import (
    Axis,
    Layout,
    broadcast_shape,
    merged_axes,
    vector_multiple,
)
from triton_ops.formulas.elementary import identity
from triton_ops.kernels.common.gemm_config import Tiler, input_precision, split_depth
from triton_ops.kernels.engines.pointwise import map_into
from triton_ops.kernels.matmul.kernels import matmul_kernel

_TILER = Tiler("matmul")
# The places of the tensors among an `Axis`'s strides.
_OUT, _A, _B = range(3)


def multiply_into(
    out: Tensor,
    a: Tensor,
    b: Tensor,
    bias: Tensor | None = None,
    activation: JitFunction = identity,
    preactivation: Tensor | None = None,
    *,
    settings: Any = torch.backends.cuda.matmul,
) -> None:
    """Write activation(a·b + bias), with a·b summed over the batch axes that `out` lacks.

    `a`, `b` and `out` are matrices or batches of them, and `bias` has a number for each column.
    `out` has no gaps, and `preactivation`, which receives a·b + bias, has its strides.
    """
    if out.numel() == 0:
        return
    a, b, device = _with_unit_stride(a), _with_unit_stride(b), out.device
    grid, count, geometry, meta = _plan(out, a, b, 0 if bias is None else bias.stride(0), settings)

    def run(target: Tensor, preactivation: Tensor | None, activation: JitFunction) -> None:
        arguments = (a, b, bias, target, preactivation, *geometry)
        launch(matmul_kernel, grid, device, *arguments, ACTIVATION=activation, **meta)

    if count == 1:
        run(out, preactivation, activation)
        return
    wide = compute_dtype(a.dtype)
    parts = allocate((count, *out.shape), wide, device, (out.numel(), *out.stride()))
    run(parts, None, identity)
    total = out if activation is identity else allocate(out.shape, wide, device, out.stride())
    map_into((total,), (identity,), (parts,), wide)
    if preactivation is not None:
        map_into((out, preactivation), (activation, identity), (total,), wide)
    elif total is not out:
        map_into((out,), (activation,), (total,), wide)


def _with_unit_stride(matrices: Tensor) -> Tensor:
    """Copy an operand that is contiguous along neither side, such as the gradient of a sum.

    The kernel would read it a number at a time, once for each tile that it meets.
    """
    if 1 in matrices.stride()[-2:] or 1 in matrices.shape[-2:]:
        return matrices
    dense = allocate(matrices.shape, matrices.dtype, matrices.device)
    map_into((dense,), (identity,), (matrices,), compute_dtype(matrices.dtype))
    return dense


class _Axes(NamedTuple):
    """The loops of a product. `kept` and `summed` are the batch axes, innermost first."""

    rows: Axis
    columns: Axis
    depth: Axis
    kept: list[Axis]
    summed: list[Axis]


def _axes(out: Layout, a: Layout, b: Layout) -> _Axes:
    """The fewest loops: a batch axis that carries on a side of the matrices becomes part of it."""
    out_sides, a_sides, b_sides = (each.strides_in(each.shape)[-2:] for each in (out, a, b))
    rows = Axis(a.shape[-2], (out_sides[0], a_sides[0], 0))
    columns = Axis(b.shape[-1], (out_sides[1], 0, b_sides[1]))
    depth = Axis(a.shape[-1], (0, a_sides[1], b_sides[0]))

    batches = [Layout(shape[:-2], strides[:-2], dtype) for shape, strides, dtype in (out, a, b)]
    shape = broadcast_shape("matmul", {"a": batches[_A].shape, "b": batches[_B].shape})
    kept, summed = [], []
    for axis in merged_axes(shape, batches):
        if axis.strides[_OUT] == 0:
            if joined := _joined(depth, axis):
                depth = joined
            else:
                summed.append(axis)
        elif axis.strides[_B] == 0 and (joined := _joined(rows, axis)):
            rows = joined
        elif axis.strides[_A] == 0 and (joined := _joined(columns, axis)):
            columns = joined
        else:
            kept.append(axis)
    if depth.size == 0 or 0 in shape:
        depth, summed = depth._replace(size=0), []
    return _Axes(rows, columns, depth, kept, summed)


def _joined(inner: Axis, outer: Axis) -> Axis | None:
    if inner.size == 1:
        return outer
    carries_on = outer.strides == tuple(inner.size * stride for stride in inner.strides)
    return Axis(inner.size * outer.size, inner.strides) if carries_on else None


def _has_vectors(operand: int, axes: list[Axis]) -> bool:
    """Whether the operand's contiguous runs, and the steps between them, come in fours."""
    steps = (axis.size if axis.strides[operand] == 1 else axis.strides[operand] for axis in axes)
    return all(vector_multiple(step) > 1 for step in steps)


def _plan(result: Tensor, left: Tensor, right: Tensor, bias_stride: int, settings: Any) -> Any:
    """The grid, the number of parts, the arguments after the tensors, and the constants."""
    out, a, b, device = *map(Layout.of, (result, left, right)), result.device
    dtype, aligned = a.dtype, (left.data_ptr() | right.data_ptr()) % 16 == 0
    rows, columns, depth, kept, summed = _axes(out, a, b)
    vectors = aligned and all(
        _has_vectors(operand, [rows, columns, depth, *kept, *summed]) for operand in (_A, _B)
    )
    sizes = (rows.size, columns.size, depth.size)
    tiling = _TILER.tile(*sizes, dtype, input_precision(dtype, settings), device, vectors=vectors)
    tiles = tiling.tiles * math.prod(axis.size for axis in kept)
    steps = tiling.steps * math.prod(axis.size for axis in summed)
    parts, share = split_depth(tiles, steps, device)

    a_strides = tuple(axis.strides[_A] for axis in (rows, depth, *kept, *summed))
    b_strides = tuple(axis.strides[_B] for axis in (depth, columns, *kept, *summed))
    out_strides = tuple(axis.strides[_OUT] for axis in (rows, columns, *kept))
    out_strides += (out.numel if parts > 1 else 0,)
    sides = (rows, columns, depth)
    reaches = (a.reach, b.reach, parts * out.numel, bias_stride * columns.size, depth.size, steps)
    batches = [tuple(axis.size for axis in axes) for axes in (kept, summed)]
    geometry = (
        bias_stride,
        *sizes,
        steps,
        share,
        parts,
        *batches,
        a_strides,
        b_strides,
        out_strides,
    )
    meta = tiling.meta | {
        # Only a side that some tensor is contiguous along needs a mask that holds over a vector.
        "SIZE_MULTIPLES": tuple(vector_multiple(s.size) if 1 in s.strides else 1 for s in sides),
        "A_MULTIPLES": tuple(map(vector_multiple, a_strides)),
        "B_MULTIPLES": tuple(map(vector_multiple, b_strides)),
        "OUT_MULTIPLES": tuple(map(vector_multiple, out_strides)),
        "INDEX": index_dtype(max(reaches)),
    }
    return (tiles * parts,), parts, geometry, meta
