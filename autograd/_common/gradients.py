"""What the backward passes share: higher derivatives, and the order of their results."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from triton_ops._runtime.library import spread
from triton_ops._runtime.torch_compat import has_storage, transforming

Gradients = Callable[..., Sequence[Tensor | None]]


def first_order(fused: Gradients, composed: Gradients, *inputs: Any) -> Sequence[Tensor | None]:
    """The gradients `fused(*inputs)`, which autograd differentiates as `composed(*inputs)`.

    `fused` launches kernels, and `composed` gives the same from PyTorch's operators. Every tensor
    that the result depends on must be among `inputs`.
    """
    if torch.compiler.is_compiling():
        return fused(*inputs)
    # A batched gradient, as `jacobian(vectorize=True)` sends, has no memory of its own to read.
    if transforming() or not all(has_storage(t) for t in inputs if isinstance(t, Tensor)):
        return composed(*inputs)
    if torch.is_grad_enabled():
        return _FirstOrder.apply(fused, composed, *inputs)
    return fused(*inputs)


def gradients_on(
    kernels: bool, fused: Gradients, composed: Gradients, *inputs: Any
) -> Sequence[Tensor | None]:
    """`first_order` on the kernels' path, and `composed` alone on the plain path."""
    return first_order(fused, composed, *inputs) if kernels else composed(*inputs)


def input_gradient(
    kernels: bool, fused: Callable[..., Tensor], composed: Callable[..., Tensor], *inputs: Any
) -> Any:
    """`gradients_on`, for two functions that return a single gradient."""
    return gradients_on(kernels, lambda *a: [fused(*a)], lambda *a: [composed(*a)], *inputs)[0]


class _FirstOrder(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, fused: Gradients, composed: Gradients, *inputs: Any) -> Any:
        ctx.composed = composed
        ctx.set_materialize_grads(False)
        save_operands(ctx, inputs)
        return tuple(fused(*inputs))

    @staticmethod
    def backward(ctx: Any, *incoming: Tensor | None) -> tuple[Tensor | None, ...]:
        needed = ctx.needs_input_grad[2:]
        with torch.enable_grad():
            # Through views, an input that was computed from another gets only its own share.
            pairs = zip(saved_operands(ctx), needed, strict=True)
            inputs = [value.view_as(value) if need else value for value, need in pairs]
            live = [
                (result, g)
                for result, g in zip(ctx.composed(*inputs), incoming, strict=True)
                if g is not None and result.requires_grad
            ]
        if not live:
            return (None,) * len(ctx.needs_input_grad)
        results, gs = zip(*live, strict=True)
        sources = [value for value, need in zip(inputs, needed, strict=True) if need]
        found = torch.autograd.grad(
            results, sources, gs, create_graph=torch.is_grad_enabled(), allow_unused=True
        )
        return None, None, *spread(found, needed)


def save_operands(ctx: Any, operands: Sequence[Any]) -> None:
    """`save_for_backward` for a mixture of tensors and other values."""
    ctx.save_for_backward(*[t if isinstance(t, Tensor) else None for t in operands])
    ctx.others = [None if isinstance(t, Tensor) else t for t in operands]


def saved_operands(ctx: Any) -> list[Any]:
    pairs = zip(ctx.saved_tensors, ctx.others, strict=True)
    return [other if tensor is None else tensor for tensor, other in pairs]


def padded(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
    """The gradients, and `None` for each further argument that `apply` was given."""
    count = len(ctx.needs_input_grad)
    return (*gradients, *[None] * count)[:count]
