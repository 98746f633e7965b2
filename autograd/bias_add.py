"""`bias_add`, with an activation fused in."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from triton_ops._runtime.backend import (
    PYTORCH,
    uses_kernels,
)
from triton_ops._runtime.checks import check_tensor
from triton_ops._runtime.library import spread
from triton_ops._runtime.torch_compat import transforming
from triton_ops.autograd._common.arguments import check_along, checked_dim, distinct
from triton_ops.autograd._common.elementwise import ElementwiseFunction
from triton_ops.autograd._common.function import KernelFunction
from triton_ops.autograd._common.gradients import first_order
from triton_ops.formulas.activations import ACTIVATIONS, COARSE_GELU, Activation, activation_named
from triton_ops.formulas.bias import with_bias
from triton_ops.kernels.elementwise.ops import Elementwise


def _operator(name: str | None, activation: Activation) -> Elementwise:
    value, gradient = with_bias(activation)
    label = "bias_add" if name is None else f"bias_add ({name})"
    return Elementwise(label, value, (gradient, gradient), integers="refuse")


_COARSE = "16-bit gelu"
_OPERATORS = {
    name: _operator(name, activation)
    for name, activation in (*ACTIVATIONS.items(), (_COARSE, COARSE_GELU))
}
# For `torch.func` and forward-mode AD. These take a bias that already broadcasts.
_TRANSFORMABLE: dict[str | None, Any] = {
    name: type("BiasAdd", (ElementwiseFunction,), {"_operator": operator})
    for name, operator in _OPERATORS.items()
}


def _form(x: Tensor, bias: Tensor, activation: str | None) -> str | None:
    """The key in `_OPERATORS`."""
    coarse = activation == "gelu" and x.dtype == bias.dtype and x.dtype.itemsize == 2
    return _COARSE if coarse else activation


def _trailing_axes(x: Tensor, bias: Tensor, dim: int, activation: str | None) -> int:
    """Check the arguments, and count the axes that the bias needs behind it to broadcast."""
    check_tensor("bias_add", "x", x)
    check_tensor("bias_add", "bias", bias)
    if activation is not None:
        activation_named("bias_add", activation)
    rank = x.dim()
    axis = checked_dim("bias_add", dim, rank)
    if bias.dim() == 1 and rank > 0:
        check_along("bias_add", "bias", bias, x, dim)
        return rank - 1 - axis
    sizes = zip(reversed(bias.shape), reversed(x.shape), strict=False)
    if bias.dim() > rank or any(own != 1 and own != wanted for own, wanted in sizes):
        raise RuntimeError(
            f"bias_add: bias has shape {tuple(bias.shape)}, but must be 1-D or broadcast to "
            f"the shape of x, {tuple(x.shape)}"
        )
    return 0


def _padded(bias: Tensor, trailing: int) -> Tensor:
    return bias.view(bias.shape[0], *[1] * trailing) if trailing else bias


class BiasAdd(KernelFunction):
    """`BiasAdd.apply(x, bias, dim=-1, activation=None)`; see `triton_ops.bias_add`."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, bias: Tensor, dim: int = -1, activation: str | None = None
    ) -> Tensor:
        ctx.trailing = _trailing_axes(x, bias, dim, activation)
        ctx.form, ctx.path = _form(x, bias, activation), int(uses_kernels(x.device))
        operator, padded = _OPERATORS[ctx.form], _padded(bias, ctx.trailing)
        out = operator.forward((x, padded), (), ctx.path)
        ctx.save_for_backward(*[(x, bias, out)[i] for i in operator.reads])
        ctx.targets = (x.shape, x.dtype), (padded.shape, bias.dtype)
        return out

    @staticmethod
    def backward(ctx: Any, g: Tensor) -> tuple[Tensor | None, ...]:
        operator, path = _OPERATORS[ctx.form], ctx.path
        wants_dx, wants_dbias, *rest = ctx.needs_input_grad
        dx_is_g = ctx.form is None and ctx.targets[0][1] == g.dtype
        wanted = (wants_dx and not dx_is_g, wants_dbias)
        dx = dbias = None
        if any(wanted):
            targets = (ctx.targets[0] if wanted[0] else None, ctx.targets[1] if wanted[1] else None)
            saved = zip(operator.reads, ctx.saved_tensors, strict=True)
            found = first_order(
                lambda *inputs: operator.backward(inputs, targets, (), path),
                lambda *inputs: operator.backward(inputs, targets, (), PYTORCH),
                g,
                *[_padded(t, ctx.trailing) if i == 1 else t for i, t in saved],
            )
            dx, dbias = spread(found, wanted)
        if dbias is not None and ctx.trailing:
            dbias = dbias.view(dbias.shape[0])
        return g if wants_dx and dx_is_g else dx, dbias, *[None] * len(rest)


def bias_add(x: Tensor, bias: Tensor, dim: int = -1, *, activation: str | None = None) -> Tensor:
    """act(x + bias). One backward pass gives both gradients.

    A 1-D bias lies along `dim`; any other must broadcast to x. `activation` is the name of one of
    this package's functions of a single tensor, or `"gelu_tanh"`.
    """
    if not torch.compiler.is_compiling() and transforming():
        padded = _padded(bias, _trailing_axes(x, bias, dim, activation))
        return _TRANSFORMABLE[_form(x, bias, activation)]._call(x, padded)
    return BiasAdd.apply(*distinct(x, bias), dim, activation)
