"""`xlogy`, `xlog1py` and `xdivy`."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from triton_ops._runtime.backend import uses_kernels
from triton_ops._runtime.devices import on_host
from triton_ops._runtime.language import JitFunction
from triton_ops._runtime.library import needs_dispatcher
from triton_ops._runtime.torch_compat import jit_tracing, transforming
from triton_ops.autograd._common.arguments import into
from triton_ops.autograd._common.elementwise import ElementwiseFunction
from triton_ops.formulas import xfamily as formulas
from triton_ops.kernels.elementwise.ops import Elementwise
from triton_ops.kernels.engines.pointwise import Operand


def _with_native(
    name: str, value: JitFunction, dx: JitFunction, dy: JitFunction, native: Callable[..., Tensor]
) -> Elementwise:
    def unless_masked(x: Any, y: Any, mask_zero: bool) -> Tensor | None:
        # PyTorch rounds a number, or the logarithm, to 16 bits before it multiplies.
        wide = all(isinstance(t, Tensor) and t.dtype.itemsize > 2 for t in (x, y))
        return native(x, y) if wide and not mask_zero else None

    return Elementwise(name, value, (dx, dy), native=unless_masked)


_XLOGY = _with_native("xlogy", formulas.xlogy, formulas.xlogy_dx, formulas.xlogy_dy, torch.xlogy)
_XLOG1PY = _with_native(
    "xlog1py", formulas.xlog1py, formulas.xlog1py_dx, formulas.xlog1py_dy, torch.special.xlog1py
)
_XDIVY = Elementwise("xdivy", formulas.xdivy, (formulas.xdivy_dx, formulas.xdivy_dy))


class Xlogy(ElementwiseFunction):
    """`Xlogy.apply(x, y, mask_zero=False)`; see `triton_ops.xlogy`."""

    _operator, _defaults = _XLOGY, (False,)


class Xlog1py(ElementwiseFunction):
    """`Xlog1py.apply(x, y, mask_zero=False)`; see `triton_ops.xlog1py`."""

    _operator, _defaults = _XLOG1PY, (False,)


class Xdivy(ElementwiseFunction):
    """`Xdivy.apply(x, y, mask_zero=False)`; see `triton_ops.xdivy`."""

    _operator, _defaults = _XDIVY, (False,)


def _operands(operator: str, x: Any, y: Any, input: Any, other: Any) -> tuple[Any, Any]:
    """x and y, which PyTorch's keywords call `input` and `other`."""
    if (x is None) == (input is None) or (y is None) == (other is None):
        raise TypeError(f"{operator}: give x (or input) and y (or other), once each")
    return input if x is None else x, other if y is None else y


def _pytorch_agrees(x: Any, y: Any, pole: float, mask_zero: bool) -> bool:
    """Whether this is the plain path, with no y at which PyTorch's own gradients would differ.

    Only on the CPU can the values be looked at without a synchronisation.
    """
    if not (isinstance(x, Tensor) and on_host(x) and isinstance(y, Tensor) and y.is_cpu):
        return False
    if mask_zero or needs_dispatcher((x, y)) or transforming() or jit_tracing():
        return False
    if uses_kernels(x.device):
        return False
    wide = x.dtype == y.dtype and x.dtype in (torch.float32, torch.float64)
    if not (wide and x.layout == y.layout == torch.strided and y.numel()):
        return False
    if not all(a == b or 1 in (a, b) for a, b in zip(x.shape[::-1], y.shape[::-1], strict=False)):
        return False
    low, high = y.detach().aminmax()
    return pole < low.item() and high.item() < math.inf


def xlogy(
    x: Operand | None = None,
    y: Operand | None = None,
    *,
    mask_zero: bool = False,
    out: Tensor | None = None,
    input: Operand | None = None,
    other: Operand | None = None,
) -> Tensor:
    """x·ln y, and 0 where x is 0. Either side may be a number, and the two broadcast.

    At x = 0 the gradient to x is ln y where that is finite. With `mask_zero`, the value and both
    gradients are 0 there whatever y is, as in TensorFlow.
    """
    x, y = _operands("xlogy", x, y, input, other)
    if _pytorch_agrees(x, y, 0, mask_zero):
        return into("xlogy", out, torch.xlogy(x, y))
    return into("xlogy", out, Xlogy._call(x, y, bool(mask_zero)))


def xlog1py(
    x: Operand | None = None,
    y: Operand | None = None,
    *,
    mask_zero: bool = False,
    out: Tensor | None = None,
    input: Operand | None = None,
    other: Operand | None = None,
) -> Tensor:
    """x·ln(1 + y), and 0 where x is 0. The arguments are those of `xlogy`."""
    x, y = _operands("xlog1py", x, y, input, other)
    if _pytorch_agrees(x, y, -1, mask_zero):
        return into("xlog1py", out, torch.special.xlog1py(x, y))
    return into("xlog1py", out, Xlog1py._call(x, y, bool(mask_zero)))


def xdivy(
    x: Operand | None = None,
    y: Operand | None = None,
    *,
    mask_zero: bool = False,
    out: Tensor | None = None,
    input: Operand | None = None,
    other: Operand | None = None,
) -> Tensor:
    """x/y, and 0 where x is 0. The arguments are those of `xlogy`."""
    x, y = _operands("xdivy", x, y, input, other)
    if _pytorch_agrees(x, y, 0, mask_zero):
        return into("xdivy", out, torch.div(x, y))
    return into("xdivy", out, Xdivy._call(x, y, bool(mask_zero)))
