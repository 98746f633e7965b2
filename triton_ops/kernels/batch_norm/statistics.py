"""Makes a batch norm's table of coefficients, and moves its running statistics."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from triton_ops._runtime.language import jit, tl
from triton_ops._runtime.launch import allocate
from triton_ops._runtime.library import operator
from triton_ops._runtime.traced_float import as_float
from triton_ops.formulas.batch_norm import inverse_deviation
from triton_ops.formulas.elementary import divide
from triton_ops.kernels.batch_norm.tiles import (
    load_tile,
    share_of,
    store_parts,
    summed,
    tile_at,
    values_before,
)
from triton_ops.kernels.batch_norm.walk import (
    SIZE_ARGUMENTS,
    finish,
    operand,
    plan_walk,
    vector,
    walk_tunable,
)
from triton_ops.kernels.blocks import known_multiple, store, widen

# The rows of a table, which has a column for each channel.
MEAN, RHO, SCALE, BIAS = tl.constexpr(0), tl.constexpr(1), tl.constexpr(2), tl.constexpr(3)

_MOMENTS = walk_tunable("moments", steps=16)


@jit(do_not_specialize=SIZE_ARGUMENTS)
def moments_kernel(
    x: tl.tuple,
    parts: tl.tensor,
    batches: tl.tensor | None,
    channels: tl.tensor,
    positions: tl.tensor,
    width: tl.tensor,
    rows: tl.tensor,
    rows_each: tl.tensor,
    FORM: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    MULTIPLE: tl.constexpr,
    INDEX: tl.constexpr,
) -> None:
    """Read a run of rows of x, and write its counts, means and sums of squared deviations.

    The sums are taken about the mean of the first tile. That tile is part of the run, so
    cancellation costs at most the number of tiles in relative error, however large the mean.
    The first program adds one to `batches`.
    """
    program, sizes = tl.program_id(0), (channels, positions, known_multiple(width, MULTIPLE))
    block, run, start, stop = share_of(program, sizes, rows, rows_each, FORM, COLUMNS, INDEX)
    COMPUTE: tl.constexpr = parts.dtype.element_ty
    before = values_before(start, sizes, FORM)

    first = tile_at(block, start, stop, sizes, FORM, ROWS, COLUMNS)
    values = load_tile(x, first, sizes, FORM).to(COMPUTE)
    in_first = values_before(tl.minimum(start + ROWS, stop), sizes, FORM) - before
    origin = summed(values, FORM) / in_first.to(COMPUTE)
    deviations = tl.where(first[4], values - origin, 0.0)
    squares = deviations * deviations
    for row in range(start + ROWS, stop, ROWS):
        tile = tile_at(block, row, stop, sizes, FORM, ROWS, COLUMNS)
        deviation = tl.where(tile[4], load_tile(x, tile, sizes, FORM).to(COMPUTE) - origin, 0.0)
        deviations += deviation
        squares += deviation * deviation

    count = (values_before(stop, sizes, FORM) - before).to(COMPUTE)
    drift = summed(deviations, FORM) / count
    moments = (count, origin + drift, summed(squares, FORM) - drift * drift * count)
    store_parts(parts, moments, block, run, tl.cdiv(rows, rows_each), sizes, FORM, COLUMNS)
    if batches is not None:  # noqa: SIM102 (the first test is made by the compiler)
        if program == 0:
            tl.store(batches, tl.load(batches) + 1)


@jit
def _merged_moments(
    parts: tl.tensor,
    length: tl.tensor,
    channel: tl.tensor,
    channels: tl.tensor,
    PARTS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Each channel's count, mean and sum of squared deviations, by Chan's update in every lane."""
    plane = channels.to(tl.int64) * length
    counts = tl.zeros((channel.shape[0], PARTS), parts.dtype.element_ty)
    means, squares = counts, counts
    for start in range(0, length, PARTS):
        part = start + tl.arange(0, PARTS)[None, :]
        pointers = parts + (channel[:, None] * length + part)
        inside = (channel[:, None] < channels) & (part < length)
        added = tl.load(pointers, inside, other=0.0)
        gap = tl.where(inside, tl.load(pointers + plane, inside, other=0.0) - means, 0.0)
        # A lane's first part needs n/n to be 1, which a GPU's `/` does not promise.
        step = gap * divide(added, tl.maximum(counts + added, 1.0))
        squares += tl.load(pointers + 2 * plane, inside, other=0.0) + counts * gap * step
        means += step
        counts += added
    count = tl.sum(counts, 1)
    mean = tl.sum(counts * means, 1) / count
    # Refined once, the mean of a constant channel is that constant.
    mean += tl.sum(counts * (means - mean[:, None]), 1) / count
    gaps = means - mean[:, None]
    return count, mean, tl.sum(squares + counts * gaps * gaps, 1)


@jit
def _entries(values: tl.tuple, channel: tl.tensor, inside: tl.tensor) -> tl.tensor:
    return widen(tl.load(values[0] + channel * values[1], inside, other=0.0))


@jit
def _move(
    running: tl.tuple, channel: tl.tensor, inside: tl.tensor, value: tl.tensor, rate: tl.tensor
) -> None:
    kept = (1 - rate).to(value.dtype) * _entries(running, channel, inside)
    store(running[0] + channel * running[1], kept + rate.to(value.dtype) * value, inside)


@jit(do_not_specialize=("length", "channels"))
def coefficients_kernel(
    table: tl.tensor,
    parts: tl.tensor | None,
    weight: tl.tuple | None,
    bias: tl.tuple | None,
    running_mean: tl.tuple | None,
    running_var: tl.tuple | None,
    batches: tl.tensor | None,
    momentum: tl.float64,
    eps: tl.float64,
    length: tl.tensor,
    channels: tl.tensor,
    CHANNELS: tl.constexpr,
    PARTS: tl.constexpr,
) -> None:
    """Write a few channels' columns of `table`, from `parts` or else the running statistics.

    With `parts`, the running statistics move by `momentum`, or by 1/`batches` if that is given.
    """
    COMPUTE: tl.constexpr = table.dtype.element_ty
    channel = tl.program_id(0).to(tl.int64) * CHANNELS + tl.arange(0, CHANNELS)
    inside = channel < channels
    if parts is None:
        mean = _entries(running_mean, channel, inside).to(COMPUTE)
        variance = _entries(running_var, channel, inside).to(COMPUTE)
    else:
        count, mean, squares = _merged_moments(parts, length, channel, channels, PARTS)
        squares = tl.where(squares < 0, 0.0, squares)
        variance = squares / count
        if running_mean is not None:
            rate = tl.full((), momentum, tl.float64)
            if batches is not None:
                rate = 1 / tl.load(batches).to(tl.float64)
            _move(running_mean, channel, inside, mean, rate)
            _move(running_var, channel, inside, squares / (count - 1), rate)

    rho = inverse_deviation(variance, tl.full((), eps, COMPUTE))
    scale, offset = rho, tl.zeros_like(rho)
    if weight is not None:
        scale = rho * _entries(weight, channel, inside)
    if bias is not None:
        offset += _entries(bias, channel, inside)
    column, row = table + channel, channels.to(tl.int64)
    tl.store(column + row * MEAN, mean, inside)
    tl.store(column + row * RHO, rho, inside)
    tl.store(column + row * SCALE, scale, inside)
    tl.store(column + row * BIAS, offset, inside)


def _fake_coefficients(x: Tensor, compute: torch.dtype, *_: Any) -> Tensor:
    return x.new_empty((4, x.shape[1]), dtype=compute)


@operator("batch_norm_coefficients", _fake_coefficients, ("running_mean", "running_var", "batches"))
def coefficients(
    x: Tensor,
    compute: torch.dtype,
    channels_last: bool,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    batches: Tensor | None,
    training: bool,
    momentum: float | None,
    eps: float,
) -> Tensor:
    """The table for x. With `momentum=None` the running statistics average all `batches`."""
    channels, device = x.shape[1], x.device
    parts, length = None, 0
    if training:
        walk = plan_walk(_MOMENTS, x.shape, channels_last, device, True)
        parts, length = allocate((3, channels, walk.parts), compute, device), walk.parts
        walk.run(moments_kernel, operand(x, channels_last), parts, batches)
    table = allocate((4, channels), compute, device)
    vectors = map(vector, (weight, bias, running_mean, running_var))
    rate = (batches, 0.0) if momentum is None else (None, as_float(momentum))
    finish(
        coefficients_kernel, channels, device, table, parts, *vectors, *rate, as_float(eps), length
    )
    return table
