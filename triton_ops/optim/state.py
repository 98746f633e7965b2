"""A parameter's state: made, checked, and taken from a checkpoint."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from triton_ops._runtime.checks import check_dtype, check_tensor
from triton_ops._runtime.dtypes import FLOATS, compute_dtype
from triton_ops._runtime.torch_compat import local_shard
from triton_ops.optim.sharding import placed_like

State = dict[str, Any]

COMPENSATION = "compensation"
COMPLEX = (torch.complex128, torch.complex64)


class Slot(NamedTuple):
    """One tensor of state. With no `initial` value, it starts as an exact copy of the weights."""

    key: str
    initial: float | None = 0.0


class Schema(NamedTuple):
    """The state of a group's parameters. With `kahan`, 16-bit ones have a compensation too."""

    slots: tuple[Slot, ...]
    dtype: torch.dtype | None
    step_dtype: torch.dtype
    kahan: bool

    def keys(self, parameter: Tensor) -> list[str]:
        compensated = self.kahan and parameter.dtype.itemsize == 2
        return [slot.key for slot in self.slots] + [COMPENSATION] * compensated

    def completed(self, optimizer: str, parameter: Tensor, state: State) -> State:
        """A checked copy of the dict, with all that a step needs."""
        state = dict(state)
        state["step"] = self._step(optimizer, parameter, state.get("step", 0))
        initial = {COMPENSATION: 0.0, **dict(self.slots)}
        for key in self.keys(parameter):
            if key in state:
                _check_like(optimizer, key, state[key], parameter)
                state[key] = placed_like(state[key], parameter).to(parameter.device)
            elif (value := initial[key]) is None:
                state[key] = parameter.detach().clone()
            else:
                state[key] = torch.full_like(parameter, value, dtype=self._dtype(key, parameter))
        return state

    def loaded(self, optimizer: str, parameter: Tensor, saved: Mapping[str, Any]) -> State:
        """A copy of a checkpoint's state, laid out as the parameter is, and never narrowed."""
        if not saved:
            return {}
        if missing := [key for key in ("step", *dict(self.slots)) if key not in saved]:
            raise ValueError(
                f"{optimizer}: the checkpoint's state lacks {', '.join(missing)} and has "
                f"{', '.join(saved)}; was it saved by another optimizer?"
            )
        state = dict(saved, step=self._step(optimizer, parameter, saved["step"]).clone())
        for key in {*dict(self.slots), COMPENSATION} & saved.keys():
            _check_like(optimizer, key, saved[key], parameter)
            dtype = torch.promote_types(saved[key].dtype, self._dtype(key, parameter))
            state[key] = torch.empty_like(parameter, dtype=dtype)
            local_shard(state[key]).copy_(local_shard(placed_like(saved[key].detach(), parameter)))
        return state

    def _dtype(self, key: str, parameter: Tensor) -> torch.dtype:
        if key == COMPENSATION or dict(self.slots)[key] is None:
            return parameter.dtype
        return self.dtype or compute_dtype(parameter.dtype)

    def _step(self, optimizer: str, parameter: Tensor, step: Any) -> Tensor:
        # Only kernels need the count beside the weights, and other devices may lack float64.
        device = parameter.device if parameter.device.type in ("cuda", "meta") else "cpu"
        if not isinstance(step, Tensor):
            return torch.full((), float(step), dtype=self.step_dtype, device=device)
        if step.numel() != 1:
            raise ValueError(
                f"{optimizer}: step must be one number, but has shape {tuple(step.shape)}"
            )
        step = local_shard(step).to(device, torch.promote_types(step.dtype, self.step_dtype))
        return step.reshape(()) if step.dim() else step


def only_zero_gradients(state: State, running_sum: str) -> bool:
    """Whether the state has seen at most one gradient, of zeros.

    `torch.distributed.checkpoint` takes such a step, at lr = 0, to make the state that it fills.
    """
    if not isinstance(state, dict) or not {running_sum, "step"} <= state.keys():
        return True
    total = local_shard(state[running_sum])
    return not total.is_meta and float(state["step"]) <= 1 and not total.any()


def _check_like(optimizer: str, key: str, value: Any, parameter: Tensor) -> None:
    check_tensor(optimizer, key, value)
    check_dtype(optimizer, key, value.dtype, COMPLEX if parameter.is_complex() else FLOATS)
    if value.shape != parameter.shape:
        raise ValueError(
            f"{optimizer}: {key} has shape {tuple(value.shape)}, "
            f"but its parameter has shape {tuple(parameter.shape)}"
        )
