"""The dtypes that kernels store, and the ones they compute in."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from triton_ops._runtime.devices import type_and_support
from triton_ops._runtime.language import tl

FLOATS = (torch.float64, torch.float32, torch.float16, torch.bfloat16)
INTEGERS = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.bool)

TRITON_DTYPES = {
    torch.float64: tl.float64,
    torch.float32: tl.float32,
    torch.float16: tl.float16,
    torch.bfloat16: tl.bfloat16,
    torch.int64: tl.int64,
    torch.int32: tl.int32,
    torch.int16: tl.int16,
    torch.int8: tl.int8,
    torch.uint8: tl.uint8,
    torch.bool: tl.int1,
}


def compute_dtype(dtype: torch.dtype) -> torch.dtype:
    """The dtype that arithmetic on `dtype` runs in."""
    return torch.float32 if dtype in (torch.float16, torch.bfloat16) else dtype


def result_dtype(tensors: Sequence[tuple[int, torch.dtype]]) -> torch.dtype:
    """PyTorch's promotion of (rank, dtype) pairs: a 0-d tensor counts only if of a higher kind."""

    def kind(dtype: torch.dtype) -> int:
        return dtype.is_floating_point + (dtype != torch.bool)

    highest = max((kind(dtype) for rank, dtype in tensors if rank), default=-1)
    counted = [dtype for rank, dtype in tensors if rank or kind(dtype) > highest]
    return functools.reduce(torch.promote_types, counted)


def index_dtype(reach: int) -> tl.dtype:
    """The narrowest integer for offsets up to `reach`, with room for a block's masked overhang."""
    return tl.int32 if reach < 2**31 - 2**20 else tl.int64


def short_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def autocast_dtype(device: torch.device) -> torch.dtype | None:
    """The 16-bit dtype of the autocast region open on `device`, if there is one."""
    kind, _ = type_and_support(device)
    if kind != "meta" and torch.is_autocast_enabled(kind):
        return torch.get_autocast_dtype(kind)
    return None


def autocast_to(dtype: torch.dtype, tensor: Tensor) -> Tensor:
    """Cast as autocast does, which leaves float64 and integers alone."""
    eligible = tensor.is_floating_point() and tensor.dtype != torch.float64
    return tensor.to(dtype) if eligible else tensor


def cast(result: Tensor, dtype: torch.dtype) -> Tensor:
    """Under `torch.compile`, PyTorch 2.11 drops the gradient of an output from a no-op `to`."""
    return result if result.dtype == dtype else result.to(dtype)


def readable_as(x: Tensor, dtype: torch.dtype) -> Tensor:
    """x with the values that it has in `dtype`. Kernels widen as they load, with no copy."""
    if x.dtype == dtype or (x.is_floating_point() and x.dtype.itemsize < dtype.itemsize):
        return x
    return x.to(dtype)


def widened(x: Tensor) -> Tensor:
    """x in the dtype that its arithmetic runs in, which PyTorch's 16-bit gradients forgo."""
    return x.to(compute_dtype(x.dtype))
