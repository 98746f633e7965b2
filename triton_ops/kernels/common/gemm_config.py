"""Chooses a product's tile, its precision, and how many parts its sum is split into."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch

from triton_ops._runtime.layout import ceil_div
from triton_ops._runtime.recording import setting
from triton_ops._runtime.tuning import Config, Tunable
from triton_ops.kernels.common.splitting import Split, split_by_waves


def _config(m: int, n: int, k: int, warps: int, stages: int) -> Config:
    return {"m": m, "n": n, "k": k, "warps": warps, "stages": stages}


# The first of each is the default. It fits the 64 KiB of shared memory that AMD's cards have, and
# lets two programs share an H100's multiprocessor, so that one multiplies while the other stores.
_CONFIGS = {
    "half": [
        _config(128, 128, 64, 8, 3),
        _config(128, 128, 64, 4, 3),
        _config(128, 128, 64, 8, 4),
        _config(128, 256, 64, 8, 3),
        _config(128, 256, 64, 8, 4),
        _config(256, 128, 64, 8, 3),
        _config(128, 128, 32, 4, 5),
    ],
    # Operands pass through registers to be rounded, and a depth of 32 would take over 128 of them.
    "tf32": [_config(128, 128, 16, 8, 4), _config(128, 64, 32, 4, 3), _config(128, 128, 32, 8, 3)],
    "float32": [_config(64, 64, 16, 4, 3), _config(128, 64, 16, 8, 3), _config(64, 64, 32, 8, 2)],
    "float64": [_config(32, 32, 16, 4, 3)],
}
_SMALL = _config(16, 16, 16, 1, 1)

# Programs `resident` on a multiprocessor, and the steps that a part's write and read `cost`.
_SPLIT = Tunable("products.split", {"resident": 2, "cost": 16}, small={"resident": 4, "cost": 0})


@setting
def input_precision(dtype: torch.dtype, settings: Any) -> str:
    """`tl.dot`'s precision under `torch.backends.cuda.matmul` or `torch.backends.cudnn.conv`."""
    # Most of AMD's cards have no TF32, and there Triton refuses the name.
    allowed = dtype == torch.float32 and not torch.version.hip and settings.fp32_precision == "tf32"
    return "tf32" if allowed else "ieee"


class Tiling(NamedTuple):
    """The tiles of one matrix, the steps along its depth, and the constants of the launch."""

    tiles: int
    steps: int
    meta: dict[str, Any]


class Tiler:
    """The `Tunable`s of one kernel, one for each kind of arithmetic."""

    def __init__(self, name: str) -> None:
        self._tunables = {
            kind: Tunable(f"{name}.{kind}", configs[0], small=_SMALL, candidates=configs)
            for kind, configs in _CONFIGS.items()
        }

    def tile(
        self,
        rows: int,
        columns: int,
        depth: int,
        dtype: torch.dtype,
        precision: str,
        device: torch.device,
        *,
        vectors: bool,
    ) -> Tiling:
        """`vectors` says whether both operands can be loaded several numbers at a time."""
        kind = {2: "half", 4: "tf32" if precision == "tf32" else "float32", 8: "float64"}
        config = self._tunables[kind[dtype.itemsize]].on(device)
        m, n = _fitted(config["m"], rows), _fitted(config["n"], columns)
        k = _fitted(config["k"], depth)
        whole = (m, n) == (config["m"], config["n"])
        warps = config["warps"] if whole else min(config["warps"], 4)
        if not vectors:
            # Each number then takes an address of its own, and a whole tile's would spill.
            m, n, k = min(m, 128), min(n, 64), min(k, 32)
        meta = {
            "BLOCK_M": m,
            "BLOCK_N": n,
            "BLOCK_K": k,
            "PRECISION": precision,
            "num_warps": warps,
            "num_stages": config["stages"],
        }
        if warps <= 4:
            # Two such programs fit at any count. Left alone, ptxas may spill to keep it round.
            meta["maxnreg"] = 255
        return Tiling(ceil_div(rows, m) * ceil_div(columns, n), ceil_div(depth, k), meta)


def _fitted(block: int, size: int) -> int:
    """A short side gets a short block: `tl.dot` needs 16, and Hopper's `wgmma` 64 rows."""
    return min(block, next((fit for fit in (16, 64) if size <= fit), block))


def split_depth(tiles: int, steps: int, device: torch.device) -> Split:
    """Split-K: cut each tile's `steps` into parts, so that few tiles still fill the card."""
    config = _SPLIT.on(device)
    return split_by_waves(steps, tiles, device, config["resident"], config["cost"])
