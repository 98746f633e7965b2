"""The optimizers that PyTorch has too: `Adamax` and `AdamW`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Literal

import torch
from torch import Tensor
from torch.optim.adamax import adamax
from torch.optim.adamw import adamw
from torch.optim.optimizer import ParamsT

from triton_ops._runtime.torch_compat import called_for_nested_checkpoint
from triton_ops.formulas import updates
from triton_ops.kernels.engines.multi_tensor.batch import Entry
from triton_ops.kernels.engines.multi_tensor.settings import Hyperparameter, Rule
from triton_ops.optim.base import FusedOptimizer
from triton_ops.optim.compatibility import DECOUPLED, drop_our_keys
from triton_ops.optim.options import Checks, Group, Options
from triton_ops.optim.state import Slot, only_zero_gradients

if TYPE_CHECKING:
    from typing_extensions import Unpack

_ADAMAX = Rule(updates.adamax, updates.adamax_coefficients)
_ADAMW = Rule(updates.adamw, updates.adamw_coefficients)
_ADAMAX_SLOTS = Slot("exp_avg"), Slot("exp_inf")
_ADAMW_SLOTS = Slot("exp_avg"), Slot("exp_avg_sq"), Slot("max_exp_avg_sq")


class _AdamFamily(FusedOptimizer):
    _STEP_DTYPE = torch.float32
    _TAKES_COMPLEX = True
    _RULE_KEYS: ClassVar[tuple[str, ...]] = ("betas", "eps", "weight_decay")
    # What PyTorch's optimizer of the same name has in each group, and ours has no use for.
    _PYTORCH_KEYS: ClassVar[Group] = {}
    # Those of our keywords that PyTorch's has too.
    _SHARED_KEYS: ClassVar[tuple[str, ...]] = ()

    def state_dict(self) -> dict[str, Any]:
        """As PyTorch's, with group keys that let distributed checkpoints move to and from it.

        `torch.distributed.checkpoint.load` requires every key of the `state_dict` that it fills.
        So one that is about to be filled holds only the keys that every checkpoint has.
        """
        checkpoint = super().state_dict()
        to_be_filled = bool(self.state) and all(
            only_zero_gradients(each, "exp_avg") for each in self.state.values()
        )
        for group in checkpoint["param_groups"]:
            if called_for_nested_checkpoint():
                drop_our_keys(group, only_defaults=not to_be_filled, keep=self._SHARED_KEYS)
            if not to_be_filled:
                group.update(self._PYTORCH_KEYS)
        return checkpoint

    def _check(self, group: Group, checks: Checks) -> None:
        checks.not_negative("epsilon value", group["eps"])
        checks.betas(group["betas"])
        checks.not_negative("weight_decay value", group["weight_decay"])


def _functional(
    function: Any, states: int, group: Group, **extras: Any
) -> Callable[[Sequence[Entry]], None]:
    """One of `torch.optim`'s functions, which takes a list for each of `states` kinds of state."""

    def run(entries: Sequence[Entry]) -> None:
        weights, *state = map(list, zip(*(entry.operands for entry in entries), strict=True))
        gradients, steps = [entry.gradient for entry in entries], [entry.step for entry in entries]
        named = {key: group[key] for key in ("lr", "eps", "weight_decay", "maximize")} | extras
        unused: list[list[Tensor]] = [[]] * (states - len(state))
        beta1, beta2 = group["betas"]
        function(weights, gradients, *state, *unused, steps, beta1=beta1, beta2=beta2, **named)

    return run


class Adamax(_AdamFamily):
    """`torch.optim.Adamax` in one launch. `eps_mode="tensorflow"` adds ε outside the maximum.

    m ← β₁m + (1 − β₁)g,  u ← max(β₂u, |g| + ε),  w ← w − lr·m / ((1 − β₁ᵗ)·u)
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 2e-3,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        foreach: bool | None = None,
        *,
        eps_mode: Literal["torch", "tensorflow"] = "torch",
        **options: Unpack[Options],
    ) -> None:
        own = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        super().__init__(params, own | {"foreach": foreach, "eps_mode": eps_mode}, options)

    def _check(self, group: Group, checks: Checks) -> None:
        super()._check(group, checks)
        checks.one_of("eps_mode", group["eps_mode"], ("torch", "tensorflow"))

    def _slots(self, group: Group) -> tuple[Slot, ...]:
        return _ADAMAX_SLOTS

    def _rule(self, group: Group) -> tuple[Rule, tuple[Hyperparameter, ...]]:
        eps = (group["eps"], 0.0) if group["eps_mode"] == "torch" else (0.0, group["eps"])
        return _ADAMAX, (group["lr"], *group["betas"], *eps, group["weight_decay"])

    def _native(self, group: Group) -> Callable[[Sequence[Entry]], None] | None:
        same = group["eps_mode"] == "torch" and group["eps"] > 0
        return _functional(adamax, 2, group) if same else None


class AdamW(_AdamFamily):
    """`torch.optim.AdamW` in one launch.

    m ← β₁m + (1 − β₁)g,  v ← β₂v + (1 − β₂)g²,  w ← (1 − lr·λ)w − lr·m̂ / (√v̂ + ε)
    """

    _RULE_KEYS = (*_AdamFamily._RULE_KEYS, "amsgrad")
    _PYTORCH_KEYS: ClassVar[Group] = {DECOUPLED: True}
    _SHARED_KEYS = ("fused",)

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        foreach: bool | None = None,
        **options: Unpack[Options],
    ) -> None:
        own = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        super().__init__(params, own | {"amsgrad": amsgrad, "foreach": foreach}, options)

    def _slots(self, group: Group) -> tuple[Slot, ...]:
        return _ADAMW_SLOTS[: 3 if group["amsgrad"] else 2]

    def _rule(self, group: Group) -> tuple[Rule, tuple[Hyperparameter, ...]]:
        return _ADAMW, (group["lr"], *group["betas"], group["eps"], group["weight_decay"])

    def _native(self, group: Group) -> Callable[[Sequence[Entry]], None] | None:
        return _functional(adamw, 3, group, amsgrad=group["amsgrad"]) if group["eps"] > 0 else None
