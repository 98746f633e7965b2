"""RoI align's three kernels.

A *side* is what `box_side` gives for one axis of a box. The kernels are launched with no fusion of
products into sums, so that all three put a sample in the same place; they call `tl.fma` to sum.
"""

from __future__ import annotations

from triton_ops._runtime.language import jit, tl
from triton_ops.formulas.elementary import divide
from triton_ops.formulas.roi_align import (
    REACH,
    box_side,
    neighbours,
    sample_position,
    samples_over,
    steps_over,
)
from triton_ops.kernels.common.addressing import known_multiple
from triton_ops.kernels.common.memory import store

_SIZES = ["batch", "channels", "height", "width", "count", "out_height", "out_width", "ratio"]
# The backward pass takes this many bins of a row together: their loads overlap, and the row's
# weights are worked out once for all of them.
_GROUP = tl.constexpr(4)


@jit
def _sides(
    box: tl.tensor,
    stride: tl.tensor,
    scale: tl.tensor,
    out_height: tl.tensor,
    out_width: tl.tensor,
    ratio: tl.tensor,
    ALIGNED: tl.constexpr,
    COMPUTE: tl.constexpr,
) -> tl.tuple:
    """The vertical and the horizontal side of the box or boxes that `box` points to."""
    scale, ratio = tl.full((), scale, COMPUTE), ratio.to(COMPUTE)
    stride = tl.cast(stride, tl.int64)
    left, top = tl.load(box + stride).to(COMPUTE), tl.load(box + 2 * stride).to(COMPUTE)
    right, bottom = tl.load(box + 3 * stride).to(COMPUTE), tl.load(box + 4 * stride).to(COMPUTE)
    down = box_side(top, bottom, scale, out_height.to(COMPUTE), ratio, ALIGNED)
    return down, box_side(left, right, scale, out_width.to(COMPUTE), ratio, ALIGNED)


@jit
def _image_of(box: tl.tensor, batch: tl.tensor) -> tl.tensor:
    """A box's batch index, or −1 if that is out of range."""
    index = tl.load(box).to(tl.float64 if box.dtype.element_ty == tl.float64 else tl.float32)
    return tl.where((index >= 0) & (index < batch), index, -1.0).to(tl.int32)


@jit
def _samples_in_image(bin: tl.tensor, side: tl.tuple, size: tl.tensor) -> tl.tuple:
    """Each bin's start and first sample near the image, and the most such samples in any bin."""
    start, pitch, samples, _ = side
    bin_start = start + bin.to(start.dtype) * pitch
    first, end = samples_over(0.0, size.to(start.dtype) - 1, bin_start, pitch, samples)
    return bin_start, first, tl.max(end - first).to(tl.int32)


@jit
def _sample(bin_start: tl.tensor, sample: tl.tensor, side: tl.tuple, size: tl.tensor) -> tl.tuple:
    """`neighbours` of one sample of each bin; a sample past the last weighs nothing."""
    _, pitch, samples, _ = side
    position = sample_position(bin_start, pitch, samples, sample)
    return neighbours(tl.where(sample < samples, position, -2.0), size.to(pitch.dtype))


@jit
def _add_corner(
    total: tl.tensor, pointer: tl.tensor, weight: tl.tensor, live: tl.tensor
) -> tl.tensor:
    # A pixel of no weight may lie past the edge, or hold an infinity.
    value = tl.load(pointer, live & (weight > 0), 0.0).to(total.dtype)
    return tl.fma(tl.broadcast_to(weight, total.shape), value, total)


@jit(do_not_specialize=_SIZES)
def roi_align_kernel(
    x: tl.tensor,
    boxes: tl.tensor,
    out: tl.tensor,
    strides: tl.tuple,
    box_strides: tl.tuple,
    batch: tl.tensor,
    channels: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    count: tl.tensor,
    out_height: tl.tensor,
    out_width: tl.tensor,
    ratio: tl.tensor,
    scale: tl.float64,
    ALIGNED: tl.constexpr,
    COMPUTE: tl.constexpr,
    INDEX: tl.constexpr,
    VECTOR: tl.constexpr,
    BINS: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    """Each program averages the samples in BINS bins of one box, for CHANNELS channels.

    It reads the four pixels round each sample, VECTOR channels at a time, and writes the means.
    """
    program = tl.program_id(0).to(INDEX)
    bins = out_height.to(INDEX) * out_width
    bin = program % tl.cdiv(bins, BINS) * BINS + tl.arange(0, BINS)[:, None]
    program //= tl.cdiv(bins, BINS)
    channel = program % tl.cdiv(channels, CHANNELS) * CHANNELS + tl.arange(0, CHANNELS)[None, :]
    number = program // tl.cdiv(channels, CHANNELS)
    inside = (bin < bins) & (channel < known_multiple(channels, VECTOR))

    box = boxes + number * box_strides[0]
    image = _image_of(box, batch)
    tl.device_assert(image >= 0, "roi_align: a box's batch index is out of range")
    down, across = _sides(
        box, box_strides[1], scale, out_height, out_width, ratio, ALIGNED, COMPUTE
    )
    top, first_row, rows = _samples_in_image(bin // out_width, down, height)
    left, first_column, columns = _samples_in_image(bin % out_width, across, width)

    planes = x + image.to(INDEX) * known_multiple(strides[0], VECTOR) + channel * strides[1]
    below, beside = known_multiple(strides[2], VECTOR), known_multiple(strides[3], VECTOR)
    live = inside & (image >= 0)
    total = tl.zeros((BINS, CHANNELS), COMPUTE)
    for i in range(rows):
        row, upper, lower = _sample(top, first_row + i, down, height)
        for j in range(columns):
            column, before, after = _sample(left, first_column + j, across, width)
            corner = planes + (row.to(INDEX) * below + column.to(INDEX) * beside)
            total = _add_corner(total, corner, upper * before, live)
            total = _add_corner(total, corner + beside, upper * after, live)
            total = _add_corner(total, corner + below, lower * before, live)
            total = _add_corner(total, corner + below + beside, lower * after, live)

    samples = tl.where(down[3] & across[3], tl.maximum(down[2] * across[2], 1.0), float("nan"))
    store(out + (number * channels + channel) * bins + bin, divide(total, samples), inside)


@jit
def _pixels_under(side: tl.tuple, bins: tl.tensor, size: tl.tensor) -> tl.tuple:
    """A range of pixels that holds all those that a side's samples weigh on."""
    start, pitch, samples, _ = side
    end, size = start + bins.to(start.dtype) * pitch, size.to(start.dtype)
    first = tl.minimum(tl.maximum(tl.ceil(tl.minimum(start, end) - REACH), 0.0), size)
    last = tl.minimum(tl.maximum(tl.floor(tl.maximum(start, end) + REACH) + 1, 0.0), size)
    return first.to(tl.int32), tl.where(samples > 0, last, 0.0).to(tl.int32)


@jit(do_not_specialize=_SIZES)
def sort_boxes_kernel(
    boxes: tl.tensor,
    table: tl.tensor,
    ranges: tl.tensor,
    box_strides: tl.tuple,
    batch: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    count: tl.tensor,
    out_height: tl.tensor,
    out_width: tl.tensor,
    ratio: tl.tensor,
    scale: tl.float64,
    ALIGNED: tl.constexpr,
    COMPUTE: tl.constexpr,
    INDEX: tl.constexpr,
    BOXES: tl.constexpr,
) -> None:
    """Each program reads all the boxes twice, and lists those of one image, in their order.

    `table` has five rows of `count`: a box's number, then the top, bottom, left and right of the
    pixels under it. `ranges` gets the image's first column of the table, and the end.
    """
    image = tl.program_id(0)
    lanes = tl.arange(0, BOXES).to(INDEX)
    earlier = tl.zeros((BOXES,), tl.int32)
    for start in range(0, count, BOXES):
        box = boxes + tl.minimum(start + lanes, count - 1) * box_strides[0]
        earlier += ((start + lanes < count) & (_image_of(box, batch) < image)).to(tl.int32)
    end = tl.sum(earlier)
    tl.store(ranges + 2 * image.to(INDEX), end)

    for start in range(0, count, BOXES):
        box = boxes + tl.minimum(start + lanes, count - 1) * box_strides[0]
        own = (start + lanes < count) & (_image_of(box, batch) == image)
        down, across = _sides(
            box, box_strides[1], scale, out_height, out_width, ratio, ALIGNED, COMPUTE
        )
        entry = ((start + lanes).to(tl.int32),) + _pixels_under(down, out_height, height)
        entry = entry + _pixels_under(across, out_width, width)
        place = table + end + tl.cumsum(own.to(tl.int32), 0) - 1
        for field in tl.static_range(5):
            tl.store(place + field * count.to(INDEX), entry[field], own)
        end += tl.sum(own.to(tl.int32))
    tl.store(ranges + 2 * image.to(INDEX) + 1, end)


@jit
def _bins_over(low: tl.tensor, high: tl.tensor, side: tl.tuple, bins: tl.tensor) -> tl.tuple:
    first, end = steps_over(low - REACH, high + REACH, side[0], side[1], bins.to(low.dtype))
    return first.to(tl.int32), end.to(tl.int32)


@jit
def _weights(
    pixels: tl.tensor, low: tl.tensor, bin: tl.tensor, side: tl.tuple, size: tl.tensor
) -> tl.tensor:
    """The weight in one bin's mean of each of the `pixels`, which run up from `low`."""
    start, pitch, samples, _ = side
    bin_start = start + tl.cast(bin, start.dtype) * pitch
    first, end = samples_over(low, low + (pixels.numel - 1), bin_start, pitch, samples)
    weights = tl.zeros_like(pixels)
    for i in range((end - first).to(tl.int32)):
        pixel, here, beyond = _sample(bin_start, first + i, side, size)
        weights += tl.where(pixels == pixel, here, tl.where(pixels == pixel + 1, beyond, 0.0))
    return weights * (1 / samples)


@jit
def _add_weighted(total: tl.tensor, weight: tl.tensor, share: tl.tensor) -> tl.tensor:
    """An infinite share must not reach the pixels that it has no weight on."""
    weight, share = tl.broadcast(weight, share)
    return tl.where(weight > 0, tl.fma(weight, share, total), total)


@jit
def _boxes_over(
    entries: tl.tensor,
    listed: tl.tensor,
    count: tl.tensor,
    top: tl.tensor,
    left: tl.tensor,
    SIDE: tl.constexpr,
) -> tl.tensor:
    """The number of each entry's box if it lies over the square, and `count` if not."""
    over = listed & (tl.load(entries + count, listed) < top + SIDE)
    over &= tl.load(entries + 2 * count, listed) > top
    over &= tl.load(entries + 3 * count, listed) < left + SIDE
    over &= tl.load(entries + 4 * count, listed) > left
    return tl.where(over, tl.load(entries, listed), count)


@jit(do_not_specialize=_SIZES)
def roi_align_backward_kernel(
    g: tl.tensor,
    boxes: tl.tensor,
    table: tl.tensor,
    ranges: tl.tensor,
    dx: tl.tensor,
    strides: tl.tuple,
    box_strides: tl.tuple,
    batch: tl.tensor,
    channels: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    count: tl.tensor,
    out_height: tl.tensor,
    out_width: tl.tensor,
    ratio: tl.tensor,
    scale: tl.float64,
    ALIGNED: tl.constexpr,
    COMPUTE: tl.constexpr,
    INDEX: tl.constexpr,
    CHANNELS_LAST: tl.constexpr,
    VECTOR: tl.constexpr,
    BOXES: tl.constexpr,
    SIDE: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    """Each program writes a square of SIDE by SIDE pixels of dx, for CHANNELS channels.

    It scans its image's part of `table` for the boxes over the square. For each, in order, it reads
    g at the bins that reach the square, and spreads it along a line, then the line down the rows.
    """
    program = tl.program_id(0).to(INDEX)
    left = program % tl.cdiv(width, SIDE) * SIDE
    program //= tl.cdiv(width, SIDE)
    top = program % tl.cdiv(height, SIDE) * SIDE
    program //= tl.cdiv(height, SIDE)
    channel = program % tl.cdiv(channels, CHANNELS) * CHANNELS + tl.arange(0, CHANNELS)
    image = program // tl.cdiv(channels, CHANNELS)
    row = top + tl.arange(0, SIDE)[:, None, None]
    column = left + tl.arange(0, SIDE)[None, :, None]
    channel = channel[None, None, :]
    channels = known_multiple(channels, VECTOR if CHANNELS_LAST else 1)
    y, x = top.to(COMPUTE), left.to(COMPUTE)

    total = tl.zeros((SIDE, SIDE, CHANNELS), COMPUTE)
    end = tl.load(ranges + 2 * image + 1)
    for start in range(tl.load(ranges + 2 * image), end, BOXES):
        entries = start + tl.arange(0, BOXES)
        numbers = _boxes_over(table + entries, entries < end, count.to(INDEX), top, left, SIDE)
        number = tl.min(numbers)
        while number < count:
            down, across = _sides(
                boxes + number * box_strides[0], box_strides[1], scale, out_height, out_width,
                ratio, ALIGNED, COMPUTE,
            )  # fmt: skip
            first_row, end_row = _bins_over(y, y + (SIDE - 1), down, out_height)
            first_column, end_column = _bins_over(x, x + (SIDE - 1), across, out_width)
            planes = g + number * strides[0] + channel * strides[1]
            for j in range(first_column, end_column, _GROUP):
                along = ()
                for k in tl.static_range(_GROUP):
                    along = along + (_weights(column.to(COMPUTE), x, j + k, across, width),)
                for i in range(first_row, end_row):
                    line = tl.zeros((1, SIDE, CHANNELS), COMPUTE)
                    for k in tl.static_range(_GROUP):
                        at = tl.cast(i, INDEX) * strides[2] + tl.cast(j + k, INDEX) * strides[3]
                        share = tl.load(planes + at, (channel < channels) & (j + k < end_column), 0)
                        line = _add_weighted(line, along[k], share.to(COMPUTE))
                    total = _add_weighted(
                        total, _weights(row.to(COMPUTE), y, i, down, height), line
                    )
            number = tl.min(tl.where(numbers > number, numbers, count))

    width = known_multiple(width, 1 if CHANNELS_LAST else VECTOR)
    if CHANNELS_LAST:
        offset = ((image * height + row) * width + column) * channels + channel
    else:
        offset = ((image * channels + channel) * height + row) * width + column
    store(dx + offset, total, (row < height) & (column < width) & (channel < channels))
