"""The blocked layouts. Each pass reads one form and writes the other."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch.nn.functional as F
from torch import Tensor

import triton_ops
from triton_ops._runtime.layout import ceil_div
from triton_ops.perf.workloads.base.kinds import Budget, Maker, Operator


def _to_nc1hwc0(x: Tensor) -> Tensor:
    padded = F.pad(x, (0, 0, 0, 0, 0, -x.shape[1] % 16)) if x.shape[1] % 16 else x
    return padded.unflatten(1, (-1, 16)).permute(0, 1, 3, 4, 2).contiguous()


def _from_nc1hwc0(x: Tensor, channels: int) -> Tensor:
    return x.permute(0, 1, 4, 2, 3).flatten(1, 2)[:, :channels].contiguous()


def _to_fractal_nz(x: Tensor) -> Tensor:
    margins = (0, -x.shape[1] % 16, 0, -x.shape[0] % 16)
    padded = F.pad(x, margins) if any(margins) else x
    return padded.unflatten(1, (-1, 16)).unflatten(0, (-1, 16)).permute(2, 0, 1, 3).contiguous()


def _from_fractal_nz(x: Tensor, size: tuple[int, int]) -> Tensor:
    return x.permute(1, 2, 0, 3).flatten(2).flatten(0, 1)[: size[0], : size[1]].contiguous()


def _blocked_image(make: Maker) -> tuple[Tensor, int]:
    batch, channels, height, width = make.image()
    return make.normal(batch, ceil_div(channels, 16), height, width, 16), channels


def _blocked_matrix(make: Maker) -> tuple[Tensor, tuple[int, int]]:
    rows, columns = make.matrix()
    return make.normal(ceil_div(columns, 16), ceil_div(rows, 16), 16, 16), (rows, columns)


_ROWS: list[tuple[str, Callable[..., Tensor], Callable[[Maker], Sequence[Any]]]] = [
    ("", _to_nc1hwc0, lambda make: [make.normal(*make.image())]),
    ("channels_last", _to_nc1hwc0, lambda make: [make.normal(*make.image(), channels_last=True)]),
    ("", _from_nc1hwc0, _blocked_image),
    ("", _to_fractal_nz, lambda make: [make.normal(*make.matrix())]),
    ("", _from_fractal_nz, _blocked_matrix),
]

WORKLOADS = [
    Operator(
        name=eager.__name__[1:],
        variant=variant,
        inputs=inputs,
        ours=getattr(triton_ops, eager.__name__[1:]),
        eager=eager,
        # The sizes that are counted and timed need no padding.
        floor=lambda x, *_: 4 * x.nbytes,
        budget=Budget(launches=2, registers=64),
    )
    for variant, eager, inputs in _ROWS
]
