"""How the convolution kernels find, gather and store pixels."""

from __future__ import annotations

from triton_ops._runtime.language import jit, tl
from triton_ops.kernels.common.gemm import at_least_one, halves, multiply_add, zero_tile
from triton_ops.kernels.common.memory import store


@jit
def _unsigned(n: tl.tensor) -> tl.tensor:
    if n.dtype == tl.int64:
        return n.to(tl.uint64)
    else:
        return n.to(tl.uint32)


@jit
def divmod_unsigned(n: tl.tensor, divisor: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Quotient and remainder. Without a sign to restore they take a third fewer instructions."""
    n_bits, divisor_bits = _unsigned(n), _unsigned(tl.cast(divisor, n.dtype))
    return (n_bits // divisor_bits).to(n.dtype), (n_bits % divisor_bits).to(n.dtype)


@jit
def inside(y: tl.tensor, x: tl.tensor, height: tl.tensor, width: tl.tensor) -> tl.tensor:
    """Read as unsigned, a negative coordinate is too large, so one comparison tests both ends."""
    return (_unsigned(y) < _unsigned(height)) & (_unsigned(x) < _unsigned(width))


@jit
def _divmod_by_reciprocal(n: tl.tensor, divisor: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """`divmod_unsigned` in two instructions a lane, exact as long as (n + 1)·divisor ≤ 2^32."""
    reciprocal = tl.full((), 2**32 - 1, tl.uint32) // divisor.to(tl.uint32)
    quotient = tl.umulhi((n + 1).to(tl.uint32), reciprocal).to(n.dtype)
    return quotient, n - quotient * divisor


@jit
def pixel_at(
    index: tl.tensor, height: tl.tensor, width: tl.tensor, RECIPROCAL: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The image, y and x of a pixel that is numbered through the whole batch."""
    if RECIPROCAL:
        line, x = _divmod_by_reciprocal(index, width)
        image, y = _divmod_by_reciprocal(line, height)
    else:
        line, x = divmod_unsigned(index, width)
        image, y = divmod_unsigned(line, height)
    return image, y, x


@jit
def _window_place(
    start: tl.tensor,
    lane: tl.tensor,
    channels: tl.tensor,
    taps: tl.tuple,
    CHANNEL_MULTIPLE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """The tap (i, j) and the channel of each lane of a step, and whether the window has them."""
    depth = taps[0] * taps[1] * channels
    if lane.shape[0] * lane.shape[1] == CHANNEL_MULTIPLE:
        # The whole step lies in one tap, which is then found once and not for each lane.
        # Triton 3.6 loses the factors of a scalar's unsigned remainder, hence the subtraction.
        tap = divmod_unsigned(start, channels)[0]
        channel, live = start - tap * channels + lane, depth > 0
    else:
        tap, channel = divmod_unsigned(start + lane, channels)
        live = start + lane < depth
    i, j = divmod_unsigned(tap, tl.maximum(taps[1], 1))
    return i, j, channel, live


@jit
def sum_over_window(
    source: tl.tensor,
    weight: tl.tensor,
    pixel: tl.tuple,
    column: tl.tensor,
    masks: tl.tuple,
    sizes: tl.tuple,
    taps: tl.tuple,
    WINDOW: tl.constexpr,
    PERIOD: tl.constexpr,
    MOVE: tl.constexpr,
    CHANNEL_MULTIPLE: tl.constexpr,
    PRECISION: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> tl.tensor:
    """Σ source[pixel + t·MOVE, c]·weight[column, t·PERIOD, c], over pairs t < `taps` and all c.

    `pixel` is (image, y, x), `masks` says which pixels and columns exist, and `sizes` is the
    source's (height, width, groups, channels). What lies outside the source counts as 0.
    """
    image, y, x = pixel
    height, width, groups, channels = sizes
    pitch = groups * channels
    depth = taps[0] * taps[1] * channels
    lane = tl.arange(0, BLOCK_K)
    y, x = y[:, None], x[:, None]
    corners = source + ((image[:, None] * height + y) * width + x) * pitch
    weights = weight + column[None, :] * (WINDOW[0] * WINDOW[1] * channels)

    total = zero_tile(source, y.shape[0], column.shape[0])
    for step in range(at_least_one(tl.cdiv(depth, BLOCK_K))):
        start = tl.cast(step, y.dtype) * BLOCK_K
        # Each operand is loaded the way round that the product takes it: for sm_80, Triton 3.6
        # does not pipeline a load that is transposed afterwards.
        i, j, channel, live = _window_place(start, lane[None, :], channels, taps, CHANNEL_MULTIPLE)
        live &= masks[0][:, None] & inside(y + i * MOVE[0], x + j * MOVE[1], height, width)
        moved = (i * MOVE[0] * width + j * MOVE[1]) * pitch + channel
        left = tl.load(corners + moved, live, other=0.0)
        i, j, channel, live = _window_place(start, lane[:, None], channels, taps, CHANNEL_MULTIPLE)
        chosen = (i * PERIOD[0] * WINDOW[1] + j * PERIOD[1]) * channels + channel
        right = tl.load(weights + chosen, live & masks[1][None, :], other=0.0)
        total = multiply_add(total, left, right, PRECISION)
    return total


@jit
def store_pixels(
    out: tl.tensor,
    tile: tl.tensor,
    pixel: tl.tuple,
    start: tl.tensor,
    group: tl.tensor,
    sizes: tl.tuple,
    CHANNELS_LAST: tl.constexpr,
) -> None:
    """Store a tile of pixels by a group's channels from `start` on, in dense images.

    `pixel` is (image, place in the image, mask), and `sizes` is (area, groups, channels).
    """
    image, place, in_pixels = pixel
    area, groups, channels = sizes
    pitch = groups * channels
    sides = halves(tile)
    WIDTH: tl.constexpr = tile.shape[1] // 2
    for half in tl.static_range(2):
        channel = start + half * WIDTH + tl.arange(0, WIDTH)
        in_channels = channel < channels
        channel += group * channels
        if CHANNELS_LAST:
            offsets = ((image * area + place) * pitch)[:, None] + channel[None, :]
            store(out + offsets, sides[half], in_pixels[:, None] & in_channels[None, :])
        else:
            # Where it can prove no contiguity, Triton lays a warp along the last axis.
            offsets = (channel * area)[:, None] + (image * pitch * area + place)[None, :]
            store(out + offsets, tl.trans(sides[half]), in_channels[:, None] & in_pixels[None, :])
