"""matmul and linear on a transformer's shapes, and conv2d on ResNet-50's.

Each row has three sets of shapes: tiny, small, and the model's own at `REAL`.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

import triton_ops
from triton_ops._runtime.layout import Ints
from triton_ops.perf.workloads.base.kinds import COUNTED, TINY, Budget, Maker, Operator

Choice = TypeVar("Choice")

_BFLOAT16 = (torch.bfloat16,)
# Arithmetic binds these rows, so their bytes are reported and not limited.
_TENSOR_CORES = Budget(tensor_cores=True, over_floor=None)


def _sized(make: Maker, choices: Sequence[Choice]) -> Choice:
    return choices[0 if make.size <= TINY else 1 if make.size <= COUNTED else 2]


def _floor(out_elements: int, a: Tensor, b: Tensor) -> float:
    """Each operand is read twice and its gradient written; the value is written and g is read."""
    operands = sum((2 + t.requires_grad) * t.nbytes for t in (a, b))
    return operands + 2 * out_elements * a.itemsize


def _product_elements(a: Tensor, b: Tensor) -> int:
    return math.prod(torch.broadcast_shapes(a.shape[:-2], b.shape[:-2])) * a.shape[-2] * b.shape[-1]


def _matmul(variant: str, *shapes: tuple[Ints, Ints]) -> Operator:
    return Operator(
        name="matmul",
        variant=variant,
        inputs=lambda make: [make.normal(*shape) for shape in _sized(make, shapes)],
        ours=triton_ops.matmul,
        eager=torch.matmul,
        floor=lambda a, b: _floor(_product_elements(a, b), a, b),
        flops=lambda a, b: 2 * _product_elements(a, b) * a.shape[-1],
        budget=_TENSOR_CORES,
        dtypes=_BFLOAT16,
    )


def _linear(variant: str, activation: str | None, *sizes: Ints) -> Operator:
    """`sizes` are the batch, the tokens, and the features in and out."""

    def inputs(make: Maker) -> list[Tensor]:
        batch, tokens, features, outputs = _sized(make, sizes)
        weight = make.normal(outputs, features, scale=features**-0.5)
        return [make.normal(batch, tokens, features), weight, make.normal(outputs)]

    def eager(*operands: Tensor) -> Tensor:
        out = F.linear(*operands)
        return out if activation is None else getattr(F, activation)(out)

    return Operator(
        name="linear",
        variant=variant,
        inputs=inputs,
        ours=functools.partial(triton_ops.linear, activation=activation),
        eager=eager,
        floor=lambda x, weight, _: _floor(_product_elements(x, weight.t()), x, weight),
        flops=lambda x, weight, _: 2 * x.numel() * len(weight),
        budget=_TENSOR_CORES,
        dtypes=_BFLOAT16,
    )


def _conv2d(
    variant: str,
    window: int,
    stride: int,
    *sizes: Ints,
    channels_last: bool = True,
    first_layer: bool = False,
    budget: Budget = _TENSOR_CORES,
) -> Operator:
    """`sizes` are the batch, the channels in and out, and the side of the image."""
    options: dict[str, Any] = {"stride": stride, "padding": window // 2}

    def inputs(make: Maker) -> list[Tensor]:
        batch, channels, filters, side = _sized(make, sizes)
        normal = functools.partial(make.normal, channels_last=channels_last)
        x = normal(batch, channels, side, side, grad=not first_layer)
        return [x, normal(filters, channels, window, window, scale=channels**-0.5 / window)]

    def out_elements(x: Tensor, weight: Tensor) -> int:
        return len(x) * len(weight) * math.ceil(x.shape[-1] / stride) ** 2

    return Operator(
        name="conv2d",
        variant=variant,
        inputs=inputs,
        ours=functools.partial(triton_ops.conv2d, **options),
        eager=functools.partial(F.conv2d, **options),
        floor=lambda x, weight: _floor(out_elements(x, weight), x, weight),
        flops=lambda x, weight: 2 * out_elements(x, weight) * math.prod(weight.shape[1:]),
        budget=budget,
        dtypes=_BFLOAT16,
    )


_FEW, _SOME = (2, 2, 3, 3), (2, 8, 20, 4)
# Three channels are 6 bytes, so the copy that pads them to four cannot move 16 at a time.
_STEM = dataclasses.replace(_TENSOR_CORES, wide_share=None)

WORKLOADS = [
    _matmul("", ((4, 3), (3, 5)), ((35, 40), (40, 19)), ((8192, 4096), (4096, 4096))),
    # Attention's scores, for 8 sequences of 2,048 tokens with 16 heads of 128.
    _matmul(
        "attention",
        ((2, 2, 3, 2), (2, 2, 2, 3)),
        ((2, 2, 18, 8), (2, 2, 8, 18)),
        ((8, 16, 2048, 128), (8, 16, 128, 2048)),
    ),
    # The two layers of a feed-forward block, of width 4,096 and of width 768.
    _linear("up-gelu", "gelu", (2, 2, 3, 5), (2, 9, 40, 20), (4, 2048, 4096, 16384)),
    _linear("down", None, (2, 2, 5, 3), (2, 9, 40, 20), (32, 1024, 3072, 768)),
    _conv2d("3x3", 3, 1, _FEW, _SOME, (256, 256, 256, 14)),
    _conv2d("3x3-stride-2", 3, 2, _FEW, _SOME, (256, 128, 128, 56)),
    _conv2d("3x3-nchw", 3, 1, _FEW, _SOME, (256, 64, 64, 56), channels_last=False),
    _conv2d("1x1", 1, 1, _FEW, _SOME, (256, 1024, 256, 14)),
    _conv2d(
        "stem", 7, 2, (1, 3, 2, 3), (1, 3, 4, 9), (256, 3, 64, 224), first_layer=True, budget=_STEM
    ),
]
