"""One step of each optimizer."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from triton_ops import optim
from triton_ops.perf.workloads.base import eager_optimizers
from triton_ops.perf.workloads.base import shapes as models
from triton_ops.perf.workloads.base.kinds import Budget
from triton_ops.perf.workloads.base.steps import Construct, Step

_MODELS = {"": models.resnet50(), "gpt2": models.gpt2(), "small": models.small_tensors()}
_PENALTIES = {"lr": 0.01, "l1": 0.01, "l2": 0.01}
_USUAL = Budget(launches=2, registers=64)
_BFLOAT16 = (torch.bfloat16,)


def _pytorchs(cls: Any, *, fused: bool = False) -> dict[str, Construct]:
    rivals: dict[str, Construct] = {
        "eager": partial(cls, foreach=False),
        "foreach": partial(cls, foreach=True),
    }
    return rivals | ({"fused": partial(cls, fused=True)} if fused else {})


def _clipped(construct: Construct) -> Construct:
    def with_clipping(parameters: list[Tensor]) -> torch.optim.Optimizer:
        def clip(*_: object) -> None:
            torch.nn.utils.clip_grad_norm_(parameters, 1.0)

        optimizer = construct(parameters)
        optimizer.register_step_pre_hook(clip)
        return optimizer

    return with_clipping


def _row(
    name: str,
    variant: str,
    ours: Construct,
    rivals: Mapping[str, Construct],
    floor: Callable[[int, int], float],
    budget: Budget = _USUAL,
    dtypes: tuple[torch.dtype, ...] = Step.dtypes,
) -> Step:
    shapes = _MODELS.get(variant, _MODELS[""])
    return Step(
        name=name,
        variant=variant,
        optimizers={"ours": ours, **rivals},
        shapes=models.scaled(shapes),
        floor=floor,
        real_size=models.elements(shapes),
        budget=budget,
        dtypes=dtypes,
    )


def _adam_floor(weight: int, state: int) -> float:
    """The gradient is read; the weights and two states are read and written."""
    return 3 * weight + 4 * state


def _penalised(name: str, cls: str, variant: str, floor: Callable[[int, int], float]) -> Step:
    ours, eager = (
        partial(getattr(source, cls), **_PENALTIES) for source in (optim, eager_optimizers)
    )
    return _row(name, variant, ours, {"eager": eager}, floor)


_ADAMAX, _ADAMW = _pytorchs(torch.optim.Adamax), _pytorchs(torch.optim.AdamW, fused=True)

WORKLOADS = [
    *(_row("adamax", model, optim.Adamax, _ADAMAX, _adam_floor) for model in _MODELS),
    _row(
        "adamax",
        "clipped",
        partial(optim.Adamax, max_grad_norm=1.0),
        {name: _clipped(construct) for name, construct in _ADAMAX.items()},
        lambda weight, state: _adam_floor(weight, state) + weight,
        budget=Budget(registers=64),
    ),
    *(_row("adamw", model, optim.AdamW, _ADAMW, _adam_floor) for model in _MODELS),
    _row(
        "adamw",
        "stochastic",
        partial(optim.AdamW, rounding="stochastic", state_dtype=torch.bfloat16),
        _ADAMW,
        lambda weight, _: _adam_floor(weight, 2),
        dtypes=_BFLOAT16,
    ),
    _row(
        "adamw",
        "kahan",
        partial(optim.AdamW, rounding="kahan"),
        _ADAMW,
        lambda weight, state: _adam_floor(weight, state) + 2 * weight,
        dtypes=_BFLOAT16,
    ),
    # AdagradDA never reads the weights.
    *(
        _penalised("adagrad_da", "AdagradDA", model, lambda w, s: _adam_floor(w, s) - w)
        for model in _MODELS
    ),
    _penalised("ftrl", "Ftrl", "", _adam_floor),
    _penalised("proximal_adagrad", "ProximalAdagrad", "", lambda w, s: 3 * w + 2 * s),
]
