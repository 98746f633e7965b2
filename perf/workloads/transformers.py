"""A transformer's norms, gates, rotary embedding and output head, with Liger-Kernel as a rival."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import triton_ops
from triton_ops._runtime.layout import Ints
from triton_ops.perf.workloads.base.kinds import COUNTED, REAL, TINY, Budget, Maker, Operator

_EPS = 1e-5


def _liger(name: str) -> Any:
    """Its functions overwrite inputs or gradients, so only their times mean anything."""
    return getattr(importlib.import_module("liger_kernel.transformers.functional"), f"liger_{name}")


def _norm(name: str, variant: str, width: int, *, residual: bool = False) -> Operator:
    """The inputs are x, the residual if there is one, and then the weight and any bias."""
    parameters = 2 if name == "layer_norm" else 1

    def inputs(make: Maker) -> list[Tensor]:
        rows, columns = (make.size // width, width) if make.size >= COUNTED else make.matrix()
        tensors = [make.normal(rows, columns) for _ in range(1 + residual)]
        return tensors + [make.normal(columns) for _ in range(parameters)]

    def ours(x: Tensor, *rest: Tensor) -> Any:
        extras = {"residual": rest[0]} if residual else {}
        return getattr(triton_ops, name)(x, x.shape[1:], *rest[residual:], _EPS, **extras)

    def eager(x: Tensor, *rest: Tensor) -> Any:
        total = x + rest[0] if residual else x
        y = getattr(F, name)(total, x.shape[1:], *rest[residual:], _EPS)
        return (y, total) if residual else y

    rival = f"fused_add_{name}" if residual else name
    has_rival = rival != "fused_add_layer_norm"
    return Operator(
        name=name,
        variant=variant,
        inputs=inputs,
        ours=ours,
        eager=eager,
        rivals={"liger": lambda *tensors: _liger(rival)(*tensors, _EPS)} if has_rival else {},
        floor=lambda x, *_: (8 if residual else 5) * x.nbytes,
        # Two column sums of the widest row take half of the registers, and sm_100 then spills two.
        budget=Budget(over_floor=0.1, launches=3, stack_bytes=8 * (parameters * width > 16384)),
        # Enough rows that the parameters and their partial sums are small beside them.
        counted_size=max(COUNTED, 32 * width),
        real_size=max(REAL, 8192 * width),
    )


def _gate(name: str, variant: str, activation: Callable[[Tensor], Tensor], **options: Any) -> Any:
    # Liger's GEGLU is the tanh form.
    has_rival = name == "swiglu" or bool(options)
    return Operator(
        name=name,
        variant=variant,
        inputs=lambda make: [make.normal(*make.matrix()) for _ in range(2)],
        ours=functools.partial(getattr(triton_ops, name), **options),
        eager=lambda gate, up: activation(gate) * up,
        rivals={"liger": lambda gate, up: _liger(name)(gate, up)} if has_rival else {},
        floor=lambda gate, up: 8 * gate.nbytes,
        budget=Budget(launches=2),
    )


def _turned(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    part, rest = x[..., : cos.shape[-1]], x[..., cos.shape[-1] :]
    a, b = (part[..., ::2], part[..., 1::2]) if interleaved else part.chunk(2, -1)
    turn = torch.stack((-b, a), -1).flatten(-2) if interleaved else torch.cat((-b, a), -1)
    out = part * cos[:, None] + turn * sin[:, None]
    return torch.cat((out, rest), -1) if rest.numel() else out


def _rotary(variant: str, *, interleaved: bool = False, share: int = 1) -> Operator:
    """Llama 3's 32 and 8 heads of 128, transposed for attention. 1/`share` of each is turned."""

    def inputs(make: Maker) -> list[Tensor]:
        heads, width = ((2, 1), 4) if make.size <= TINY else ((5, 2), 12)
        heads, width = ((32, 8), 128) if make.size >= COUNTED else (heads, width)
        tokens = max(make.size // (2 * heads[0] * width), 2)
        q, k = (make.normal(2, tokens, n, width, grad=False).transpose(1, 2) for n in heads)
        tables = [make.normal(1, tokens, width // share, grad=False) for _ in range(2)]
        return [q.requires_grad_(), k.requires_grad_(), *tables]

    return Operator(
        name="rotary",
        variant=variant,
        inputs=inputs,
        ours=functools.partial(triton_ops.rotary, interleaved=interleaved),
        eager=lambda q, k, cos, sin: [_turned(x, cos, sin, interleaved) for x in (q, k)],
        rivals={} if variant else {"liger": lambda *tensors: _liger("rope")(*tensors)},
        floor=lambda q, k, cos, sin: 4 * (q.nbytes + k.nbytes + cos.nbytes),
        elements=lambda q, k, *_: q.numel() + k.numel(),
        budget=Budget(launches=2),
    )


def _head_inputs(real: Ints, *, frozen: bool, bias: bool) -> Callable[[Maker], list[Tensor]]:
    """`real` is the tokens, the width and the vocabulary. The size counts logits."""

    def inputs(make: Maker) -> list[Tensor]:
        rows, columns = make.matrix()
        tokens, width, words = real if make.size >= REAL else (rows, 3 + rows // 4, columns)
        if COUNTED < make.size < REAL:
            tokens, width, words = max(make.size // real[2], 2), *real[1:]
        weight = make.normal(words, width, scale=width**-0.5, grad=not frozen)
        found = [make.normal(tokens, width), weight, make.indices(tokens, below=words)]
        return found + [make.normal(words)] * bias

    return inputs


def _logits(x: Tensor, weight: Tensor, bias: Tensor | None, softcap: float | None) -> Tensor:
    z = F.linear(x, weight, bias)
    z = z.to(torch.promote_types(z.dtype, torch.float32))
    return z if softcap is None else softcap * torch.tanh(z / softcap)


def _head(name: str, variant: str, real: Ints, eager: Any, **options: Any) -> Operator:
    frozen, bias = options.pop("frozen", False), options.pop("bias", False)

    def ours(x: Tensor, weight: Tensor, target: Tensor, bias: Tensor | None = None) -> Any:
        return getattr(triton_ops, name)(x, weight, target, linear_bias=bias, **options)

    def liger(*tensors: Tensor) -> Tensor:
        return _liger("fused_linear_cross_entropy")(*tensors, softcap=options.get("softcap"))

    return Operator(
        name=name,
        variant=variant,
        inputs=_head_inputs(real, frozen=frozen, bias=bias),
        ours=ours,
        eager=lambda x, w, target, b=None: eager(_logits(x, w, b, options.get("softcap")), target),
        rivals={"liger": liger} if name == "linear_cross_entropy" else {},
        floor=lambda x, weight, *_: 3 * x.nbytes + (2 + weight.requires_grad) * weight.nbytes,
        elements=lambda x, weight, *_: len(x) * len(weight),
        flops=lambda x, weight, *_: 2 * len(x) * weight.numel(),
        # The products are compute-bound, so bytes are reported and not limited.
        budget=Budget(over_floor=None),
        dtypes=(torch.bfloat16,),
    )


def _log_probs_and_entropy(z: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
    log_p = z.log_softmax(1)
    return log_p.gather(1, target[:, None])[:, 0], -(log_p.exp() * log_p).sum(1)


_LLAMA_3, _GPT2, _GEMMA_2 = (8192, 4096, 128256), (8192, 768, 50257), (4096, 2304, 256000)
_LOSS = "linear_cross_entropy"

WORKLOADS = [
    _norm("rms_norm", "", 4096),
    _norm("rms_norm", "64", 64),
    _norm("rms_norm", "residual", 4096, residual=True),
    _norm("layer_norm", "", 768),
    _norm("layer_norm", "16384", 16384),
    _norm("layer_norm", "residual", 768, residual=True),
    _gate("swiglu", "", F.silu),
    _gate("geglu", "", F.gelu),
    _gate("geglu", "tanh", functools.partial(F.gelu, approximate="tanh"), approximate="tanh"),
    _rotary(""),
    _rotary("interleaved-partial", interleaved=True, share=2),
    _head(_LOSS, "", _LLAMA_3, F.cross_entropy),
    _head(_LOSS, "small-scratch", _GPT2, F.cross_entropy, bias=True, scratch_bytes=2**27),
    _head(_LOSS, "frozen-softcap", _GEMMA_2, F.cross_entropy, frozen=True, softcap=30.0),
    _head("linear_log_probs", "", _LLAMA_3, _log_probs_and_entropy, entropy=True),
]
