"""The blocked layouts from PyTorch's operators, which can be differentiated."""

from __future__ import annotations

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from triton_ops.kernels.common.images import in_format
from triton_ops.kernels.layouts.kernels import BLOCK
from triton_ops.kernels.layouts.plan import blocked_shape


def plain_to_blocks(x: Tensor, fractal: bool) -> Tensor:
    shape = blocked_shape(x.shape, fractal)
    if fractal:
        padded = F.pad(x, (0, -x.shape[-1] % BLOCK, 0, -x.shape[-2] % BLOCK))
        blocks = padded.reshape(*shape[:-4], shape[-3], BLOCK, shape[-4], BLOCK).movedim(-2, -4)
    else:
        padded = F.pad(x, (0, 0, 0, 0, 0, -x.shape[1] % BLOCK))
        blocks = padded.reshape(*shape[:2], BLOCK, *shape[2:4]).movedim(2, -1)
    return blocks.clone(memory_format=torch.contiguous_format)


def plain_from_blocks(
    x: Tensor, shape: Sequence[int], fractal: bool, channels_last: bool
) -> Tensor:
    if fractal:
        padded = x.movedim(-4, -2).reshape(*shape[:-2], x.shape[-3] * BLOCK, x.shape[-4] * BLOCK)
        kept = padded.narrow(-2, 0, shape[-2]).narrow(-1, 0, shape[-1])
    else:
        padded = x.movedim(-1, 2).reshape(shape[0], x.shape[1] * BLOCK, *shape[2:])
        kept = padded.narrow(1, 0, shape[1])
    return in_format(kept, channels_last)
