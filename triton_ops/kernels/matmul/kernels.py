"""The matrix product: batched, broadcast, and summed over the batch axes that the output lacks."""

from __future__ import annotations

from triton_ops._runtime.language import jit, tl
from triton_ops.kernels.common.addressing import known_multiple, offset_of
from triton_ops.kernels.common.gemm import (
    add_bias,
    at_least_one,
    halves,
    multiply_add,
    zero_tile,
)
from triton_ops.kernels.common.memory import store

# Programs go down a band of this many tiles before they go across, so that the ones that run
# together find each other's rows and columns in the L2 cache.
BAND = tl.constexpr(8)


@jit
def _place(tile: tl.tensor, down: tl.tensor, across: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The row and column of a tile, among `down` by `across` of them."""
    top = tile // (BAND * across) * BAND
    within = tile % (BAND * across)
    height = tl.minimum(down - top, BAND)
    return top + within % height, within // height


@jit
def _offset(
    index: tl.tensor,
    sizes: tl.tuple,
    strides: tl.tuple,
    MULTIPLES: tl.constexpr,
    FIRST: tl.constexpr,
) -> tl.tensor:
    """The offset of the matrix numbered `index`. Here `sizes` lists every axis, of which there may
    be none."""
    if len(sizes) == 0:
        return index * 0
    else:
        inner = ()
        for axis in tl.static_range(len(sizes) - 1):
            inner = inner + (sizes[axis],)
        return offset_of(index, inner, strides, FIRST, MULTIPLES)


@jit
def _tile_offsets(
    row: tl.tensor, column: tl.tensor, strides: tl.tuple, MULTIPLES: tl.constexpr
) -> tl.tensor:
    down = row[:, None] * known_multiple(strides[0], MULTIPLES[0])
    return down + column[None, :] * known_multiple(strides[1], MULTIPLES[1])


@jit(do_not_specialize=["rows", "columns", "depth", "steps", "share", "parts"])
def matmul_kernel(
    a: tl.tensor,
    b: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    preactivation: tl.tensor,
    bias_stride: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    depth: tl.tensor,
    steps: tl.tensor,
    share: tl.tensor,
    parts: tl.tensor,
    kept_sizes: tl.tuple,
    summed_sizes: tl.tuple,
    a_strides: tl.tuple,
    b_strides: tl.tuple,
    out_strides: tl.tuple,
    SIZE_MULTIPLES: tl.constexpr,
    A_MULTIPLES: tl.constexpr,
    B_MULTIPLES: tl.constexpr,
    OUT_MULTIPLES: tl.constexpr,
    ACTIVATION: tl.constexpr,
    PRECISION: tl.constexpr,
    INDEX: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """Each program writes one tile of ACTIVATION(a·b + bias), and of `preactivation` if given.

    The sum takes `steps` steps, along the depth and then the summed batch axes. A program takes
    `share` of them; with several `parts`, each has a copy of `out` and the first has the bias.

    A tensor's strides are those of its matrix, then of the kept batch axes, then of the summed
    ones or, for `out`, of the parts.
    """
    rows = known_multiple(rows.to(INDEX), SIZE_MULTIPLES[0])
    columns = known_multiple(columns.to(INDEX), SIZE_MULTIPLES[1])
    depth = known_multiple(depth.to(INDEX), SIZE_MULTIPLES[2])
    LAST: tl.constexpr = 2 + len(kept_sizes)

    program = tl.program_id(0).to(INDEX)
    down, across = tl.cdiv(rows, BLOCK_M), tl.cdiv(columns, BLOCK_N)
    tile_row, tile_column = _place(program % (down * across), down, across)
    program //= down * across
    part, matrix = program % parts, program // parts

    row = tile_row * BLOCK_M + tl.arange(0, BLOCK_M)
    column = tile_column * BLOCK_N + tl.arange(0, BLOCK_N)
    lane = tl.arange(0, BLOCK_K).to(INDEX)
    in_rows, in_columns = row < rows, column < columns
    a += _offset(matrix, kept_sizes, a_strides, A_MULTIPLES, 2)
    b += _offset(matrix, kept_sizes, b_strides, B_MULTIPLES, 2)
    a_tile = a + _tile_offsets(row, lane, a_strides, A_MULTIPLES)
    b_tile = b + _tile_offsets(lane, column, b_strides, B_MULTIPLES)

    total = zero_tile(a, BLOCK_M, BLOCK_N)
    for step in range(at_least_one(tl.minimum(share, steps - part * share))):
        start, term = part * share + step, tl.zeros((), INDEX)
        if len(summed_sizes) > 0:
            start, term = start % tl.cdiv(depth, BLOCK_K), start // tl.cdiv(depth, BLOCK_K)
        start *= BLOCK_K
        a_step = start * a_strides[1] + _offset(term, summed_sizes, a_strides, A_MULTIPLES, LAST)
        b_step = start * b_strides[0] + _offset(term, summed_sizes, b_strides, B_MULTIPLES, LAST)
        in_depth = lane < depth - start
        left = tl.load(a_tile + a_step, in_rows[:, None] & in_depth[None, :], other=0.0)
        right = tl.load(b_tile + b_step, in_depth[:, None] & in_columns[None, :], other=0.0)
        total = multiply_add(total, left, right, PRECISION)

    total = add_bias(total, bias, bias_stride, column, in_columns & (part == 0))
    first = _offset(matrix, kept_sizes, out_strides, OUT_MULTIPLES, 2)
    first += part * known_multiple(out_strides[LAST], OUT_MULTIPLES[LAST])
    sides = halves(total)
    for half in tl.static_range(2):
        own = (2 * tile_column + half) * (BLOCK_N // 2) + tl.arange(0, BLOCK_N // 2)
        offsets = first + _tile_offsets(row, own, out_strides, OUT_MULTIPLES)
        mask = in_rows[:, None] & (own < columns)[None, :]
        if preactivation is not None:
            store(preactivation + offsets, sides[half], mask)
        store(out + offsets, ACTIVATION(sides[half]), mask)
