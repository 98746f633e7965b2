"""The activations and the other elementwise operators, alone and after a bias."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

import triton_ops
from triton_ops.perf.workloads.base.kinds import Budget, Maker, Operator

_ALONE = Budget(launches=2, registers=64)
_SUMMING = Budget(launches=3, registers=64)


def _gaussian(x: Tensor, sigma: float) -> Tensor:
    return torch.exp(-x * x / (2 * sigma**2)) / (2 * math.pi * sigma**2)


def _laplacian_of_gaussian(x: Tensor, sigma: float) -> Tensor:
    return _gaussian(x, sigma) * (x * x - sigma**2) / sigma**4


def _bernoulli_log_prob(x: Tensor, probs: Tensor) -> Tensor:
    return torch.xlogy(x, probs) + torch.special.xlog1py(1 - x, -probs)


_UNARY: dict[str, Callable[..., Tensor]] = {
    "relu": functional.relu,
    "relu6": functional.relu6,
    # PyTorch's own gradient multiplies by a float32 sixth, even in float64.
    "hardsigmoid": lambda x: (
        functional.hardsigmoid(x) if x.itemsize < 8 else functional.relu6(x + 3) / 6
    ),
    "hardswish": functional.hardswish,
    "softsign": functional.softsign,
    "elu": functional.elu,
    "gelu": functional.gelu,
    "silu": functional.silu,
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
    "erf": torch.erf,
    "cos": torch.cos,
    "abs": torch.abs,
    "reciprocal": torch.reciprocal,
}
_ULPS = {"relu": (0, 0), "relu6": (0, 0), "abs": (0, 0), "gelu": (10, 24), "silu": (6, 24)}
_tanh_gelu = functools.partial(functional.gelu, approximate="tanh")


def _row(
    name: str, eager: Callable[..., Tensor], inputs: Callable[[Maker], list[Any]], passes: int
) -> Operator:
    """A row that moves `passes` tensors of its first input's size."""
    return Operator(
        name=name,
        inputs=inputs,
        ours=getattr(triton_ops, name),
        eager=eager,
        floor=lambda x, *_: passes * x.nbytes,
        budget=_ALONE,
    )


def _wide(make: Maker) -> Tensor:
    """Values on every side of every kink."""
    return make.normal(*make.matrix(), scale=3.0)


def _probabilities(make: Maker) -> Tensor:
    return make.uniform(*make.matrix(), low=0.05, high=0.95)


def _unary(name: str, eager: Callable[..., Tensor], *numbers: float) -> Operator:
    values = _probabilities if name == "reciprocal" else _wide
    row = _row(name, eager, lambda make: [values(make), *numbers], 5)
    # Under Triton 3.6, libdevice's sine and cosine reduce huge arguments in an array on the stack.
    stack_bytes = 32 if name == "cos" else 0
    budget = dataclasses.replace(_ALONE, stack_bytes=stack_bytes)
    return dataclasses.replace(row, budget=budget, ulps=_ULPS.get(name, row.ulps))


def _last_axis(make: Maker) -> list[Any]:
    return [_wide(make), make.normal(make.matrix()[1]), -1]


def _channels(make: Maker, channels_last: bool = False) -> list[Any]:
    shape = make.image()
    return [make.normal(*shape, scale=3.0, channels_last=channels_last), make.normal(shape[1]), 1]


def _nc1hwc0(make: Maker) -> list[Any]:
    n, c, h, w = make.image()
    c1, c0 = (c // 16, 16) if c >= 16 else (c, 2)
    return [make.normal(n, c1, h, w, c0, scale=3.0), make.normal(c1, 1, 1, c0), -1]


def _bias_add(
    variant: str, inputs: Callable[[Maker], list[Any]], activation: str | None
) -> Operator:
    def eager(x: Tensor, bias: Tensor, dim: int) -> Tensor:
        total = x + (bias if dim == -1 else bias[:, None, None])
        return total if activation is None else _UNARY[activation](total)

    # With no activation, the gradient to x is g itself, and x is not read again.
    passes = 3 if activation is None else 5
    return Operator(
        name="bias_add",
        variant=variant,
        inputs=inputs,
        ours=functools.partial(triton_ops.bias_add, activation=activation),
        eager=eager,
        floor=lambda x, bias, dim: passes * x.nbytes + 2 * bias.nbytes,
        budget=_SUMMING,
    )


WORKLOADS = [
    *(_unary(name, eager) for name, eager in _UNARY.items()),
    dataclasses.replace(
        _unary("gelu", _tanh_gelu),
        variant="tanh",
        ours=functools.partial(triton_ops.gelu, approximate="tanh"),
        # It rounds its cubic, and the tail magnifies that.
        ulps=(200, 200),
    ),
    _unary("gaussian", _gaussian, 1.5),
    _unary("laplacian_of_gaussian", _laplacian_of_gaussian, 1.5),
    _row("minimum", torch.minimum, lambda make: [_wide(make), _wide(make)], 8),
    _row("maximum", torch.maximum, lambda make: [_wide(make), _wide(make)], 8),
    _row(
        "axpby",
        lambda x, y, alpha, beta: torch.add(alpha * x, y, alpha=beta),
        lambda make: [_wide(make), _wide(make), 0.3, -1.7],
        6,
    ),
    _row(
        "bernoulli_log_prob",
        _bernoulli_log_prob,
        lambda make: [_probabilities(make), _probabilities(make)],
        8,
    ),
    _bias_add("", _last_axis, "gelu"),
    _bias_add("plain", _last_axis, None),
    _bias_add("channels", _channels, "relu"),
    _bias_add("channels_last", functools.partial(_channels, channels_last=True), "silu"),
    _bias_add("nc1hwc0", _nc1hwc0, "hardswish"),
]
