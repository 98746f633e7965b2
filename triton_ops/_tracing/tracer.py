"""Follows the ATen operators that a function and its backward pass dispatch, as nodes of a graph.

The tensors are probes: they have a dtype and a small shape, and no values. PyTorch runs each
operator on CPU stand-ins, so promotion and errors are its own.
"""

from __future__ import annotations

import concurrent.futures
import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, NoReturn, TypeVar

import torch
from torch import Tensor

from triton_ops._runtime import torch_compat as compat
from triton_ops._runtime.backend import PLAIN, tracing_a_formula
from triton_ops._runtime.dtypes import FLOATS, INTEGERS, compute_dtype, result_dtype
from triton_ops._runtime.recording import mapped
from triton_ops._tracing import operators
from triton_ops._tracing.graph import Graph, Node
from triton_ops._tracing.lowering import Lowering, knows
from triton_ops._tracing.numbers import Number, Tape
from triton_ops._tracing.python import users_line

Result = TypeVar("Result")

# A focal loss takes 20 operations, and its gradient 30 more.
MAX_OPERATIONS = 3000
OUTSIDE = "Do that outside the function, and pass the result as an argument"

_VIEWS = ("detach", "alias", "view", "_unsafe_view", "expand", "broadcast_in_dim", "view_of")
# With these, autograd brings a gradient to its tensor's shape. The kernel's last step does that.
_RESHAPINGS = (*_VIEWS, "unsqueeze", "squeeze", "sum")
_SAME_SHAPES = ("binary_cross_entropy", "binary_cross_entropy_with_logits")


class UnsupportedFormulaError(NotImplementedError):
    """The function does something that no elementwise kernel can."""


class Sum(NamedTuple):
    """`dims` are as the user wrote them, so that they hold for any rank. Empty means all."""

    dims: tuple[int, ...]
    keepdim: bool


class Value(NamedTuple):
    """A tensor's elements are `node`, broadcast to the arguments in `support`, and then summed.

    `incoming` marks one that depends on a gradient that comes back to a result.
    """

    node: Node
    support: frozenset[int] = frozenset()
    sums: tuple[Sum, ...] = ()
    incoming: bool = False


class Tracer(compat.LightDispatchMode):
    """`subject` opens each message. The tape's first values are `inputs`."""

    def __init__(
        self,
        subject: str,
        function: Any,
        inputs: Sequence[Any],
        lower_number: Callable[[Tracer, Number, torch.dtype], Node],
        graph: Graph | None = None,
    ) -> None:
        self._subject, self._function, self._lower_number = subject, function, lower_number
        self.graph, self.tape = graph or Graph(), Tape(len(inputs))
        self.inputs = [Number(self, i, value) for i, value in enumerate(inputs)]
        self.numbers: dict[Any, Number] = {}
        self.device, self.number_dtype = torch.device("cpu"), torch.get_default_dtype()
        self.operations, self.in_backward = 0, False
        # The function that the user's code is calling, if it is calling one.
        self.users_call: str | None = None
        # Pairs of supports that PyTorch requires to have one shape, each with its complaint.
        self.same_shapes: list[tuple[frozenset[int], frozenset[int], str]] = []
        # Whether a custom backward pass is not linear in its incoming gradient.
        self.nonlinear = False
        # By storage, so that aliases and saved copies of a tensor see its in-place changes.
        self._values: dict[Any, Value] = {}
        self._arguments: set[Any] = set()
        self._numbers_held: dict[Any, Number] = {}
        self._depth, self._lowering = 0, Lowering(self)

    def run(self, action: Callable[[], Result]) -> Result:
        """Trace in a new thread, which has none of the caller's modes, hooks or transforms."""

        def traced() -> Result:
            with tracing_a_formula(self), torch.autograd.set_multithreading_enabled(False):
                return action()

        with concurrent.futures.ThreadPoolExecutor(1) as pool:
            return pool.submit(traced).result()

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        compat.push_mode(self)
        try:
            yield
        finally:
            compat.pop_mode(None)

    @property
    def by_autograd(self) -> bool:
        """Whether the current operator comes from one of PyTorch's own gradient formulas."""
        return self.in_backward and self.users_call is None

    def refuse(self, problem: str, remedy: str = OUTSIDE) -> NoReturn:
        where = "its gradient " if self.in_backward else "it "
        raise UnsupportedFormulaError(
            f"{self._subject}: {where}{problem}. {remedy}.\n  {users_line(self._function)}"
        )

    def count_operation(self) -> None:
        self.operations += 1
        if self.operations > MAX_OPERATIONS:
            self.refuse(
                f"takes the formula past {MAX_OPERATIONS:,} operations, the limit for one kernel",
                "Split it into several functions",
            )

    # Probes.

    def probe(self, value: Value, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        with compat.without_modes(), compat.without_torch_function():
            probe = torch.empty(shape, dtype=dtype, device=self.device)
            self._values[probe.untyped_storage()] = value
        return probe

    def as_argument(self, probe: Tensor) -> Tensor:
        """A copy that the function may not write to. For a leaf, autograd would object first."""
        with self.watching():
            copy = probe.clone()
        self._arguments.add(_storage(copy))
        return copy

    def value_of(self, tensor: Tensor) -> Value:
        if (value := self._values.get(_storage(tensor))) is None:
            self.refuse(
                f"uses a tensor{self._called()} that is not an argument",
                "Pass that tensor as an argument",
            )
        return value

    def tensor_of(self, number: Number, dtype: torch.dtype | None = None) -> Tensor:
        """A 0-d tensor that stands for a number."""
        if type(number.value) not in (bool, int, float):
            self.refuse("passes a shape to PyTorch", "Use `zeros_like`, and let tensors broadcast")
        dtype = dtype or (torch.bool if type(number.value) is bool else self.number_dtype)
        node = self._lower_number(self, number, compute_dtype(dtype))
        probe = self.probe(Value(node), (), dtype)
        self._numbers_held[_storage(probe)] = number
        return probe

    def as_tensors(self, operands: Any, beside: Sequence[Any] | None = None) -> Any:
        """The operands, with each `Number` a 0-d tensor that promotes as a Python number does."""
        others = [t for t in (operands if beside is None else beside) if isinstance(t, Tensor)]
        with compat.without_torch_function():
            common = result_dtype([(t.dim(), t.dtype) for t in others]) if others else None
        floating = common if common and common.is_floating_point else None

        def converted(each: Any) -> Any:
            if type(each) is not Number:
                return each
            if type(each.value) is int and common and not floating:
                return each.pinned()
            return self.tensor_of(each, None if type(each.value) is bool else floating)

        return mapped(converted, operands)

    # Operators.

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with compat.without_torch_function():
            return self._dispatch(func, args, kwargs or {})

    def _dispatch(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        name = func.overloadpacket.__name__
        tensors = [t for t in compat.tree_leaves((args, kwargs)) if isinstance(t, Tensor)]
        if name == "promote_types":
            return func(*args)
        if name in ("lift_fresh", "lift_fresh_copy"):
            return self._literal(args[0])
        values = [self.value_of(each) for each in tensors]
        if name in ("_local_scalar_dense", "item", "is_nonzero", "equal", "allclose"):
            return self.read(tensors[0])
        if torch.Tag.nondeterministic_seeded in func.tags:
            self.refuse(f"draws random numbers{self._called('in')}", OUTSIDE)
        if name in _RESHAPINGS and (found := self._reshaped(name, func, args, kwargs)) is not None:
            return found
        in_place = name.endswith("_") and not name.endswith("__")
        name = name.removesuffix("_") if in_place else name
        if self._depth == 0:
            self.count_operation()
        if not knows(name, func) or "out" in kwargs:
            # Below autograd, where a decomposition runs, composite operators arrive whole.
            if self._depth:
                with self.watching():
                    if (found := func.decompose(*args, **kwargs)) is not NotImplemented:
                        return found
            self.refuse_operator(func)
        if in_place and _storage(args[0]) in self._arguments:
            self.refuse(
                f"writes to an argument{self._called('with')}",
                "Use the form that is not in place, and return the new value",
            )

        like = _on_stand_ins(func, args, kwargs)
        outline = self._outline(name, args, kwargs, values, in_place)
        likes = [like] if isinstance(like, Tensor) else like
        for each in likes:
            if each.dtype not in FLOATS + INTEGERS:
                self.refuse(f"makes a {each.dtype} tensor{self._called('with')}")
        nodes = self._lowering.nodes(name, func, args, kwargs, likes)
        if in_place:
            self._values[_storage(args[0])] = outline._replace(node=nodes[0])
            self._numbers_held.pop(_storage(args[0]), None)
            return args[0]
        results = [
            self.probe(outline._replace(node=node), each.shape, each.dtype)
            for node, each in zip(nodes, likes, strict=True)
        ]
        return results[0] if isinstance(like, Tensor) else type(like)(results)

    def _called(self, preposition: str = "in") -> str:
        return f" {preposition} `{self.users_call}`" if self.users_call else ""

    def refuse_operator(self, func: Any) -> NoReturn:
        inner = func.overloadpacket.__name__
        name = f"`{self.users_call or inner}`"
        name += f" (through {func.overloadpacket})" if self.users_call not in (None, inner) else ""
        if torch.Tag.pointwise in func.tags:
            self.refuse(
                f"uses {name}, which has no fused form",
                "Write it with the operators in docs/fused.md, or compute it outside the function",
            )
        self.refuse(f"uses {name}, which is not elementwise")

    @contextlib.contextmanager
    def nested(self) -> Iterator[None]:
        """Follow the operators of a decomposition, which the checks on the whole have covered."""
        self._depth += 1
        try:
            with self.watching():
                yield
        finally:
            self._depth -= 1

    def _literal(self, tensor: Tensor) -> Tensor:
        """The result of `torch.tensor(2.0)`."""
        if tensor.dim():
            self.refuse("makes a tensor with several elements", "Pass that tensor as an argument")
        node = self._lowering.constant(tensor.item(), tensor.dtype, rounded=True)
        return self.probe(Value(node), (), tensor.dtype)

    def read(self, tensor: Tensor) -> Any:
        """The value of a tensor that is a constant, or stands for a number."""
        if (number := self._numbers_held.get(_storage(tensor))) is not None:
            return number.pinned()
        if (node := self.value_of(tensor).node).is_constant and tensor.dim() == 0:
            return node.detail
        self.refuse(
            f"branches on a tensor's value, or reads it{self._called()}",
            "Use `torch.where` to choose element by element",
        )

    def _reshaped(self, name: str, func: Any, args: Any, kwargs: dict[str, Any]) -> Tensor | None:
        """The result, if the operator changes no element that a kernel would see."""
        if name == "sum":
            if not self.by_autograd:
                return None
            like = _on_stand_ins(func, args, kwargs)
            return self.probe(self.value_of(args[0]), like.shape, like.dtype)
        found = func(*args, **kwargs)
        unchanged = found.shape == args[0].shape or (name in _VIEWS and args[0].dim() == 0)
        if found.dtype != args[0].dtype or not (self.by_autograd or (unchanged and name in _VIEWS)):
            self.refuse_operator(func)
        self._values[_storage(found)] = self.value_of(args[0])
        return found

    def _outline(
        self, name: str, args: Any, kwargs: dict[str, Any], values: list[Value], in_place: bool
    ) -> Value:
        """All of the result's `Value` but its node."""
        support = frozenset().union(*(each.support for each in values))
        incoming = any(each.incoming for each in values) and name not in operators.FILLS
        outline = Value(None, support, (), incoming)  # type: ignore[arg-type]
        if self._depth:
            return outline
        if name in operators.FILLS and not name.endswith("_like") and not in_place:
            outline = outline._replace(support=frozenset())
            sizes = next((each for each in args if isinstance(each, list)), [])
            if sizes and not self.by_autograd:
                self.refuse(
                    f"makes a tensor of a fixed shape{self._called('with')}",
                    "Use `zeros_like` or a number",
                )
        if not self.in_backward:
            if in_place or name in _SAME_SHAPES:
                problem = (
                    "broadcasts the tensor that it writes to"
                    if in_place
                    else "needs an input and a target of one shape"
                )
                other = support if in_place else values[1].support
                self.same_shapes.append(
                    (values[0].support, other, f"`{self.users_call or name}` {problem}")
                )
            self._check_device(kwargs.get("device"), values)
        elif self.users_call and incoming:
            self.nonlinear |= not _is_linear(name, args, kwargs, self._is_incoming, self._is_zero)
        return outline._replace(sums=self._sums(name, args, kwargs, values))

    def _check_device(self, device: torch.device | None, values: list[Value]) -> None:
        if device and device.type != self.device.type and any(each.support for each in values):
            self.refuse(f"moves a tensor to {device}")

    def _is_incoming(self, operand: Any) -> bool:
        return isinstance(operand, Tensor) and self.value_of(operand).incoming

    def _is_zero(self, operand: Any) -> bool:
        node = self.value_of(operand).node if isinstance(operand, Tensor) else None
        return operand == 0 if node is None else node.is_constant and node.detail == 0

    def _sums(
        self, name: str, args: Any, kwargs: dict[str, Any], values: list[Value]
    ) -> tuple[Sum, ...]:
        """A sum may be followed only by what can be done before it: a scaling, a cast or a sum."""
        base = name.removesuffix("_backward")
        if base in operators.LOSSES:
            place = operators.LOSSES[base] + (name != base)
            if (args[place] if len(args) > place else kwargs.get("reduction", 1)) != 0:
                self.refuse(
                    f"reduces inside `{name}`",
                    "Pass `reduction` by name, or call `.mean()` yourself",
                )
        if name == "sum" and not self.in_backward:
            dims = args[1] if len(args) > 1 and args[1] is not None else ()
            return (*values[0].sums, Sum(tuple(dims), len(args) > 2 and args[2]))
        if name == "sum":
            self.refuse(
                "sums in a custom `backward`",
                "Return the gradient of each element; it is summed for you",
            )
        if not (summed := [each for each in values if each.sums]):
            return ()
        scaled = name == "mul" or (name == "div" and not kwargs.get("rounding_mode"))
        scaled &= name == "mul" or (isinstance(args[0], Tensor) and bool(values[0].sums))
        widened = name in ("_to_copy", "clone") and kwargs.get("dtype", FLOATS[0]) in FLOATS
        alone = len(summed) == 1 and not any(each.support for each in values if not each.sums)
        if self.in_backward or not (alone and (scaled or widened or name == "neg")):
            self.refuse(
                f"uses the result of a sum or a mean{self._called()}, which is not elementwise",
                "A sum may only be scaled by a number and returned. "
                "Return each, and combine them outside",
            )
        return summed[0].sums


def _storage(tensor: Tensor) -> Any:
    with compat.without_torch_function():
        return tensor.untyped_storage()


def _on_stand_ins(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """PyTorch's result for CPU tensors of ones, at which every elementwise operator is defined."""

    def stand_in(each: Any) -> Any:
        if isinstance(each, Tensor):
            return torch.ones(each.shape, dtype=each.dtype, device="cpu")
        return torch.device("cpu") if isinstance(each, torch.device) else each

    args, kwargs = compat.tree_map(stand_in, (args, kwargs))
    return func(*args[:-1], PLAIN) if func.namespace == "triton_ops" else func(*args, **kwargs)


def _is_linear(
    name: str,
    args: Any,
    kwargs: dict[str, Any],
    is_incoming: Callable[[Any], bool],
    is_zero: Callable[[Any], bool],
) -> bool:
    """Whether an operator is linear in those of its operands that depend on the gradient."""
    marks = [is_incoming(each) for each in args]
    if name == "mul" or (name == "div" and not kwargs.get("rounding_mode")):
        return marks[:2] == [True, False] or (name == "mul" and marks[:2] == [False, True])
    terms = {"add": (0, 1), "sub": (0, 1), "where": (1, 2), "masked_fill": (0, 2), "neg": (0,)}
    if name in operators.COPIES:
        return kwargs.get("dtype", FLOATS[0]) in FLOATS
    return name in terms and all(
        marks[i] or is_zero(each) if i in terms[name] else not marks[i]
        for i, each in enumerate(args)
    )
