"""Refuses a formula that would not mean the same in a kernel and on the plain path."""

from __future__ import annotations

import dis
import functools
from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import Any

from triton_ops._runtime.language import HAS_TRITON, JitFunction, is_jit, tl
from triton_ops.formulas.on_torch import DTYPES, FUNCTIONS, READY_MADE

_ATTRIBUTES = ("to", "dtype", "value")
_BUILTINS = ("float", "len")
# Python 3.10 has an instruction for each operator.
_SYMBOLS = {"POWER": "**", "MODULO": "%", "FLOOR_DIVIDE": "//"}
_REMEDIES = {
    "**": "Triton has no power; write x * x, or tl.exp(y * tl.log(x))",
    "%": "the two differ for negative operands; write x - y * tl.floor(x / y)",
    "//": "the two differ for negative operands; write tl.floor(x / y)",
    "tl.maximum": "compiled, it drops a NaN; use formulas.elementary.maximum",
    "tl.minimum": "compiled, it drops a NaN; use formulas.elementary.at_most",
}
_LISTED = ", ".join(f"tl.{name}" for name in FUNCTIONS)
_GENERAL_REMEDY = f"use arithmetic, comparisons, .to(dtype), other jit functions, and {_LISTED}"


def check_portable(formula: JitFunction) -> None:
    """Raise `ValueError` if the formula, or one that it calls, goes outside the shared language."""
    if not is_jit(formula):
        raise TypeError(f"a formula must be decorated with @jit, but got {formula!r}")
    _check(formula.fn)


@functools.cache
def _check(source: Callable[..., Any]) -> None:
    if source not in READY_MADE and (found := next(_unshared(source), None)):
        raise ValueError(
            f"the formula {source.__name__} uses `{found}`, which does not work the same in "
            f"kernels and on the plain path: {_REMEDIES.get(found, _GENERAL_REMEDY)}"
        )


def _unshared(source: Any) -> Iterator[str]:
    """This reads bytecode, since parsing every formula's source would slow the import."""
    scope = source.__globals__
    for before, each in pairwise([None, *dis.get_instructions(source)]):
        assert each is not None
        kind, name = each.opname, each.argval
        if kind in ("LOAD_ATTR", "LOAD_METHOD"):
            if before and before.opname == "LOAD_GLOBAL" and scope.get(before.argval) is tl:
                if name not in FUNCTIONS and name not in DTYPES:
                    yield f"tl.{name}"
            elif name not in _ATTRIBUTES:
                yield f".{name}"
        elif kind == "LOAD_GLOBAL" and name not in _BUILTINS:
            if is_jit(value := scope.get(name)):
                _check(value.fn)
            # Triton's compiler reads no global number that is not a `tl.constexpr`.
            elif HAS_TRITON and value is not tl and not isinstance(value, tl.constexpr):
                yield name
        elif kind.startswith(("BINARY_", "INPLACE_")):
            symbol = _SYMBOLS.get(kind.partition("_")[2], each.argrepr.rstrip("="))
            if symbol in _REMEDIES:
                yield symbol
