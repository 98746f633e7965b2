"""Notices when a tensor has moved, or its dtype, device, shape or strides have changed."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from operator import is_
from typing import Any

from torch import Tensor

from triton_ops._runtime import torch_compat

# Some five times quicker than Python, but private to PyTorch, so it may go.
_TensorGuards: Any = torch_compat.TensorGuards


def guard(tensors: list[Tensor], parameters: int) -> Callable[[list[Tensor]], bool]:
    """A function that says whether a step's tensors are unchanged in address and layout.

    They are the weights, the state, the gradients and the step counts of so many `parameters`. The
    weights' addresses are in a plan's key, and the gradients' are sent at every step. A step count
    has no layout to change, so it need only be the same object.
    """
    state_end, shaped = len(tensors) - 2 * parameters, len(tensors) - parameters

    def addresses(own: list[Tensor]) -> list[int]:
        return list(map(Tensor.data_ptr, own[parameters:state_end] + own[shaped:]))

    count, steps, expected = len(tensors), tensors[shaped:], addresses(tensors)
    same_layouts = _layout_guard(tensors[:shaped])
    return lambda current: (
        len(current) == count
        and all(map(is_, current[shaped:], steps))
        and same_layouts(*current[:shaped])
        and addresses(current) == expected
    )


def _layout_guard(tensors: Sequence[Tensor]) -> Callable[..., bool]:
    if _TensorGuards is None:
        expected = _layouts(tensors)
        return lambda *current: _layouts(current) == expected
    sizes, strides = [list(t.shape) for t in tensors], [list(t.stride()) for t in tensors]
    return _TensorGuards(*tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides).check


def _layouts(tensors: Sequence[Tensor]) -> list[Any]:
    return [
        isinstance(t, Tensor) and (t.dtype, t.device, t.shape, t.stride(), t.is_conj(), t.is_neg())
        for t in tensors
    ]
