"""`step_in_backward` and its handle."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Iterator

from torch import nn

from triton_ops._runtime.checks import warn
from triton_ops.optim.base import FusedOptimizer
from triton_ops.optim.in_backward.driver import Driver, check_groups, parameters_of

_driven: weakref.WeakSet[FusedOptimizer] = weakref.WeakSet()


def step_in_backward(optimizer: FusedOptimizer, model: nn.Module) -> StepInBackward:
    """Update parameters as their gradients become final, and free the gradients at once.

    `model` may be plain, DDP or FSDP2. The training loop stays as it is, `optimizer.step()`
    included, but every micro-batch before the last goes inside `handle.accumulate()`.
    """
    return StepInBackward(optimizer, model)


class StepInBackward:
    """The handle that `step_in_backward` returns. The updates go on if the handle is dropped."""

    def __init__(self, optimizer: FusedOptimizer, model: nn.Module) -> None:
        _check_arguments(optimizer, model)
        parameters = set(parameters_of(optimizer))
        for older in list(_driven):
            if older._in_backward and not parameters.isdisjoint(parameters_of(older)):
                # Its hooks would run first and take the gradients, as when a notebook cell reruns.
                warn("step_in_backward removed an older handle on these parameters")
                older._in_backward.remove()
        # The driver refers to the optimizer weakly, so the handle keeps it alive.
        self._optimizer = optimizer
        self._driver = optimizer._in_backward = Driver(optimizer, model)
        _driven.add(optimizer)

    @contextlib.contextmanager
    def accumulate(self) -> Iterator[None]:
        """Backward passes in this block only add to the gradients."""
        with self._driver.accumulating():
            yield

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Backward passes in this block leave the parameters and their gradients as they are.

        Use it when another loss goes through this model, as a generator's does through a GAN's
        discriminator. The gradients from before the block are set aside until it ends.
        """
        attached = self._optimizer._in_backward is self._driver
        with self._driver.paused() if attached else contextlib.nullcontext():
            yield

    def remove(self) -> None:
        """Go back to the plain loop."""
        if self._optimizer._in_backward is self._driver:
            self._driver.remove()


def _check_arguments(optimizer: FusedOptimizer, model: nn.Module) -> None:
    if not isinstance(optimizer, FusedOptimizer):
        raise TypeError(
            "step_in_backward needs an optimizer from triton_ops.optim, "
            f"but got {type(optimizer).__name__}"
        )
    if not isinstance(model, nn.Module):
        raise TypeError(f"step_in_backward: model must be a Module, but got {type(model).__name__}")
    if optimizer._in_backward is not None:
        raise RuntimeError("step_in_backward already drives this optimizer; call remove() first")
    if any(type(module).__name__ == "FullyShardedDataParallel" for module in model.modules()):
        raise NotImplementedError("step_in_backward cannot follow FSDP1; use fully_shard (FSDP2)")
    if optimizer._partition is not None:
        raise NotImplementedError(
            "step_in_backward cannot follow ZeroRedundancyOptimizer; use fully_shard (FSDP2)"
        )
    check_groups(optimizer)
