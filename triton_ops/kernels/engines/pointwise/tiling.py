"""Chooses the tile of `tiled_kernel`, and how far each program walks."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from triton_ops._runtime.layout import Axis, Ints, ceil_div, ceil_power_of_2
from triton_ops.kernels.common.splitting import MANY_WAVES, split

KEPT, ALONG, ACROSS = range(3)

# A part is written and read again: 8 bytes for this many elements is under 1% of the traffic.
_FEWEST_PER_PART = 64
# A walk this short is quicker than a second launch.
_SHORT_WALK = 8
# The widest run of memory that one side takes before the others have had their share.
_RUN = 256
# One 32-byte sector of float32.
_SECTOR = 8


class Tiling(NamedTuple):
    """Each field but the last two is a triple: kept, along, across."""

    counts: Ints
    tile: Ints
    tiles: Ints
    steps: int
    walks: int


def choose_tiling(
    axes: Sequence[Axis],
    sides: Sequence[int],
    block: int,
    device: torch.device,
    *,
    walking: bool,
    finishing: bool,
) -> Tiling:
    """Share `block` elements among the sides; `sides[i]` is the side of `axes[i]`.

    A tile that is not `walking` transposes. `finishing` says that it adds up partial sums.
    """
    counts = tuple(
        math.prod(axis.size for axis, own in zip(axes, sides, strict=True) if own == side)
        for side in range(3)
    )
    tile = [1, 1, 1]

    def grow(side: int, extent: int) -> None:
        room = block // math.prod(tile)
        tile[side] = max(tile[side], min(ceil_power_of_2(extent), tile[side] * room))

    if not walking:
        # A transposition: as square as can be, so that both orders move whole cache lines.
        run = ceil_power_of_2(math.isqrt(block))
    elif finishing:
        # Parts are few and cannot be split again, so narrow tiles make the programs.
        run = _SECTOR
    else:
        run = min(_RUN, max(block // 4, 1))
    if walking and counts[ACROSS] > 1:
        # Each tile across costs a part, so that side comes before all but a sector of the first.
        grow(sides[0], min(axes[0].size, _SECTOR, run))
        grow(ACROSS, min(counts[ACROSS], run))
    walked = [1, 1, 1]
    for axis, side in zip(axes, sides, strict=True):
        walked[side] *= axis.size
        if walking or side != KEPT:
            grow(side, min(walked[side], run) if side == sides[0] else walked[side])
    for side in sides:
        grow(side, counts[side])
    # A small input takes a full tile too, which saves compiling a variant for it.
    grow(sides[-1], block)

    tiles = tuple(map(ceil_div, counts, tile))
    if not walking:
        walks, steps = tiles[ALONG], 1
    elif finishing or tiles[ALONG] <= _SHORT_WALK:
        walks, steps = 1, tiles[ALONG]
    else:
        beside, fewest = tiles[KEPT] * tiles[ACROSS], ceil_div(_FEWEST_PER_PART, tile[ALONG])
        walks, steps = split(tiles[ALONG], beside, device, MANY_WAVES, fewest)
    return Tiling(counts, tuple(tile), tiles, steps, walks)
