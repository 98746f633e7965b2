"""Softmax, its logarithm, and their gradients, as the stages of a `RowReduction`.

In a backward pass the elements are (y, g).
"""

from __future__ import annotations

from triton_ops._runtime.language import jit, tl
from triton_ops.formulas.statistics import shift_of


@jit
def normaliser(state: tl.tuple, row_inputs: tl.tuple, numbers: tl.tuple) -> tl.tuple:
    """The maximum stays apart from the sum's logarithm, which adding them would round away."""
    top, exponentials = state
    return shift_of(top), 1 / exponentials, tl.log(exponentials)


@jit
def softmax(elements: tl.tuple, row: tl.tuple) -> tl.tensor:
    return tl.exp(elements[0] - row[0]) * row[1]


@jit
def log_softmax(elements: tl.tuple, row: tl.tuple) -> tl.tensor:
    return elements[0] - row[0] - row[2]


@jit
def products(elements: tl.tuple, numbers: tl.tuple) -> tl.tuple:
    y, g = elements
    return (y * g,)


@jit
def incoming(elements: tl.tuple, numbers: tl.tuple) -> tl.tuple:
    return (elements[1],)


@jit
def softmax_dx(elements: tl.tuple, row: tl.tuple) -> tl.tensor:
    y, g = elements
    return y * (g - row[0])


@jit
def log_softmax_dx(elements: tl.tuple, row: tl.tuple) -> tl.tensor:
    y, g = elements
    return g - tl.exp(y) * row[0]
