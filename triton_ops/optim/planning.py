"""Turns a group's parameters and gradients into jobs. Nothing is written until a job is run."""

from __future__ import annotations

import collections
from collections.abc import Callable, Iterator, Mapping, Sequence
from operator import attrgetter, is_, itemgetter
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from triton_ops._runtime.backend import backend_key, uses_kernels
from triton_ops._runtime.checks import check_dtype, check_tensor, check_writable, common_device
from triton_ops._runtime.devices import capturing
from triton_ops._runtime.dtypes import FLOATS
from triton_ops._runtime.recording import Indirect
from triton_ops._runtime.torch_compat import local_shard
from triton_ops.kernels.engines.multi_tensor.batch import Batch, Entry
from triton_ops.kernels.engines.multi_tensor.settings import Scaling, Settings
from triton_ops.optim import plain
from triton_ops.optim.eight_bit import codes_key, scales_key
from triton_ops.optim.guards import guard
from triton_ops.optim.sharding import (
    ShardGroups,
    placed_like,
    placement_of,
    shard_groups_of,
    summed_over_shards,
)
from triton_ops.optim.state import COMPENSATION, COMPLEX, Schema, State

_step_of = itemgetter("step")
_is_sparse = attrgetter("is_sparse")
_ORDINARY = {Tensor, torch.nn.Parameter}

Native = Callable[[Sequence[Entry]], None]


class Job(Protocol):
    """Part of a step that has passed every check, and can no longer be refused."""

    def square_sums(self) -> Iterator[tuple[ShardGroups, Tensor]]: ...

    def run(self, scaling: Scaling) -> None: ...


class Request(NamedTuple):
    """What a group asks for. `native` gives PyTorch's own step, where it has the same rule."""

    optimizer: str
    settings: Settings
    schema: Schema
    differentiable: bool
    max_tensor_norm: float | None
    check: Callable[[Tensor], None]
    native: Callable[[], Native | None]


class _Part(NamedTuple):
    """Parameters that go together: to the kernels in `batch`, or else to plain PyTorch."""

    indices: list[int]
    shard_groups: ShardGroups
    batch: Batch | None


class _Plan(NamedTuple):
    is_valid: Callable[..., bool]
    parts: list[_Part]
    size: int


class _Tensors(NamedTuple):
    """This rank's share of a group's tensors. `written` is the weights, then all the state.

    `everything` is those, the gradients, and the step counts.
    """

    written: list[Tensor]
    gradients: list[Tensor]
    everything: Indirect
    gradient_addresses: list[int]
    key: tuple[Any, ...]
    wrapped: bool


class Planner:
    """Remembers plans by the addresses of the weights, and checks the rest before each use."""

    def __init__(self) -> None:
        self._plans: dict[tuple[Any, ...], _Plan] = {}
        self._planned_parameters = 0
        self._captured: list[_Plan] = []
        # Whether any parameter so far was a DTensor or another subclass.
        self._wrapped = False

    def cached_job(
        self,
        request: Request,
        parameters: list[Tensor],
        gradients: list[Tensor],
        state: Mapping[Tensor, State],
    ) -> Job | None:
        """A job from an earlier step's plan, if no tensor has changed its address or layout."""
        if capturing(parameters[0].device):
            return None
        # A tensor's hash runs Python. With one group, the state is already in the right order.
        in_order = len(state) == len(parameters) and all(map(is_, state, parameters))
        states: Any = list(state.values() if in_order else map(state.get, parameters))
        try:
            tensors = _gather_tensors(request, parameters, gradients, states, self._wrapped)
        except (KeyError, TypeError, RuntimeError):
            # A sparse gradient, or state that is missing or not a tensor. `new_job` handles those.
            return None
        plan = self._plans.get(tensors.key)
        if plan is None or not plan.is_valid(tensors.everything):
            return None
        return _DenseJob(request, plan.parts, tensors, parameters, states, [])

    def new_job(
        self,
        request: Request,
        parameters: list[Tensor],
        gradients: list[Tensor],
        state: Mapping[Tensor, State],
        new_state: dict[Tensor, State],
    ) -> Job:
        """Check and plan a dense step. The checked and completed state goes in `new_state`."""
        self._wrapped |= not _ORDINARY.issuperset(map(type, parameters))
        gradients = list(map(placed_like, gradients, parameters))
        pairs = zip(parameters, gradients, strict=True)
        states = [checked_state(request, *pair, state, new_state) for pair in pairs]
        gradients = [g.resolve_conj().resolve_neg() for g in gradients]
        parts = _split_into_parts(request, parameters, gradients, states)
        tensors = _gather_tensors(request, parameters, gradients, states, self._wrapped)
        plan = _Plan(guard(tensors.everything, len(parameters)), parts, len(parameters))
        if capturing(parameters[0].device):
            # Its tables are filled only when the graph is replayed.
            self._captured.append(plan)
        else:
            self._remember(tensors.key, plan, len(state) + len(new_state))
        return _DenseJob(request, parts, tensors, parameters, states, [])

    def _remember(self, key: tuple[Any, ...], plan: _Plan, parameters: int) -> None:
        """Keep enough for a few patterns of missing gradients, and drop the oldest."""
        replaced = self._plans.get(key)
        self._plans[key] = plan
        self._planned_parameters += plan.size - (replaced.size if replaced else 0)
        while self._planned_parameters > 4 * parameters and len(self._plans) > 1:
            self._planned_parameters -= self._plans.pop(next(iter(self._plans))).size


def any_sparse(gradients: Sequence[Tensor]) -> bool:
    return any(map(_is_sparse, gradients))


def checked_state(
    request: Request,
    parameter: Tensor,
    gradient: Tensor | None,
    state: Mapping[Tensor, State],
    new_state: dict[Tensor, State],
) -> State:
    """Check a parameter and its gradient, and give its complete state."""
    name = request.optimizer
    check_tensor(name, "a parameter", parameter)
    check_dtype(name, "a parameter", parameter.dtype, FLOATS + COMPLEX)
    request.check(parameter)
    if gradient is not None:
        if not gradient.is_sparse:
            check_tensor(name, "a gradient", gradient)
        check_dtype(
            name, "a gradient", gradient.dtype, COMPLEX if parameter.is_complex() else FLOATS
        )
        common_device(name, {"a parameter": parameter.device, "its gradient": gradient.device})
        if gradient.shape != parameter.shape:
            raise RuntimeError(
                f"{name}: a gradient has shape {tuple(gradient.shape)}, "
                f"but its parameter has shape {tuple(parameter.shape)}"
            )
    if parameter not in new_state:
        if not state.get(parameter) and capturing(parameter.device):
            raise RuntimeError(
                f"{name}: take a step before capturing one, or every replay resets the state"
            )
        new_state[parameter] = request.schema.completed(name, parameter, state.get(parameter, {}))
    for key in request.schema.keys(parameter):
        check_writable(name, key, local_shard(new_state[parameter][key]))
    check_writable(name, "a parameter", local_shard(parameter))
    return new_state[parameter]


def entry_of(schema: Schema, parameter: Tensor, gradient: Any, state: State) -> Entry:
    def real(tensor: Any) -> Tensor:
        return (
            torch.view_as_real(local_shard(tensor)) if tensor.is_complex() else local_shard(tensor)
        )

    operands = [real(parameter), *(real(state[key]) for key in schema.keys(parameter))]
    gradient = gradient if gradient is None else real(gradient)
    scales = [state[scales_key(slot.key)] for slot in schema.coded]
    kinds = tuple(slot.code for slot in schema.coded)
    return Entry(operands, gradient, state["step"], placement_of(parameter), scales, kinds)


def _gather_tensors(
    request: Request,
    parameters: list[Tensor],
    gradients: list[Tensor],
    states: list[State],
    wrapped: bool,
) -> _Tensors:
    schema, written = request.schema, parameters.copy()
    for slot in schema.slots:
        if schema.dtype is torch.int8:
            written += map(itemgetter(codes_key(slot.key)), states)
            written += map(itemgetter(scales_key(slot.key)), states)
        else:
            written += map(itemgetter(slot.key), states)
    if schema.kahan:
        written += [state[COMPENSATION] for state in states if COMPENSATION in state]
    if wrapped:
        written = list(map(local_shard, written))
        gradients = list(map(local_shard, map(placed_like, gradients, parameters)))
    addresses = list(map(Tensor.data_ptr, gradients))
    everything = Indirect(written)
    everything += gradients
    everything += map(_step_of, states)
    choices = (backend_key(), schema, request.settings.stochastic, request.differentiable)
    key = (choices, *map(Tensor.data_ptr, written[: len(parameters)]))
    return _Tensors(written, gradients, everything, addresses, key, wrapped)


def _split_into_parts(
    request: Request, parameters: list[Tensor], gradients: list[Tensor], states: list[State]
) -> list[_Part]:
    kinds = collections.defaultdict(list)
    seen: collections.Counter[int] = collections.Counter()
    entries = [
        entry_of(request.schema, *each) for each in zip(parameters, gradients, states, strict=True)
    ]
    for i, (operands, gradient, step, *_) in enumerate(entries):
        # Parameters that share memory are updated in turn, as PyTorch does, or they would race.
        address = operands[0].data_ptr() if gradient.numel() and not gradient.is_meta else -1 - i
        dtypes = tuple(t.dtype for t in (*operands, gradient, step))
        kernels = takes_kernels(request, operands)
        kinds[
            seen[address], gradient.device, shard_groups_of(parameters[i]), dtypes, kernels
        ].append(i)
        seen[address] += 1

    parts = []
    for (_, _, shard_groups, _, kernels), indices in sorted(
        kinds.items(), key=lambda item: item[0][0]
    ):
        batch = None
        if kernels:
            _check_memory(request.optimizer, [entries[i] for i in indices])
            kahan = COMPENSATION in request.schema.keys(parameters[indices[0]])
            batch = Batch(
                [entries[i] for i in indices], stochastic=request.settings.stochastic, kahan=kahan
            )
        parts.append(_Part(indices, shard_groups, batch))
    return parts


def takes_kernels(request: Request, operands: Sequence[Tensor]) -> bool:
    """A kernel would miss the lazy negative bit of a view such as `z.conj().imag`."""
    negated = any(map(Tensor.is_neg, operands))
    return not (request.differentiable or negated) and uses_kernels(operands[0].device)


def _check_memory(optimizer: str, entries: list[Entry]) -> None:
    for tensor in (t for entry in entries for t in (*entry.operands, entry.gradient)):
        if tensor.numel() and not tensor.is_meta and tensor.data_ptr() == 0:
            raise NotImplementedError(
                f"{optimizer}: a {type(tensor).__name__} has no memory of its own for a kernel to "
                "use; choose the 'torch' backend"
            )


class _DenseJob(NamedTuple):
    request: Request
    parts: list[_Part]
    tensors: _Tensors
    parameters: list[Tensor]
    states: list[State]
    # Of this rank's gradients in each part, once they have been found.
    found_sums: list[Tensor]

    def square_sums(self) -> Iterator[tuple[ShardGroups, Tensor]]:
        for part, sums in zip(self.parts, self._sums(), strict=True):
            yield part.shard_groups, sums.sum() if sums.dim() else sums

    def _sums(self) -> list[Tensor]:
        """Under `max_tensor_norm` or on the plain path, a part has one for each gradient."""
        each, everything = self.request.max_tensor_norm is not None, self.tensors.everything
        for part in self.parts[len(self.found_sums) :]:
            if part.batch:
                sums = self._batch_with_gradients(part).square_sum(everything, each=each)
            else:
                sums = torch.stack([plain.square_sum(e.gradient) for e in self._entries(part)])
            self.found_sums.append(sums)
        return self.found_sums

    def run(self, scaling: Scaling) -> None:
        tensors, launched, limit = self.tensors, False, self.request.max_tensor_norm
        for i, part in enumerate(self.parts):
            if limit is not None:
                sums = summed_over_shards(self._sums()[i], part.shard_groups)
                scaling = scaling._replace(tensor_clip=(sums, float(limit)))
            if part.batch:
                self._batch_with_gradients(part).update(
                    self.request.settings, scaling, tensors.everything
                )
                launched = True
            else:
                self._run_plain(part, scaling)
        if launched:
            torch.autograd.graph.increment_version(tensors.written)
        if tensors.wrapped:
            torch.autograd.graph.increment_version(self.parameters)

    def _batch_with_gradients(self, part: _Part) -> Any:
        addresses = self.tensors.gradient_addresses
        if len(self.parts) > 1:
            addresses = [addresses[i] for i in part.indices]
        part.batch.point_at(addresses)  # type: ignore[union-attr]
        return part.batch

    def _entries(self, part: _Part) -> list[Entry]:
        schema = self.request.schema
        return [
            entry_of(schema, self.parameters[i], self.tensors.gradients[i], self.states[i])
            for i in part.indices
        ]

    def _run_plain(self, part: _Part, scaling: Scaling) -> None:
        request, entries = self.request, self._entries(part)
        first = entries[0]
        dtypes = {t.dtype for t in (*first.operands, first.gradient)}
        ordinary = first.gradient.is_cpu and dtypes in ({torch.float32}, {torch.float64})
        if ordinary and all(each is None for each in scaling) and (native := request.native()):
            native([part for entry in entries for part in plain.slices(entry)])
            return
        kahan = COMPENSATION in request.schema.keys(self.parameters[part.indices[0]])
        for i, entry in enumerate(entries):
            clip = scaling.tensor_clip and (scaling.tensor_clip[0][i], scaling.tensor_clip[1])
            plain.update(entry, request.settings, scaling._replace(tensor_clip=clip), kahan=kahan)
