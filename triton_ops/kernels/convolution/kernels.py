"""Convolution and its two gradients as matrix products, with one operand gathered as it is loaded.

Every operand is *packed*: dense, with its channels last. So the `taps` of a window and the
`channels` of a group make one flat axis, on which a weight is an ordinary matrix and a run of
channels is one wide load. `filters` counts a group's output channels, and CHANNEL_MULTIPLE and
its kin are factors that the host found.
"""

from __future__ import annotations

from triton_ops._runtime.language import jit, tl
from triton_ops.kernels.common.addressing import known_multiple
from triton_ops.kernels.common.gemm import add_bias, at_least_one, multiply_add, zero_tile
from triton_ops.kernels.common.memory import store
from triton_ops.kernels.convolution.access import (
    divmod_unsigned,
    inside,
    pixel_at,
    store_pixels,
    sum_over_window,
)

_SIZES = [
    *("batch", "height", "width", "out_height", "out_width", "top", "left"),
    *("channels", "filters"),
]
EVERY_TAP = tl.constexpr((1, 1))


@jit(do_not_specialize=_SIZES)
def conv_kernel(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    bias_stride: tl.tensor,
    batch: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    out_height: tl.tensor,
    out_width: tl.tensor,
    top: tl.tensor,
    left: tl.tensor,
    groups: tl.tensor,
    channels: tl.tensor,
    filters: tl.tensor,
    WINDOW: tl.constexpr,
    STRIDE: tl.constexpr,
    DILATION: tl.constexpr,
    CHANNEL_MULTIPLE: tl.constexpr,
    FILTER_MULTIPLE: tl.constexpr,
    AREA_MULTIPLE: tl.constexpr,
    CHANNELS_LAST: tl.constexpr,
    PRECISION: tl.constexpr,
    INDEX: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """Each program writes BLOCK_M output pixels by BLOCK_N filters of one group."""
    channels = known_multiple(channels.to(INDEX), CHANNEL_MULTIPLE)
    filters = known_multiple(filters.to(INDEX), FILTER_MULTIPLE)
    area = known_multiple(out_height.to(INDEX) * out_width, AREA_MULTIPLE)
    program, tile_column = divmod_unsigned(tl.program_id(0).to(INDEX), tl.cdiv(filters, BLOCK_N))
    tile_row, group = divmod_unsigned(program, groups)

    row = tile_row * BLOCK_M + tl.arange(0, BLOCK_M)
    column = tile_column * BLOCK_N + tl.arange(0, BLOCK_N)
    masks = (row < batch * area, column < filters)
    column += group * filters
    image, place = divmod_unsigned(row, area)
    out_y, out_x = divmod_unsigned(place, out_width)
    corner = (image, out_y * STRIDE[0] - top, out_x * STRIDE[1] - left)
    taps = (tl.full((), WINDOW[0], INDEX), tl.full((), WINDOW[1], INDEX))
    total = sum_over_window(
        x + group * channels, weight, corner, column, masks, (height, width, groups, channels),
        taps, WINDOW, EVERY_TAP, DILATION, CHANNEL_MULTIPLE, PRECISION, BLOCK_K,
    )  # fmt: skip
    total = add_bias(total, bias, bias_stride, column, masks[1])
    pixel, sizes = (image, place, masks[0]), (area, groups, filters)
    store_pixels(out, total, pixel, tile_column * BLOCK_N, group, sizes, CHANNELS_LAST)


@jit
def _taps_that_reach(
    padded: tl.tensor,
    AXIS: tl.constexpr,
    WINDOW: tl.constexpr,
    STRIDE: tl.constexpr,
    DILATION: tl.constexpr,
    PERIOD: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The first tap that reads a coordinate of the padded input, the output that it reads it for,
    and how many taps do: the first, and every PERIOD-th after it."""
    first = tl.full((), WINDOW[AXIS], padded.dtype)
    for tap in tl.static_range(min(PERIOD[AXIS], WINDOW[AXIS])):
        first = tl.where((padded - tap * DILATION[AXIS]) % STRIDE[AXIS] == 0, tap, first)
    output = (padded - first * DILATION[AXIS]) // STRIDE[AXIS]
    return first, output, tl.cdiv(WINDOW[AXIS] - first, PERIOD[AXIS])


@jit(do_not_specialize=_SIZES)
def conv_input_gradient_kernel(
    g: tl.tensor,
    weight: tl.tensor,
    dx: tl.tensor,
    batch: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    out_height: tl.tensor,
    out_width: tl.tensor,
    top: tl.tensor,
    left: tl.tensor,
    groups: tl.tensor,
    channels: tl.tensor,
    filters: tl.tensor,
    WINDOW: tl.constexpr,
    STRIDE: tl.constexpr,
    DILATION: tl.constexpr,
    PERIOD: tl.constexpr,
    MOVE: tl.constexpr,
    CHANNEL_MULTIPLE: tl.constexpr,
    FILTER_MULTIPLE: tl.constexpr,
    AREA_MULTIPLE: tl.constexpr,
    CHANNELS_LAST: tl.constexpr,
    PRECISION: tl.constexpr,
    INDEX: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """Each program writes BLOCK_M input pixels of one phase by BLOCK_N channels of one group.

    A pixel's phase is its coordinates modulo the stride. The same taps read every pixel of a phase,
    so a program sums over those alone and multiplies no inserted zeros. `weight` has its filters
    last: (groups, channels, *WINDOW, filters).
    """
    channels = known_multiple(channels.to(INDEX), CHANNEL_MULTIPLE)
    filters = known_multiple(filters.to(INDEX), FILTER_MULTIPLE)
    area = known_multiple(height.to(INDEX) * width, AREA_MULTIPLE)
    program, tile_column = divmod_unsigned(tl.program_id(0).to(INDEX), tl.cdiv(channels, BLOCK_N))
    program, group = divmod_unsigned(program, groups)
    program, phase_x = divmod_unsigned(program, STRIDE[1])
    tile_row, phase_y = divmod_unsigned(program, STRIDE[0])

    row = tile_row * BLOCK_M + tl.arange(0, BLOCK_M)
    column = tile_column * BLOCK_N + tl.arange(0, BLOCK_N)
    image, i, j = pixel_at(row, tl.cdiv(height, STRIDE[0]), tl.cdiv(width, STRIDE[1]), False)
    if STRIDE[0] * STRIDE[1] == 1:
        # The same values as below, in a form that shows the compiler how they run on.
        owner, place = divmod_unsigned(row, area)
        masks = (row < batch * area, column < channels)
    else:
        y, x = i * STRIDE[0] + phase_y, j * STRIDE[1] + phase_x
        owner, place = image, y * width + x
        masks = ((image < batch) & (y < height) & (x < width), column < channels)
    column += group * channels

    tap_y, out_y, taps_y = _taps_that_reach(phase_y + top, 0, WINDOW, STRIDE, DILATION, PERIOD)
    tap_x, out_x, taps_x = _taps_that_reach(phase_x + left, 1, WINDOW, STRIDE, DILATION, PERIOD)
    total = sum_over_window(
        g + group * filters, weight + (tap_y * WINDOW[1] + tap_x) * filters,
        (image, i + out_y, j + out_x), column, masks, (out_height, out_width, groups, filters),
        (taps_y, taps_x), WINDOW, PERIOD, MOVE, FILTER_MULTIPLE, PRECISION, BLOCK_K,
    )  # fmt: skip
    pixel, sizes = (owner, place, masks[0]), (area, groups, channels)
    store_pixels(dx, total, pixel, tile_column * BLOCK_N, group, sizes, CHANNELS_LAST)


@jit(do_not_specialize=[*_SIZES, "share"])
def conv_weight_gradient_kernel(
    g: tl.tensor,
    x: tl.tensor,
    parts: tl.tensor,
    share: tl.tensor,
    batch: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    out_height: tl.tensor,
    out_width: tl.tensor,
    top: tl.tensor,
    left: tl.tensor,
    groups: tl.tensor,
    channels: tl.tensor,
    filters: tl.tensor,
    WINDOW: tl.constexpr,
    STRIDE: tl.constexpr,
    DILATION: tl.constexpr,
    CHANNEL_MULTIPLE: tl.constexpr,
    FILTER_MULTIPLE: tl.constexpr,
    RECIPROCAL: tl.constexpr,
    PRECISION: tl.constexpr,
    INDEX: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """Each program sums `share` steps of BLOCK_K output pixels into a tile of one packed part.

    The tile is BLOCK_M filters of one group by BLOCK_N of its taps and channels.
    """
    channels = known_multiple(channels.to(INDEX), CHANNEL_MULTIPLE)
    filters = known_multiple(filters.to(INDEX), FILTER_MULTIPLE)
    columns = WINDOW[0] * WINDOW[1] * channels
    pixels = batch.to(INDEX) * out_height * out_width
    program, tile_column = divmod_unsigned(tl.program_id(0).to(INDEX), tl.cdiv(columns, BLOCK_N))
    program, tile_row = divmod_unsigned(program, tl.cdiv(filters, BLOCK_M))
    part, group = divmod_unsigned(program, groups)

    row = tile_row * BLOCK_M + tl.arange(0, BLOCK_M)
    column = tile_column * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    in_rows, in_columns = row < filters, column < columns
    row += group * filters
    tap, channel = divmod_unsigned(column, channels)
    channel += group * channels
    tap_y, tap_x = divmod_unsigned(tap, WINDOW[1])
    down, across = tap_y * DILATION[0] - top, tap_x * DILATION[1] - left
    lane = tl.arange(0, BLOCK_K)
    incoming = g + (row[:, None] + lane[None, :] * (groups * filters))

    total = zero_tile(x, BLOCK_M, BLOCK_N)
    for step in range(at_least_one(tl.minimum(share, tl.cdiv(pixels, BLOCK_K) - part * share))):
        start = (part * share + step) * BLOCK_K
        in_pixels = lane < pixels - start
        image, out_y, out_x = pixel_at(start + lane[:, None], out_height, out_width, RECIPROCAL)
        in_y, in_x = out_y * STRIDE[0] + down, out_x * STRIDE[1] + across
        seen = in_pixels[:, None] & in_columns & inside(in_y, in_x, height, width)
        place = (image * height + in_y) * width + in_x
        inputs = tl.load(x + (place * (groups * channels) + channel), seen, other=0.0)
        wanted = in_rows[:, None] & in_pixels[None, :]
        gradients = tl.load(incoming + start * (groups * filters), wanted, other=0.0)
        total = multiply_add(total, gradients, inputs, PRECISION)

    offsets = (part * groups * filters + row[:, None]) * columns + column
    store(parts + offsets, total, in_rows[:, None] & in_columns)
