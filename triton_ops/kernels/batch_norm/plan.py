"""Chooses a form of `access`, and shares the rows out among programs."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from triton_ops._runtime.dtypes import index_dtype
from triton_ops._runtime.language import JitFunction
from triton_ops._runtime.launch import launch
from triton_ops._runtime.layout import Ints, ceil_div, ceil_power_of_2, vector_multiple
from triton_ops._runtime.tuning import Tunable
from triton_ops.kernels.common.splitting import MANY_WAVES, ONE_WAVE, split

# The values of the constants in `access`.
_PIXELS, _IMAGES, _PLANES = range(3)


def walk_tunable(name: str, steps: int) -> Tunable:
    """A tile has `block` elements in at most `columns` columns; a program takes `steps` tiles."""
    # 2048 is the least that gives each lane of four 64-wide warps 16 bytes of a 16-bit tensor.
    default = {"block": 2048, "columns": 64, "steps": steps, "warps": 4}
    changes = [
        {"block": 1024, "steps": 2 * steps},
        {"block": 4096},
        {"warps": 8},
        {"block": 4096, "warps": 8},
        {"columns": 128},
        {"columns": 256},
        {"steps": steps // 2},
        {"steps": steps * 2},
    ]
    return Tunable(
        f"batch_norm.{name}",
        default,
        small={"block": 128, "columns": 16, "steps": 2, "warps": 1},
        candidates=[default | change for change in changes],
    )


# The kernels that add up parts take a tile of `channels` by `parts`.
FINISH = Tunable(
    "batch_norm.finish",
    {"channels": 2, "parts": 512, "warps": 4},
    small={"channels": 4, "parts": 2, "warps": 1},
    candidates=[
        {"channels": channels, "parts": parts, "warps": warps}
        for channels, parts, warps in ((1, 1024, 4), (1, 2048, 8), (4, 256, 4), (8, 128, 4))
    ],
)


def is_channels_last(x: Tensor) -> bool:
    """Whether PyTorch would give batch norm's output that layout."""
    if x.dim() not in (4, 5) or x.is_contiguous():
        return False
    if x.is_contiguous(memory_format=memory_format(x.dim(), True)):
        return True
    batch, channel, *spatial = x.stride()
    return 0 < channel < spatial[-1] <= spatial[-2] <= spatial[0] <= batch


def memory_format(rank: int, channels_last: bool) -> torch.memory_format:
    if not channels_last:
        return torch.contiguous_format
    return torch.channels_last if rank == 4 else torch.channels_last_3d


def _form(shape: Sequence[int], channels_last: bool) -> tuple[int, int]:
    """The form and the width of its lines."""
    images, channels, positions = shape[0], shape[1], math.prod(shape[2:])
    if channels_last or positions == 1:
        return _PIXELS, channels
    # Planes of 7×7 or 14×14 straddle 16-byte boundaries, and tiny ones waste cache lines. Whole
    # images do neither, but need a partial sum for each position, which only a batch pays for.
    if images >= 32 and (positions % 8 != 0 or positions < 64):
        return _IMAGES, channels * positions
    return _PLANES, positions


def bits_shape(shape: Sequence[int], channels_last: bool) -> tuple[int, int]:
    """The lines, and the bytes for each, that hold one bit an element."""
    _, width = _form(shape, channels_last)
    return math.prod(shape) // width, (width + 7) // 8


def unpacked(bits: Tensor, shape: Sequence[int], channels_last: bool) -> Tensor:
    """What `access.load_bits` reads, as a bool tensor."""
    _, width = _form(shape, channels_last)
    flags = (bits[..., None] >> torch.arange(8, dtype=torch.uint8, device=bits.device)) & 1
    in_memory_order = flags.flatten(1)[:, :width].bool()
    if channels_last:
        return in_memory_order.reshape(shape[0], *shape[2:], shape[1]).movedim(-1, 1)
    return in_memory_order.reshape(shape)


def _strides_to_follow(t: Tensor, channels_last: bool) -> Ints | None:
    """The strides along N, C and S, unless reading along them would cost more than a copy."""
    axes = [(t.shape[i], t.stride(i)) for i in range(t.dim() - 1, 1, -1) if t.shape[i] > 1]
    position = expected = axes[0][1] if axes else 0
    for size, stride in axes:
        if stride != expected:
            return None
        expected = stride * size
    innermost = t.stride(1) if channels_last or not axes else position
    return (t.stride(0), t.stride(1), position) if innermost <= 1 else None


def readable(t: Tensor, channels_last: bool) -> Tensor:
    """The tensor, or a dense copy if its positions are scattered or it has the other layout."""
    dense = memory_format(t.dim(), channels_last)
    if t.is_contiguous(memory_format=dense) or _strides_to_follow(t, channels_last) is not None:
        return t
    return t.contiguous(memory_format=dense)


def operand(t: Tensor | None, channels_last: bool) -> tuple[Any, ...] | None:
    """What `access.load_tile` takes."""
    if t is None:
        return None
    dense = memory_format(t.dim(), channels_last)
    strides = None if t.is_contiguous(memory_format=dense) else _strides_to_follow(t, channels_last)
    if strides is None:
        return (t.contiguous(memory_format=dense),)
    whole_lines = strides[1:] == (math.prod(t.shape[2:]), 1)
    if whole_lines and _form(t.shape, channels_last)[0] == _IMAGES:
        return t, strides[0]  # A slice of channels, as the backward of `cat` makes.
    return t, *strides


def vector(t: Tensor | None) -> tuple[Tensor, int] | None:
    """A parameter or a running statistic, with its stride."""
    return None if t is None else (t, t.stride(0))


class Walk(NamedTuple):
    """One pass over tensors of one shape. It leaves each channel `parts` partial sums."""

    grid: tuple[int]
    device: torch.device
    shape: Ints
    sizes: Ints
    parts: int
    meta: dict[str, Any]

    def run(self, kernel: JitFunction, *args: Any, **constants: Any) -> None:
        reach = 4 * math.prod(self.shape)  # No less than the partial sums.
        for each in args:
            if type(each) is tuple and len(each) > 1:
                pairs = zip(self.shape, each[0].stride(), strict=True)
                reach = max(reach, sum(size * stride for size, stride in pairs))
        meta = self.meta | constants
        launch(kernel, self.grid, self.device, *args, *self.sizes, INDEX=index_dtype(reach), **meta)


def plan_walk(
    tunable: Tunable, shape: Ints, channels_last: bool, device: torch.device, summing: bool
) -> Walk:
    config = tunable.on(device)
    form, width = _form(shape, channels_last)
    channels, positions = shape[1], math.prod(shape[2:])
    if form == _PLANES:
        columns, blocks, rows = 8, channels, shape[0] * ceil_div(width, 8)
    else:
        columns = min(max(ceil_power_of_2(width), 8), config["columns"])
        blocks, rows = ceil_div(width, columns), math.prod(shape) // width
    tile_rows = config["block"] // columns
    tiles = ceil_div(rows, tile_rows)
    steps = min(split(tiles, blocks, device, ONE_WAVE, 2).steps, config["steps"])
    if summing:
        # More programs than these would only make more partial sums.
        steps = max(steps, split(tiles, blocks, device, MANY_WAVES).steps)
    rows_each = min(steps * tile_rows, rows)
    runs = ceil_div(rows, rows_each)
    meta = {
        "FORM": form,
        "ROWS": tile_rows,
        "COLUMNS": columns,
        "MULTIPLE": vector_multiple(width),
        "num_warps": config["warps"],
    }
    return Walk(
        (blocks * runs,),
        device,
        tuple(shape),
        (channels, positions, width, rows, rows_each),
        runs * positions if form == _IMAGES else runs,
        meta,
    )


def finish(kernel: JitFunction, channels: int, device: torch.device, *args: Any) -> None:
    """Launch a kernel whose programs each add up the parts of a few channels."""
    config = FINISH.on(device)
    grid = (ceil_div(channels, config["channels"]),)
    tile: dict[str, Any] = {"CHANNELS": config["channels"], "PARTS": config["parts"]}
    launch(kernel, grid, device, *args, channels, **tile, num_warps=config["warps"])
