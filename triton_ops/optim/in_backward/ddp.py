"""Hands DDP's gradients to `step_in_backward` once they have been averaged over the ranks."""

# DDP checks the hook's annotations by identity, so they cannot be postponed in this file.

import weakref
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

# Given a bucket's parameters as its all-reduce starts, says what to call with their gradients.
Listener = Callable[[list[Tensor]], Callable[[list[Tensor]], None]]


class Relay:
    """A model takes one communication hook for good, so listeners come and go behind this one."""

    def __init__(self, group: Any) -> None:
        self.group = group
        self.listeners: list[Listener] = []


_relays: weakref.WeakKeyDictionary[DistributedDataParallel, Relay] = weakref.WeakKeyDictionary()


def relay_of(model: DistributedDataParallel) -> Relay:
    if model not in _relays:
        relay = Relay(model.process_group)
        try:
            model.register_comm_hook(relay, _average_and_relay)
        except RuntimeError as error:
            raise RuntimeError(
                "step_in_backward needs DDP's one communication hook, and the model already has "
                "one; drop that hook, or use the plain loop"
            ) from error
        _relays[model] = relay
    return _relays[model]


def _average_and_relay(relay: Relay, bucket: Any) -> torch.futures.Future[Tensor]:
    from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

    averaged = allreduce_hook(relay.group, bucket)
    if bucket.buffer().is_sparse or not relay.listeners:
        return averaged
    parameters = bucket.parameters()
    gradients = list(map(_as_ddp_wrote_it, bucket.gradients(), parameters))
    callbacks = [listener(parameters) for listener in relay.listeners]

    def relayed(done: torch.futures.Future[Tensor]) -> Tensor:
        buffer = done.value()
        for callback in callbacks:
            callback(gradients)
        return buffer

    return averaged.then(relayed)


# DDP insists on this annotation, whose class a build without `torch.distributed` lacks.
if dist.is_available():
    _average_and_relay.__annotations__["bucket"] = dist.GradBucket  # type: ignore[attr-defined]


def _as_ddp_wrote_it(gradient: Tensor, parameter: Tensor) -> Tensor:
    """A bucket's views claim to be contiguous, but a dense parameter's has its strides."""
    if parameter.is_complex():
        gradient = torch.view_as_complex(gradient) if not gradient.is_complex() else gradient
    dense = torch.empty_like(parameter, device="meta").stride() == parameter.stride()
    return gradient.as_strided(parameter.shape, parameter.stride()) if dense else gradient
