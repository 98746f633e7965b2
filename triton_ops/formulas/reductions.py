"""Mean, variance and extremes from the states in `statistics`, and their gradients.

The signatures are those of `RowReduction`. In a backward pass `row_inputs` is (g,).
"""

from __future__ import annotations

from triton_ops._runtime.language import jit, tl
from triton_ops.formulas.elementary import divide, maximum


@jit
def mean(state: tl.tuple, row_inputs: tl.tuple, numbers: tl.tuple) -> tl.tuple:
    """The first number is the row's length."""
    return (divide(state[0], numbers[0]),)


@jit
def mean_share(state: tl.tuple, row_inputs: tl.tuple, numbers: tl.tuple) -> tl.tuple:
    return mean(row_inputs, row_inputs, numbers)


@jit
def mean_dx(elements: tl.tuple, row: tl.tuple) -> tl.tensor:
    return row[0]


@jit
def variance(state: tl.tuple, row_inputs: tl.tuple, numbers: tl.tuple) -> tl.tuple:
    """The first number is the degrees of freedom."""
    count, _, first, second = state
    squares = maximum(second - first * (first / count), tl.zeros_like(second))
    return (divide(squares, numbers[0]),)


@jit
def variance_slope(state: tl.tuple, row_inputs: tl.tuple, numbers: tl.tuple) -> tl.tuple:
    """The mean in two terms, since their sum would round away the smaller, and 2g/freedom."""
    count, centre, first, _ = state
    return centre, first / count, row_inputs[0] * (2 / numbers[0])


@jit
def variance_dx(elements: tl.tuple, row: tl.tuple) -> tl.tensor:
    centre, remainder, slope = row
    return (elements[0] - centre - remainder) * slope


@jit
def undefined_variance_dx(elements: tl.tuple, row: tl.tuple) -> tl.tensor:
    """PyTorch's choice with no degrees of freedom: g·∞ on both sides of the mean."""
    centre, remainder, slope = row
    return tl.abs(elements[0] - centre - remainder) * slope


@jit
def signed(elements: tl.tuple, numbers: tl.tuple) -> tl.tuple:
    """The first number is 1 for a maximum, and −1 for a minimum."""
    return (numbers[0] * elements[0],)


@jit
def extreme(state: tl.tuple, row_inputs: tl.tuple, numbers: tl.tuple) -> tl.tuple:
    top, ties = state
    return (tl.where(ties == ties, numbers[0] * top, ties),)


@jit
def extreme_share(state: tl.tuple, row_inputs: tl.tuple, numbers: tl.tuple) -> tl.tuple:
    """The extreme, each tie's gradient, and the others'. The second number is 1 to split g."""
    top, ties = state
    others = ties * 0
    share = tl.where(numbers[1] == 1, divide(row_inputs[0], ties), row_inputs[0] + others)
    return numbers[0] * top, share, others


@jit
def extreme_dx(elements: tl.tuple, row: tl.tuple) -> tl.tensor:
    return tl.where(elements[0] == row[0], row[1], row[2])
