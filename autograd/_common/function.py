"""The base class that puts a `torch.autograd.Function` on the launch path."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from triton_ops._runtime.backend import uses_kernels
from triton_ops._runtime.recording import Constant, is_constant
from triton_ops._runtime.replay import prepare
from triton_ops._runtime.torch_compat import (
    any_requires_grad,
    bare_apply,
    base_of,
    break_graph,
    jit_tracing,
    never_traced,
    transforming,
)


class KernelFunction(torch.autograd.Function):
    """A Function whose `forward` and `backward`, checks included, run once for each set of layouts.

    Later eager calls replay their launches, so both must keep to the rules of `replay.replayed`.
    `apply` builds no autograd node where no gradient is wanted. On the plain path, and under a
    tracer or a transform, this is an ordinary Function.
    """

    _node: ClassVar[Callable[..., Any]]
    # Indexed by whether a gradient is wanted.
    _forward_passes: ClassVar[Sequence[Callable[..., Any]]]
    _on_kernels: ClassVar[Callable[..., bool]]

    def __init_subclass__(cls) -> None:
        if "forward" in vars(cls) and cls.forward.__module__.startswith("triton_ops."):
            cls.forward = staticmethod(returning_no_views(cls.forward))  # type: ignore[assignment]
        # The node takes the class's name, which profiles and `grad_fn` show.
        cls._node = bare_apply(type(cls.__name__, (_Node,), {}))
        cls._forward_passes = [functools.partial(_forward, cls, each) for each in (False, True)]
        cls._on_kernels = functools.partial(_on_kernels, cls)

    # After a graph break at the call, Dynamo would start a graph here, which torch 2.11 cannot do.
    @classmethod
    @never_traced
    def apply(cls, *args: Any, **kwargs: Any) -> Any:
        if kwargs or torch.compiler.is_compiling() or transforming():
            return super().apply(*args, **kwargs)
        return apply_eagerly(cls, args)


def returning_no_views(forward: Callable[..., Any]) -> Callable[..., Any]:
    """Autograd forbids writing in place to a view that a Function made, as in `y *= 3`."""

    @functools.wraps(forward)
    def checked(ctx: Any, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            _break_graph_on_repeats(args)
            return forward(ctx, *args, **kwargs)
        found = forward(ctx, *args, **kwargs)
        if isinstance(found, Tensor):
            return _standalone(ctx, found, args, ())
        return tuple([_standalone(ctx, each, args, found) for each in found])

    return checked


def _break_graph_on_repeats(args: Sequence[Any]) -> None:
    """Given a tensor twice, the Dynamo of torch 2.11 and 2.12 drops one of its gradients."""
    for i, t in enumerate(args):
        if isinstance(t, Tensor) and t.requires_grad and any(t is u for u in args[:i]):
            break_graph()


def _standalone(ctx: Any, out: Tensor, args: Sequence[Any], outputs: Sequence[Tensor]) -> Tensor:
    base = base_of(out)
    # Two handles on one result must stay views, so that a write to one cannot go unnoticed.
    shared = sum(base_of(each) is base for each in outputs) > 1
    if base is out or shared or any(out is each for each in args):
        return out
    of_input = any(isinstance(each, Tensor) and base_of(each) is base for each in args)
    own = out.clone() if of_input else out.detach()
    if saved := ctx.to_save:
        # Higher derivatives reach the inputs through a saved result only if it is the one returned.
        ctx.save_for_backward(*[own if each is out else each for each in saved])
    return own


@never_traced
def apply_eagerly(function: Any, args: Sequence[Any]) -> Any:
    """`function.apply(*args)`, for a caller that has ruled out compilation and transforms."""
    if jit_tracing():
        return super(KernelFunction, function).apply(*args)
    tracked = torch.is_grad_enabled() and any_requires_grad(*args)
    forward = function._forward_passes[tracked]
    run = prepare(forward, args, function._on_kernels)
    if run is None and (tracked or not _is_ours(function)):
        return super(KernelFunction, function).apply(*args)
    if tracked:
        return function._node(*args, run)
    return _untracked(*(forward(*args) if run is None else run()))


@never_traced
def replay_if_recorded(function: Any, *args: Any) -> Any:
    """`function.apply(*args)` if such a call has run on the kernels before, and otherwise `None`.

    A public function may try this first, and so skip its own checks and its choice of path.
    """
    # Other tracers pass tensors of their own kinds, which match no recording.
    if is_dynamo_compiling() or transforming() or jit_tracing():
        return None
    tracked = torch.is_grad_enabled() and any_requires_grad(*args)
    if (run := prepare(function._forward_passes[tracked], args, _never)) is None:
        return None
    return function._node(*args, run) if tracked else _untracked(*run())


def _never(*_: object) -> bool:
    return False


def _untracked(outputs: Any, _saved: object, _state: object, marks: Sequence[Any]) -> Any:
    for name, tensors in marks:
        if name == "mark_dirty":
            torch.autograd.graph.increment_version(tensors)
    return outputs


def _is_ours(function: Any) -> bool:
    """A user's subclass may do anything in its own passes."""
    passes = (function.forward, function.backward)
    return all(each.__module__.startswith("triton_ops.") for each in passes)


def _on_kernels(function: Any, _: object, device: torch.device) -> bool:
    return uses_kernels(device) and _is_ours(function)


class _Context:
    """Stands in for autograd's `ctx`, so that a pass is a function of plain arguments."""

    __slots__ = ("__dict__", "marks", "needs_input_grad", "saved_tensors")

    def __init__(self, needs_input_grad: Sequence[Any], saved_tensors: Sequence[Any] = ()) -> None:
        self.needs_input_grad = tuple(map(bool, needs_input_grad))
        self.saved_tensors = saved_tensors
        self.marks: tuple[tuple[str, tuple[Any, ...]], ...] = ()

    @property
    def to_save(self) -> Sequence[Any]:
        return self.saved_tensors

    def save_for_backward(self, *tensors: Tensor | None) -> None:
        self.saved_tensors = tensors

    def mark_dirty(self, *tensors: Tensor) -> None:
        self.marks += (("mark_dirty", tensors),)

    def mark_non_differentiable(self, *tensors: Tensor) -> None:
        self.marks += (("mark_non_differentiable", tensors),)

    def set_materialize_grads(self, value: bool) -> None:
        self.marks += (("set_materialize_grads", (value,)),)


class _Backward(Constant):
    """The backward pass of one recorded forward pass, with all that its replays have in common.

    It is called with the other attributes of `ctx`, the saved tensors and the incoming gradients.
    """

    def __init__(self, function: Any, ctx: _Context) -> None:
        self.function, self.needs_input_grad = function, ctx.needs_input_grad
        self.shared = {name: value for name, value in vars(ctx).items() if is_constant(value)}
        self.varying = [name for name in vars(ctx) if name not in self.shared]
        self.saved = slice(len(self.varying), len(self.varying) + len(ctx.saved_tensors))

    def __call__(self, *args: Any) -> tuple[Any, ...]:
        ctx = _Context(self.needs_input_grad, args[self.saved])
        vars(ctx).update(self.shared, **dict(zip(self.varying, args, strict=False)))
        found = self.function.backward(ctx, *args[self.saved.stop :])
        return (*found, None) if isinstance(found, (tuple, list)) else (found, None)


def _forward(function: Any, tracked: bool, *args: Any) -> tuple[Any, ...]:
    ctx = _Context([tracked and isinstance(t, Tensor) and t.requires_grad for t in args])
    outputs = function.forward(ctx, *args)
    if not tracked:
        return outputs, (), (), ctx.marks
    backward = _Backward(function, ctx)
    varying = tuple([vars(ctx)[name] for name in backward.varying])
    return outputs, ctx.saved_tensors, (backward, varying), ctx.marks


class _Node(torch.autograd.Function):
    """Takes a `KernelFunction`'s arguments, and then the callable that runs its forward pass."""

    @staticmethod
    def forward(ctx: Any, *args: Any) -> Any:
        outputs, ctx.to_save, ctx.state, marks = args[-1]()
        for name, arguments in marks:
            getattr(ctx, name)(*arguments)
        return outputs

    @staticmethod
    @never_traced
    def backward(ctx: Any, *incoming: Tensor | None) -> tuple[Any, ...]:
        backward, varying = ctx.state
        args = varying + ctx.saved_tensors + incoming
        if torch.is_grad_enabled() or is_dynamo_compiling() or transforming():
            return backward(*args)
        run = prepare(backward, args)
        return backward(*args) if run is None else run()
