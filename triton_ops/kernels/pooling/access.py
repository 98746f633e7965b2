"""How the pooling kernels number their lanes and address their images.

A *plane* is one channel of one image for each lane: `(pointer, row stride, column stride, height,
width)`. VECTOR elements lie side by side along the innermost axis, the channels or the columns, and
the host has checked that it divides that axis and every other stride.
"""

from __future__ import annotations

from triton_ops._runtime.language import jit, tl
from triton_ops.formulas.pooling import WindowAxis, pixels_counted
from triton_ops.kernels.common.addressing import known_multiple, unravel
from triton_ops.kernels.common.memory import store

SIZES = ["batch", "channels", "height", "width", "out_height", "out_width", "divisor"]


@jit
def place_lanes(
    channels: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    CHANNELS_LAST: tl.constexpr,
    VECTOR: tl.constexpr,
    INDEX: tl.constexpr,
    LANES: tl.constexpr,
) -> tl.tuple:
    """The image, channel, row and column of this program's lanes, which run in memory order."""
    index = tl.program_id(0).to(INDEX) * LANES + tl.arange(0, LANES)
    if CHANNELS_LAST:
        channel, column, row, image = unravel(index, (channels, columns, rows), VECTOR)
    else:
        column, row, channel, image = unravel(index, (columns, rows, channels))
    return image, channel, row, column


@jit
def strided_plane(
    base: tl.tensor,
    strides: tl.tuple,
    image: tl.tensor,
    channel: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    CHANNELS_LAST: tl.constexpr,
    VECTOR: tl.constexpr,
) -> tl.tuple:
    offset = image * known_multiple(strides[0], VECTOR)
    offset += channel * known_multiple(strides[1], 1 if CHANNELS_LAST else VECTOR)
    column_stride = known_multiple(strides[3], VECTOR if CHANNELS_LAST else 1)
    width = known_multiple(width, 1 if CHANNELS_LAST else VECTOR)
    return base + offset, known_multiple(strides[2], VECTOR), column_stride, height, width


@jit
def dense_plane(
    base: tl.tensor,
    channels: tl.tensor,
    image: tl.tensor,
    channel: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    CHANNELS_LAST: tl.constexpr,
    VECTOR: tl.constexpr,
) -> tl.tuple:
    if CHANNELS_LAST:
        channels = known_multiple(channels, VECTOR).to(image.dtype)
        offset = image * height * width * channels + channel
        return base + offset, width * channels, channels, height, width
    else:
        width = known_multiple(width, VECTOR)
        return base + (image * channels + channel) * height * width, width, 1, height, width


@jit
def _locate(plane: tl.tuple, row: tl.tensor, column: tl.tensor, live: tl.tensor) -> tl.tuple:
    pointer, row_stride, column_stride, height, width = plane
    inside = live & (row >= 0) & (row < height) & (column >= 0) & (column < width)
    return pointer + row * row_stride + column * column_stride, inside


@jit
def load_pixel(
    plane: tl.tuple, row: tl.tensor, column: tl.tensor, live: tl.tensor, OUTSIDE: tl.constexpr
) -> tl.tensor:
    pointer, inside = _locate(plane, row, column, live)
    return tl.load(pointer, inside, OUTSIDE)


@jit
def store_pixel(
    plane: tl.tuple, row: tl.tensor, column: tl.tensor, live: tl.tensor, value: tl.tensor
) -> None:
    pointer, inside = _locate(plane, row, column, live)
    store(pointer, value, inside)


@jit
def _columns_of(block: tl.tensor) -> tl.tuple:
    """Take a (lanes, n) block apart. A thread holds all of a lane's n, so no data moves."""
    if block.shape[1] == 2:
        return tl.split(block)
    else:
        even, odd = tl.split(tl.reshape(block, (block.shape[0], block.shape[1] // 2, 2)))
        evens, odds = _columns_of(even), _columns_of(odd)
        columns = ()
        for i in tl.static_range(len(evens)):
            columns = columns + (evens[i], odds[i])
        return columns


@jit
def _block_of(columns: tl.tuple, FIRST: tl.constexpr, STEP: tl.constexpr) -> tl.tensor:
    """Put `columns[FIRST::STEP]` together as a (lanes, n) block."""
    if len(columns) == 2 * STEP:
        return tl.join(columns[FIRST], columns[FIRST + STEP])
    else:
        even, odd = _block_of(columns, FIRST, 2 * STEP), _block_of(columns, FIRST + STEP, 2 * STEP)
        return tl.reshape(tl.join(even, odd), (even.shape[0], 2 * even.shape[1]))


@jit
def load_strip(
    plane: tl.tuple,
    row: tl.tensor,
    column: tl.tensor,
    live: tl.tensor,
    OUTSIDE: tl.constexpr,
    BEFORE: tl.constexpr,
    COUNT: tl.constexpr,
    RUN: tl.constexpr,
) -> tl.tuple:
    """The BEFORE pixels left of `column` and the COUNT from it on, one tensor for each.

    `column` is a multiple of RUN. Whole runs are loaded as vectors, and the fringes singly.
    """
    WHOLE: tl.constexpr = COUNT // RUN * RUN if RUN > 1 else 0
    strip = ()
    for i in tl.static_range(-BEFORE, 0):
        strip = strip + (load_pixel(plane, row, column + i, live, OUTSIDE),)
    for i in tl.static_range(0, WHOLE, RUN):
        pointer, inside = _locate(plane, row, column + i, live)
        run = tl.load(pointer[:, None] + tl.arange(0, RUN), inside[:, None], OUTSIDE)
        strip = strip + _columns_of(run)
    for i in tl.static_range(WHOLE, COUNT):
        strip = strip + (load_pixel(plane, row, column + i, live, OUTSIDE),)
    return strip


@jit
def store_strip(
    plane: tl.tuple,
    row: tl.tensor,
    column: tl.tensor,
    live: tl.tensor,
    strip: tl.tuple,
    RUN: tl.constexpr,
) -> None:
    if RUN == 1:
        for i in tl.static_range(len(strip)):
            store_pixel(plane, row, column + i, live, strip[i])
    else:
        # One store for the whole strip, so that a warp writes whole sectors.
        pointer, inside = _locate(plane, row, column, live)
        steps = tl.arange(0, len(strip))
        inside = inside[:, None] & (column[:, None] + steps // RUN * RUN < plane[4])
        store(pointer[:, None] + steps, _block_of(strip, 0, 1), inside)


@jit
def window_divisor(
    row: tl.tensor,
    column: tl.tensor,
    rows: WindowAxis,
    columns: WindowAxis,
    height: tl.tensor,
    width: tl.tensor,
    divisor: tl.tensor | None,
    COUNT_PADDING: tl.constexpr,
    COMPUTE: tl.constexpr,
) -> tl.tensor:
    """What a window's sum is divided by; never 0, even for a window past the output's edge."""
    if divisor is None:
        pixels = pixels_counted(row, rows, height, COUNT_PADDING)
        pixels *= pixels_counted(column, columns, width, COUNT_PADDING)
        return tl.maximum(pixels, 1).to(COMPUTE)
    else:
        return tl.full(row.shape, divisor, COMPUTE)
