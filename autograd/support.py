"""What every `torch.autograd.Function` here shares."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from triton_ops._runtime.torch_compat import base_of, has_storage, transforming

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


def spread(found: Sequence[Tensor | None], wanted: Sequence[Any]) -> list[Tensor | None]:
    """The gradients `found` in the places where `wanted` is true, with `None` between."""
    remaining = iter(found)
    return [next(remaining) if want else None for want in wanted]


def distinct(*inputs: Any) -> Sequence[Any]:
    """The inputs, with a view for each repeat: `torch.compile` refuses a tensor passed twice."""
    if not torch.compiler.is_compiling():
        return inputs
    return [
        t.view_as(t) if isinstance(t, Tensor) and any(t is u for u in inputs[:i]) else t
        for i, t in enumerate(inputs)
    ]


def cast(result: Tensor, dtype: torch.dtype) -> Tensor:
    """Under `torch.compile`, PyTorch 2.11 drops the gradient of an output from a no-op `to`."""
    return result if result.dtype == dtype else result.to(dtype)


def check_overwritable(operator: str, tensor: Tensor) -> None:
    """Raise what autograd would raise after an in-place write, but before it."""
    if torch.compiler.is_compiling():
        return
    if tensor.is_inference() and not torch.is_inference_mode_enabled():
        raise RuntimeError(f"{operator}: cannot write to an inference tensor outside InferenceMode")
    if torch.is_grad_enabled() and tensor.requires_grad and base_of(tensor).is_leaf:
        raise RuntimeError(
            f"{operator}: a leaf Variable that requires grad, or a view of one, "
            "is being used in an in-place operation"
        )


def into(operator: str, out: Tensor | None, result: Tensor) -> Tensor:
    """Honour an `out=` argument, at the cost of a copy."""
    if out is None:
        return result
    if result.requires_grad or (out.requires_grad and torch.is_grad_enabled()):
        raise RuntimeError(
            f"{operator}: functions with out=... arguments don't support automatic "
            "differentiation, but one of the arguments requires grad"
        )
    if out.device != result.device or not torch.can_cast(result.dtype, out.dtype):
        raise RuntimeError(
            f"{operator}: the result ({result.dtype} on {result.device}) can't be cast to "
            f"out ({out.dtype} on {out.device})"
        )
    if out.shape != result.shape:
        out.resize_(result.shape)
    return out.copy_(result)


def padded(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
    """The gradients, and `None` for each further argument that `apply` was given."""
    count = len(ctx.needs_input_grad)
    return (*gradients, *[None] * count)[:count]


def scalar_on(device: torch.device, value: Any) -> Any:
    """Bring a 0-d CPU tensor to `device`. Anything else passes through."""
    if isinstance(value, Tensor) and value.is_cpu and value.dim() == 0:
        return value.to(device, non_blocking=True)
    return value
