"""`step_in_backward`: the update, made while the backward pass runs."""

from __future__ import annotations

import collections
import contextlib
import functools
import warnings
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from triton_ops._runtime.backend import chosen_backend, use_backend
from triton_ops._runtime.torch_compat import (
    after_backward,
    coo_values,
    graph_task_id,
    will_execute,
)
from triton_ops.kernels.engines.segments import RowGradients, dense_gradient
from triton_ops.kernels.engines.segments.consumers import CONSUMERS
from triton_ops.optim.base import FusedOptimizer
from triton_ops.optim.forward_calls import ForwardCalls
from triton_ops.optim.in_backward import scaler_watch
from triton_ops.optim.in_backward.arrivals import Arrivals
from triton_ops.optim.in_backward.ddp import relay_of
from triton_ops.optim.sharding import is_sharded, local
from triton_ops.optim.sparse import rows_of

# A bucket is this share of the model, which leaves room under a tenth for gradients in flight.
_BUCKETS = 20

_handles: weakref.WeakSet[StepInBackward] = weakref.WeakSet()


def step_in_backward(optimizer: FusedOptimizer, model: nn.Module) -> StepInBackward:
    """Update parameters as their gradients become final, and free the gradients at once.

    `model` may be plain, DDP or FSDP2. The training loop stays as it is, `optimizer.step()`
    included, but every micro-batch before the last goes inside `handle.accumulate()`.
    """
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
    _check_groups(optimizer)
    parameters = {p for group in optimizer.param_groups for p in group["params"]}
    for older in [each for each in _handles if not parameters.isdisjoint(each._group_of)]:
        # Its hooks would come first, and take the gradients. A notebook cell run twice does this.
        warnings.warn("step_in_backward removed an older handle on these parameters", stacklevel=2)
        older.remove()
    return StepInBackward(optimizer, model)


def _check_groups(optimizer: FusedOptimizer) -> None:
    for group in optimizer.param_groups:
        if group["max_grad_norm"] is not None:
            raise _Refusal(
                "step_in_backward cannot clip by max_grad_norm, which needs every gradient before "
                "the first update; set max_grad_norm=None, or use the plain loop"
            )
        if group["differentiable"]:
            raise _Refusal("step_in_backward cannot be differentiable; use the plain loop")


class _Refusal(ValueError, RuntimeError):
    """A bad option, whether it is met at the call or later in a backward pass."""


class StepInBackward:
    """The handle that `step_in_backward` returns."""

    def __init__(self, optimizer: FusedOptimizer, model: nn.Module) -> None:
        self._optimizer = optimizer
        wrappers = [m for m in model.modules() if isinstance(m, DistributedDataParallel)]
        self._relays = list(map(relay_of, wrappers))
        # Registries and hooks hide from the collector, and must not keep a dropped model alive.
        self._wrappers = list(map(weakref.proxy, wrappers))
        # By number, since `load_state_dict` replaces the groups.
        self._group_of = {
            parameter: number
            for number, group in enumerate(optimizer.param_groups)
            for parameter in group["params"]
            if parameter.requires_grad
        }
        self._bucket_bytes = sum(local(p).nbytes for p in self._group_of) / _BUCKETS
        self._calls = ForwardCalls(model, wrappers)
        self._hooks = [
            p.register_post_accumulate_grad_hook(_weakly(self._arrived)) for p in self._group_of
        ]
        for relay in self._relays:
            relay.listeners.append(self._reducing)
        for parameter in () if self._wrappers else self._group_of:
            CONSUMERS[parameter] = _weakly(self._looked_up)
        scaler_watch.start()
        self._stop_watching = weakref.finalize(self, scaler_watch.stop)
        optimizer._in_backward = self
        _handles.add(self)

        self._accumulating = 0
        # Since the last step: the parameters whose gradient was final, and those updated.
        self._final: set[Tensor] = set()
        self._updated: set[Tensor] = set()
        self._bucket: list[Tensor] = []
        self._held_bytes = 0
        self._arrivals = Arrivals()
        self._lookups: dict[Tensor, list[RowGradients]] = {}
        self._tables_by_pass: dict[int, list[Tensor]] = {}

    @contextlib.contextmanager
    def accumulate(self) -> Iterator[None]:
        """Backward passes in this block only add to the gradients."""
        self._accumulating += 1
        try:
            yield
        finally:
            self._accumulating -= 1

    def remove(self) -> None:
        """Go back to the plain loop."""
        if self._optimizer._in_backward is not self:
            return
        self._before_step()
        for hook in self._hooks:
            hook.remove()
        for relay in self._relays:
            relay.listeners.remove(self._reducing)
        for parameter in self._group_of:
            CONSUMERS.pop(parameter, None)
        self._calls.remove()
        self._stop_watching()
        self._optimizer._in_backward = None
        _handles.discard(self)

    def _is_last_part(self, parameter: Tensor) -> bool:
        """Whether the gradient now arriving completes the parameter's. Raises if it is too late."""
        if scaler_watch.in_scaled_pass():
            raise RuntimeError(
                "step_in_backward cannot work with a GradScaler, which finds an overflow only "
                "after the updates; train in bfloat16 with no scaler, or call remove()"
            )
        if parameter in self._final:
            raise RuntimeError(
                "step_in_backward: a parameter got a second gradient before optimizer.step(); run "
                "every backward pass but the last inside `with handle.accumulate():`, and "
                "checkpoint with use_reentrant=False"
            )
        syncing = all(wrapper.require_backward_grad_sync for wrapper in self._wrappers)
        return syncing and not self._accumulating and not self._calls.may_come_again(parameter)

    def _arrived(self, parameter: Tensor) -> None:
        gradient = parameter.grad
        if gradient is None or parameter in self._lookups or not self._is_last_part(parameter):
            return
        _check_groups(self._optimizer)
        self._final.add(parameter)
        if self._wrappers:
            return
        self._bucket.append(parameter)
        self._arrivals.note(parameter, gradient)
        self._held_bytes += (coo_values(gradient) if gradient.is_sparse else local(gradient)).nbytes
        if self._held_bytes >= self._bucket_bytes:
            self._flush_bucket()
        elif not is_sharded(parameter):
            # FSDP reduces on a stream of its own, which only `step()` is sure to come after.
            self._at_end_of_pass()

    def _looked_up(self, table: Tensor, gradients: RowGradients, kernels: bool) -> bool:
        """Keep an embedding's description of its gradient until the pass has made all of them."""
        if not (
            kernels and table.grad is None and _will_accumulate(table) and self._is_last_part(table)
        ):
            return False
        if table._backward_hooks:
            return False
        _check_groups(self._optimizer)
        if table not in self._lookups:
            self._at_end_of_pass().append(table)
        self._lookups.setdefault(table, []).append(gradients)
        return True

    def _at_end_of_pass(self) -> list[Tensor]:
        """Arrange to finish with this backward pass. Gives the list of its tables."""
        number = graph_task_id()
        if number not in self._tables_by_pass:
            self._tables_by_pass[number] = []
            finish = functools.partial(self._finish_pass, number)
            after_backward(finish)
        return self._tables_by_pass[number]

    def _finish_pass(self, number: int) -> None:
        self._flush_bucket()
        for table in self._tables_by_pass.pop(number):
            self._final.add(table)
            self._apply([(table, _joined(self._lookups.pop(table), table.grad))])
            table.grad = None

    def _flush_bucket(self) -> None:
        bucket, self._bucket, self._held_bytes = self._bucket, [], 0
        self._arrivals.wait()
        self._apply([(p, p.grad) for p in bucket if p.grad is not None])
        for parameter in bucket:
            parameter.grad = None

    def _reducing(self, parameters: list[Tensor]) -> Callable[[list[Tensor]], None]:
        # What this rank did not use waits for `step()`, when DDP knows whether any rank did.
        chosen = [
            i for i, p in enumerate(parameters) if p in self._final and p not in self._updated
        ]
        backend = chosen_backend()

        def reduced(gradients: list[Tensor]) -> None:
            with use_backend(backend):
                self._apply([(parameters[i], gradients[i]) for i in chosen])

        return reduced

    def _apply(self, pairs: list[tuple[Tensor, Any]]) -> None:
        by_group: dict[int, tuple[list[Tensor], list[Any]]] = collections.defaultdict(
            lambda: ([], [])
        )
        for parameter, gradient in pairs:
            parameters, gradients = by_group[self._group_of[parameter]]
            parameters.append(parameter)
            gradients.append(gradient)
        if by_group:
            groups = self._optimizer.param_groups
            self._optimizer._update([(groups[number], *own) for number, own in by_group.items()])
            self._updated.update(parameter for parameter, _ in pairs)

    def _before_step(self) -> None:
        """Leave a gradient on just those parameters that are still to be updated."""
        for parameter in self._updated:
            parameter.grad = None
        self._bucket, self._held_bytes = [], 0
        self._arrivals.wait()
        # Only a backward pass that raised leaves any of these.
        self._lookups.clear()
        self._tables_by_pass.clear()

    def _after_step(self) -> None:
        for parameter in self._group_of:
            parameter.grad = None
        self._final.clear()
        self._updated.clear()
        self._calls.reset()


def _weakly(method: Callable[..., Any]) -> Callable[..., Any]:
    """Calls the method for as long as its object lives."""
    reference = weakref.WeakMethod(method)
    return lambda *args: (alive := reference()) and alive(*args)


def _will_accumulate(table: Tensor) -> bool:
    """False under `torch.autograd.grad`, and `backward(inputs=...)` of other tensors."""
    try:
        return will_execute(torch.autograd.graph.get_gradient_edge(table).node)
    except RuntimeError:
        return False


def _joined(lookups: list[RowGradients], other: Tensor | None) -> RowGradients | Tensor:
    """The sum of a table's lookups, and of what its other uses left in `.grad`."""
    if other is not None and other.is_sparse and other.sparse_dim() == 1:
        lookups, other = [*lookups, rows_of(other)], None
    joined = lookups[0]
    if len(lookups) > 1:
        rows, terms = zip(*(each.entries() for each in lookups), strict=True)
        joined = RowGradients(torch.cat(rows), torch.cat(terms), joined.height)
    return joined if other is None else dense_gradient(joined).to(other.dtype).add_(other)
