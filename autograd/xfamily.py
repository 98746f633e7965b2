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
from triton_ops.autograd._common.function import replay_if_recorded
from triton_ops.autograd._common.public import public
from triton_ops.formulas import xfamily as formulas
from triton_ops.kernels.elementwise.ops import Elementwise
from triton_ops.kernels.engines.pointwise import Operand

__all__ = ["Xdivy", "Xlog1py", "Xlogy", "xdivy", "xlog1py", "xlogy"]


# PyTorch's operator, and the y at or below which its gradients differ from ours.
_NATIVE: dict[str, tuple[Callable[..., Tensor], float]] = {
    "xlogy": (torch.xlogy, 0),
    "xlog1py": (torch.special.xlog1py, -1),
    "xdivy": (torch.div, 0),
}


def _with_native(name: str, value: JitFunction, gradients: Any) -> Elementwise:
    def unless_masked(x: Any, y: Any, mask_zero: bool) -> Tensor | None:
        # PyTorch rounds a number, or the logarithm, to 16 bits before it multiplies.
        wide = all(isinstance(t, Tensor) and t.dtype.itemsize > 2 for t in (x, y))
        return _NATIVE[name][0](x, y) if wide and not mask_zero else None

    return Elementwise(name, value, gradients, native=unless_masked)


class Xlogy(ElementwiseFunction):
    """`Xlogy.apply(x, y, mask_zero=False)`; see `triton_ops.xlogy`."""

    _operator = _with_native("xlogy", formulas.xlogy, (formulas.xlogy_dx, formulas.xlogy_dy))
    _defaults = (False,)


class Xlog1py(ElementwiseFunction):
    """`Xlog1py.apply(x, y, mask_zero=False)`; see `triton_ops.xlog1py`."""

    _operator = _with_native(
        "xlog1py", formulas.xlog1py, (formulas.xlog1py_dx, formulas.xlog1py_dy)
    )
    _defaults = (False,)


class Xdivy(ElementwiseFunction):
    """`Xdivy.apply(x, y, mask_zero=False)`; see `triton_ops.xdivy`."""

    _operator = Elementwise("xdivy", formulas.xdivy, (formulas.xdivy_dx, formulas.xdivy_dy))
    _defaults = (False,)


_FUNCTIONS: dict[str, Any] = {"xlogy": Xlogy, "xlog1py": Xlog1py, "xdivy": Xdivy}


def _pytorch_agrees(x: Any, y: Any, pole: float, mask_zero: bool) -> bool:
    """Whether this is the plain path, with no y at which PyTorch's own gradients would differ.

    Only on the CPU can the values be looked at without a synchronisation.
    """
    if not (isinstance(x, Tensor) and on_host(x) and isinstance(y, Tensor) and y.is_cpu):
        return False
    watched = needs_dispatcher((x, y)) or transforming() or jit_tracing()
    if mask_zero or watched or uses_kernels(x.device):
        return False
    wide = x.dtype == y.dtype and x.dtype in (torch.float32, torch.float64)
    if not (wide and x.layout == y.layout == torch.strided and y.numel()):
        return False
    if not all(a == b or 1 in (a, b) for a, b in zip(x.shape[::-1], y.shape[::-1], strict=False)):
        return False
    low, high = y.detach().aminmax()
    return pole < low.item() and high.item() < math.inf


def _call(name: str, x: Any, y: Any, mask_zero: bool, out: Any, input: Any, other: Any) -> Tensor:
    if (x is None) == (input is None) or (y is None) == (other is None):
        raise TypeError(f"{name}: give x (or input) and y (or other), once each")
    x, y = input if x is None else x, other if y is None else y
    function, mask_zero = _FUNCTIONS[name], bool(mask_zero)
    if (result := replay_if_recorded(function, x, y, mask_zero)) is None:
        native, pole = _NATIVE[name]
        agrees = _pytorch_agrees(x, y, pole, mask_zero)
        result = native(x, y) if agrees else function._call(x, y, mask_zero)
    return result if out is None else into(name, out, result)


@public(torch.xlogy)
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
    return _call("xlogy", x, y, mask_zero, out, input, other)


@public()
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
    return _call("xlog1py", x, y, mask_zero, out, input, other)


@public()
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
    return _call("xdivy", x, y, mask_zero, out, input, other)
