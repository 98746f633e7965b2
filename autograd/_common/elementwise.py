"""Makes a `torch.autograd.Function` of an `Elementwise` operator."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from triton_ops._runtime.backend import (
    PYTORCH,
    uses_kernels,
)
from triton_ops._runtime.checks import check_tensor, check_writable
from triton_ops._runtime.library import needs_dispatcher, spread
from triton_ops._runtime.torch_compat import transforming
from triton_ops.autograd._common.arguments import check_overwritable, distinct, scalar_on
from triton_ops.autograd._common.function import KernelFunction, apply_eagerly
from triton_ops.autograd._common.gradients import first_order, padded, save_operands, saved_operands
from triton_ops.kernels.elementwise.ops import Elementwise, Options


class ElementwiseFunction(KernelFunction):
    """A subclass sets `_operator`, and `_defaults` for trailing arguments that `apply` may omit.

    `apply` takes the value formula's arguments. Public functions go through `_call` or
    `_call_in_place`, which serve `torch.func` and forward-mode AD too.
    """

    _operator: Elementwise
    _defaults: tuple[Any, ...] = ()
    _call: Any
    _call_in_place: Any

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if "_operator" not in vars(cls):
            return
        operator, defaults = cls._operator, cls._defaults
        count, total = len(operator.operands), operator.value.fn.__code__.co_argcount

        def forward(ctx: Any, *args: Any) -> Tensor:
            args += defaults[len(args) + len(defaults) - total :]
            operands, options = args[:count], args[count:]
            path = _checked_path(operator, operands)
            out = operator.forward(operands, options, path)
            _remember(ctx, operator, operands, (*operands, out), options, path)
            return out

        def backward(ctx: Any, g: Tensor) -> tuple[Tensor | None, ...]:
            return padded(ctx, *_gradients(ctx, operator, g, ctx.needs_input_grad))

        def _call(*args: Any) -> Tensor:
            if count > 1:
                args = _on_one_device(args)  # type: ignore[assignment]
            if torch.compiler.is_compiling():
                return cls.apply(*distinct(*args))
            return (
                _Transformed.apply(operator, *args) if transforming() else apply_eagerly(cls, args)
            )

        def _call_in_place(x: Tensor, *rest: Any) -> Tensor:
            """The other operands must be numbers."""
            check_tensor(operator.name, operator.operands[0], x)
            check_writable(operator.name, operator.operands[0], x)
            if needs_dispatcher((x,)) or transforming() or not x.is_floating_point():
                return x.copy_(_castable(operator, _call(x.clone(), *rest), x))
            check_overwritable(operator.name, x)
            tracked = x.requires_grad and torch.is_grad_enabled()
            original = x.clone() if tracked and 0 in operator.reads else None
            return _InPlace.apply(x, original, operator, *rest)

        function: Any
        for function in (forward, backward, _call, _call_in_place):
            setattr(cls, function.__name__, staticmethod(function))


def _checked_path(operator: Elementwise, operands: Sequence[Any]) -> int:
    """Check the operands' types, and say whether they go to the kernels."""
    operator.check_operands(operands)
    return int(uses_kernels(next(t.device for t in operands[::-1] if isinstance(t, Tensor))))


def _on_one_device(args: Sequence[Any]) -> Sequence[Any]:
    """PyTorch lets a 0-d CPU tensor join tensors on any device."""
    for t in args:
        if isinstance(t, Tensor) and t.dim() == 0 and t.is_cpu:
            away = [each.device for each in args if isinstance(each, Tensor) and not each.is_cpu]
            return [scalar_on(away[0], each) for each in args] if away else args
    return args


def _castable(operator: Elementwise, result: Tensor, target: Tensor) -> Tensor:
    if result.is_floating_point() and not target.is_floating_point():
        raise RuntimeError(
            f"{operator.name}: the result ({result.dtype}) can't be cast to {target.dtype} in place"
        )
    return result


def _remember(
    ctx: Any,
    operator: Elementwise,
    operands: Sequence[Any],
    readable: Sequence[Any],
    options: Options,
    path: int,
) -> None:
    """`readable` holds what the gradient formulas may name: the operands, then the value."""
    save_operands(ctx, [readable[i] for i in operator.reads])
    ctx.options, ctx.path = options, path
    ctx.targets = [(t.shape, t.dtype) if isinstance(t, Tensor) else None for t in operands]


def _gradients(
    ctx: Any, operator: Elementwise, g: Tensor, needed: Sequence[bool]
) -> list[Tensor | None]:
    """One entry for each operand that `needed` covers."""
    wanted = needed[: len(ctx.targets)]
    targets = tuple(
        [each if i < len(wanted) and wanted[i] else None for i, each in enumerate(ctx.targets)]
    )
    if not all(
        formula for formula, target in zip(operator.gradients, targets, strict=True) if target
    ):
        raise NotImplementedError(
            f"{operator.name}: its scalar arguments have no gradient; pass numbers"
        )
    options, path = ctx.options, ctx.path
    found = first_order(
        lambda *inputs: operator.backward(inputs, targets, options, path),
        lambda *inputs: operator.backward(inputs, targets, options, PYTORCH),
        g,
        *saved_operands(ctx),
    )
    return spread(found, wanted)


class _InPlace(KernelFunction):
    """Overwrites x. `original` is a copy of it, where the gradient reads one."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, original: Tensor | None, operator: Elementwise, *rest: Any
    ) -> Tensor:
        count = len(operator.operands) - 1
        numbers, options, path = rest[:count], rest[count:], int(uses_kernels(x.device))
        operator.overwrite((x, *numbers), options, path)
        ctx.mark_dirty(x)
        ctx.operator = operator
        _remember(ctx, operator, (x, *numbers), (original, *numbers, x), options, path)
        return x

    @staticmethod
    def backward(ctx: Any, g: Tensor) -> tuple[Tensor | None, ...]:
        return padded(ctx, *_gradients(ctx, ctx.operator, g, [True]))


class _Transformed(torch.autograd.Function):
    """The form that `torch.func` needs. A separate `setup_context` costs 40 µs a call."""

    @staticmethod
    def forward(operator: Elementwise, *args: Any) -> Tensor:
        operands, options = args[: len(operator.operands)], args[len(operator.operands) :]
        return operator.forward(operands, options, _checked_path(operator, operands))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        operator, *args = inputs
        operands, options = args[: len(operator.operands)], args[len(operator.operands) :]
        readable = (*operands, output)
        _remember(
            ctx, operator, operands, readable, tuple(options), int(uses_kernels(output.device))
        )
        ctx.save_for_forward(*ctx.to_save)
        ctx.set_materialize_grads(False)
        ctx.operator, ctx.result = operator, (output.shape, output.dtype)

    @staticmethod
    def backward(ctx: Any, g: Tensor | None) -> tuple[Tensor | None, ...]:
        if g is None:
            return (None,) * len(ctx.needs_input_grad)
        found = _gradients(ctx, ctx.operator, g, ctx.needs_input_grad[1:])
        return None, *found, *[None] * len(ctx.options)

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: Tensor | None) -> Tensor:
        # The Jacobian is diagonal, so a gradient formula carries tangents as it does gradients.
        shape, dtype = ctx.result
        terms = []
        for i, tangent in enumerate(tangents):
            if tangent is not None:
                targets = tuple(ctx.result if j == i else None for j in range(len(ctx.targets)))
                inputs = [tangent.to(dtype).expand(shape), *saved_operands(ctx)]
                terms += ctx.operator.backward(inputs, targets, ctx.options, PYTORCH)
        return functools.reduce(torch.add, terms)

    @staticmethod
    def vmap(info: Any, in_dims: Any, operator: Elementwise, *args: Any) -> tuple[Tensor, int]:
        pairs = list(zip(args, in_dims[1:], strict=True))
        rank = max(t.dim() - (dim is not None) for t, dim in pairs if isinstance(t, Tensor))
        batched = [
            t if dim is None else t.movedim(dim, 0)[(slice(None), *[None] * (rank + 1 - t.dim()))]
            for t, dim in pairs
        ]
        return _Transformed.apply(operator, *batched), 0
