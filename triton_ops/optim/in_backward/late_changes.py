"""Notices changes between `backward()` and `step()`, which come too late for the updates."""

from __future__ import annotations

import contextlib
import math
import weakref
from collections.abc import Collection, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from triton_ops._runtime.torch_compat import CLIP_WITH_NORM, version_of
from triton_ops.optim.in_backward.wrapping import wrapped
from triton_ops.optim.options import Group

_placeholders: weakref.WeakSet[Placeholder] = weakref.WeakSet()


class Placeholder:
    """A gradient left on an updated parameter, where other code will edit or clear it.

    It is zeros that are made when the pass has ended, so it adds nothing to the peak. Under DDP,
    which writes every gradient back, it is the gradient itself.
    """

    def __init__(self, parameter: Tensor) -> None:
        if parameter.grad is None:
            parameter.grad = zero_gradient(parameter)
        self.parameter, self._gradient = parameter, parameter.grad
        self.mark(changed=False)
        _placeholders.add(self)

    def mark(self, *, changed: bool) -> None:
        self._version = None if changed else version_of(self._gradient)

    def replaced(self) -> bool:
        return self.parameter.grad is not self._gradient

    def changed(self) -> bool:
        return self.replaced() or version_of(self._gradient) != self._version


@contextlib.contextmanager
def watching_norm_clipping() -> Iterator[None]:
    """The version counter misjudges two cases of clipping by norm.

    It does not move when a DTensor is clipped. And it moves under Hugging Face's Trainer with
    clipping off, which still clips to infinity to log the norm.
    """
    with wrapped(*CLIP_WITH_NORM, _clip), wrapped(torch.nn.utils, "clip_grads_with_norm_", _clip):
        yield


def _clip(clip: Any, parameters: Any, max_norm: Any, *args: Any, **kwargs: Any) -> None:
    parameters = [parameters] if isinstance(parameters, Tensor) else list(parameters)
    clipped = set(parameters)
    intact = [p for p in list(_placeholders) if p.parameter in clipped and not p.changed()]
    clip(parameters, max_norm, *args, **kwargs)
    for placeholder in intact:
        placeholder.mark(changed=not (isinstance(max_norm, float) and max_norm == math.inf))


def zero_gradient(parameter: Tensor, *, sparse: bool = False) -> Tensor:
    zeros = torch.zeros_like(parameter, layout=torch.sparse_coo if sparse else torch.strided)
    return zeros.to(parameter.grad_dtype or parameter.dtype)


class Hyperparameters:
    """The groups' hyperparameters as they were at the step's first update."""

    def __init__(self, groups: Iterable[Group], names: Collection[str]) -> None:
        self._seen = [
            (group, name, _fingerprint(group.get(name))) for group in groups for name in names
        ]

    def changed(self) -> set[str]:
        return {name for group, name, seen in self._seen if _fingerprint(group.get(name)) != seen}


def _fingerprint(value: Any) -> Any:
    # Reading a GPU tensor's value would synchronise.
    if isinstance(value, Tensor):
        return id(value), version_of(value)
    return tuple(map(_fingerprint, value)) if isinstance(value, (tuple, list)) else value
