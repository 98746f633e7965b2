"""What the product kernels share: the accumulator, one step of the sum, and the epilogue."""

from __future__ import annotations

from triton_ops._runtime.language import jit, tl
from triton_ops.kernels.common.memory import widen


@jit
def zero_tile(operand: tl.tensor, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr) -> tl.tensor:
    """An accumulator for products of what `operand` points to."""
    return widen(tl.zeros((BLOCK_M, BLOCK_N), operand.dtype.element_ty))


@jit
def at_least_one(steps: tl.tensor) -> tl.tensor:
    """The length of a loop of products, whose caller masks the one step of an empty sum.

    If a loop may be skipped and its sum is stored unchanged, ptxas waits after every `wgmma`.
    """
    return tl.maximum(steps, 1)


@jit
def nearest_tf32(x: tl.tensor) -> tl.tensor:
    """Round float32 to TF32's 10 bits of mantissa, ties away from zero, as `cvt.rna` does."""
    bits = (x.to(tl.int32, bitcast=True) + 0x1000) & -0x2000
    # A GPU's NaN has every bit of its mantissa set, and the carry would make it a zero.
    return tl.where(x == x, bits, 0x7FC00000).to(tl.float32, bitcast=True)


@jit
def multiply_add(
    total: tl.tensor, a: tl.tensor, b: tl.tensor, PRECISION: tl.constexpr
) -> tl.tensor:
    if PRECISION == "tf32":
        # Tensor cores drop the low 13 bits, which would shrink every product by 7e-4 on average.
        a, b = nearest_tf32(a), nearest_tf32(b)
    return tl.dot(a, b, total, input_precision=PRECISION, out_dtype=total.dtype)


@jit
def add_bias(
    total: tl.tensor, bias: tl.tensor, stride: tl.tensor, column: tl.tensor, mask: tl.tensor
) -> tl.tensor:
    """Add one number to each column, if there is a bias."""
    if bias is not None:
        total += widen(tl.load(bias + column * stride, mask, other=0.0))[None, :]
    return total


@jit
def halves(tile: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """A tile's left and right columns.

    Finished one after the other, they stay within the 128 registers that let two programs share a
    multiprocessor.
    """
    return tl.split(tl.permute(tl.reshape(tile, (tile.shape[0], 2, tile.shape[1] // 2)), (0, 2, 1)))
