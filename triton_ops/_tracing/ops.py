"""A program's two passes as registered operators, and the autograd that joins them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from triton_ops._runtime.library import operator, spread
from triton_ops._tracing.program import PROGRAMS, Program


@operator("formula")
def formula_forward(name: str, tensors: list[Tensor], floats: list[float]) -> list[Tensor]:
    return PROGRAMS[name].forward(tensors, floats)


@operator("formula_backward")
def _formula_backward(
    name: str,
    incoming: list[Tensor | None],
    saved: list[Tensor | None],
    floats: list[float],
    ranks: list[int],
    sizes: list[int],
    wanted: list[bool],
) -> list[Tensor]:
    remaining = iter(sizes)
    shapes = [tuple(next(remaining) for _ in range(rank)) for rank in ranks]
    found = PROGRAMS[name].backward(incoming, saved, shapes, floats, wanted)
    return [each for each in found if each is not None]


def save_call(
    ctx: Any,
    program: Program,
    tensors: Sequence[Tensor],
    floats: Sequence[float],
    wanted: Sequence[bool],
    outputs: Sequence[Tensor],
) -> None:
    """Save only the arguments that the wanted gradients read."""
    reads = program.reads(wanted)
    ctx.save_for_backward(*[t if i in reads else None for i, t in enumerate(tensors)])
    ctx.program, ctx.floats, ctx.wanted = program, tuple(floats), tuple(wanted)
    ctx.shapes = tuple(tuple(t.shape) for t in tensors)
    sending = program.differentiable_results(wanted)
    if not all(sending):
        ctx.mark_non_differentiable(
            *[t for t, own in zip(outputs, sending, strict=True) if not own]
        )


def saved_call_gradients(
    ctx: Any, incoming: Sequence[Tensor | None], saved: Sequence[Tensor | None]
) -> list[Tensor | None]:
    """A gradient or `None` for each tensor of the call that `save_call` saved."""
    ranks, sizes = [*map(len, ctx.shapes)], [size for shape in ctx.shapes for size in shape]
    arguments = ([*incoming], [*saved], [*ctx.floats], ranks, sizes, [*ctx.wanted])
    found = _formula_backward(ctx.program.name, *arguments)
    return spread(found, ctx.program.reached(incoming, ctx.wanted))


# Dynamo cannot trace a program's Python, so there the operator carries its own derivative.


def _setup_context(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    name, tensors, floats = inputs
    save_call(ctx, PROGRAMS[name], tensors, floats, [t.requires_grad for t in tensors], output)


def _backward(ctx: Any, incoming: Sequence[Tensor | None]) -> tuple[Any, ...]:
    found = saved_call_gradients(ctx, incoming, ctx.saved_tensors)
    return None, found, None if ctx.floats else []


torch.library.register_autograd("triton_ops::formula", _backward, setup_context=_setup_context)
