"""Shares a map's outputs among the fewest passes over its inputs."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from triton_ops._runtime.language import JitFunction
from triton_ops._runtime.launch import allocate
from triton_ops._runtime.layout import Ints, Layout, broadcast_shape
from triton_ops.formulas.elementary import identity
from triton_ops.kernels.engines.pointwise.kernels import MAX_NUMBERS
from triton_ops.kernels.engines.pointwise.passes import Map, run_pass

Operand = Tensor | float


def map_into(
    outputs: Sequence[Tensor],
    formulas: tuple[JitFunction, ...],
    inputs: Sequence[Operand],
    compute: torch.dtype,
    options: tuple[Any, ...] = (),
    *,
    shape: Ints = (),
    keep_integers: bool = False,
) -> None:
    """Write `outputs[i] = formulas[i](*inputs, *options)`, with the inputs cast to `compute`.

    Everything broadcasts together, and with `shape`. An output of a smaller shape receives the sum,
    and must have no gaps. With `keep_integers`, integer and bool inputs are not cast.
    """
    numbers, inputs = inputs, list[Any](inputs)
    # A kernel has only so many arguments for numbers. The rest go through memory.
    for i in [i for i, each in enumerate(inputs) if not isinstance(each, Tensor)][MAX_NUMBERS:]:
        inputs[i] = allocate((), compute, outputs[0].device)
        map_into([inputs[i]], (identity,), [numbers[i]], compute)
    shapes = [shape, *(t.shape for t in (*inputs, *outputs) if isinstance(t, Tensor))]
    shape = broadcast_shape("map", {str(i): each for i, each in enumerate(shapes)})
    if 0 in shape:
        for sum_of_nothing in outputs:
            sum_of_nothing.zero_()
        return
    for chosen in _outputs_by_pass(outputs, shape):
        own = tuple([formulas[i] for i in chosen])
        targets = [outputs[i] for i in chosen]
        run_pass(Map(own, inputs, targets, options, compute, shape, False, keep_integers))


def _outputs_by_pass(outputs: Sequence[Tensor], shape: Ints) -> list[list[int]]:
    """A pass can sum over two sets of axes that share none, which covers any two operands."""
    if len(outputs) == 1:
        return [[0]]
    passes: list[tuple[set[frozenset[int]], list[int]]] = []
    for i, output in enumerate(outputs):
        strides = Layout.of(output).strides_in(shape)
        axes = frozenset(axis for axis, size in enumerate(shape) if size > 1 and not strides[axis])
        for sums, chosen in passes:
            if not axes or axes in sums or (len(sums) < 2 and not any(axes & s for s in sums)):
                sums.update([axes] if axes else [])
                chosen.append(i)
                break
        else:
            passes.append(({axes} if axes else set(), [i]))
    return [chosen for _, chosen in passes]
