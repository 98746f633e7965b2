"""Conversions between the dtype that a number is stored in and the one that it is computed in."""

from __future__ import annotations

from triton_ops._runtime.language import jit, tl
from triton_ops.formulas.elementary import narrow


@jit
def widen(value: tl.tensor) -> tl.tensor:
    """Bring a loaded float into the dtype that its arithmetic runs in."""
    if value.dtype == tl.float64:
        return value
    else:
        return value.to(tl.float32)


@jit
def store(pointer: tl.tensor, value: tl.tensor, mask: tl.tensor) -> None:
    tl.store(pointer, narrow(value, pointer.dtype.element_ty), mask)
