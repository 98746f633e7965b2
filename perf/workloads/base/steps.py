"""The kinds of workload that end in an optimizer's step."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from triton_ops._runtime.layout import Ints
from triton_ops.perf.workloads.base.kinds import Maker, Trial, Workload

Construct = Callable[[list[Tensor]], torch.optim.Optimizer]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Step(Workload):
    """One optimizer step over parameters of `shapes`, each time with fresh gradient tensors.

    `optimizers` has `"ours"`, then `"eager"`, which is the independent reference too. `floor`
    takes the bytes of a weight and of one number of state, and gives the bytes for each element.
    """

    optimizers: Mapping[str, Construct]
    shapes: Callable[[int], Sequence[Ints]]
    floor: Callable[[int, int], float]

    def implementations(self) -> list[str]:
        return [*self.optimizers, "compiled"]

    def trial(self, implementation: str, make: Maker) -> Trial:
        parameters = [make.normal(*shape) for shape in self.shapes(make.size)]
        if implementation == "compiled":
            optimizer = self.optimizers.get("foreach", self.optimizers["eager"])(parameters)
            step = torch.compile(optimizer.step, dynamic=False)
        else:
            step = self.optimizers[implementation](parameters).step
        width = make.dtype.itemsize
        return _StepTrial(parameters, step, self.floor(width, max(width, 4)), make)


class _StepTrial(Trial):
    phases = ("step",)

    def __init__(
        self, parameters: list[Tensor], step: Callable[[], Any], floor: float, make: Maker
    ) -> None:
        self._parameters, self._step, self._started = parameters, step, False
        self._gradients = [make.normal(*p.shape, grad=False) for p in parameters]
        self.elements = sum(p.numel() for p in parameters)
        self.floor = floor * self.elements

    def prepare(self, phase: str) -> None:
        for parameter, gradient in zip(self._parameters, self._gradients, strict=True):
            parameter.grad = gradient.clone()
        if not self._started:
            # The first step makes the state, which is no part of the usual one.
            self._started = True
            self._step()
            self.prepare(phase)

    def run(self, phase: str) -> None:
        self._step()

    def results(self) -> list[Tensor]:
        return [parameter.detach() for parameter in self._parameters]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Loop(Workload):
    """A model's forward pass, then its backward pass and its step, which are timed together.

    Each of `setups` makes the model, its optimizer, and a function that gives an output and the
    gradient that comes back to it. `size` gives the elements that figures are stated for, and
    `floor` the bytes for each.
    """

    setups: Mapping[str, Callable[[Maker], Setup]]
    size: Callable[[Maker], int]
    floor: Callable[[int], float]

    def implementations(self) -> list[str]:
        return list(self.setups)

    def trial(self, implementation: str, make: Maker) -> Trial:
        elements = self.size(make)
        floor = self.floor(make.dtype.itemsize) * elements
        return _LoopTrial(self.setups[implementation](make), elements, floor)


Setup = tuple[torch.nn.Module, torch.optim.Optimizer, Callable[[], tuple[Tensor, Tensor | None]]]


class _LoopTrial(Trial):
    phases = ("step",)

    def __init__(self, setup: Setup, elements: int, floor: float) -> None:
        self._model, self._optimizer, self._forward = setup
        self.elements, self.floor = elements, floor
        self._pending: tuple[Tensor, Tensor | None] | None = None
        self._started = False

    def prepare(self, phase: str) -> None:
        if not self._started:
            self._started = True
            self.prepare(phase)
            self.run(phase)
        self._pending = self._forward()

    def run(self, phase: str) -> None:
        assert self._pending is not None
        (output, incoming), self._pending = self._pending, None
        output.backward(incoming)
        self._optimizer.step()
        self._optimizer.zero_grad()

    def results(self) -> list[Tensor]:
        return [parameter.detach() for parameter in self._model.parameters()]
