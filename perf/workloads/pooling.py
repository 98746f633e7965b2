"""The pools of ResNet, Inception, YOLO and PSPNet."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import triton_ops
from triton_ops.perf.workloads.base.kinds import COUNTED, TINY, Budget, Maker, Operator


def _images(channels: int, side: int, channels_last: bool) -> Callable[[Maker], list[Tensor]]:
    """Square images, where there is room for them. Below that, the widths still hold vectors."""

    def inputs(make: Maker) -> list[Tensor]:
        if make.size <= TINY:
            shape = (2, 2, 3, 4)
        elif make.size < COUNTED:
            shape = (2, 8, 5, 8)
        else:
            kept = min(channels, max(make.size // side**2 // 8 * 8, 8))
            shape = (max(make.size // (kept * side**2), 1), kept, side, side)
        return [make.normal(*shape, channels_last=channels_last)]

    return inputs


def _row(
    name: str,
    variant: str,
    arguments: tuple[Any, ...],
    channels: int,
    side: int,
    budget: Budget,
    counted: tuple[str, ...] = ("forward", "backward"),
) -> Operator:
    ours, eager = getattr(triton_ops, name), getattr(F, name)

    def floor(x: Tensor) -> float:
        """Each pass moves the image and the windows, and a max pool one more byte a window."""
        windows = eager(torch.empty(x.shape, device="meta"), *arguments).numel()
        return len(counted) * (x.nbytes + windows * (x.itemsize + (name == "max_pool2d")))

    return Operator(
        name=name,
        variant=variant,
        inputs=_images(channels, side, variant.endswith("channels_last")),
        ours=lambda x: ours(x, *arguments),
        eager=lambda x: eager(x, *arguments),
        floor=floor,
        counted=counted,
        budget=budget,
    )


_USUAL = Budget(launches=2)
# Each turn of the backward loop loads 16 bytes of g, and in 16 bits the 8 winning taps beside them.
_ONE_WINDOW_A_TURN = Budget(launches=2, wide_share=2 / 3)
# A plane of 49 elements starts at no multiple of 16 bytes.
_ODD_PLANES = Budget(launches=2, wide_share=None)
_STEM = (3, 2, 1)

WORKLOADS = [
    _row("max_pool2d", "", _STEM, 64, 112, _USUAL, ("backward",)),
    _row("max_pool2d", "channels_last", _STEM, 64, 112, _USUAL, ("backward",)),
    _row("max_pool2d", "5x5_channels_last", (5, 1, 2), 256, 20, _ONE_WINDOW_A_TURN),
    _row("avg_pool2d", "", (2,), 128, 64, _USUAL),
    _row("avg_pool2d", "3x3_channels_last", (3, 1, 1), 256, 35, _USUAL),
    _row("adaptive_avg_pool2d", "6x6_channels_last", (6,), 2048, 32, _USUAL),
    _row("adaptive_avg_pool2d", "global", (1,), 2048, 7, _ODD_PLANES),
    _row("adaptive_avg_pool2d", "global_channels_last", (1,), 2048, 7, _USUAL),
]
