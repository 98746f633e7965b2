"""Conversions between the dtype that a number is stored in and the one that it is computed in."""

from __future__ import annotations

from torch import Tensor

from triton_ops._runtime.language import jit, tl
from triton_ops.formulas.on_torch import torch_has


@jit
def widen(value: tl.tensor) -> tl.tensor:
    """Bring a loaded float into the dtype that its arithmetic runs in."""
    if value.dtype == tl.float64:
        return value
    else:
        return value.to(tl.float32)


@torch_has(Tensor.to)
@jit
def narrow(value: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Round to a storage dtype. Not every target converts float64 straight to 16 bits."""
    if value.dtype == tl.float64 and DTYPE.primitive_bitwidth < 32:
        value = value.to(tl.float32)
    return value.to(DTYPE)


@jit
def store(pointer: tl.tensor, value: tl.tensor, mask: tl.tensor) -> None:
    tl.store(pointer, narrow(value, pointer.dtype.element_ty), mask)
