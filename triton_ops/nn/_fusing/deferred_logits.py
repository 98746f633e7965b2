"""Stands in for a head's logits while the model's own `forward` scales, reshapes and scores them.

Casts, reshapes of the rows, a scale and a softcap are only noted, and `F.cross_entropy` then runs
as `linear_cross_entropy`. Any other use computes the real logits, by the steps noted so far. So the
result is right whatever the model does.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from triton_ops._runtime.dtypes import FLOATS, autocast_dtype, cast
from triton_ops._runtime.recording import mapped
from triton_ops._runtime.torch_compat import forward_ad_enabled
from triton_ops.autograd.output_head import linear_cross_entropy


class HeadCall:
    """One call of the head, and the steps that follow from it. Each step names an earlier one."""

    def __init__(
        self, hidden: Tensor, weight: Tensor, bias: Any, scratch_bytes: int | None
    ) -> None:
        self.hidden, self.weight, self.bias, self.scratch_bytes = (
            hidden,
            weight,
            bias,
            scratch_bytes,
        )
        self.autocast = autocast_dtype(hidden.device)
        self.steps: list[tuple[int, Callable[..., Tensor], tuple[Any, ...]]] = []
        self.values: list[Tensor] = []
        # The use that needed the real logits, if one has.
        self.computed_for: str | None = None
        self.scored = self.finished = False

    def logits(self) -> DeferredLogits:
        widest = self.hidden.dtype == torch.float64 or self.autocast is None
        return DeferredLogits(self, 0, self.hidden, self.hidden.dtype if widest else self.autocast)

    def is_deferred(self) -> bool:
        """Whether a step taken now would mean the same when it is taken later."""
        same_modes = torch.is_grad_enabled() and autocast_dtype(self.hidden.device) == self.autocast
        return same_modes and self.computed_for is None and not self.finished

    def value(self, step: int, use: str) -> Tensor:
        """All steps are computed at once, since the caller may then change one in place."""
        if self.computed_for is None:
            # Forward-mode AD is off inside an autograd Function, which would lose the gradient.
            if self.finished or not (torch.compiler.is_compiling() or forward_ad_enabled()):
                raise RuntimeError(
                    "fuse(loss=True): the logits of this call were not computed, so they cannot be "
                    "used after it, or in a custom autograd Function; fuse with loss=False"
                )
            kind, dtype = self.hidden.device.type, self.autocast
            with torch.enable_grad(), torch.autocast(kind, dtype, enabled=dtype is not None):
                self.values.append(F.linear(self.hidden, self.weight, self.bias))
                for earlier, function, args in self.steps:
                    self.values.append(function(self.values[earlier], *args))
            self.computed_for = use
        return self.values[step]


class DeferredLogits:
    """scale·(hidden·Wᵀ + b); or if `cap` is not `None`, cap·tanh of that."""

    def __init__(
        self,
        call: HeadCall,
        step: int,
        hidden: Tensor,
        dtype: Any,
        scale: float = 1.0,
        cap: float | None = None,
    ) -> None:
        self.call, self.step, self.hidden, self.dtype = call, step, hidden, dtype
        self.scale, self.cap, self.device = scale, cap, hidden.device
        self.shape, self.ndim = torch.Size((*hidden.shape[:-1], call.weight.shape[0])), hidden.dim()

    def value(self, use: str) -> Tensor:
        return self.call.value(self.step, use)

    def _then(self, use: str, function: Any, args: Any, changes: dict[str, Any] | None) -> Any:
        """The result of a step that makes these `changes`, or with `None` cannot be deferred."""
        if changes is None or not self.call.is_deferred():
            return function(self.value(use), *_computed(args, use))
        self.call.steps.append((self.step, function, args))
        fields = {"hidden": self.hidden, "dtype": self.dtype, "scale": self.scale, "cap": self.cap}
        return DeferredLogits(self.call, len(self.call.steps), **{**fields, **changes})

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def dim(self) -> int:
        return self.ndim

    def contiguous(self) -> Any:
        return self._then("contiguous", Tensor.contiguous, (), {})

    def to(self, *args: Any, **kwargs: Any) -> Any:
        if kwargs or len(args) != 1:
            return self.value("to").to(*args, **kwargs)
        changes: dict[str, Any] | None = None
        if isinstance(args[0], torch.device) and args[0] == self.device:
            changes = {}
        elif isinstance(args[0], torch.dtype) and args[0] in FLOATS:
            widens = torch.promote_types(self.dtype, args[0]) == args[0]
            changes = {"dtype": args[0]} if widens or args[0] == torch.float32 else None
        return self._then("to", Tensor.to, args, changes)

    def float(self) -> Any:
        return self.to(torch.float32)

    def _rows_as(self, use: str, function: Any, sizes: Any) -> Any:
        shape = sizes[0] if len(sizes) == 1 and isinstance(sizes[0], (tuple, list)) else sizes
        rows = math.prod(self.shape[:-1])
        changes = None
        if len(shape) > 1 and (shape[-1] == self.shape[-1] or math.prod(shape[:-1]) == rows):
            changes = {"hidden": self.hidden.reshape(*shape[:-1], self.hidden.shape[-1])}
        return self._then(use, function, sizes, changes)

    def view(self, *sizes: Any) -> Any:
        return self._rows_as("view", Tensor.view, sizes)

    def reshape(self, *sizes: Any) -> Any:
        return self._rows_as("reshape", Tensor.reshape, sizes)

    def flatten(self, start_dim: int = 0, end_dim: int = -1) -> Any:
        of_rows = end_dim % self.ndim != self.ndim - 1
        changes = {"hidden": self.hidden.flatten(start_dim, end_dim)} if of_rows else None
        return self._then("flatten", Tensor.flatten, (start_dim, end_dim), changes)

    def __getitem__(self, index: Any) -> Any:
        parts = index if type(index) is tuple else (index,)
        slices = all(type(each) is slice or each is ... for each in parts)
        reaches_classes = len(parts) >= self.ndim or any(each is ... for each in parts)
        of_rows = slices and (not reaches_classes or parts[-1] == slice(None))
        changes = {"hidden": self.hidden[index]} if of_rows else None
        return self._then("indexing", operator.getitem, (index,), changes)

    def _scaled(self, factor: Any) -> dict[str, Any]:
        return {"scale": self.scale * factor} if self.cap is None else {"cap": self.cap * factor}

    def __mul__(self, other: Any) -> Any:
        changes = self._scaled(other) if _is_positive_number(other) else None
        return self._then("a product", operator.mul, (other,), changes)

    __rmul__ = __mul__

    def __truediv__(self, other: Any) -> Any:
        changes = self._scaled(1 / other) if _is_positive_number(other) else None
        return self._then("a division", operator.truediv, (other,), changes)

    def tanh(self) -> Any:
        return self._then("tanh", torch.tanh, (), {"cap": 1.0} if self.cap is None else None)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.value(name), name)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is torch.tanh and not kwargs:
            return args[0].tanh()
        if func is F.cross_entropy and (loss := _fused_loss(*args, **kwargs)) is not None:
            return loss
        use = getattr(func, "__name__", "a function")
        return func(*_computed(args, use), **{k: _computed(v, use) for k, v in kwargs.items()})


def _is_positive_number(value: Any) -> bool:
    return isinstance(value, (int, float)) and 0 < value < math.inf


def _computed(values: Any, use: str) -> Any:
    return mapped(lambda t: t.value(use) if type(t) is DeferredLogits else t, values)


def _fused_loss(
    input: Any,
    target: Any,
    weight: Any = None,
    size_average: Any = None,
    ignore_index: int = -100,
    reduce: Any = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor | None:
    """Takes the arguments of `F.cross_entropy`."""
    if type(input) is not DeferredLogits or input.ndim != 2 or not input.call.is_deferred():
        return None
    if not isinstance(target, Tensor) or target.dtype != torch.int64:
        return None
    if size_average is not None or reduce is not None or target.shape != input.shape[:1]:
        return None
    call = input.call
    call.scored = True
    loss = linear_cross_entropy(
        input.hidden,
        call.weight,
        target,
        linear_bias=call.bias,
        weight=weight,
        reduction=reduction,
        ignore_index=ignore_index,
        label_smoothing=label_smoothing,
        logit_scale=input.scale * (input.cap or 1.0),
        softcap=input.cap,
        scratch_bytes=call.scratch_bytes,
    )
    return cast(loss, input.dtype) if call.autocast is None else loss


def _on_real_logits(name: str) -> Any:
    def method(self: DeferredLogits, *args: Any) -> Any:
        return getattr(self.value(name.strip("_")), name)(*_computed(args, name.strip("_")))

    return method


# Python looks an operator up on the class, where `__getattr__` is not asked.
_OPERATORS = """abs add bool eq floordiv ge gt iadd imul isub iter itruediv le len lt matmul mod ne
    neg pos pow radd rmatmul rpow rsub rtruediv setitem sub"""
for _name in _OPERATORS.split():
    setattr(DeferredLogits, f"__{_name}__", _on_real_logits(f"__{_name}__"))
