"""Softmax and the losses over classes, from two classes to a language model's vocabulary."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import triton_ops
from triton_ops._runtime.layout import Ints
from triton_ops.perf.workloads.base.kinds import COUNTED, Budget, Maker, Operator

Shape = Callable[[Maker], Ints]


def _vocabulary(words: int) -> Shape:
    return lambda make: (
        (max(make.size // words, 2), words) if make.size >= COUNTED else make.matrix()
    )


def _softmax(name: str, variant: str, shape: Shape) -> Operator:
    return Operator(
        name=name,
        variant=variant,
        inputs=lambda make: [make.normal(*shape(make))],
        ours=functools.partial(getattr(triton_ops, name), dim=1),
        eager=functools.partial(getattr(torch, name), dim=1),
        floor=lambda x: 5 * x.nbytes,
        budget=Budget(launches=2),
    )


def _labelled(shape: Shape, *, weighted: bool = False) -> Callable[[Maker], list[Tensor]]:
    def inputs(make: Maker) -> list[Tensor]:
        batch, classes, *rest = shape(make)
        found = [make.normal(batch, classes, *rest), make.indices(batch, *rest, below=classes)]
        return found + ([make.uniform(classes, grad=False)] if weighted else [])

    return inputs


def _liger(x: Tensor, target: Tensor) -> Tensor:
    """It writes the gradient over the logits in the forward pass, so its inputs do not last."""
    from liger_kernel.transformers.functional import liger_cross_entropy

    return liger_cross_entropy(x, target)


def _cross_entropy(
    variant: str,
    inputs: Callable[[Maker], list[Tensor]],
    *,
    liger: bool = False,
    wide_share: float = 0.75,
    **options: Any,
) -> Operator:
    return Operator(
        name="cross_entropy",
        variant=variant,
        inputs=inputs,
        ours=functools.partial(triton_ops.cross_entropy, **options),
        eager=functools.partial(F.cross_entropy, **options),
        rivals={"liger": _liger} if liger else {},
        # Every input is read in both passes, and the gradient is written.
        floor=lambda x, *others: 3 * x.nbytes + 2 * sum(t.nbytes for t in others),
        budget=Budget(launches=4, wide_share=wide_share),
    )


WORKLOADS = [
    _softmax("softmax", "", Maker.matrix),
    _softmax("softmax", "50257", _vocabulary(50257)),
    _softmax("log_softmax", "channels", Maker.image),
    _cross_entropy("", _labelled(_vocabulary(128256)), liger=True),
    _cross_entropy("50257", _labelled(_vocabulary(50257)), liger=True),
    dataclasses.replace(
        _cross_entropy("bfloat16", _labelled(_vocabulary(128256)), liger=True),
        dtypes=(torch.bfloat16,),
    ),
    _cross_entropy("binary", _labelled(lambda make: (make.size // 2, 2)), liger=True),
    # The class weights, and each pixel's target logit and weight, are narrow reads of the cache.
    _cross_entropy(
        "smoothed", _labelled(Maker.image, weighted=True), wide_share=0.6, label_smoothing=0.1
    ),
    _cross_entropy(
        "soft", lambda make: [make.normal(*make.matrix()), make.uniform(*make.matrix(), grad=False)]
    ),
    Operator(
        name="nll_loss",
        inputs=_labelled(Maker.matrix),
        ours=triton_ops.nll_loss,
        eager=F.nll_loss,
        floor=lambda x, target: x.nbytes + target.numel() * x.itemsize + 2 * target.nbytes,
        # The forward pass gathers one element a row, so latency binds it, not width or work.
        budget=Budget(launches=3, wide_share=None, instructions_per_byte=None),
    ),
]
