"""PyTorch's optimizer protocol, for any rule."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Iterable, Sequence
from operator import attrgetter
from typing import TYPE_CHECKING, Any, ClassVar, overload

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from triton_ops._runtime.backend import is_dtensor
from triton_ops._runtime.devices import capturing
from triton_ops._runtime.torch_compat import (
    calling_checkpoint_layout,
    never_traced,
    outside_compiled_graphs,
    set_grad_enabled,
)
from triton_ops.kernels.engines.multi_tensor.settings import Hyperparameter, Rule, Scaling, Settings
from triton_ops.kernels.engines.segments import RowGradients
from triton_ops.optim import sharding
from triton_ops.optim.compatibility import DECOUPLED, check_same_rule
from triton_ops.optim.norm import Tally
from triton_ops.optim.options import (
    DEFAULTS,
    OPTIONAL_KEYS,
    Checks,
    Conflict,
    Group,
    Options,
    check_parameter,
    spell_out_options,
)
from triton_ops.optim.planning import Job, Native, Planner, Request, any_sparse
from triton_ops.optim.sparse import sparse_job
from triton_ops.optim.state import Schema, Slot, State

if TYPE_CHECKING:
    from triton_ops.optim.in_backward.driver import Driver

# A group, some of its parameters, and a gradient for each; or one table and its `RowGradients`.
Work = tuple[Group, list[Tensor], list[Any]]

_gradient_of = attrgetter("grad")
_ALL_CHECKS, _CHECKS_WITHOUT_SYNC = Checks(allow_sync=True), Checks(allow_sync=False)


class FusedOptimizer(torch.optim.Optimizer):
    """A subclass gives its constructor, `_check`, `_slots` and `_rule`."""

    # float32 stops counting at 2^24, and is for the rules whose checkpoints PyTorch must read.
    _STEP_DTYPE: ClassVar[torch.dtype] = torch.float64
    _TAKES_COMPLEX: ClassVar[bool] = False
    _TAKES_8_BITS: ClassVar[bool] = False
    # The hyperparameters that every checkpoint of this rule has, PyTorch's included.
    _RULE_KEYS: ClassVar[tuple[str, ...]] = ()
    # Those that only another rule's checkpoint has; and those that a group lacks unless set.
    _FOREIGN_KEYS: ClassVar[tuple[str, ...]] = ()
    _OPTIONAL_KEYS: ClassVar[tuple[str, ...]] = OPTIONAL_KEYS

    #: The norm of the last step's gradients before clipping, if any group clips.
    grad_norm: Tensor | None = None
    _in_backward: Driver | None = None
    _partition: sharding.Partition | None = None

    def __init_subclass__(cls) -> None:
        spell_out_options(cls.__init__)

    def __init__(self, params: ParamsT, hyperparameters: Group, options: Options) -> None:
        if unknown := options.keys() - DEFAULTS.keys():
            raise TypeError(
                f"{type(self).__name__}() got an unexpected keyword argument {min(unknown)!r}"
            )
        given = {**hyperparameters, **DEFAULTS, **options}
        defaults = {k: v for k, v in given.items() if v is not None or k not in self._OPTIONAL_KEYS}
        self._check_group(defaults, _ALL_CHECKS)
        super().__init__(params, defaults)
        self._planner, self._lock = Planner(), threading.Lock()
        self._partition = sharding.enclosing_partition()

    def _check(self, group: Group, checks: Checks) -> None:
        """Check the rule's own hyperparameters."""
        raise NotImplementedError

    def _slots(self, group: Group) -> tuple[Slot, ...]:
        raise NotImplementedError

    def _rule(self, group: Group) -> tuple[Rule, tuple[Hyperparameter, ...]]:
        """The formulas, and the arguments of their coefficients after t."""
        raise NotImplementedError

    def _native(self, group: Group) -> Native | None:
        """PyTorch's own step for CPU tensors, where it gives the same results."""
        return None

    @property
    def _step_supports_amp_scaling(self) -> bool:
        """Tells `GradScaler` to leave the unscaling and the skipping to the step."""
        return bool(self.defaults["fused"])

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._planner, self._lock = Planner(), threading.Lock()

    def add_param_group(self, param_group: Group) -> None:
        super().add_param_group(param_group)
        try:
            self._check_group(param_group, _ALL_CHECKS)
            for parameter in param_group["params"]:
                self._check_parameter(param_group, parameter)
        except ValueError:
            self.param_groups.pop()
            raise

    def state_dict(self) -> dict[str, Any]:
        """As PyTorch's. State in 8 bits is decoded if it is sharded, or for a distributed save."""

        def convert(_: object, checkpoint: dict[str, Any]) -> None:
            state, layout = checkpoint["state"], calling_checkpoint_layout()
            for group, saved in zip(self.param_groups, checkpoint["param_groups"], strict=True):
                for index in state.keys() & saved["params"]:
                    state[index] = self._saved_state(group, state[index], layout)

        with self.register_state_dict_post_hook(convert, prepend=True):
            return super().state_dict()

    def _saved_state(self, group: Group, state: State, layout: str | None) -> State:
        """Blocks of codes belong to one shard, but floats can be split among any ranks."""
        if group["state_dtype"] is not torch.int8:
            return state
        sharded = any(map(is_dtensor, state.values()))
        if sharded and layout == "flat":
            raise Conflict(
                f"{type(self).__name__}: sharded state in 8 bits is saved under other keys than it "
                "has in memory; pass flatten_optimizer_state_dict=False"
            )
        return self._schema(group).decoded(state) if sharded or layout == "nested" else state

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """As PyTorch's, but state keeps its dtype, and a mismatched checkpoint is refused."""
        loaded: dict[Any, State] = {}

        def take_state(_: object, checkpoint: dict[str, Any]) -> dict[str, Any]:
            groups, state = self._read_checkpoint(checkpoint)
            loaded.update(state)
            return checkpoint | {"state": {}, "param_groups": groups}

        # These run inside the user's own hooks, so that theirs see the usual state.
        with (
            self.register_load_state_dict_pre_hook(take_state),
            self.register_load_state_dict_post_hook(lambda _: self.state.update(loaded), True),
        ):
            super().load_state_dict(state_dict)
        if self._in_backward is not None:
            self._in_backward.after_load()

    def zero_grad(self, set_to_none: bool = True) -> None:
        """As PyTorch's. Under `step_in_backward` it also ends a step that was left unfinished."""
        super().zero_grad(set_to_none)
        if self._in_backward is not None:
            self._in_backward.after_zero_grad(set_to_none)

    def _read_checkpoint(self, checkpoint: dict[str, Any]) -> tuple[list[Group], dict[Any, State]]:
        saved_groups, saved_state = checkpoint["param_groups"], dict(checkpoint["state"])
        if [len(g["params"]) for g in saved_groups] != [
            len(g["params"]) for g in self.param_groups
        ]:
            return saved_groups, {}  # PyTorch says what is wrong.
        groups, state = [], {}
        for own, saved in zip(self.param_groups, saved_groups, strict=True):
            group = self._loaded_group(own, saved)
            self._check_group(group, _ALL_CHECKS)
            groups.append(group)
            for parameter, index in zip(own["params"], saved["params"], strict=True):
                self._check_parameter(group, parameter)
                if index in saved_state:
                    state[parameter] = self._loaded_state(group, parameter, saved_state.pop(index))
            known = (*self.defaults, *self._OPTIONAL_KEYS)
            check_same_rule(type(self).__name__, saved, known, self._RULE_KEYS, self._FOREIGN_KEYS)
        return groups, saved_state | state

    def _loaded_group(self, own: Group, saved: Group) -> Group:
        # PyTorch's checkpoints lack our keywords, which then stay as they are.
        group = {key: own[key] for key in (*self.defaults, *OPTIONAL_KEYS) if key in own} | saved
        if DECOUPLED not in self.defaults:
            group.pop(DECOUPLED, None)
        # Whether state is in 8 bits is this run's choice, and the checkpoint is converted.
        if torch.int8 in (own["state_dtype"], group["state_dtype"]):
            group["state_dtype"] = own["state_dtype"]
        return group

    def _loaded_state(self, group: Group, parameter: Tensor, saved: State) -> State:
        return self._schema(group).loaded(type(self).__name__, parameter, saved)

    @overload
    def step(self, closure: None = None) -> None: ...
    @overload
    def step(self, closure: Callable[[], float]) -> float: ...
    def step(self, closure: Callable[[], float] | None = None) -> float | None:
        """Update every parameter that has a gradient. Returns what `closure` returns."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        # Pointer tables cannot be traced, and there is nothing left in a step to fuse.
        (_outside_the_graph if torch.compiler.is_compiling() else FusedOptimizer._step)(self)
        return loss

    @never_traced
    def _step(self) -> None:
        tally = None if self._in_backward is None else self._in_backward.before_step()
        self._update(self._work(), tally)
        if self._in_backward is not None:
            self._in_backward.after_step()

    def _work(self) -> list[Work]:
        """Every parameter that has a gradient."""
        work = []
        for group in self.param_groups:
            parameters = group["params"]
            gradients = list(map(_gradient_of, parameters))
            if type(None) in set(map(type, gradients)):
                parameters = [
                    p for p, g in zip(parameters, gradients, strict=True) if g is not None
                ]
                gradients = [g for g in gradients if g is not None]
            work.append((group, parameters, gradients))
        return work

    def _update(
        self,
        work: Iterable[Work],
        tally: Tally | None = None,
        *,
        last: bool = True,
        only_measure: bool = False,
    ) -> None:
        """Check everything, and only then write anything.

        A step in several parts shares one `tally`, and the `last` part finds the norm.
        """
        recording = torch.is_grad_enabled()
        # DDP calls `step_in_backward` from threads of its own.
        with self._lock:
            set_grad_enabled(bool(self.defaults["differentiable"]))
            try:
                new_state: dict[Tensor, State] = {}
                jobs = [job for each in work for job in self._jobs(*each, new_state)]
                scaling = self._scaling(jobs, tally, last)
                for parameter, state in new_state.items():
                    self.state[parameter].clear()
                    self.state[parameter].update(state)
                for job in () if only_measure else jobs:
                    job.run(scaling)
            finally:
                set_grad_enabled(recording)

    def _jobs(
        self,
        group: Group,
        parameters: list[Tensor],
        gradients: list[Any],
        new_state: dict[Tensor, State],
    ) -> list[Job]:
        self._check_group(group, _CHECKS_WITHOUT_SYNC)
        if not parameters:
            return []
        if not group["capturable"] and capturing(parameters[0].device):
            raise RuntimeError(
                f"{type(self).__name__}: capturing a step in a CUDA graph needs capturable=True"
            )
        request, jobs = self._request(group), []
        if isinstance(gradients[0], RowGradients):
            return [sparse_job(request, parameters[0], gradients[0], self.state, new_state)]
        if job := self._planner.cached_job(request, parameters, gradients, self.state):
            return [job]
        if any_sparse(gradients):
            pairs = list(zip(parameters, gradients, strict=True))
            jobs = [
                sparse_job(request, p, g, self.state, new_state) for p, g in pairs if g.is_sparse
            ]
            parameters = [p for p, g in pairs if not g.is_sparse]
            gradients = [g for g in gradients if not g.is_sparse]
        if parameters:
            dense = (request, parameters, gradients, self.state)
            cached = self._planner.cached_job(*dense) if jobs else None
            jobs.append(cached or self._planner.new_job(*dense, new_state))
        return jobs

    def _request(self, group: Group) -> Request:
        seed = (group["seed"] + 2**63) % 2**64 - 2**63
        stochastic = group["rounding"] == "stochastic"
        rule, hyperparameters = self._rule(group)
        settings = Settings(
            rule, hyperparameters, group["maximize"], stochastic, seed, group["max_grad_norm"]
        )
        check = functools.partial(self._check_parameter, group)
        return Request(
            type(self).__name__,
            settings,
            self._schema(group),
            group["differentiable"],
            group.get("max_tensor_norm"),
            check,
            functools.partial(self._native_step, group, hyperparameters),
        )

    def _native_step(
        self, group: Group, hyperparameters: Sequence[Hyperparameter]
    ) -> Native | None:
        numbers = not any(isinstance(each, Tensor) for each in hyperparameters)
        return (
            self._native(group)
            if numbers and hyperparameters[0] and not group["differentiable"]
            else None
        )

    def _schema(self, group: Group) -> Schema:
        # A rule that never reads the weights has no rounding error to carry.
        kahan = group["rounding"] == "kahan" and self._rule(group)[0].reads_weights
        return Schema(self._slots(group), group["state_dtype"], self._STEP_DTYPE, kahan)

    def _scaling(self, jobs: list[Job], tally: Tally | None, last: bool) -> Scaling:
        loss_scale, found_inf = getattr(self, "grad_scale", None), getattr(self, "found_inf", None)
        found_inf = found_inf if isinstance(found_inf, Tensor) else None
        if tally is None and self._clips():
            tally = Tally(tracked=True)
        if tally is None or not tally.tracked or tally.known is not None:
            return Scaling(loss_scale, found_inf, None if tally is None else tally.known)
        tally.square_sums += [each for job in jobs for each in job.square_sums()]
        if not last:
            return Scaling(loss_scale, found_inf)
        norm = sharding.total_of(tally.square_sums, self._partition).sqrt()
        if loss_scale is not None:
            norm = norm / loss_scale.to(norm.device).reshape(())
        first = next((p for group in self.param_groups for p in group["params"]), norm)
        self.grad_norm = norm.detach().to(torch.promote_types(first.dtype, torch.float32).to_real())
        tally.known = norm
        return Scaling(loss_scale, found_inf, norm)

    def _clips(self) -> bool:
        for group in self.param_groups:
            if group["max_grad_norm"] is not None or group.get("max_tensor_norm") is not None:
                return True
        return False

    def _check_group(self, group: Group, checks: Checks) -> None:
        checks.options(group)
        if group["state_dtype"] is torch.int8 and not self._TAKES_8_BITS:
            raise Conflict(
                f"{type(self).__name__} has no state in 8 bits, which AdamW, Adam, Adamax, SGD and "
                "Lion have; use state_dtype=torch.bfloat16"
            )
        self._check(group, checks)

    def _check_parameter(self, group: Group, parameter: Tensor) -> None:
        check_parameter(type(self).__name__, parameter, group, self._TAKES_COMPLEX)


_outside_the_graph = outside_compiled_graphs(FusedOptimizer._step)
