"""Where RoI align samples along one axis, and what weight a sample gives each pixel.

The two axes are independent: a pixel's weight in a bin is the product of its two.
"""

from __future__ import annotations

from triton_ops._runtime.language import jit, tl
from triton_ops.formulas.elementary import INF, divide

# How far past a pixel to look for the samples that weigh on it: one pixel, and room for rounding.
REACH = tl.constexpr(1.0625)
# Counts are held in floats, and must turn into integers safely.
_MOST = tl.constexpr(2.0**30)


@jit
def box_side(
    low: tl.tensor,
    high: tl.tensor,
    scale: tl.tensor,
    bins: tl.tensor,
    ratio: tl.tensor,
    ALIGNED: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """The first bin's start, a bin's length, its number of samples, and if the side is finite.

    A side that is not finite has no samples.
    """
    start, end = low * scale, high * scale
    if ALIGNED:
        start, end = start - 0.5, end - 0.5
    finite = tl.abs(end - start) < INF
    start, length = tl.where(finite, start, 0.0), tl.where(finite, end - start, 0.0)
    if not ALIGNED:
        length = tl.maximum(length, 1.0)
    pitch = divide(length, bins)
    samples = tl.where(ratio > 0, ratio, tl.maximum(tl.ceil(pitch), 0.0))
    return start, pitch, tl.where(finite, samples, 0.0), finite


@jit
def sample_position(
    bin_start: tl.tensor, pitch: tl.tensor, samples: tl.tensor, sample: tl.tensor
) -> tl.tensor:
    return bin_start + divide((sample + 0.5) * pitch, samples)


@jit
def neighbours(position: tl.tensor, size: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The pixel at or before a sample, its weight, and the weight of the pixel after it.

    A sample up to a pixel off the image moves to its edge, and one further off weighs nothing.
    """
    near = (position >= -1) & (position <= size)
    position = tl.minimum(tl.where(near & (position > 0), position, 0.0), size - 1)
    pixel = tl.floor(position)
    return pixel, tl.where(near, 1 - (position - pixel), 0.0), position - pixel


@jit
def steps_over(
    low: tl.tensor, high: tl.tensor, start: tl.tensor, step: tl.tensor, count: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Of `count` steps from `start`, the range of those that may meet [low, high].

    An inverted box steps backwards, and an empty one stands still.
    """
    moves = step != 0
    a, b = (low - start) / tl.where(moves, step, 1.0), (high - start) / tl.where(moves, step, 1.0)
    first = tl.where(moves, tl.floor(tl.minimum(a, b)), 0.0)
    end = tl.where(moves, tl.floor(tl.maximum(a, b)) + 1, count)
    count = tl.minimum(count, _MOST)
    return tl.minimum(tl.maximum(first, 0.0), count), tl.minimum(tl.maximum(end, 0.0), count)


@jit
def samples_over(
    low: tl.tensor, high: tl.tensor, bin_start: tl.tensor, pitch: tl.tensor, samples: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """The range of a bin's samples that may weigh on the pixels from `low` to `high`.

    It keeps the work in proportion to the image, however large the box.
    """
    step = pitch / tl.maximum(samples, 1.0)
    # `low` may be a number, and Triton 3.8's interpreter cannot take a tensor from a constexpr.
    return steps_over(tl.zeros_like(step) + low - REACH, high + REACH, bin_start, step, samples)
