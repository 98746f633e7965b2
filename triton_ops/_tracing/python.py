"""What a trace must know of the user's Python: its frames, and the outside values that it reads."""

from __future__ import annotations

import dis
import functools
import inspect
import linecache
import operator
from collections.abc import Callable, Iterator
from types import CellType, FrameType, FunctionType
from typing import Any

from triton_ops._runtime.bytecode import global_names, instructions
from triton_ops._tracing.numbers import FOLLOWING

Reader = Callable[[], Any]

_LIBRARIES = ("torch", "triton", "triton_ops", "numpy", "math", "threading", "concurrent")
_SETTINGS = (bool, int, float, str, type(None))


def is_library(module: object) -> bool:
    """The workloads in `triton_ops.perf` stand for a user's code."""
    return str(module).split(".")[0] in _LIBRARIES and ".perf." not in str(module)


def users_line(function: Any) -> str:
    """The innermost line of the user's that is running, or else the function's first."""
    frame: FrameType | None = inspect.currentframe()
    while frame and is_library(frame.f_globals.get("__name__")):
        frame = frame.f_back
    if frame:
        filename, line = frame.f_code.co_filename, frame.f_lineno
    elif code := getattr(function, "__code__", None):
        filename, line = code.co_filename, code.co_firstlineno
    else:
        return repr(function)
    text = linecache.getline(filename, line).strip()
    return f'File "{filename}", line {line}' + (f": {text}" if text else "")


def _is_users(value: Any) -> bool:
    return type(value) is FunctionType and not is_library(value.__globals__.get("__name__"))


def _users_function(value: Any) -> Any:
    """The function inside a `fused` one. Anything else passes through."""
    return getattr(value, "_fused_from", value) if type(value) is FunctionType else value


def following_numbers(function: Any, copies: dict[Any, Any] | None = None) -> Any:
    """A copy of the function, and of those it names, whose `math`, `min` and `max` are taped."""
    copies, function = {} if copies is None else copies, _users_function(function)
    if not _is_users(function) or function in copies:
        return copies.get(function, function) if _is_users(function) else function
    copies[function] = function

    def replaced(value: Any) -> Any:
        found = next((own for each, own in FOLLOWING.items() if each is value), None)
        return found or following_numbers(value, copies)

    code, builtins = function.__code__, {"min": min, "max": max}
    scope = builtins | function.__globals__
    read = set(global_names(code, "LOAD"))
    changes = {name: replaced(scope[name]) for name in read & scope.keys()}
    cells = [_replaced_cell(cell, replaced) for cell in function.__closure__ or ()]
    writes = global_names(code, "STORE")
    own_globals = function.__globals__ if writes else function.__globals__ | changes
    copy = FunctionType(code, own_globals, None, function.__defaults__, tuple(cells))
    copy.__kwdefaults__, copy.__dict__ = function.__kwdefaults__, function.__dict__
    copies[function] = copy
    return copy


def _replaced_cell(cell: CellType, replaced: Callable[[Any], Any]) -> CellType:
    try:
        value = cell.cell_contents
    except ValueError:  # The variable has no value yet.
        return cell
    return cell if (own := replaced(value)) is value else CellType(own)


class OutsideValues:
    """The settings that a function takes from globals and enclosing functions. A trace fixes them.

    That includes `config.rate`, `options["rate"]`, and the settings of the functions that it names.
    """

    def __init__(self, function: Any) -> None:
        self.readers = _readers(function)
        self.remember()

    def remember(self) -> None:
        """Call this after a trace too, since a function may change its own settings."""
        self._values = [read() for read in self.readers]

    def changed(self) -> bool:
        return [read() for read in self.readers] != self._values


def _readers(function: Any, seen: set[Any] | None = None) -> list[Reader]:
    seen, function = set() if seen is None else seen, _users_function(function)
    if not _is_users(function) or function in seen:
        return []
    seen.add(function)
    cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
    steps, readers = [*instructions(function.__code__)], list[Reader]()
    written = {each.argval for each in steps if each.opname in ("STORE_GLOBAL", "STORE_DEREF")}
    for i, step in enumerate(steps):
        path: list[Any]
        if step.opname == "LOAD_GLOBAL" and step.argval in function.__globals__:
            root, path = function.__globals__, [operator.itemgetter(step.argval)]
        elif step.opname == "LOAD_DEREF" and step.argval in cells:
            root, path = cells[step.argval], [operator.attrgetter("cell_contents")]
        else:
            continue
        if step.argval in written or is_library(getattr(_read(root, path), "__name__", None)):
            continue
        reader = functools.partial(_read, root, path + [*_lookups(steps[i + 1 : i + 9])])
        if _is_setting(value := reader()):
            readers.append(reader)
        readers += _readers(value, seen)
    return readers


def _lookups(steps: list[dis.Instruction]) -> Iterator[Any]:
    """The attribute and constant item look-ups with which these instructions begin."""
    while steps:
        if steps[0].opname in ("LOAD_ATTR", "LOAD_METHOD"):
            yield operator.attrgetter(steps[0].argval)
            steps = steps[1:]
        elif steps[0].opname in ("LOAD_CONST", "LOAD_SMALL_INT") and _is_subscript(*steps[1:2]):
            yield operator.itemgetter(steps[0].argval)
            steps = steps[2:]
        else:
            return


def _is_subscript(step: dis.Instruction | None = None) -> bool:
    return step is not None and (step.opname == "BINARY_SUBSCR" or step.argrepr == "[]")


def _read(value: Any, path: list[Any]) -> Any:
    try:
        for step in path:
            value = step(value)
    except (AttributeError, LookupError, TypeError, ValueError):
        return ...  # It lies on a branch that the function does not take.
    return value


def _is_setting(value: Any) -> bool:
    return all(map(_is_setting, value)) if type(value) is tuple else isinstance(value, _SETTINGS)
