"""Wraps PyTorch functions that offer no hook, for as long as any handle needs them wrapped."""

from __future__ import annotations

import collections
import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

_users: collections.Counter[tuple[Any, str]] = collections.Counter()
_originals: dict[tuple[Any, str], Any] = {}


@contextlib.contextmanager
def wrapped(owner: Any, name: str, wrapper: Callable[..., Any]) -> Iterator[None]:
    """Calls of `owner.name(...)` in this block go to `wrapper(original, ...)`."""
    key = (owner, name)
    if not _users[key]:
        _originals[key], original = vars(owner)[name], getattr(owner, name)
        call = functools.wraps(original)(lambda *args, **kwargs: wrapper(original, *args, **kwargs))
        static = isinstance(_originals[key], staticmethod)
        setattr(owner, name, staticmethod(call) if static else call)
    _users[key] += 1
    try:
        yield
    finally:
        _users[key] -= 1
        if not _users[key]:
            setattr(owner, name, _originals.pop(key))


@contextlib.contextmanager
def listed(listeners: list[Any], listener: Any) -> Iterator[None]:
    """The list holds the listener during this block."""
    listeners.append(listener)
    try:
        yield
    finally:
        listeners.remove(listener)
