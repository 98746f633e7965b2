"""Makes a workload of a user's own function, from shapes on the command line."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from triton_ops import fused, use_backend
from triton_ops._runtime.language import HAS_TRITON
from triton_ops._runtime.layout import Ints
from triton_ops.perf.common.importing import imported
from triton_ops.perf.common.results import BadInput, describe_error
from triton_ops.perf.workloads.base.kinds import Maker, Operator
from triton_ops.perf.workloads.formulas import formula_row

_ARGUMENT = re.compile(r"(?:scalar|(\d+(?:[x×,]\d+)*))(?::(const|bool|int))?", re.IGNORECASE)


class _Argument(NamedTuple):
    shape: Ints
    kind: str

    def make(self, make: Maker) -> Tensor:
        if self.kind in ("bool", "int"):
            found = make.indices(*self.shape, below=2)
            return found.bool() if self.kind == "bool" else found
        # These suit a logarithm, a root and a probability alike.
        return make.uniform(*self.shape, low=0.1, high=0.9, grad=self.kind != "const")


def _parsed(text: str) -> _Argument:
    if not (found := _ARGUMENT.fullmatch(text)):
        raise BadInput(
            f"cannot read the shape {text!r}; write 4096x1024 or scalar, and add :const, :bool or "
            ":int for a tensor with no gradient"
        )
    shape = tuple(map(int, re.findall(r"\d+", found[1] or "")))
    if not 0 < math.prod(shape) <= 2**40:
        raise BadInput(f"the shape {text} must have from 1 to {2**40:,} elements")
    return _Argument(shape, (found[2] or "").lower())


def own_workload(name: str, shapes: Sequence[str]) -> Operator:
    """`name` is a function with or without `@fused`, and `shapes` are its tensors' in order."""
    arguments, function = [*map(_parsed, shapes)], imported(name)
    if not callable(function):
        raise BadInput(f"{name} must be a function")
    row = formula_row(
        re.sub(r"\W", "_", name.rpartition(":")[2]),
        fused(getattr(function, "_fused_from", function)),
        lambda make: [each.make(make) for each in arguments],
        real_size=max(math.prod(each.shape) for each in arguments),
    )
    try:
        # On meta tensors it is traced and planned, and nothing runs.
        with use_backend("triton" if HAS_TRITON else "torch"):
            row.trial("ours", Maker(row.real_size, torch.float32, "meta")).run_all()
    except Exception as error:
        raise BadInput(f"{name} cannot run on these shapes: {describe_error(error)}") from error
    return row
