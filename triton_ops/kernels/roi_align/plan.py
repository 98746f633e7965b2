"""Plans and runs RoI align in either direction, on the kernels or on PyTorch."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from triton_ops._runtime.dtypes import TRITON_DTYPES, compute_dtype, index_dtype
from triton_ops._runtime.launch import ASSERTING
from triton_ops._runtime.layout import Ints, Layout, ceil_div, vector_multiple
from triton_ops._runtime.tuning import Tunable
from triton_ops.kernels.common.images import image_strides
from triton_ops.kernels.roi_align.plain import Sampling

_FORWARD = Tunable(
    "roi_align.forward",
    {"bins": 16, "channels": 64, "warps": 4},
    small={"bins": 8, "channels": 4, "warps": 1},
    candidates=[
        {"bins": bins, "channels": channels, "warps": warps}
        for bins, channels, warps in ((8, 128, 4), (16, 64, 4), (64, 16, 4), (64, 32, 8))
    ],
)
# Every warp works out the weights for itself, so one warp does least.
_BACKWARD = Tunable(
    "roi_align.backward",
    {"boxes": 64, "side": 8, "channels": 16, "warps": 1},
    small={"boxes": 2, "side": 4, "channels": 4, "warps": 1},
    candidates=[
        {"boxes": 64 * warps, "side": side, "channels": channels, "warps": warps}
        for side, channels, warps in ((4, 64, 1), (4, 128, 1), (8, 16, 1), (8, 32, 1), (8, 32, 2))
    ],
)
_SORT = Tunable("roi_align.sort", {"boxes": 512, "warps": 8}, small={"boxes": 2, "warps": 1})


class _Launch(NamedTuple):
    grid: tuple[int]
    geometry: tuple[Any, ...]
    meta: dict[str, Any]


def result_layout(
    shape: Sequence[int], count: int, sampling: Sampling, backward: bool
) -> tuple[Ints, Ints]:
    """The shape and strides of the output, from x's shape; or of dx, from g's."""
    if backward:
        shape = (sampling.batch, shape[1], sampling.height, sampling.width)
    else:
        shape = (count, shape[1], sampling.out_height, sampling.out_width)
    return shape, image_strides(shape, backward and sampling.channels_last)


def plan_roi_align(
    source: Layout, boxes: Layout, device: torch.device, sampling: Sampling, backward: bool
) -> tuple[tuple[Ints, Ints], list[_Launch]]:
    """The result's shape and strides, and the launches that fill it."""
    batch, height, width, out_height, out_width, ratio, aligned, channels_last = sampling
    count, channels = boxes.shape[0], source.shape[1]
    result = result_layout(source.shape, count, sampling, backward)
    reach = max(source.reach, boxes.reach, math.prod(result[0]), 5 * count, 2 * batch)
    meta = {
        "ALIGNED": bool(aligned),
        "COMPUTE": TRITON_DTYPES[compute_dtype(source.dtype)],
        "INDEX": index_dtype(reach),
        "enable_fp_fusion": False,
    }
    sizes = (height, width, count, out_height, out_width, ratio)
    geometry = (source.strides, boxes.strides, batch, channels, *sizes)

    config = (_BACKWARD if backward else _FORWARD).on(device)
    tile = {"CHANNELS": config["channels"], "num_warps": config["warps"]}
    blocks = ceil_div(channels, config["channels"])
    if not backward:
        across_channels = math.gcd(channels, source.strides[0], *source.strides[2:])
        vector = vector_multiple(across_channels) if source.strides[1] == 1 else 1
        grid = (count * blocks * ceil_div(out_height * out_width, config["bins"]),)
        tile |= {"VECTOR": vector, "BINS": config["bins"]}
        return result, [_Launch(grid, geometry, meta | tile | ASSERTING)]

    side, sort = config["side"], _SORT.on(device)
    grid = (batch * blocks * ceil_div(height, side) * ceil_div(width, side),)
    vector = vector_multiple(channels if channels_last else width)
    tile |= {"VECTOR": vector, "BOXES": config["boxes"], "SIDE": side}
    # Given no limit, ptxas spills a few registers to come down to a round number.
    tile["maxnreg"] = 255
    sorting = {"BOXES": sort["boxes"], "num_warps": sort["warps"]}
    return result, [
        _Launch((batch,), (boxes.strides, batch, *sizes), meta | sorting),
        _Launch(grid, geometry, meta | tile | {"CHANNELS_LAST": bool(channels_last)}),
    ]
