"""Where a pool's windows lie along one axis, and what a window makes of its values."""

from __future__ import annotations

from typing import NamedTuple

from triton_ops._runtime.language import jit, tl


class WindowAxis(NamedTuple):
    """The windows along one axis, with `before` and `after` pixels of padding.

    `kernel` and `stride` count in `parts` of a pixel, and a window takes every pixel that it
    touches. So an adaptive pool from 10 pixels to 3 has a kernel and a stride of 10 thirds.
    """

    kernel: int
    stride: int
    before: int = 0
    after: int = 0
    dilation: int = 1
    parts: int = 1


@jit
def window_span(along: WindowAxis) -> tl.tensor:
    return (along.kernel - 1) * along.dilation + 1


@jit
def window_start(window: tl.tensor, along: WindowAxis) -> tl.tensor:
    """The window's first pixel, which is negative in the padding."""
    return window * along.stride // along.parts - along.before


@jit
def window_end(window: tl.tensor, along: WindowAxis) -> tl.tensor:
    """One past the window's last pixel."""
    return (window * along.stride + window_span(along) - 1) // along.parts + 1 - along.before


@jit
def last_window_over(pixel: tl.tensor, along: WindowAxis) -> tl.tensor:
    """The last window that starts at or before the pixel, however many the output has."""
    return ((pixel + along.before + 1) * along.parts - 1) // along.stride


@jit
def pixels_counted(
    window: tl.tensor, along: WindowAxis, size: tl.tensor, COUNT_PADDING: tl.constexpr
) -> tl.tensor:
    """An average's divisor along one axis. What `ceil_mode` adds past the padding never counts."""
    start, end = window_start(window, along), window_end(window, along)
    if COUNT_PADDING:
        return tl.minimum(end, size + along.after) - start
    else:
        return tl.minimum(end, size) - tl.maximum(start, 0)


@jit
def first_tap_inside(window: tl.tensor, along: WindowAxis) -> tl.tensor:
    """The first tap past the padding: the one that wins a window of nothing but −∞."""
    return (tl.maximum(-window_start(window, along), 0) + along.dilation - 1) // along.dilation


@jit
def keep_larger(
    best: tl.tensor, winner: tl.tensor, value: tl.tensor, tap: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """One step of PyTorch's scan, in which the first of equals wins, but the last NaN."""
    wins = (value > best) | (value != value)
    return tl.where(wins, value, best), tl.where(wins, tap, winner)


@jit
def is_maximum(value: tl.tensor, maximum: tl.tensor) -> tl.tensor:
    return (value == maximum) | (value != value)


@jit
def winning_pixel(
    winner: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    rows: WindowAxis,
    columns: WindowAxis,
    height: tl.tensor,
    width: tl.tensor,
) -> tl.tensor:
    """The winning tap's index in its plane, or −1 if dilation made every tap miss the image."""
    y = window_start(row, rows) + winner // columns.kernel * rows.dilation
    x = window_start(column, columns) + winner % columns.kernel * columns.dilation
    return tl.where((y < height) & (x < width), y * width + x, -1)


@jit
def scaled(value: tl.tensor, factor: tl.tensor) -> tl.tensor:
    return value * factor
