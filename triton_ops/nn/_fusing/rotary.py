"""Recognises the rotary embedding that an attention module calls as a global function.

Other models share that global, so the module runs its own `forward` with globals of its own.
"""

from __future__ import annotations

import ast
import functools
import inspect
import itertools
import re
import textwrap
from collections.abc import Callable, Sequence
from types import CellType, CodeType, FunctionType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from triton_ops._runtime.bytecode import global_names
from triton_ops._runtime.dtypes import autocast_dtype
from triton_ops.autograd.rotary import rotary, shape_problem
from triton_ops.nn._fusing import probing
from triton_ops.nn._fusing.kinds import is_ordinary, method_of
from triton_ops.nn._fusing.part import Finding, Forward, Part

# How families store the angles, as the way to our tables and the features that a column serves.
_TABLES: dict[str, tuple[Callable[[Tensor], Tensor], int]] = {
    "whole": (lambda t: t, 1),
    "first half for neighbours": (lambda t: t[..., : t.shape[-1] // 2].repeat_interleave(2, -1), 1),
    "one for both halves": (lambda t: torch.cat((t, t), -1), 2),
    "one for both neighbours": (lambda t: t.repeat_interleave(2, -1), 2),
}
_WIDTH = 8


class _Form(NamedTuple):
    """With `partial`, tables may be narrower than a head. With `keeps_dtype`, none promotes."""

    tables: str
    interleaved: bool
    partial: bool = False
    keeps_dtype: bool = False

    def turn(self, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
        to_table = _TABLES[self.tables][0]
        return rotary(q, k, to_table(cos), to_table(sin), interleaved=self.interleaved)

    def takes(self, q: Any, k: Any, cos: Any, sin: Any) -> bool:
        if not (is_ordinary(q) and is_ordinary(k) and is_ordinary(cos) and is_ordinary(sin)):
            return False
        if cos.dim() != 3 or shape_problem(q, k, cos, sin):
            return False
        turned = cos.shape[-1] * _TABLES[self.tables][1]
        if turned > q.shape[-1] or (turned < q.shape[-1] and not self.partial):
            return False
        # Under autocast, attention would round a promoted result to this dtype anyway.
        return q.dtype == cos.dtype or self.keeps_dtype or q.dtype == autocast_dtype(q.device)


class Rotary(Part):
    """`forward` is the module's own, rebound. It has a copy of the globals that it `reads`."""

    def __init__(self, chain: Sequence[Any], forms: dict[str, _Form]) -> None:
        self.scope = chain[-1].__globals__
        self.reads = [
            (name, self.scope.get(name)) for name in global_names(chain[-1].__code__, "LOAD")
        ]
        replaced = {n: functools.partial(_turned, self.scope[n], form) for n, form in forms.items()}
        self.source, self.forward = chain[0], _rebound(chain, replaced)
        self.pattern = "rotary" + ", interleaved" * any(each.interleaved for each in forms.values())

    def holds(self, module: Any) -> bool:
        if torch.compiler.is_compiling():
            return True
        return all(self.scope.get(name) is value for name, value in self.reads)

    def run(self, module: Any, original: Forward, args: Sequence[Any], kwargs: Any) -> Any:
        # Dynamo looks a global up in its module, and Inductor fuses the original well.
        if torch.compiler.is_compiling() or original is not self.source:
            return original(module, *args, **kwargs)
        return self.forward(module, *args, **kwargs)


def _turned(original: Any, form: _Form, *args: Any, **kwargs: Any) -> Any:
    if len(args) == 4 and not kwargs and form.takes(*args):
        return form.turn(*args)
    return original(*args, **kwargs)


def recognise_rotary(module: nn.Module) -> Finding:
    chain = _wrapping_chain(method_of(module, "forward"))
    if not chain:
        return None
    code, scope = chain[-1].__code__, chain[-1].__globals__
    # The name decides only which functions are safe to call on a probe.
    names = [
        name
        for name in global_names(code, "LOAD")
        if re.search("rotary|rope", name, re.I) and _is_function(scope.get(name))
    ]
    found = {name: _form_of(scope[name]) for name in names}
    forms = {name: form for name, form in found.items() if isinstance(form, _Form)}
    if not forms:
        return next((f"its {name} {problem}" for name, problem in found.items()), None)
    if any(name in forms for name in _called_with_options(code)):
        return f"it passes options to {next(iter(forms))}"
    if global_names(code, "STORE") or not all(map(_cells_with, chain, chain[1:])):
        return "its forward assigns to a global, or has a decorator that cannot be copied"
    return Rotary(chain, forms)


def _is_function(value: Any) -> bool:
    """transformers wraps some of its functions in modules with no state."""
    return inspect.isfunction(value) or (isinstance(value, nn.Module) and not value.state_dict())


@functools.lru_cache(maxsize=64)
def _form_of(function: Any) -> _Form | str:
    parameters = inspect.signature(getattr(function, "forward", function)).parameters.values()
    required = [each for each in parameters if each.default is each.empty]
    if len(required) != 4 and all(each.kind is each.POSITIONAL_OR_KEYWORD for each in required):
        return "does not take (q, k, cos, sin)"
    problem = "differs from every known form on a probe"
    with probing.probing() as random:

        def inputs(form: _Form, turned: int) -> list[Tensor]:
            tables = [random(2, 5, turned // _TABLES[form.tables][1]) for _ in range(2)]
            return [random(2, 3, 5, _WIDTH), random(2, 2, 5, _WIDTH), *tables]

        def matches(form: _Form, turned: int) -> bool:
            given = inputs(form, turned)
            wanted = probing.Probe().results(function, given)
            return probing.first_match({form: form.turn}, given, wanted) is not None

        for form in itertools.starmap(_Form, itertools.product(_TABLES, (False, True))):
            try:
                if not matches(form, _WIDTH):
                    continue
            except probing.Mismatch as mismatch:
                problem = str(mismatch) if form.tables == "whole" else problem
                continue
            q, k, cos, sin = inputs(form, _WIDTH)
            turned = function(q.bfloat16(), k.bfloat16(), cos, sin)
            form = form._replace(keeps_dtype=turned[0].dtype == torch.bfloat16)
            try:
                return form._replace(partial=matches(form, _WIDTH // 2))
            except probing.Mismatch:
                return form
    return problem


def _called_with_options(code: CodeType) -> set[str]:
    """The functions that are never called with just four arguments, as far as the source shows."""
    try:
        nodes = ast.walk(ast.parse(textwrap.dedent(inspect.getsource(code))))
    except (OSError, SyntaxError):
        return set()
    calls = [n for n in nodes if isinstance(n, ast.Call)]
    plain = {ast.unparse(n.func) for n in calls if len(n.args) == 4 and not n.keywords}
    return {ast.unparse(n.func) for n in calls} - plain


def _wrapping_chain(function: Any) -> list[Any]:
    """A decorated function, and each one that it wraps. Empty unless all are Python functions."""
    chain = [function]
    while hasattr(chain[-1], "__wrapped__"):
        chain.append(chain[-1].__wrapped__)
    return chain if all(map(inspect.isfunction, chain)) else []


def _cells_with(wrapper: Any, inner: Any) -> list[CellType]:
    return [cell for cell in wrapper.__closure__ or () if cell == CellType(inner)]


def _rebound(chain: Sequence[Any], replaced: dict[str, Any]) -> Any:
    """A copy of the first function, in which the last one sees the `replaced` globals."""
    function, scope, closure = chain[0], chain[0].__globals__, chain[0].__closure__
    if len(chain) == 1:
        # With `__name__`, Dynamo would take these for the module's own globals.
        scope = {name: value for name, value in scope.items() if name != "__name__"} | replaced
    else:
        inner, cells = CellType(_rebound(chain[1:], replaced)), _cells_with(function, chain[1])
        closure = tuple(inner if any(cell is c for c in cells) else cell for cell in closure)
    twin = FunctionType(function.__code__.replace(), scope, None, function.__defaults__, closure)
    twin.__kwdefaults__ = function.__kwdefaults__
    return functools.update_wrapper(twin, function)
