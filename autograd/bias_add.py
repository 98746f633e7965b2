"""`bias_add`, with an activation fused in."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from triton_ops._runtime.backend import formula_tracer, transforming_eagerly, uses_kernels
from triton_ops._runtime.checks import check_tensor
from triton_ops._runtime.library import spread
from triton_ops.autograd._common.arguments import broadcasts_to, check_along, checked_dim, distinct
from triton_ops.autograd._common.elementwise import Transformable, operand_gradients
from triton_ops.autograd._common.function import KernelFunction, replay_if_recorded
from triton_ops.autograd._common.gradients import padded
from triton_ops.autograd._common.public import public
from triton_ops.formulas.activations import ACTIVATIONS, COARSE_GELU, Activation, activation_named
from triton_ops.formulas.bias import with_bias
from triton_ops.kernels.elementwise.ops import Elementwise

__all__ = ["BiasAdd", "bias_add"]


def _operator(name: str | None, activation: Activation) -> Elementwise:
    value, gradient = with_bias(activation)
    label = "bias_add" if name is None else f"bias_add ({name})"
    return Elementwise(label, value, (gradient, gradient), integers="refuse")


_OPERATORS = {name: _operator(name, activation) for name, activation in ACTIVATIONS.items()}
_COARSE_GELU = _operator("16-bit gelu", COARSE_GELU)


def _operator_for(x: Tensor, bias: Tensor, activation: str | None) -> Elementwise:
    coarse = activation == "gelu" and x.dtype == bias.dtype and x.dtype.itemsize == 2
    return _COARSE_GELU if coarse else _OPERATORS[activation]


def _trailing_axes(x: Tensor, bias: Tensor, dim: int, activation: str | None) -> int:
    """Check the arguments, and count the axes that the bias needs behind it to broadcast."""
    check_tensor("bias_add", "x", x)
    check_tensor("bias_add", "bias", bias)
    activation_named("bias_add", activation)
    if dim != -1 and (tracer := formula_tracer()):
        tracer.refuse("uses `bias_add` with a `dim`", "Give the bias a shape that broadcasts")
    rank = x.dim()
    axis = checked_dim("bias_add", dim, rank)
    if bias.dim() == 1 and rank > 0:
        check_along("bias_add", "bias", bias, x, dim)
        return rank - 1 - axis
    if not broadcasts_to(bias.shape, x.shape):
        raise RuntimeError(
            f"bias_add: bias has shape {tuple(bias.shape)}, but must be 1-D or broadcast to "
            f"the shape of x, {tuple(x.shape)}"
        )
    return 0


def _aligned(bias: Tensor, trailing: int) -> Tensor:
    return bias.view(bias.shape[0], *[1] * trailing) if trailing else bias


class BiasAdd(KernelFunction):
    """`BiasAdd.apply(x, bias, dim=-1, activation=None)`; see `triton_ops.bias_add`."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, bias: Tensor, dim: int = -1, activation: str | None = None
    ) -> Tensor:
        ctx.trailing = _trailing_axes(x, bias, dim, activation)
        operator, aligned = _operator_for(x, bias, activation), _aligned(bias, ctx.trailing)
        ctx.operator_name, ctx.path = operator.name, int(uses_kernels(x.device))
        out = operator(x, aligned)
        ctx.dx_is_g = activation is None and x.dtype == out.dtype
        ctx.save_for_backward(*[(x, bias, out)[i] for i in operator.reads])
        ctx.targets = (x.shape, x.dtype), (aligned.shape, bias.dtype)
        return out

    @staticmethod
    def backward(ctx: Any, g: Tensor) -> tuple[Tensor | None, ...]:
        operator = Elementwise.named(ctx.operator_name)
        wants_dx, wants_dbias = ctx.needs_input_grad[:2]
        wanted = (wants_dx and not ctx.dx_is_g, wants_dbias)
        dx = dbias = None
        if any(wanted):
            targets = (ctx.targets[0] if wanted[0] else None, ctx.targets[1] if wanted[1] else None)
            pairs = zip(operator.reads, ctx.saved_tensors, strict=True)
            saved = [_aligned(t, ctx.trailing) if i == 1 else t for i, t in pairs]
            found = operand_gradients(operator, targets, (), ctx.path, g, *saved)
            dx, dbias = spread(found, wanted)
        if dbias is not None and ctx.trailing:
            dbias = dbias.view(dbias.shape[0])
        return padded(ctx, g if wants_dx and ctx.dx_is_g else dx, dbias)


@public()
def bias_add(x: Tensor, bias: Tensor, dim: int = -1, *, activation: str | None = None) -> Tensor:
    """act(x + bias). One backward pass gives both gradients.

    A 1-D bias lies along `dim`; any other must broadcast to x. `activation` is the name of one of
    this package's functions of a single tensor, or `"gelu_tanh"`.
    """
    if (out := replay_if_recorded(BiasAdd, x, bias, dim, activation)) is not None:
        return out
    if transforming_eagerly():
        aligned = _aligned(bias, _trailing_axes(x, bias, dim, activation))
        return Transformable.apply(_operator_for(x, bias, activation), x, aligned)
    return BiasAdd.apply(*distinct(x, bias), dim, activation)
