"""Notices a backward pass that starts from a loss that a `GradScaler` has scaled.

A scaler first meets the optimizer in `scaler.step`, when an update inside the backward pass has
long been made. So `scale` itself is wrapped, for as long as anybody is watching.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from triton_ops._runtime.torch_compat import (
    after_backward,
    tree_leaves,
)

_watchers = 0
_originals: dict[Any, Any] = {}


class _Token:
    def __call__(self) -> None:
        _scaled_passes.discard(self)


# Only its backward pass holds a token, so one that raises leaves none behind.
_scaled_passes: weakref.WeakSet[_Token] = weakref.WeakSet()


def in_scaled_pass() -> bool:
    return bool(_scaled_passes)


def start() -> None:
    global _watchers
    _watchers += 1
    for scaler in _with_subclasses(torch.amp.GradScaler):
        if "scale" in vars(scaler) and scaler not in _originals:
            _originals[scaler] = scaler.scale
            scaler.scale = _marking(scaler.scale)


def stop() -> None:
    global _watchers
    _watchers -= 1
    while not _watchers and _originals:
        scaler, scale = _originals.popitem()
        scaler.scale = scale


def _with_subclasses(cls: Any) -> Iterator[Any]:
    yield cls
    for subclass in cls.__subclasses__():
        yield from _with_subclasses(subclass)


def _marking(scale: Any) -> Any:
    @functools.wraps(scale)
    def scale_and_mark(scaler: Any, outputs: Any) -> Any:
        scaled = scale(scaler, outputs)
        for loss in tree_leaves(scaled) if scaler.is_enabled() else ():
            if isinstance(loss, Tensor) and loss.requires_grad:
                loss.register_hook(_mark_pass)
        return scaled

    return scale_and_mark


def _mark_pass(_: Tensor) -> None:
    token = _Token()
    _scaled_passes.add(token)
    after_backward(token)
