"""`rotary`, the rotary position embedding of queries and keys."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from triton_ops._runtime.backend import KERNELS, choose_path
from triton_ops._runtime.checks import check_floats, common_device
from triton_ops._runtime.dtypes import cast, compute_dtype
from triton_ops._runtime.library import spread
from triton_ops.autograd._common.arguments import distinct
from triton_ops.autograd._common.function import KernelFunction, replay_if_recorded
from triton_ops.autograd._common.gradients import gradients_on, padded
from triton_ops.autograd._common.public import public
from triton_ops.kernels.rotary.ops import turn

__all__ = ["Rotary", "rotary"]


def shape_problem(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> str | None:
    """What is wrong with the shapes, if anything is."""
    if q.dim() != 4 or k.dim() != 4 or q.shape[0] != k.shape[0] or q.shape[2:] != k.shape[2:]:
        return "q and k must be (batch, heads, tokens, width), and may differ only in heads"
    if cos.shape != sin.shape or cos.dim() not in (2, 3) or cos.shape[-2] != q.shape[2]:
        return "cos and sin must both be (batch or 1, tokens, r), or (tokens, r)"
    if cos.dim() == 3 and cos.shape[0] != 1 and cos.shape[0] != q.shape[0]:
        return "cos and sin must have the batch size of q, or 1"
    if cos.shape[-1] % 2 or not 0 < cos.shape[-1] <= q.shape[3]:
        return "the last size of cos and sin must be even, positive, and at most the width of q"
    return None


def _check(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> None:
    named = {"q": q, "k": k, "cos": cos, "sin": sin}
    common_device("rotary", {n: check_floats("rotary", n, t).device for n, t in named.items()})
    if problem := shape_problem(q, k, cos, sin):
        shapes = ", ".join([f"{name} {tuple(t.shape)}" for name, t in named.items()])
        raise RuntimeError(f"rotary: {problem}, but got {shapes}")


def _quarter_turn(x: Tensor, interleaved: bool) -> Tensor:
    """(a, b) becomes (−b, a)."""
    if interleaved:
        return torch.stack((-x[..., 1::2], x[..., ::2]), -1).reshape(x.shape)
    a, b = x.chunk(2, -1)
    return torch.cat((-b, a), -1)


def _turned_part(x: Tensor, table: Tensor) -> Tensor:
    return x.narrow(-1, 0, table.shape[-1]).to(compute_dtype(x.dtype))


def _plain(
    x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool, transposed: bool = False
) -> Tensor:
    part, cos, sin = _turned_part(x, cos), cos.unsqueeze(-3), sin.unsqueeze(-3)
    if transposed:
        out = cast(part * cos - _quarter_turn(part * sin, interleaved), x.dtype)
    else:
        out = cast(part * cos + _quarter_turn(part, interleaved) * sin, x.dtype)
    return out if out.shape == x.shape else torch.cat((out, x[..., out.shape[-1] :]), -1)


def _batched(table: Tensor) -> Tensor:
    return table if table.dim() == 3 else table[None]


class Rotary(KernelFunction):
    """`Rotary.apply(q, k, cos, sin, interleaved=False)`; see `triton_ops.rotary`."""

    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False
    ) -> tuple[Tensor, Tensor]:
        _check(q, k, cos, sin)
        ctx.kernels, ctx.interleaved = choose_path("rotary", q) == KERNELS, bool(interleaved)
        # Results and gradients lie as q and k do, so the transposes around attention stay views.
        ctx.strides = [q.stride(), k.stride()]
        learned = ctx.needs_input_grad[2] or ctx.needs_input_grad[3]
        ctx.save_for_backward(cos, sin, *((q, k) if learned else ()))
        if not torch.compiler.is_compiling():
            ctx.set_materialize_grads(False)
        if not ctx.kernels:
            return _plain(q, cos, sin, interleaved), _plain(k, cos, sin, interleaved)
        strides = [*ctx.strides[0], *ctx.strides[1]]
        found = turn([q, k], strides, _batched(cos), _batched(sin), ctx.interleaved, False)
        return found[0], found[1]

    @staticmethod
    def backward(ctx: Any, *incoming: Any) -> tuple[Tensor | None, ...]:
        (cos, sin, *inputs), interleaved = ctx.saved_tensors, ctx.interleaved
        wanted = [ctx.needs_input_grad[i] and incoming[i] is not None for i in range(2)]
        chosen = [i for i in range(2) if wanted[i]]
        strides = [stride for i in chosen for stride in ctx.strides[i]]

        def fused(cos: Tensor, sin: Tensor, *gs: Tensor) -> list[Tensor]:
            return turn(list(gs), strides, _batched(cos), _batched(sin), interleaved, True)

        def composed(cos: Tensor, sin: Tensor, *gs: Tensor) -> list[Tensor]:
            return [_plain(g, cos, sin, interleaved, transposed=True) for g in gs]

        def to_table(table: Tensor, turned: bool) -> Tensor:
            total = torch.zeros_like(table)
            for i in [i for i in range(2) if incoming[i] is not None]:
                part = _turned_part(inputs[i], table)
                part = _quarter_turn(part, interleaved) if turned else part
                terms = (part * _turned_part(incoming[i], table)).sum(1)
                total = total + terms.sum_to_size(table.shape)
            return total.to(table.dtype)

        gs = [incoming[i] for i in chosen]
        found = gradients_on(ctx.kernels, fused, composed, cos, sin, *gs) if gs else []
        dcos = to_table(cos, turned=False) if ctx.needs_input_grad[2] else None
        dsin = to_table(sin, turned=True) if ctx.needs_input_grad[3] else None
        return padded(ctx, *spread(found, wanted), dcos, dsin)


@public()
def rotary(
    q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, *, interleaved: bool = False
) -> tuple[Tensor, Tensor]:
    """x·cos + turn(x)·sin for x = q and x = k, where turn(a, b) = (−b, a).

    q and k are (batch, heads, tokens, width), and the tables (batch or 1, tokens, r). Only the
    first r features are turned: a and b are their two halves, or if `interleaved` are neighbours.
    """
    if (found := replay_if_recorded(Rotary, q, k, cos, sin, interleaved)) is not None:
        return found
    if choose_path("rotary", q, k, cos, sin) == KERNELS:
        return Rotary.apply(*distinct(q, k, cos, sin), interleaved)
    _check(q, k, cos, sin)
    return _plain(q, cos, sin, interleaved), _plain(k, cos, sin, interleaved)
