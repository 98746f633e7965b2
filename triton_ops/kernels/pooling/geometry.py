"""Turns a pool's arguments into its geometry, with PyTorch's rules and exception types."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from triton_ops._runtime.checks import check_tensor
from triton_ops.formulas.pooling import WindowAxis, window_span
from triton_ops.kernels.common.images import integer, is_channels_last, pair

Pair = tuple[int, int]

# The formula is plain arithmetic, so it serves the host as it is.
span = window_span.fn


class Pool(NamedTuple):
    """One pool over images of one size. A `divisor` of 0 means the count of pixels."""

    rows: WindowAxis
    columns: WindowAxis
    height: int
    width: int
    out_height: int
    out_width: int
    channels_last: int
    count_padding: int = 0
    divisor: int = 0


def flattened(pool: Pool) -> list[int]:
    """The pool as the list that an operator's schema can hold."""
    return [*pool.rows, *pool.columns, *pool[2:]]


def unflattened(numbers: Sequence[int]) -> Pool:
    return Pool(WindowAxis(*numbers[:6]), WindowAxis(*numbers[6:12]), *numbers[12:])


def as_arguments(pool: Pool) -> tuple[Pair, Pair, Pair, Pair]:
    """The kernel size, stride, leading padding and dilation, as PyTorch's pools take them."""
    rows, columns = pool.rows, pool.columns
    return (
        (rows.kernel, columns.kernel),
        (rows.stride, columns.stride),
        (rows.before, columns.before),
        (rows.dilation, columns.dilation),
    )


def winner_dtype(pool: Pool) -> torch.dtype:
    """The integer that numbers a window's taps."""
    taps = pool.rows.kernel * pool.columns.kernel
    return torch.uint8 if taps <= 2**8 else torch.int32 if taps <= 2**31 else torch.int64


def _padding(name: str, padding: Any, kernel: tuple[int, int]) -> Sequence[int]:
    """Top, bottom, left and right."""
    if isinstance(padding, (tuple, list)) and len(padding) > 2:
        sides = [integer(name, "padding", side) for side in padding]
        if len(sides) != 4 or not all(0 <= side < kernel[i // 2] for i, side in enumerate(sides)):
            raise RuntimeError(
                f"{name}: padding must be one integer, two, or (top, bottom, left, right) with "
                f"each from 0 to below kernel_size {kernel}, but got {padding}"
            )
        return sides
    down, across = pair(name, "padding", padding, 0)
    if down > kernel[0] // 2 or across > kernel[1] // 2:
        raise RuntimeError(
            f"{name}: padding should be at most half of kernel_size {kernel}, but got {padding}"
        )
    return down, down, across, across


def _window_count(size: int, along: WindowAxis, ceil_mode: bool) -> int:
    room = size + along.before + along.after - span(along)
    if not ceil_mode:
        return room // along.stride + 1
    last = (room + along.stride - 1) // along.stride
    # A window that would start past the image is dropped.
    return last if last * along.stride >= size + along.before else last + 1


def _image_size(
    name: str, x: Tensor, filled_axes: int, error: type[Exception] = RuntimeError
) -> tuple[int, int]:
    shape = check_tensor(name, "input", x).shape
    if len(shape) not in (3, 4) or 0 in shape[-filled_axes:]:
        raise error(
            f"{name}: input must be (N, C, H, W) or (C, H, W), with non-zero sizes in its last "
            f"{filled_axes} dimensions, but got shape {tuple(shape)}"
        )
    return shape[-2], shape[-1]


def sliding_pool(
    name: str,
    x: Tensor,
    kernel_size: Any,
    stride: Any,
    padding: Any,
    dilation: Any,
    ceil_mode: bool,
    count_padding: bool = False,
    divisor: Any = None,
) -> Pool:
    kernel = pair(name, "kernel_size", kernel_size, 1)
    unset = stride is None or (isinstance(stride, (tuple, list)) and len(stride) == 0)
    steps = kernel if unset else pair(name, "stride", stride, 1)
    gaps = pair(name, "dilation", dilation, 1)
    top, bottom, left, right = _padding(name, padding, kernel)
    if divisor is not None and integer(name, "divisor_override", divisor) == 0:
        raise RuntimeError(f"{name}: divisor_override must not be zero")
    height, width = _image_size(name, x, 3)

    rows = WindowAxis(kernel[0], steps[0], top, bottom, gaps[0], 1)
    columns = WindowAxis(kernel[1], steps[1], left, right, gaps[1], 1)
    out = _window_count(height, rows, ceil_mode), _window_count(width, columns, ceil_mode)
    if out[0] < 1 or out[1] < 1:
        raise RuntimeError(
            f"{name}: the window spans {span(rows)}x{span(columns)} pixels, but the padded input "
            f"has only {top + height + bottom}x{left + width + right}. Output size is too small"
        )
    options = 1 if is_channels_last(x) else 0, 1 if count_padding else 0, int(divisor or 0)
    return Pool(rows, columns, height, width, *out, *options)


class _AdaptiveSizeError(ValueError, RuntimeError):
    """PyTorch raises the one or the other for an adaptive pool's sizes, by its release."""


def adaptive_pool(name: str, x: Tensor, output_size: Any) -> Pool:
    height, width = _image_size(name, x, 2, _AdaptiveSizeError)
    if isinstance(output_size, (tuple, list)):
        if len(output_size) != 2:
            raise _AdaptiveSizeError(
                f"{name}: output_size must be one size or two, but got {output_size}"
            )
        down, across = output_size
        output_size = height if down is None else down, width if across is None else across
    out = pair(name, "output_size", output_size, 0, _AdaptiveSizeError)
    rows = WindowAxis(height, height, 0, 0, 1, max(out[0], 1))
    columns = WindowAxis(width, width, 0, 0, 1, max(out[1], 1))
    return Pool(rows, columns, height, width, *out, 1 if is_channels_last(x) else 0, 0, 0)
