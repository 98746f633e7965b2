"""The pools' kernels: a pair for small windows, and a pair for any.

In the *strips* kernels, ROWS and COLUMNS are constants with no dilation, and the loops are
unrolled. A lane works on a strip of RUN neighbouring windows. With channels last RUN is 1, and the
vectors lie across lanes. With channels first they lie along the strip, and neighbouring windows
share the pixels in registers. In the *windows* kernels, `rows` and `columns` are run-time values.
"""

from __future__ import annotations

from triton_ops._runtime.language import jit, tl
from triton_ops.formulas.elementary import INF, divide
from triton_ops.formulas.pooling import (
    WindowAxis,
    first_tap_inside,
    is_maximum,
    keep_larger,
    last_window_over,
    window_end,
    window_span,
    window_start,
    winning_pixel,
)
from triton_ops.kernels.pooling.access import (
    SIZES,
    dense_plane,
    load_pixel,
    load_strip,
    place_lanes,
    store_pixel,
    store_strip,
    strided_plane,
    window_divisor,
)


@jit(do_not_specialize=SIZES)
def pool_strips_kernel(
    x: tl.tensor,
    out: tl.tensor,
    winners: tl.tensor | None,
    strides: tl.tuple,
    batch: tl.tensor,
    channels: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    out_height: tl.tensor,
    out_width: tl.tensor,
    divisor: tl.tensor | None,
    ROWS: WindowAxis,
    COLUMNS: WindowAxis,
    RUN: tl.constexpr,
    MAXIMUM: tl.constexpr,
    COUNT_PADDING: tl.constexpr,
    CHANNELS_LAST: tl.constexpr,
    VECTOR: tl.constexpr,
    COMPUTE: tl.constexpr,
    INDEX: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    """Each lane reads the pixels under RUN windows, and writes their maxima or means.

    `winners`, if given, gets the number of the tap that each maximum came from.
    """
    image, channel, row, strip = place_lanes(
        channels, out_height, out_width // RUN, CHANNELS_LAST, VECTOR, INDEX, LANES
    )
    live, column = image < batch, strip * RUN
    source = strided_plane(x, strides, image, channel, height, width, CHANNELS_LAST, VECTOR)

    ACROSS: tl.constexpr = (RUN - 1) * COLUMNS.stride + COLUMNS.kernel
    pixels = ()
    for u in tl.static_range(ROWS.kernel):
        pixels = pixels + load_strip(
            source, window_start(row, ROWS) + u, column * COLUMNS.stride, live,
            -INF if MAXIMUM else 0.0, COLUMNS.before, ACROSS - COLUMNS.before, RUN,
        )  # fmt: skip

    results, taps = (), ()
    for i in tl.static_range(RUN):
        result = pixels[i * COLUMNS.stride].to(COMPUTE)
        if MAXIMUM:
            winner = first_tap_inside(row, ROWS) * COLUMNS.kernel
            winner += first_tap_inside(column + i, COLUMNS)
        for u in tl.static_range(ROWS.kernel):
            for v in tl.static_range(1 if u == 0 else 0, COLUMNS.kernel):
                value = pixels[u * ACROSS + i * COLUMNS.stride + v].to(COMPUTE)
                if MAXIMUM:
                    result, winner = keep_larger(result, winner, value, u * COLUMNS.kernel + v)
                else:
                    result += value
        if MAXIMUM:
            taps = taps + (winner,)
        else:
            count = window_divisor(
                row, column + i, ROWS, COLUMNS, height, width, divisor, COUNT_PADDING, COMPUTE
            )
            result = divide(result, count)
        results = results + (result,)

    target = dense_plane(
        out, channels, image, channel, out_height, out_width, CHANNELS_LAST, VECTOR
    )
    store_strip(target, row, column, live, results, RUN)
    if winners is not None:
        target = dense_plane(
            winners, channels, image, channel, out_height, out_width, CHANNELS_LAST, VECTOR
        )
        store_strip(target, row, column, live, taps, RUN)


@jit
def _pixel_gradient(
    shares: tl.tuple,
    taps: tl.tuple,
    ROWS: WindowAxis,
    COLUMNS: WindowAxis,
    ACROSS: tl.constexpr,
    Y: tl.constexpr,
    X: tl.constexpr,
) -> tl.tensor:
    """Sum the windows over the pixel that lies (Y, X) from the corner of the first window.

    `shares` has one entry for each window, ACROSS to a row, and so has `taps` for a maximum.
    """
    total = tl.zeros_like(shares[0])
    for u in tl.static_range(Y % ROWS.stride, ROWS.kernel, ROWS.stride):
        for v in tl.static_range(X % COLUMNS.stride, COLUMNS.kernel, COLUMNS.stride):
            share = shares[(Y - u) // ROWS.stride * ACROSS + (X - v) // COLUMNS.stride]
            if len(taps) > 0:
                winner = taps[(Y - u) // ROWS.stride * ACROSS + (X - v) // COLUMNS.stride]
                total = tl.where(winner == u * COLUMNS.kernel + v, total + share, total)
            else:
                total += share
    return total


@jit(do_not_specialize=SIZES)
def pool_strips_backward_kernel(
    g: tl.tensor,
    dx: tl.tensor,
    winners: tl.tensor | None,
    strides: tl.tuple,
    batch: tl.tensor,
    channels: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    out_height: tl.tensor,
    out_width: tl.tensor,
    divisor: tl.tensor | None,
    ROWS: WindowAxis,
    COLUMNS: WindowAxis,
    RUN: tl.constexpr,
    MAXIMUM: tl.constexpr,
    COUNT_PADDING: tl.constexpr,
    CHANNELS_LAST: tl.constexpr,
    VECTOR: tl.constexpr,
    COMPUTE: tl.constexpr,
    INDEX: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    """Each lane writes a cell of dx, one stride high and RUN strides wide.

    It reads g and `winners` once for each window that reaches into the cell. Every cell lies alike
    among its windows, so which tap of which window meets a pixel is known when compiling.
    """
    WIDE: tl.constexpr = RUN * COLUMNS.stride
    cell_rows, cell_columns = tl.cdiv(height, ROWS.stride), tl.cdiv(width, WIDE)
    image, channel, row, strip = place_lanes(
        channels, cell_rows, cell_columns, CHANNELS_LAST, VECTOR, INDEX, LANES
    )
    live, column = image < batch, strip * RUN
    source = strided_plane(g, strides, image, channel, out_height, out_width, CHANNELS_LAST, VECTOR)
    if MAXIMUM:
        record = dense_plane(
            winners, channels, image, channel, out_height, out_width, CHANNELS_LAST, VECTOR
        )

    # The windows that reach the cell, counted from the one with the cell's own row and column.
    ABOVE: tl.constexpr = (ROWS.kernel - 1 - ROWS.before) // ROWS.stride
    DOWN: tl.constexpr = (ROWS.stride - 1 + ROWS.before) // ROWS.stride + 1
    LEFT: tl.constexpr = (COLUMNS.kernel - 1 - COLUMNS.before) // COLUMNS.stride
    RIGHT: tl.constexpr = (WIDE - 1 + COLUMNS.before) // COLUMNS.stride + 1
    shares, taps = (), ()
    for i in tl.static_range(-ABOVE, DOWN):
        gradients = load_strip(source, row + i, column, live, 0.0, LEFT, RIGHT, RUN)
        if MAXIMUM:
            taps = taps + load_strip(record, row + i, column, live, 0, LEFT, RIGHT, RUN)
        for j in tl.static_range(-LEFT, RIGHT):
            share = gradients[LEFT + j].to(COMPUTE)
            if not MAXIMUM:
                share *= 1 / window_divisor(
                    tl.maximum(row + i, 0), tl.maximum(column + j, 0), ROWS, COLUMNS, height, width,
                    divisor, COUNT_PADDING, COMPUTE,
                )  # fmt: skip
            shares = shares + (share,)

    target = dense_plane(dx, channels, image, channel, height, width, CHANNELS_LAST, VECTOR)
    for y in tl.static_range(ROWS.stride):
        totals = ()
        for x in tl.static_range(WIDE):
            total = _pixel_gradient(
                shares, taps, ROWS, COLUMNS, LEFT + RIGHT,
                ABOVE * ROWS.stride + ROWS.before + y, LEFT * COLUMNS.stride + COLUMNS.before + x,
            )  # fmt: skip
            totals = totals + (total,)
        store_strip(target, row * ROWS.stride + y, strip * WIDE, live, totals, RUN)


@jit
def _most_taps(along: WindowAxis) -> tl.tensor:
    """The most pixels that one window takes."""
    return (along.kernel + 2 * along.parts - 2) // along.parts


@jit
def _most_windows(along: WindowAxis) -> tl.tensor:
    """The most windows that span one pixel."""
    return (window_span(along) + along.parts + along.stride - 2) // along.stride


@jit
def _window_over(pixel: tl.tensor, along: WindowAxis, back: tl.tensor) -> tl.tuple:
    """The window `back` places before a pixel's last, the pixel's tap in it, and if it has one."""
    window = last_window_over(pixel, along) - back
    exists = window >= 0
    window = tl.maximum(window, 0)
    offset = pixel - window_start(window, along)
    taken = exists & (pixel < window_end(window, along)) & (offset % along.dilation == 0)
    return window, offset // along.dilation, taken


@jit(do_not_specialize=SIZES)
def pool_windows_kernel(
    x: tl.tensor,
    out: tl.tensor,
    winners: tl.tensor | None,
    indices: tl.tensor | None,
    strides: tl.tuple,
    batch: tl.tensor,
    channels: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    out_height: tl.tensor,
    out_width: tl.tensor,
    divisor: tl.tensor | None,
    rows: WindowAxis,
    columns: WindowAxis,
    MAXIMUM: tl.constexpr,
    COUNT_PADDING: tl.constexpr,
    CHANNELS_LAST: tl.constexpr,
    VECTOR: tl.constexpr,
    COMPUTE: tl.constexpr,
    INDEX: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    """Each lane reads one window, and writes its maximum or mean.

    If given, `winners` gets the number of the maximum's tap, and `indices` its place in the plane.
    """
    image, channel, row, column = place_lanes(
        channels, out_height, out_width, CHANNELS_LAST, VECTOR, INDEX, LANES
    )
    live = image < batch
    source = strided_plane(x, strides, image, channel, height, width, CHANNELS_LAST, VECTOR)
    top, bottom = window_start(row, rows), window_end(row, rows)
    left, right = window_start(column, columns), window_end(column, columns)

    OUTSIDE: tl.constexpr = -INF if MAXIMUM else 0.0
    result = tl.full((LANES,), OUTSIDE, COMPUTE)
    winner = first_tap_inside(row, rows) * columns.kernel + first_tap_inside(column, columns)
    for u in range(_most_taps(rows)):
        down = tl.cast(u, INDEX)
        y = top + down * rows.dilation
        for v in range(_most_taps(columns)):
            across = tl.cast(v, INDEX)
            at = left + across * columns.dilation
            value = load_pixel(source, y, at, live & (y < bottom) & (at < right), OUTSIDE)
            if MAXIMUM:
                tap = down * columns.kernel + across
                result, winner = keep_larger(result, winner, value.to(COMPUTE), tap)
            else:
                result += value.to(COMPUTE)
    if not MAXIMUM:
        count = window_divisor(
            row, column, rows, columns, height, width, divisor, COUNT_PADDING, COMPUTE
        )
        result = divide(result, count)

    place = (channels, image, channel, out_height, out_width)
    store_pixel(dense_plane(out, *place, CHANNELS_LAST, VECTOR), row, column, live, result)
    if winners is not None:
        store_pixel(dense_plane(winners, *place, CHANNELS_LAST, VECTOR), row, column, live, winner)
    if indices is not None:
        index = winning_pixel(winner, row, column, rows, columns, height, width)
        store_pixel(dense_plane(indices, *place, CHANNELS_LAST, VECTOR), row, column, live, index)


@jit(do_not_specialize=SIZES)
def pool_windows_backward_kernel(
    g: tl.tensor,
    dx: tl.tensor,
    record: tl.tensor | None,
    x: tl.tensor | None,
    strides: tl.tuple,
    batch: tl.tensor,
    channels: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    out_height: tl.tensor,
    out_width: tl.tensor,
    divisor: tl.tensor | None,
    rows: WindowAxis,
    columns: WindowAxis,
    MAXIMUM: tl.constexpr,
    COUNT_PADDING: tl.constexpr,
    CHANNELS_LAST: tl.constexpr,
    VECTOR: tl.constexpr,
    COMPUTE: tl.constexpr,
    INDEX: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    """Each lane writes one pixel of dx, from g and `record` at each window over it.

    `record` holds the winning taps. If `x` is given it holds the maxima instead, and every pixel
    that equals its window's maximum takes that window's gradient.
    """
    image, channel, y, at = place_lanes(
        channels, height, width, CHANNELS_LAST, VECTOR, INDEX, LANES
    )
    live = image < batch
    source = strided_plane(g, strides, image, channel, out_height, out_width, CHANNELS_LAST, VECTOR)
    place = (channels, image, channel, height, width)
    if MAXIMUM:
        recorded = dense_plane(
            record, channels, image, channel, out_height, out_width, CHANNELS_LAST, VECTOR
        )
    if x is not None:
        value = load_pixel(dense_plane(x, *place, CHANNELS_LAST, VECTOR), y, at, live, 0.0)

    total = tl.zeros((LANES,), COMPUTE)
    for i in range(_most_windows(rows)):
        row, u, in_row = _window_over(y, rows, i)
        for j in range(_most_windows(columns)):
            column, v, in_column = _window_over(at, columns, j)
            taken = live & in_row & in_column
            share = load_pixel(source, row, column, taken, 0.0).to(COMPUTE)
            if MAXIMUM:
                found = load_pixel(recorded, row, column, taken, 0)
                if x is None:
                    wins = found.to(INDEX) == u * columns.kernel + v
                else:
                    wins = is_maximum(value.to(COMPUTE), found.to(COMPUTE))
                total += tl.where(wins, share, 0.0)
            else:
                count = window_divisor(
                    row, column, rows, columns, height, width, divisor, COUNT_PADDING, COMPUTE
                )
                total += share * (1 / count)
    store_pixel(dense_plane(dx, *place, CHANNELS_LAST, VECTOR), y, at, live, total)
