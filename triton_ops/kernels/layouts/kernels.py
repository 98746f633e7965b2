"""Copies between a matrix and its blocked form, in which the columns come in blocks of 16.

NC1HWC0 and FRACTAL_NZ are both that form. In the first, the rows are the pixels and the columns are
the channels. In the second, the rows are padded to a multiple of 16 too.
"""

from __future__ import annotations

from triton_ops._runtime.language import jit, tl
from triton_ops.kernels.common.addressing import known_multiple, locate

BLOCK = 16
_BLOCK = tl.constexpr(BLOCK)


@jit(do_not_specialize=["rows", "padded_rows", "columns"])
def blocked_copy_kernel(
    source: tl.tensor,
    target: tl.tensor,
    batch_axes: tl.tuple,
    row_axes: tl.tuple,
    column_strides: tl.tuple,
    rows: tl.tensor,
    padded_rows: tl.tensor,
    columns: tl.tensor,
    PACK: tl.constexpr,
    ROW_MAJOR: tl.constexpr,
    ROW_VECTOR: tl.constexpr,
    COLUMN_VECTOR: tl.constexpr,
    INDEX: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Each program copies one tile of one matrix: into blocks with zeros if PACK, else out of them.

    The strides are the source's, and the target is dense. The matrix has vectors along its rows or
    along its columns, and their length divides its other strides.
    """
    program = tl.program_id(0).to(INDEX)
    column = program % tl.cdiv(columns, COLUMNS) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    program //= tl.cdiv(columns, COLUMNS)
    row = program % tl.cdiv(padded_rows, ROWS) * ROWS + tl.arange(0, ROWS)[:, None]
    matrix = program // tl.cdiv(padded_rows, ROWS)
    block, lane, blocks = column // _BLOCK, column % _BLOCK, tl.cdiv(columns, _BLOCK)
    rows, columns = known_multiple(rows, ROW_VECTOR), known_multiple(columns, COLUMN_VECTOR)
    inside = (row < rows) & (column < columns)

    if PACK:
        offset = locate(matrix, batch_axes, ROW_VECTOR * COLUMN_VECTOR)
        offset += locate(row, row_axes, COLUMN_VECTOR)
        offset += column * known_multiple(column_strides[0], ROW_VECTOR)
        values = tl.load(source + offset, inside, 0)
        offset = ((matrix * blocks + block) * padded_rows + row) * _BLOCK + lane
        tl.store(target + offset, values, (row < padded_rows) & (block < blocks))
    else:
        offset = locate(matrix, batch_axes)
        offset += locate(row, row_axes)
        offset += block * column_strides[1] + lane * column_strides[0]
        values = tl.load(source + offset, (row < rows) & (block < blocks))
        if ROW_MAJOR:
            offset = (matrix * rows + row) * columns + column
        else:
            offset = (matrix * columns + column) * rows + row
        tl.store(target + offset, values, inside)
