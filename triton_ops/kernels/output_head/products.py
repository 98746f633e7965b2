"""Products of 16-bit matrices that are summed in float32. PyTorch's BLAS runs them."""

from __future__ import annotations

import itertools

import torch
from torch import Tensor

from triton_ops.kernels.output_head.chunks import spans

# The side of the blocks that are widened at once.
_BLOCK = 1024


def add_product(total: Tensor, a: Tensor, b: Tensor, *, first: bool) -> None:
    """total += a·b, or if `first`, total = a·b."""
    # The meta device takes any dtypes, and in torch 2.11 misreads `out_dtype`.
    if total.dtype == a.dtype or total.is_meta:
        total.addmm_(a, b, beta=int(not first))
    elif total.is_cuda and torch.version.hip is None:
        torch.addmm(total, a, b, out_dtype=total.dtype, beta=int(not first), out=total)
    else:
        # Only cuBLAS takes 16-bit operands with a float32 result.
        for depth, rows in itertools.product(spans(len(b), _BLOCK), spans(len(a), _BLOCK)):
            left, right = a[rows, depth].to(total.dtype), b[depth].to(total.dtype)
            add_product(total[rows], left, right, first=first and depth.start == 0)
