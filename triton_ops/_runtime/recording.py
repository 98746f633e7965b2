"""Records what one call allocates and launches, as the source of a function that does it again.

For `relu`, with the constants written out, that function is:

    def replay(tensors, addresses, values):
        [t0] = tensors
        [a0] = addresses
        previous = enter_device(0)
        try:
            t1 = empty_strided((64, 64), (64, 1), torch.float32)
            stream = current_stream(0)
            a1 = t1.data_ptr()
            run(4, 1, 1, stream, function, metadata, None, None, None, ..., (a0,), (a1,), ...)
            return t1
        finally:
            leave_device(previous)

Checks, planning and views leave nothing in it. The recorder is a dispatch mode, so PyTorch
operators between the launches are repeated too. A call that depends on a tensor's values, or on a
tensor that is not among its arguments, is noticed and never replayed.
"""

from __future__ import annotations

import functools
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from triton_ops._runtime import torch_compat as compat
from triton_ops._runtime.devices import index_of
from triton_ops._runtime.language import is_jit
from triton_ops._runtime.torch_compat import Function
from triton_ops._runtime.traced_float import TracedFloat


class Constant:
    """A base class for objects that never change, which a recording may hold and a key may name."""


class Indirect(list[Tensor]):
    """Tensors that a kernel reaches through a table. They pass through a call unexamined."""


# Immutable, and equal only to values that mean the same.
PLAIN_TYPES = frozenset({type(None), int, str, bytes, torch.dtype, torch.device, torch.Size})

_UNREPEATABLE = {
    torch.Tag.data_dependent_output,
    torch.Tag.dynamic_output_shape,
    torch.Tag.inplace_view,
}
# PyTorch's Python bindings take a microsecond or two less than a call through `torch.ops`.
_BINDINGS = {
    torch.ops.aten.mm.default: torch.mm,
    torch.ops.aten.addmm.default: torch.addmm,
    torch.ops.aten.addmm_.default: Tensor.addmm_,
}


class _Active(threading.local):
    recorder: Recorder | None = None


active = _Active()


class _Variable(NamedTuple):
    """A value that the replay holds under `name`; with `view`, a view of that tensor."""

    name: str
    # Tells the value from a later one with the same `id`, and keeps no tensor alive.
    reference: Callable[[], Any]
    # The named tensor's storage offset.
    start: int = 0
    view: bool = False
    detached: bool = False


class Recorder(compat.LightDispatchMode):
    """`tensors` are the call's. The replay makes `device` current."""

    def __init__(self, tensors: Sequence[Tensor], device: torch.device) -> None:
        self.device = device
        self.refusal: str | None = None
        self.constants: list[Any] = []
        self.guards: list[str] = []
        self._lines: list[str] = []
        self._variables: dict[int, _Variable] = {}
        self._last_uses: dict[str, int] = {}
        self._pending_uses: list[str] = []
        self._count = 0
        self._defined = {f"a{i}" for i in range(len(tensors))}
        self._inputs = [self.name(tensor) for tensor in tensors]
        self._values: list[str] = []
        self._uses_operators = False

    def run(self, function: Callable[..., Any], args: Sequence[Any]) -> Any:
        """Call the function, with its floats traced."""
        args = mapped(self._argument, args)
        previous = compat.enter_device(index_of(self.device))
        self.resume()
        try:
            result = function(*args)
        finally:
            self.pause()
            compat.leave_device(previous)
        if not is_constant(result, self._is_rebuilt):
            self.refuse("its result holds an object that may change")
        self._name_views(_tensors_in(result), _tensors_in(args))
        self.emit(f"return {self.source(result)}")
        return untraced(result)

    def _name_views(self, results: list[Tensor], inputs: list[Tensor]) -> None:
        """Make each view among the results once, and more cheaply if nothing else can see it."""
        for view in results:
            if (variable := self._variable(view)) is None or not variable.view:
                continue
            if any(each is not view and _may_overlap(each, view) for each in results + inputs):
                source = self.source(view)
            else:
                self._pending_uses.append(variable.name)
                offset = view.storage_offset() - variable.start
                layout = (tuple(view.shape), view.stride(), offset)
                source = f"reinterpret({variable.name}, {', '.join(map(self.constant, layout))})"
            self.emit(f"{self.name(view)} = {source}")

    def resume(self) -> None:
        active.recorder = self
        compat.push_mode(self)

    def pause(self) -> None:
        compat.pop_mode(None)
        active.recorder = None

    def refuse(self, reason: str) -> None:
        self.refusal = self.refusal or reason

    def emit(self, line: str) -> None:
        for name in self._pending_uses:
            self._last_uses[name] = len(self._lines)
        self._pending_uses.clear()
        self._lines.append(line)

    def define(self, name: str, source: str) -> str:
        """Assign a variable, the first time that it is needed."""
        if name not in self._defined:
            self._defined.add(name)
            self._lines.append(f"{name} = {source}")
        return name

    def require(self, source: str, value: Any) -> None:
        """Limit the recording to calls in which an expression has this value."""
        self.guards.append(f"{source} == {self.constant(value)}")

    def constant(self, value: Any) -> str:
        self.constants.append(value)
        return f"c{len(self.constants) - 1}"

    def name(self, value: Any) -> str:
        """A new variable, for a value that the next line makes."""
        name, self._count = f"t{self._count}", self._count + 1
        if isinstance(value, Tensor):
            start = 0 if value.is_sparse else cast(int, value.storage_offset())
            self._variables[id(value)] = _Variable(name, weakref.ref(value), start)
        else:
            self._variables[id(value)] = _Variable(name, lambda: value)
        return name

    def source(self, value: Any, addresses: bool = False) -> str:
        """An expression for a value in the replay; with `addresses`, tensors become pointers."""
        return self._varying_source(value, addresses) or self.constant(value)

    def _varying_source(self, value: Any, addresses: bool) -> str | None:
        kind = type(value)
        if kind in PLAIN_TYPES:
            return None
        if kind is TracedFloat:
            return value.source
        if (variable := self._variable(value)) is not None:
            self._pending_uses.append(variable.name)
            return self._variable_source(value, variable, addresses)
        if not isinstance(value, (tuple, list)):
            return None
        found = [self._varying_source(each, addresses) for each in value]
        if kind is not list and not any(found):
            return None
        items = "".join(
            [f"{own or self.constant(each)}, " for own, each in zip(found, value, strict=True)]
        )
        if kind is list:
            return f"[{items}]"
        return f"({items})" if kind is tuple else f"{self.constant(kind)}({items})"

    def _variable(self, value: Any) -> _Variable | None:
        variable = self._variables.get(id(value))
        if variable is not None and variable.reference() is value:
            return variable
        if isinstance(value, Tensor):
            self.refuse("it uses a tensor that is not among its arguments")
        return None

    def _is_rebuilt(self, value: Any) -> bool:
        return type(value) is TracedFloat or self._variable(value) is not None

    def _variable_source(self, value: Any, variable: _Variable, addresses: bool) -> str:
        name = variable.name
        offset = value.storage_offset() - variable.start if variable.view else 0
        if addresses:
            address = self.define(f"a{name[1:]}", f"{name}.data_ptr()")
            return f"{address} + {self.constant(offset * value.itemsize)}" if offset else address
        if not variable.view:
            return name
        layout = f"{self.constant(value.shape)}, {self.constant(value.stride())}"
        start = f", {name}.storage_offset() + {self.constant(offset)}" if offset else ""
        return f"{name}.as_strided({layout}{start}){'.detach()' * variable.detached}"

    def _argument(self, value: Any) -> Any:
        if type(value) not in (float, Indirect):
            return value
        self._values.append(name := f"v{len(self._values)}")
        if type(value) is float:
            return TracedFloat(value, name, self)
        self._variables[id(value)] = _Variable(name, lambda: value)
        return value

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        if func is torch.ops.aten.promote_types.default:
            return result
        results = result if isinstance(result, (tuple, list)) else (result,)
        if not _UNREPEATABLE.isdisjoint(func.tags) or not all(
            each is None or isinstance(each, Tensor) for each in results
        ):
            self.refuse(f"{func} depends on a tensor's values, or changes its layout")
        elif _only_views(func, args, results):
            if (base := self._variable(args[0])) is not None:
                detached = base.detached or func is torch.ops.aten.detach.default
                for view in results:
                    if view is not args[0]:
                        own = _Variable(base.name, weakref.ref(view), base.start, True, detached)
                        self._variables[id(view)] = own
        else:
            self._uses_operators = True
            self.call(_BINDINGS.get(func, func), args, kwargs, result)
        return result

    def call(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any], result: Any) -> None:
        """Repeat a call that has just returned `result`."""
        sources = [*map(self.source, args), *[f"{k}={self.source(v)}" for k, v in kwargs.items()]]
        self.emit(f"{self._target(result)} = {self.constant(function)}({', '.join(sources)})")

    def _target(self, value: Any) -> str:
        if isinstance(value, (tuple, list)):
            return f"[{', '.join(map(self._target, value))}]"
        known = self._variables.get(id(value))
        unneeded = value is None or (known is not None and known.reference() is value)
        return "_" if unneeded else self.name(value)

    def program(self) -> str:
        """The source of `make(*constants)`, which returns `fits(values)` and `replay`."""
        index, last = self.constant(index_of(self.device)), len(self._lines) - 1
        lines = [[line] for line in self._lines]
        for name, used in self._last_uses.items():
            # Scratch memory is freed as early as in the recorded call.
            if name not in self._inputs and name[0] == "t" and used < last - 1:
                lines[used].append(f"del {name}")
        body = [line for group in lines for line in group]
        if self._uses_operators:
            # Autocast has already made its choices, which were recorded.
            body = ["with without_autocast():", *[f"    {line}" for line in body]]
        unpack_values = f"[{', '.join(self._values)}] = values"
        return "\n    ".join(
            [
                f"def make({', '.join([f'c{i}' for i in range(len(self.constants))])}):",
                "def fits(values):",
                f"    {unpack_values}",
                f"    return {' and '.join(self.guards) or True}",
                "def replay(tensors, addresses, values):",
                f"    [{', '.join(self._inputs)}] = tensors",
                f"    [{', '.join([f'a{name[1:]}' for name in self._inputs])}] = addresses",
                f"    {unpack_values}",
                f"    previous = enter_device({index})",
                "    try:",
                *[f"        {line}" for line in body],
                "    finally:",
                "        leave_device(previous)",
                "return fits, replay",
            ]
        )


def _only_views(func: Any, args: Sequence[Any], results: Sequence[Any]) -> bool:
    """Whether `as_strided` on the first argument would give the same results.

    The schema alone does not say: in inference mode `reshape` arrives whole, and may have copied.
    """
    if not func.is_view or args[0].is_sparse:
        return False
    base = args[0]
    return all(
        view.dtype == base.dtype
        and not (view.is_conj() or view.is_neg())
        and view.untyped_storage() is base.untyped_storage()
        for view in results
    )


def _tensors_in(value: Any) -> list[Tensor]:
    return [each for each in compat.tree_leaves(value) if isinstance(each, Tensor)]


def _may_overlap(a: Tensor, b: Tensor) -> bool:
    if a.is_sparse or a.untyped_storage() is not b.untyped_storage():
        return a.is_sparse
    first, second = sorted((a, b), key=Tensor.data_ptr)
    return not first.is_contiguous() or first.data_ptr() + first.nbytes > second.data_ptr()


def mapped(function: Callable[[Any], Any], value: Any) -> Any:
    """Apply a function to the leaves of nested tuples and lists."""
    kind = type(value)
    if kind is tuple or kind is list:
        return kind([mapped(function, each) for each in value])
    if hasattr(kind, "_fields"):
        return kind(*[mapped(function, each) for each in value])
    return function(value)


def untraced(value: Any) -> Any:
    return mapped(lambda leaf: leaf.value if type(leaf) is TracedFloat else leaf, value)


def is_constant(value: Any, is_rebuilt: Callable[[Any], bool] | None = None) -> bool:
    """Whether every call may share this value, but for any parts that `is_rebuilt` accepts."""
    kind = type(value)
    if kind in PLAIN_TYPES or kind is bool or kind is float or (is_rebuilt and is_rebuilt(value)):
        return True
    if isinstance(value, (tuple, list)):
        return all(is_constant(each, is_rebuilt) for each in value)
    return isinstance(value, Constant) or is_jit(value)


def on_every_call(function: Function) -> Function:
    """Mark a function that replays must call too, such as a check of a CPU tensor's values."""

    @functools.wraps(function, updated=())
    def repeated(*args: Any) -> Any:
        if (recorder := active.recorder) is None:
            return function(*args)
        recorder.pause()
        try:
            result = function(*untraced(args))
        finally:
            recorder.resume()
        recorder.call(function, args, {}, result)
        return result

    return cast(Function, repeated)


def setting(function: Function) -> Function:
    """Mark a function that reads a global setting: a replay needs it to give the same answer."""

    @functools.wraps(function)
    def read(*args: Any) -> Any:
        value = function(*args)
        if (recorder := active.recorder) is not None:
            recorder.require(f"{recorder.constant(function)}(*{recorder.constant(args)})", value)
        return value

    return cast(Function, read)
