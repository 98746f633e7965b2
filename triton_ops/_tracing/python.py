"""What a trace must know of the user's Python: which code is theirs, and its calls of `math`."""

from __future__ import annotations

import inspect
import linecache
import sys
from collections.abc import Callable
from types import CellType, FrameType, FunctionType
from typing import Any

from triton_ops._runtime.bytecode import global_names
from triton_ops._tracing.numbers import FOLLOWING

_LIBRARIES = frozenset({"torch", "triton", "triton_ops", "numpy", *sys.stdlib_module_names})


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


def is_users(value: Any) -> bool:
    return type(value) is FunctionType and not is_library(value.__globals__.get("__name__"))


def _users_function(value: Any) -> Any:
    """The function inside a `fused` one. Anything else passes through."""
    return getattr(value, "_fused_from", value) if type(value) is FunctionType else value


def following_numbers(function: Any, copies: dict[Any, Any] | None = None) -> Any:
    """A copy of the function, and of those it names, whose `math`, `min` and `max` are taped."""
    copies, function = {} if copies is None else copies, _users_function(function)
    if not is_users(function) or function in copies:
        return copies.get(function, function) if is_users(function) else function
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
