"""Watches the user's own PyTorch calls, for what the ATen operators below them no longer show.

By then a size has become a constant, a mean's count has been divided in, and a slice that covers a
whole probe has vanished.
"""

from __future__ import annotations

import contextlib
import functools
import math
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from triton_ops._runtime.layout import Ints, broadcast_shape
from triton_ops._runtime.torch_compat import tree_leaves
from triton_ops._tracing.numbers import Number, derived
from triton_ops._tracing.scalar_forms import SCALAR_FORMS
from triton_ops._tracing.tracer import Sum, Tracer

# Calls that dispatch no operator, or only a view, and that mean the same for every shape.
_HARMLESS = {
    *("dtype", "device", "layout", "is_cuda", "is_cpu", "is_floating_point", "is_complex"),
    *("is_sparse", "is_nested", "result_type", "promote_types", "element_size", "itemsize"),
    *("to", "type", "type_as", "float", "double", "half", "bfloat16", "long", "int", "bool"),
    *("detach", "data", "contiguous", "positive", "pos", "conj", "real", "tensor", "as_tensor"),
    *("new_tensor", "dropout", "set_grad_enabled", "cuda", "cpu"),
}
_READS: dict[str, Callable[[Any], Any]] = {
    **{f"__{kind.__name__}__": kind for kind in (bool, int, float)},
    "item": lambda value: value,
}
_SIZES: dict[str, Any] = {
    "shape": lambda shape: shape,
    "size": lambda shape, dim=None: shape if dim is None else shape[dim],
    "numel": lambda shape: shape.numel(),
    "nelement": lambda shape: shape.numel(),
    "dim": len,
    "ndim": len,
    "ndimension": len,
    "len": lambda shape: shape[0].pinned(),
}


@contextlib.contextmanager
def watched(tracer: Tracer) -> Iterator[None]:
    with tracer.watching(), _Calls(tracer):
        yield


def _name_of(func: Any) -> str:
    name = getattr(func, "__name__", "a call")
    return func.__self__.__name__ if name in ("__get__", "__set__") else name


def _is_internal(frame: Any) -> bool:
    """Whether a call comes from one of this package's operators."""
    while (module := frame.f_globals.get("__name__", "")).startswith("torch."):
        frame = frame.f_back
    ours = ("triton_ops.autograd", "triton_ops.kernels", "triton_ops._runtime")
    return module.startswith(ours) and module != "triton_ops.autograd.fused"


class _Calls(TorchFunctionMode):
    def __init__(self, tracer: Tracer) -> None:
        super().__init__()
        self._tracer = tracer

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        tracer, kwargs = self._tracer, kwargs or {}
        # A Function that returns its argument makes a view of it.
        if _is_internal(sys._getframe(1)) or (func is Tensor.view_as and args[0] is args[-1]):
            return func(*args, **kwargs)
        if convert := _READS.get(_name_of(func)):
            return convert(tracer.read(args[0]))
        name, before = _name_of(func).strip("_"), tracer.operations
        if name in _SIZES:
            return _SIZES[name](_shape(tracer, args[0]), *args[1:], **kwargs)
        tracer.users_call = {"getitem": "indexing", "setitem": "indexing"}.get(name, name)
        try:
            result = self._call(name, func, args, kwargs)
            if tracer.operations == before and name not in _HARMLESS:
                tracer.refuse(f"uses `{tracer.users_call}`, which is not elementwise")
            return result
        finally:
            tracer.users_call = None

    def _call(self, name: str, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        tracer = self._tracer
        if name in ("getitem", "setitem"):
            return _fill_where(tracer, *args)
        if name in ("repr", "format", "tolist", "numpy", "array"):
            tracer.refuse(
                "reads a tensor's values", "A kernel cannot print or export them; return the tensor"
            )
        if name == "mean":
            return _mean(tracer, *args, **kwargs)
        if name == "prelu":
            return _prelu(tracer, *args, **kwargs)
        if (
            name in ("tensor", "as_tensor", "scalar_tensor", "new_tensor")
            and type(args[-1]) is Number
        ):
            dtype = kwargs.get("dtype") or (args[0].dtype if name == "new_tensor" else None)
            tracer.count_operation()
            return tracer.tensor_of(args[-1], dtype)
        legacy = kwargs.get("size_average") is not None or kwargs.get("reduce") is not None
        # These two divide by the sum of their weights.
        weighted = name in ("mse_loss", "l1_loss") and kwargs.get("weight") is not None
        reduction = kwargs.get("reduction")
        if (
            reduction in ("mean", "sum", "batchmean")
            and not legacy
            and not (weighted and reduction == "mean")
        ):
            loss = func(*args, **kwargs | {"reduction": "none"})
            if reduction == "batchmean" and name == "kl_div":
                return loss.sum() / _shape(tracer, args[0])[0] if args[0].dim() else loss.sum()
            return _mean(tracer, loss) if reduction == "mean" else loss.sum()
        return func(*args, **kwargs)


def summed_shapes(domain: Sequence[int], sums: Sequence[Sum]) -> tuple[Ints, Ints]:
    """The shape after the sums with every axis kept, and the shape that the user gets."""
    kept, axes = [*domain], [*range(len(domain))]
    for dims, keepdim in sums:
        rank = max(len(axes), 1)
        for dim in dims:
            if not -rank <= dim < rank:
                raise IndexError(
                    f"Dimension out of range (expected to be in range of [{-rank}, {rank - 1}], "
                    f"but got {dim})"
                )
        chosen = [axes[dim] for dim in dims] if dims and axes else axes
        if len(set(chosen)) < len(chosen):
            raise RuntimeError(f"a dim appears multiple times in the list of dims {dims}")
        for axis in chosen:
            kept[axis] = 1
        axes = axes if keepdim else [axis for axis in axes if axis not in chosen]
    return tuple(kept), tuple(kept[axis] for axis in axes)


def domain_of(shapes: Sequence[Ints], support: frozenset[int]) -> Ints:
    """The shape that some of the arguments broadcast to."""
    named = {f"tensor {i}": tuple(shapes[i]) for i in sorted(support)}
    return broadcast_shape("fused", named) if named else ()


def _shape_of(shapes: Sequence[Ints], support: frozenset[int], sums: Sequence[Sum]) -> torch.Size:
    return torch.Size(summed_shapes(domain_of(shapes, support), sums)[1])


def _shape(tracer: Tracer, tensor: Tensor) -> Any:
    """The first of a tape's inputs is the arguments' shapes, where the caller can know them."""
    if tracer.inputs[0].value is None:
        tracer.refuse(
            "reads a tensor's shape, but a rule sees one element at a time",
            "Put parameters that need other hyperparameters in a group of their own",
        )
    value = tracer.value_of(tensor)
    return derived(_shape_of, tracer.inputs[0], value.support, value.sums)


def _reciprocal_count(before: Sequence[int], after: Sequence[int]) -> float:
    return math.prod(after) / max(math.prod(before), 1)


def _mean(tracer: Tracer, input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    if not (kwargs.get("dtype") or input.dtype).is_floating_point or tracer.inputs[0].value is None:
        return input.mean(*args, **kwargs)  # This raises.
    total = input.sum(*args, **kwargs)
    return total * derived(_reciprocal_count, _shape(tracer, input), _shape(tracer, total))


def _prelu(tracer: Tracer, input: Tensor, weight: Tensor) -> Tensor:
    if _shape(tracer, weight).numel() != 1:
        tracer.refuse(
            "uses `prelu` with a weight for each channel",
            "Make the weight's shape broadcast, and write `torch.where(x > 0, x, weight * x)`",
        )
    return torch.where(input > 0, input, weight * input)


def _fill_where(tracer: Tracer, tensor: Tensor, index: Any, *value: Any) -> None:
    """Of all indexing, only `tensor[mask] = number` is elementwise."""
    is_mask = isinstance(index, Tensor) and index.dtype == torch.bool
    if not (is_mask and value and isinstance(value[0], (int, float))):
        tracer.refuse(
            "uses indexing, which is not elementwise",
            "Select with `torch.where`, or index outside the function and pass the result",
        )
    own, masks = (tracer.value_of(each).support for each in (tensor, index))
    tracer.same_shapes.append((own, masks, "a mask must have the shape of the tensor it indexes"))
    tensor.masked_fill_(index, *value)


def call_with_numbers(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Call a PyTorch function with tensors in the places of its `Number`s.

    Where PyTorch wants a plain number, it reads that tensor, which pins the number.
    """
    leaves = tree_leaves((args, kwargs))
    tracer = next(each.tracer for each in leaves if type(each) is Number)
    convert = functools.partial(
        tracer.as_tensors,
        beside=[t for t in leaves if isinstance(t, Tensor) and t.dtype != torch.bool],
    )
    args, kwargs = convert(tuple(args)), {name: convert(each) for name, each in kwargs.items()}
    name = _name_of(func)
    in_place = name.endswith("_") and not name.endswith("__")
    form = SCALAR_FORMS.get(name.strip("_"))
    if form is None:
        return func(*args, **kwargs)
    if kwargs.pop("inplace", False) or in_place:
        return args[0].copy_(form(args[0].clone(), *args[1:], **kwargs))
    return form(*args, **kwargs)
