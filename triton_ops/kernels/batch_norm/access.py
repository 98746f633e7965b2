"""How a program finds its tiles.

A dense tensor of N images, C channels and S positions is a stack of contiguous lines. A program
keeps to the same channels and walks down a run of rows, so that it loads their coefficients once
and adds up their sums in registers. There are three forms:

| Form   | Layout        | A line          | A row               | A program's columns |
|--------|---------------|-----------------|---------------------|---------------------|
| PIXELS | channels-last | C values        | a line              | a block of the line |
| IMAGES | NCHW          | C·S values      | a line              | a block of the line |
| PLANES | NCHW          | S values        | 8 values of a line  | one channel         |

`sizes` is (channels, positions, the width of a line).
"""

from __future__ import annotations

from triton_ops._runtime.language import jit, tl
from triton_ops.kernels.common.memory import store, widen

PIXELS, IMAGES, PLANES = tl.constexpr(0), tl.constexpr(1), tl.constexpr(2)


@jit
def share_of(
    program: tl.tensor,
    sizes: tl.tuple,
    rows: tl.tensor,
    rows_each: tl.tensor,
    FORM: tl.constexpr,
    COLUMNS: tl.constexpr,
    INDEX: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """A program's block of columns, which run of rows it has, and where that starts and stops."""
    channels, _, width = sizes
    if FORM == PLANES:
        blocks = channels
    else:
        blocks = (width + (COLUMNS - 1)) // COLUMNS
    block, run = (program % blocks).to(INDEX), (program // blocks).to(INDEX)
    start = run * rows_each
    return block, run, start, start + tl.minimum(rows_each, rows - start)


@jit
def tile_at(
    block: tl.tensor,
    start: tl.tensor,
    stop: tl.tensor,
    sizes: tl.tuple,
    FORM: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """The rows from `start` on, as (line, first column, rows inside, offsets, elements inside)."""
    channels, _, width = sizes
    row = start + tl.arange(0, ROWS)[:, None].to(block.dtype)
    if FORM == PLANES:
        rows_a_line = (width + 7) // 8
        image = row // rows_a_line
        line, first = image * channels + block, (row - image * rows_a_line) * 8
    else:
        line, first = row, block * COLUMNS
    column = first + tl.arange(0, COLUMNS)[None, :]
    live = row < stop
    return line, first, live, line * width + column, live & (column < width)


@jit
def values_before(row: tl.tensor, sizes: tl.tuple, FORM: tl.constexpr) -> tl.tensor:
    """How many values of one sum lie in the rows before `row`."""
    if FORM == PLANES:
        rows_a_line = (sizes[2] + 7) // 8
        return row // rows_a_line * sizes[2] + row % rows_a_line * 8
    else:
        return row


@jit
def load_tile(operand: tl.tuple, tile: tl.tuple, sizes: tl.tuple, FORM: tl.constexpr) -> tl.tensor:
    """`operand` is a pointer, alone if dense, or with the stride of lines, or of N, C and S."""
    line, first, _, offsets, inside = tile
    column = first + tl.arange(0, inside.shape[1])[None, :]
    if len(operand) == 2:
        offsets = line * operand[1] + column
    elif len(operand) == 4:
        channels, positions, _width = sizes
        if FORM == PIXELS:
            image, channel, position = line // positions, column, line % positions
        elif FORM == IMAGES:
            image, channel, position = line, column // positions, column % positions
        else:
            image, channel, position = line // channels, line % channels, column
        offsets = image * operand[1] + channel * operand[2] + position * operand[3]
    return widen(tl.load(operand[0] + offsets, inside, other=0.0))


@jit
def store_tile(pointer: tl.tensor, tile: tl.tuple, value: tl.tensor) -> None:
    store(pointer + tile[3], value, tile[4])


@jit
def _bytes_of(bits: tl.tensor, tile: tl.tuple, sizes: tl.tuple) -> tuple[tl.tensor, tl.tensor]:
    """Each line has its own bytes, one to 8 columns, so blocks may differ between the passes."""
    line, first, live, _, inside = tile
    bytes_a_line = (sizes[2] + 7) // 8
    byte = first // 8 + tl.arange(0, inside.shape[1] // 8)[None, :]
    return bits + (line * bytes_a_line + byte), live & (byte < bytes_a_line)


@jit
def store_bits(bits: tl.tensor, tile: tl.tuple, sizes: tl.tuple, flags: tl.tensor) -> None:
    pointers, inside = _bytes_of(bits, tile, sizes)
    places = tl.arange(0, flags.shape[1])[None, :] % 8
    weighted = tl.where(flags, 1 << places, 0)
    packed = tl.sum(tl.reshape(weighted, (flags.shape[0], flags.shape[1] // 8, 8)), 2)
    tl.store(pointers, packed.to(tl.uint8), inside)


@jit
def load_bits(bits: tl.tensor, tile: tl.tuple, sizes: tl.tuple) -> tl.tensor:
    pointers, inside = _bytes_of(bits, tile, sizes)
    packed = tl.load(pointers, inside, other=0).to(tl.int32)
    flags = packed[:, :, None] & (1 << tl.arange(0, 8))[None, None, :]
    return tl.reshape(flags, tile[4].shape) != 0


@jit
def per_channel(
    table: tl.tensor,
    entry: tl.constexpr,
    block: tl.tensor,
    sizes: tl.tuple,
    FORM: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tl.tensor:
    """One row of a table with C columns, for a program's channels."""
    channels, positions, width = sizes
    if FORM == PIXELS:
        channels = width  # The same number, but with its factors known.
    row = table + channels.to(block.dtype) * entry
    if FORM == PLANES:
        return tl.load(row + block)
    else:
        column = block * COLUMNS + tl.arange(0, COLUMNS)[None, :]
        channel = column
        if FORM == IMAGES:
            channel = column // positions
        return tl.load(row + channel, column < width, other=0.0)


@jit
def per_sample(values: tl.tensor, tile: tl.tuple, sizes: tl.tuple, FORM: tl.constexpr) -> tl.tensor:
    """From a dense vector with an entry for each image, the entry for each of a tile's rows."""
    image, live = tile[0], tile[2]
    if FORM == PIXELS:
        image = image // sizes[1]
    elif FORM == PLANES:
        image = image // sizes[0]
    return widen(tl.load(values + image, live, other=0.0))


@jit
def summed(values: tl.tensor, FORM: tl.constexpr) -> tl.tensor:
    """A tile's sums: one for each column, or one in all where the columns share a channel."""
    if FORM == PLANES:
        return tl.sum(tl.sum(values, 1), 0)
    else:
        return tl.sum(values, 0)[None, :]


@jit
def store_parts(
    parts: tl.tensor,
    values: tl.tuple,
    block: tl.tensor,
    run: tl.tensor,
    runs: tl.tensor,
    sizes: tl.tuple,
    FORM: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Write results of `summed` to `parts[i]`, where each channel's parts are contiguous."""
    channels, _, width = sizes
    for i in tl.static_range(len(values)):
        if FORM == PLANES:
            tl.store(parts + ((i * channels + block) * runs + run), values[i])
        else:
            column = block * COLUMNS + tl.arange(0, COLUMNS)[None, :]
            tl.store(parts + ((i * width + column) * runs + run), values[i], column < width)
