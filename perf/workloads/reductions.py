"""Reductions along rows, down columns, over one very long row and over very many short ones."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import triton_ops
from triton_ops._runtime.layout import Ints
from triton_ops.perf.workloads.base.kinds import COUNTED, Budget, Maker, Operator

# The shape, and the axes to reduce.
_CASES: dict[str, tuple[Callable[[Maker], Ints], Any]] = {
    "": (Maker.matrix, -1),
    "columns": (Maker.matrix, 0),
    "long": (lambda make: (make.size + 3,), 0),
    "short": (lambda make: (make.size // 4, 4), -1),
    "channels": (Maker.image, (0, 2, 3)),
}
# How often the two passes move a tensor of x's size; a reduced value and its g come on top.
_TRIPS = {"mean": 2, "var": 3, "amax": 3, "amin": 3, "cumsum": 4}


def _row(name: str, variant: str, budget: Budget) -> Operator:
    shape, dim = _CASES[variant]

    def floor(x: Tensor) -> float:
        length = math.prod(x.shape[each] for each in (dim if isinstance(dim, tuple) else (dim,)))
        return x.nbytes * (_TRIPS[name] + (0 if name == "cumsum" else 2 / length))

    return Operator(
        name=name,
        variant=variant,
        inputs=lambda make: [make.normal(*shape(make))],
        ours=functools.partial(getattr(triton_ops, name), dim=dim),
        eager=functools.partial(getattr(torch, name), dim=dim),
        floor=floor,
        budget=budget,
        dtypes=(torch.float32,) if variant == "long" else Operator.dtypes,
        # Long enough to be split among programs, as at the real size.
        counted_size=2**17 if variant == "long" else COUNTED,
    )


_WHOLE, _SPLIT = Budget(launches=2), Budget(launches=3)

WORKLOADS = [
    _row("mean", "", _WHOLE),
    _row("mean", "columns", _SPLIT),
    _row("var", "", _WHOLE),
    _row("var", "long", _SPLIT),
    _row("var", "channels", _SPLIT),
    _row("amax", "", _WHOLE),
    _row("amin", "short", _WHOLE),
    _row("cumsum", "", _WHOLE),
    # A split row is read once for the splits' totals and once to be scanned. One read would need
    # programs that wait on each other, and the usual look-back adds in an order that varies.
    _row("cumsum", "long", Budget(launches=6, over_floor=0.51)),
]
