"""Traces a user's function into programs, and finds the one that serves a call."""

from __future__ import annotations

import inspect
import itertools
import threading
from collections.abc import Callable, Sequence
from types import BuiltinFunctionType, FunctionType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from triton_ops._runtime import torch_compat as compat
from triton_ops._runtime.dtypes import autocast_dtype, compute_dtype
from triton_ops._runtime.layout import Ints
from triton_ops._runtime.recording import Constant, mapped, untraced
from triton_ops._tracing.calls import watched
from triton_ops._tracing.graph import Node
from triton_ops._tracing.numbers import Number
from triton_ops._tracing.outside import OutsideValues
from triton_ops._tracing.program import INCOMING, NUMBER, TENSOR, Program
from triton_ops._tracing.python import following_numbers
from triton_ops._tracing.tracer import Tracer, UnsupportedFormulaError, Value

_STATIC = (bool, int, str, type(None), torch.dtype, torch.device, FunctionType, BuiltinFunctionType)
# The programs that one function keeps. An int that changes at every call makes a new one each time.
_PROGRAMS_KEPT = 256


class Operand(NamedTuple):
    """What a trace may know of a tensor. A 0-d one promotes differently."""

    dtype: torch.dtype
    has_axes: bool


class Call(NamedTuple):
    """A call's arguments, by kind. `template` has them all by name, with `Operand` or `float` for
    those that vary."""

    template: tuple[Any, ...]
    operands: tuple[Operand, ...]
    shapes: tuple[Ints, ...]
    floats: tuple[float, ...]
    wanted: tuple[bool, ...]
    device: torch.device


class Formula(Constant):
    """A function with its programs. They hold until an outside value that it reads changes."""

    def __init__(self, function: Callable[..., Any], outside: OutsideValues | None = None) -> None:
        self.function, self.name = function, getattr(function, "__name__", "a formula")
        self.outside = outside or OutsideValues(f"fused {self.name}")
        self._programs: list[tuple[Any, Program]] = []
        self._lock = threading.Lock()

    def split(self, names: Sequence[str], values: Sequence[Any], wanted: Sequence[bool]) -> Call:
        """`names` are those of the last `values`, which were passed by keyword."""
        tensors = [each for each in values if isinstance(each, Tensor)]
        floats: list[float] = []

        def marked(value: Any) -> Any:
            if isinstance(value, float):
                floats.append(value)
                return float
            if not isinstance(value, (*_STATIC, _TensorAt, torch.Size)):
                kind = (
                    "a tensor inside a list or a tuple"
                    if isinstance(value, Tensor)
                    else f"a {type(value).__name__}"
                )
                raise TypeError(
                    f"fused {self.name}: got {kind}, but takes only tensors, numbers, strings, "
                    "dtypes, functions and None; pass each value that it needs as an argument"
                )
            return value

        places = itertools.count()
        given = [_TensorAt(next(places)) if isinstance(t, Tensor) else t for t in values]
        args, kwargs = (
            given[: len(given) - len(names)],
            dict(zip(names, given[len(given) - len(names) :], strict=True)),
        )
        if isinstance(self.function, FunctionType):
            # A default float is a run-time value too.
            bound = inspect.signature(self.function, follow_wrapped=False).bind(*args, **kwargs)
            bound.apply_defaults()
            args, kwargs = [*bound.args], bound.kwargs
        template = mapped(marked, (tuple(args), tuple(kwargs.items())))
        operands = tuple(Operand(t.dtype, t.dim() > 0) for t in tensors)
        shapes = tuple(tuple(t.shape) for t in tensors)
        device = next((t.device for t in tensors if not t.is_cpu), tensors[0].device)
        return Call(template, operands, shapes, tuple(floats), tuple(wanted), device)

    def program_for(self, call: Call) -> Program:
        kind, autocast = call.device.type, autocast_dtype(call.device)
        # The text tells 1 from True. It gives a function's address, which another may take later.
        arguments = (repr(call.template), call.template, call.operands)
        key = (arguments, kind, autocast, torch.get_default_dtype())
        with self._lock:
            for own, program in self._programs:
                if own == key and program.serves(call.shapes, call.floats, call.wanted):
                    return program
            with self.outside.watching(self.function, *compat.tree_leaves(call.template)):
                program = self._traced(call._replace(floats=untraced(call.floats)), autocast)
            self._programs = [(key, program), *self._programs][:_PROGRAMS_KEPT]
            return program

    def _traced(self, call: Call, autocast: torch.dtype | None) -> Program:
        """With every gradient if possible, so that one trace serves whichever are wanted."""
        every = tuple(each.dtype.is_floating_point for each in call.operands)
        try:
            return _trace(self, call._replace(wanted=every), autocast)
        except RuntimeError as error:
            in_forward = isinstance(error, UnsupportedFormulaError) and "its gradient" not in str(
                error
            )
            if every == call.wanted or in_forward:
                raise
        return _trace(self, call, autocast)


class _TensorAt(int):
    """Marks the place of a tensor among the arguments."""

    def __repr__(self) -> str:
        return f"tensor {int(self)}"


def _number_input(tracer: Tracer, number: Number, dtype: torch.dtype) -> Node:
    return tracer.graph.input((NUMBER, number.index), dtype)


def _trace(formula: Formula, call: Call, autocast: torch.dtype | None) -> Program:
    inputs = [call.shapes, *call.floats]
    tracer = Tracer(f"fused {formula.name}", formula.function, inputs, _number_input)
    tracer.device = call.device
    # Sums take their dims as written, so probes of any rank that has those dims will do.
    shape = (2,) * max(3, *map(len, call.shapes))

    def forward_and_backward() -> Program:
        probes = []
        for i, (dtype, has_axes) in enumerate(call.operands):
            value = Value(tracer.graph.input((TENSOR, i), compute_dtype(dtype)), frozenset([i]))
            probe = tracer.probe(value, shape if has_axes else (), dtype)
            probes.append(probe.requires_grad_(call.wanted[i]))
        given, floats = [*map(tracer.as_argument, probes)], iter(tracer.inputs[1:])
        args, kwargs = mapped(
            lambda each: (
                given[each] if type(each) is _TensorAt else next(floats) if each is float else each
            ),
            call.template,
        )
        device = "cpu" if call.device.type == "meta" else call.device.type
        with torch.autocast(device, autocast, autocast is not None, False), watched(tracer):
            found = following_numbers(formula.function)(*args, **dict(kwargs))
        results = found if type(found) is tuple else (found,)
        if not results or not all(isinstance(each, Tensor) for each in results):
            tracer.refuse(
                f"returns {type(found).__name__}", "Return a tensor, or a tuple of tensors"
            )
        values = [tracer.value_of(each) for each in results]
        tracer.in_backward = True
        gradients = [_gradients(tracer, j, each, probes) for j, each in enumerate(results)]
        dtypes = [each.dtype for each in results]
        return Program(
            tracer,
            call.operands,
            call.wanted,
            values,
            dtypes,
            gradients,
            single=found is results[0],
        )

    return tracer.run(forward_and_backward)


def _gradients(tracer: Tracer, place: int, result: Tensor, probes: list[Tensor]) -> dict[int, Node]:
    """What one result sends back to each argument, before any sum over broadcast axes."""
    if not result.requires_grad:
        return {}
    node = tracer.graph.input((INCOMING, place), compute_dtype(result.dtype))
    g = tracer.probe(
        Value(node, tracer.value_of(result).support, (), True), result.shape, result.dtype
    )
    leaves = {i: probe for i, probe in enumerate(probes) if probe.requires_grad}
    with watched(tracer):
        found = compat.run_backward(result, g, [*leaves.values()])
    return {i: tracer.value_of(t).node for i, t in zip(leaves, found, strict=True) if t is not None}
