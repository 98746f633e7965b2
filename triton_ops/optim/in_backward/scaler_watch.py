"""Notices a backward pass that starts from a loss that a `GradScaler` has scaled.

A scaler first meets the optimizer in `scaler.step`, after the backward pass has made its updates.
So `scale` itself is wrapped.
"""

from __future__ import annotations

import contextlib
import threading
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from triton_ops._runtime.torch_compat import after_backward, graph_task_id, tree_leaves
from triton_ops.optim.in_backward.wrapping import wrapped


class _ScaledPass:
    def __init__(self) -> None:
        self.task, self.thread = graph_task_id(), threading.get_ident()

    def __call__(self) -> None:
        _scaled_passes.discard(self)


# Only its backward pass holds each of these, so a pass that raises leaves none behind.
_scaled_passes: weakref.WeakSet[_ScaledPass] = weakref.WeakSet()


def in_scaled_pass() -> bool:
    """Also true in a reentrant checkpoint's pass, which has another id but the same thread."""
    return bool(_scaled_passes) and any(
        each.task == graph_task_id() or each.thread == threading.get_ident()
        for each in list(_scaled_passes)
    )


@contextlib.contextmanager
def watching() -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for scaler in _with_subclasses(torch.amp.GradScaler):
            if "scale" in vars(scaler):
                stack.enter_context(wrapped(scaler, "scale", _scale_and_mark))
        yield


def _with_subclasses(cls: Any) -> Iterator[Any]:
    yield cls
    for subclass in cls.__subclasses__():
        yield from _with_subclasses(subclass)


def _scale_and_mark(scale: Any, scaler: Any, outputs: Any) -> Any:
    scaled = scale(scaler, outputs)
    for loss in tree_leaves(scaled) if scaler.is_enabled() else ():
        if isinstance(loss, Tensor) and loss.requires_grad:
            loss.register_hook(_mark_pass)
    return scaled


def _mark_pass(_: Tensor) -> None:
    scaled_pass = _ScaledPass()
    _scaled_passes.add(scaled_pass)
    after_backward(scaled_pass)
