"""Watches the values that a function reads from outside its arguments, since a trace fixes them.

The bytecode shows look-ups such as `self.config.rate` and `options["rate"]`, and only their results
are watched. Where such a result is an object, the function may do anything with it, so all that it
holds is watched too.
"""

from __future__ import annotations

import argparse
import contextlib
import dis
import enum
import functools
import inspect
import operator
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from types import BuiltinMethodType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor, nn

from triton_ops._runtime.bytecode import instructions
from triton_ops._runtime.checks import warn
from triton_ops._tracing.python import is_library, is_users
from triton_ops._tracing.tracer import UnsupportedFormulaError

# Every call reads each of them again.
MAX_VALUES = 1000
_NEW_NUMBERS_BEFORE_A_WARNING = 4
_SETTINGS = frozenset({bool, int, float, str, type(None)})
# The library classes whose instances hold a user's values.
_HOLDERS = (nn.Module, SimpleNamespace, argparse.Namespace)
# The methods that may run though no code names them.
_IMPLICIT = ("__call__", "forward", "setup_context", "backward")


class _Place(NamedTuple):
    """A value, as the look-ups that lead to it from `root`. `name` is for messages."""

    name: str
    root: Any
    steps: tuple[tuple[Callable[[Any, Any], Any], Any], ...] = ()

    def attribute(self, name: str) -> _Place:
        return _Place(f"{self.name}.{name}", self.root, (*self.steps, (getattr, name)))

    def item(self, key: Any) -> _Place:
        return _Place(f"{self.name}[{key!r}]", self.root, (*self.steps, (operator.getitem, key)))

    def owner(self) -> _Place:
        """The object of a bound method."""
        return self.attribute("__self__")._replace(name=self.name.rpartition(".")[0] or "self")

    def read(self) -> Any:
        value = self.root
        try:
            for access, key in self.steps:
                value = access(value, key)
        except (AttributeError, LookupError, TypeError, ValueError):
            return ...  # It lies on a branch that the function does not take.
        return value


class OutsideValues:
    """Those of a function's traces. `subject` opens each message."""

    def __init__(self, subject: str, new_numbers: int = 0) -> None:
        self._subject, self._new_numbers = subject, new_numbers
        self._watched: dict[Any, tuple[_Place, Any]] = {}

    @contextlib.contextmanager
    def watching(self, function: Any, *arguments: Any) -> Iterator[None]:
        """Around a trace. What the trace itself changes is a log or a counter, and is left out."""
        search = _Search(self._subject)
        for each in filter(callable, (function, *arguments)):
            place = _Place(getattr(each, "__name__", "self"), each)
            (search.watch if _is_holder(each) else search.contents)(place)
        yield
        kept = {key: own for key, own in search.found.items() if _summary(own[0].read()) == own[1]}
        self._watched = kept | self._watched

    def has_settings(self) -> bool:
        """Whether anything is watched but functions and classes."""
        return not all(callable(place.read()) for place, _ in self._watched.values())

    def renewed(self) -> OutsideValues | None:
        """`None` while the traces hold, and otherwise the watcher for new ones."""
        for place, summary in self._watched.values():
            if _summary(value := place.read()) == summary:
                continue
            is_number = isinstance(value, (int, float)) and not isinstance(value, bool)
            if is_number and self._new_numbers == _NEW_NUMBERS_BEFORE_A_WARNING:
                warn(
                    f"{self._subject}: `{place.name}` keeps changing, and each value is traced and "
                    "compiled; pass each number that it needs as a float argument"
                )
            return OutsideValues(self._subject, self._new_numbers + is_number)
        return None


class _Search:
    """`found` has each place with its summary."""

    def __init__(self, subject: str) -> None:
        self.found: dict[Any, tuple[_Place, Any]] = {}
        self._subject = subject
        self._seen: dict[Any, Any] = {}

    def watch(self, place: _Place) -> None:
        self.found[id(place.root), place.steps] = place, _summary(place.read())
        if len(self.found) > MAX_VALUES:
            raise UnsupportedFormulaError(
                f"{self._subject}: it can reach over {MAX_VALUES:,} outside values, such as "
                f"`{place.name}`, and any may change. Pass the ones that it needs as arguments."
            )
        self.contents(place)

    def contents(self, place: _Place) -> None:
        value = place.read()
        is_method = isinstance(value, MethodType) and is_users(_unwrapped(value.__func__))
        key = (value.__func__, id(value.__self__)) if is_method else id(value)
        if key in self._seen:
            return
        self._seen[key] = value  # Its `id` stays its own for as long as it lives.
        if is_method:
            self._code(_unwrapped(value.__func__), place.owner())
        elif is_users(function := _unwrapped(value)):
            self._code(function, None)
        else:
            for part in _parts(place, value):
                self.watch(part)

    def _code(self, function: FunctionType, owner: _Place | None) -> None:
        """`owner` is a method's `self`."""
        code, scope = function.__code__, function.__globals__
        variables = {
            name: _Place(name, cell, ((getattr, "cell_contents"),))
            for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True)
        }
        if owner is not None and code.co_argcount:
            variables[code.co_varnames[0]] = owner
            if "super" in code.co_names:
                self.watch(owner)
        for name, parameter in inspect.signature(function, follow_wrapped=False).parameters.items():
            self.contents(_Place(name, parameter.default))

        steps = [each for each in instructions(code) if each.opname != "EXTENDED_ARG"]
        for i, step in enumerate(steps):
            if step.opname == "LOAD_GLOBAL" and step.argval in scope:
                start = _Place(step.argval, scope, ((operator.getitem, step.argval),))
                if not _is_library_module(start.read()):
                    self.watch(_looked_up(start, steps[i + 1 :]))
            elif step.opname == "LOAD_DEREF" or "LOAD_FAST" in step.opname:
                # From Python 3.13, one instruction may load two variables.
                *first, last = step.argval if isinstance(step.argval, tuple) else (step.argval,)
                for name in variables.keys() & first:
                    self.watch(variables[name])
                if last in variables and not _is_library_module(variables[last].read()):
                    self.watch(_looked_up(variables[last], steps[i + 1 :]))


def _unwrapped(value: Any) -> Any:
    """The user's function under a library's decorators, such as `fused` or `torch.no_grad()`."""
    return inspect.unwrap(value, stop=is_users) if isinstance(value, FunctionType) else value


def _looked_up(place: _Place, steps: Sequence[dis.Instruction]) -> _Place:
    """Follow the attribute and constant item look-ups with which these instructions begin."""
    first, second = steps[0], steps[:2][-1]
    if first.opname in ("LOAD_ATTR", "LOAD_METHOD"):
        return _looked_up(place.attribute(first.argval), steps[1:])
    is_subscript = second.opname == "BINARY_SUBSCR" or second.argrepr == "[]"
    is_key = first.opname in ("LOAD_CONST", "LOAD_SMALL_INT") and type(first.argval) in _SETTINGS
    if is_key and is_subscript:
        return _looked_up(place.item(first.argval), steps[2:])
    return place


def _is_library_module(value: Any) -> bool:
    return isinstance(value, ModuleType) and is_library(value.__name__)


def _is_holder(value: Any) -> bool:
    """Whether an object's attributes are the user's."""
    if isinstance(value, ModuleType):
        return not _is_library_module(value)
    cls = value if isinstance(value, type) else type(value)
    is_users_class = not (is_library(cls.__module__) or issubclass(cls, (enum.Enum, Tensor)))
    return is_users_class or isinstance(value, _HOLDERS)


def _attributes(value: Any) -> list[str]:
    """Those that hold data, in an object or in the user's classes behind it."""
    classes = [each for each in getattr(value, "__mro__", type(value).__mro__) if _is_holder(each)]
    members = {name: each for cls in reversed(classes) for name, each in vars(cls).items()}
    names = [
        name
        for name, each in members.items()
        if not hasattr(type(each), "__get__") or inspect.ismemberdescriptor(each)
    ]
    own = () if isinstance(value, type) else getattr(value, "__dict__", ())
    return [name for name in dict.fromkeys((*names, *own)) if not name.startswith("__")]


def _parts(place: _Place, value: Any) -> list[_Place]:
    if isinstance(value, (MethodType, BuiltinMethodType)):
        # A library's method, such as `options.get`, may read anything that its object holds.
        is_data = isinstance(value.__self__, (Mapping, list, set, np.ndarray))
        return [place.owner()] if is_data or _is_holder(value.__self__) else []
    if isinstance(value, functools.partial):
        return [place.attribute(name) for name in ("func", "args", "keywords")]
    if isinstance(value, Mapping):
        return [place.item(key) for key in value]
    if isinstance(value, (list, tuple)):
        return (
            [] if _SETTINGS.issuperset(map(type, value)) else [*map(place.item, range(len(value)))]
        )
    if not _is_holder(value):
        return []
    cls = value if isinstance(value, type) else type(value)
    methods = [name for name in _IMPLICIT if is_users(_unwrapped(getattr(cls, name, None)))]
    return [*map(place.attribute, (*_attributes(value), *methods))]


def _summary(value: Any) -> Any:
    """All that a trace may have taken from a value, apart from its `_parts`."""
    kind = type(value)
    if kind in _SETTINGS or kind is FunctionType:
        return kind, value
    if isinstance(value, Tensor):
        return value.dtype  # A trace refuses to read anything else of it.
    if isinstance(value, np.ndarray):
        return value.dtype, value.shape, value.tobytes()
    if isinstance(value, (list, tuple)):
        return kind, [(type(each), each) if type(each) in _SETTINGS else None for each in value]
    if isinstance(value, (Mapping, set)):
        return kind, [*value]
    if _is_holder(value) and not isinstance(value, type):
        return id(value), len(getattr(value, "__dict__", ()))
    return kind, value if isinstance(value, Hashable) else id(value)
