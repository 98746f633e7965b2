"""Optimizer state in 8 bits: tiny floats, with one power of two for each block of 32.

A code has 4 mantissa bits, and subnormals. Its largest binade is that of the block's largest
number, and a scale is that binade's float32 exponent field. So every decoded number is exactly a
bfloat16.

This is version 1 of a stored format. A change needs new keys in `optim/eight_bit.py`.
"""

from __future__ import annotations

import torch

from triton_ops._runtime.language import jit, tl
from triton_ops.formulas.on_torch import torch_has
from triton_ops.formulas.rounding import as_bits, as_float

BLOCK = 32
# The kinds of code. SIGNED has a sign and 3 exponent bits. The other two are for what a first
# moment is divided by. They never round to 0, and reach no further down than that moment, so its
# rounding cannot make a large step: MAGNITUDE has 3 exponent bits too, and SQUARE has 4.
SIGNED, MAGNITUDE, SQUARE = range(3)
_SIGNED, _SQUARE = tl.constexpr(SIGNED), tl.constexpr(SQUARE)
# The noise with which `encoded` rounds to the nearest code.
NEAREST = 0x8000

# The float32 mantissa bits that a code drops.
_DROPPED = tl.constexpr(19)
_ALL_DROPPED = tl.constexpr(2**19 - 1)
# From this scale up, the smallest code is a normal float32.
_LOWEST_SCALE = tl.constexpr(19)
# A block that held a NaN, or 2¹²⁶ or more, has this scale, and decodes to NaN.
_NOT_FINITE = tl.constexpr(255)


@jit
def _smallest_normal(KIND: tl.constexpr) -> tl.tuple:
    """In a block that is scaled to below 1: as a number, and as the bits of that."""
    if KIND != _SQUARE:
        return 0.0078125, 120 << 23
    else:
        return 0.000030517578125, 112 << 23


@torch_has(lambda x: torch.amax(x, -1, keepdim=True))
@jit
def _largest_of_block(x: tl.tensor) -> tl.tensor:
    return tl.max(x, 1, keep_dims=True)


@jit
def decoded(code: tl.tensor, scale: tl.tensor, KIND: tl.constexpr) -> tl.tensor:
    """`code` is int8 with a row for each block, and `scale` a column of uint8."""
    normal, origin = _smallest_normal(KIND)
    code, scale = code.to(tl.int32), scale.to(tl.int32)
    spread = as_float(((code & (0xFF if KIND == _SQUARE else 0x7F)) << _DROPPED) + origin)
    doubled = tl.minimum(spread, tl.fma(spread, 2.0, -2 * normal))
    if KIND == _SIGNED:
        doubled = as_float(as_bits(doubled) | (code & -0x80000000))
    return doubled * as_float(tl.where(scale == _NOT_FINITE, 0x7FC00000, scale << 23))


@jit
def encoded(x: tl.tensor, noise: tl.tensor, KIND: tl.constexpr) -> tl.tuple:
    """The codes and scales of float32 blocks. With 16 random bits as `noise`, right on average."""
    normal, origin = _smallest_normal(KIND)
    # As integers, a NaN is the largest. The sum leaves room for the largest to be rounded up.
    magnitudes = as_bits(x) & 0x7FFFFFFF
    largest = tl.minimum(_largest_of_block(magnitudes), 0x7E800000)
    scale = tl.maximum((largest + _ALL_DROPPED) >> 23, _LOWEST_SCALE)
    unit = tl.abs(x) * as_float((253 - scale) << 23)
    # This doubles a normal number, and lifts a subnormal one into a binade of its own. Dropping
    # mantissa bits then rounds both.
    spread = unit + tl.maximum(unit, normal)
    code = (as_bits(spread) - origin + (noise << (_DROPPED - 16))) >> _DROPPED
    if KIND == _SIGNED:
        code = code | ((as_bits(x) >> 24) & -0x80)
    else:
        code = tl.maximum(code, tl.minimum(magnitudes, 1))
    return code.to(tl.int8), tl.where(scale < 253, scale, _NOT_FINITE).to(tl.uint8)
