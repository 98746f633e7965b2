"""What the operators of the reduction engine share: axes and dtypes."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from triton_ops._runtime.checks import check_dtype
from triton_ops._runtime.dtypes import autocast_dtype, compute_dtype
from triton_ops.autograd.arguments import checked_dim


def checked_axes(name: str, dim: Any, rank: int) -> list[int]:
    """The sorted axes that `dim` names; `None` or an empty sequence names them all."""
    if not isinstance(dim, (tuple, list)):
        dim = () if dim is None else (dim,)
    axes = sorted([checked_dim(name, each, rank) for each in dim])
    for i in range(1, len(axes)):
        if axes[i] == axes[i - 1]:
            raise RuntimeError(f"{name}: dim {axes[i]} appears multiple times in the list of dims")
    return axes if axes and rank else list(range(rank))


def chosen_dtype(name: str, x: Tensor, dtype: Any, *, autocasts: bool = False) -> torch.dtype:
    """The result's dtype. With `autocasts`, a GPU's autocast region makes it float32."""
    if dtype is None:
        narrow = x.dtype in (torch.float16, torch.bfloat16)
        widened = autocasts and narrow and not x.is_cpu and autocast_dtype(x.device) is not None
        return torch.float32 if widened else x.dtype
    if not isinstance(dtype, torch.dtype):
        raise TypeError(f"{name}: dtype must be a torch.dtype, but got {type(dtype).__name__}")
    return dtype


def check_inexact(name: str, dtype: torch.dtype) -> None:
    if not dtype.is_complex:
        check_dtype(name, "input", dtype)


def readable_as(x: Tensor, dtype: torch.dtype) -> Tensor:
    """x with the values that it has in `dtype`. Kernels widen as they load, with no copy."""
    if x.dtype == dtype or (x.is_floating_point() and x.dtype.itemsize < dtype.itemsize):
        return x
    return x.to(dtype)


def widened(x: Tensor) -> Tensor:
    """x in the dtype that its arithmetic runs in, which PyTorch's 16-bit gradients forgo."""
    return x.to(compute_dtype(x.dtype))
