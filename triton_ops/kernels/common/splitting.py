"""Shares work among programs, so that a launch fills the card.

The choices depend only on shapes, the card and the tuning table, so sums are added in the same
order on every run.
"""

from __future__ import annotations

from typing import NamedTuple

import torch

from triton_ops._runtime.devices import card_of
from triton_ops._runtime.layout import ceil_div, ceil_power_of_2
from triton_ops._runtime.tuning import Tunable

# Tests plan for a tiny card, so that small inputs are split too.
_CARD = Tunable("card", {"multiprocessors": 0}, small={"multiprocessors": 2})

# Programs for each multiprocessor: as many as are resident at once; or so many more that the last,
# partly filled wave is a small share of the time.
ONE_WAVE, MANY_WAVES = 8, 32


def multiprocessors(device: torch.device) -> int:
    return _CARD.on(device)["multiprocessors"] or card_of(device).multiprocessors


class Split(NamedTuple):
    """`parts` programs take `steps` tiles each, the last perhaps fewer. None is left idle."""

    parts: int
    steps: int


def split(tiles: int, beside: int, device: torch.device, each: int, fewest: int = 1) -> Split:
    """Share out a run of `tiles`, which is one of `beside` such runs in a launch.

    It aims at `each` programs for every multiprocessor. A part leaves a partial sum to write and
    read again, so it takes about `fewest` tiles or more.
    """
    wanted = ceil_div(each * multiprocessors(device), max(beside, 1))
    parts = max(ceil_div(tiles, max(ceil_div(tiles, wanted), fewest)), 1)
    return Split(parts, ceil_div(tiles, parts))


def split_by_waves(tiles: int, beside: int, device: torch.device, each: int, cost: int) -> Split:
    """`split` for long programs, of which `each` are resident, where a partly filled wave counts.

    Writing a partial sum and reading it again takes as long as `cost` tiles.
    """
    wave = each * multiprocessors(device)
    if not 0 < beside < wave or tiles == 0:
        return Split(1, tiles)

    def duration(parts: int) -> int:
        return ceil_div(beside * parts, wave) * (ceil_div(tiles, parts) + cost * (parts > 1))

    # The fewest parts win a tie, so none of them is empty.
    parts = min(range(1, min(tiles, 4 * wave // beside) + 1), key=duration)
    return Split(parts, ceil_div(tiles, parts))


def tile_columns(width: int, most: int) -> int:
    """The widest tile that leaves under a fifth of its lanes idle, or else one of 64 columns."""
    columns = min(ceil_power_of_2(width), most)
    while columns > 64 and -width % columns * 4 >= width:
        columns //= 2
    return columns
