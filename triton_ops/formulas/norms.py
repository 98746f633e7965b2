"""RMSNorm and LayerNorm, as the stages of a `RowReduction`.

With x̂ = (x − mean)·scale and h = g·weight, the result is x̂·weight + bias, and its gradient is
scale·(h − x̂·mean(h·x̂) − mean(h)). RMSNorm leaves out the first and the last mean.

A row's statistics are (scale,) or (scale, mean). The numbers are (length, eps, weight's offset).
"""

from __future__ import annotations

from typing import NamedTuple

from triton_ops._runtime.language import jit, tl
from triton_ops.formulas.elementary import divide, narrow, sqrt


class Places(NamedTuple):
    """Where each optional tensor is among those loaded, or 0; and the dtype of the residual sum.

    In a backward pass, `residual` is the place of that sum's gradient.
    """

    weight: int
    bias: int
    residual: int
    sum_dtype: tl.dtype


@jit
def _optional(loaded: tl.tuple, AT: tl.constexpr) -> tl.tensor:
    if AT > 0:
        return loaded[AT]
    else:
        return tl.full((), 0, loaded[0].dtype)


@jit
def _weight(loaded: tl.tuple, numbers: tl.tuple, PLACES: tl.constexpr) -> tl.tensor:
    if PLACES.weight > 0:
        return loaded[PLACES.weight] + numbers[2]
    else:
        return tl.full((), 1, loaded[0].dtype)


@jit
def _standardised(x: tl.tensor, statistics: tl.tuple) -> tl.tensor:
    if len(statistics) > 1:
        x = x - statistics[1]
    return x * statistics[0]


@jit
def forward_elements(
    loaded: tl.tuple, row_inputs: tl.tuple, numbers: tl.tuple, PLACES: tl.constexpr
) -> tl.tuple:
    """(x, weight, bias). The sum is rounded as it is stored, since the backward pass reads that."""
    x = loaded[0]
    if PLACES.residual > 0:
        x = narrow(x + loaded[PLACES.residual], PLACES.sum_dtype).to(x.dtype)
    return x, _weight(loaded, numbers, PLACES), _optional(loaded, PLACES.bias)


@jit
def squares(elements: tl.tuple, numbers: tl.tuple) -> tl.tuple:
    return (elements[0] * elements[0],)


@jit
def _inverse_root(x: tl.tensor) -> tl.tensor:
    """Correctly rounded steps, as this runs once a row and scales all of it."""
    return divide(tl.zeros_like(x) + 1, sqrt(x))


@jit
def root_mean_square(state: tl.tuple, row_inputs: tl.tuple, numbers: tl.tuple) -> tl.tuple:
    return (_inverse_root(state[0] / numbers[0] + numbers[1]),)


@jit
def scale_and_mean(state: tl.tuple, row_inputs: tl.tuple, numbers: tl.tuple) -> tl.tuple:
    count, centre, first, second = state
    shift = first / count
    return _inverse_root(second / count - shift * shift + numbers[1]), centre + shift


@jit
def normalised(elements: tl.tuple, row: tl.tuple) -> tl.tensor:
    x, weight, bias = elements
    return _standardised(x, row) * weight + bias


@jit
def residual_sum(elements: tl.tuple, row: tl.tuple) -> tl.tensor:
    return elements[0]


@jit
def backward_elements(
    loaded: tl.tuple, row_inputs: tl.tuple, numbers: tl.tuple, PLACES: tl.constexpr
) -> tl.tuple:
    """(x̂, h, g, the sum's own gradient), from (x, g, …) and the statistics as row inputs."""
    h = loaded[1] * _weight(loaded, numbers, PLACES)
    return _standardised(loaded[0], row_inputs), h, loaded[1], _optional(loaded, PLACES.residual)


@jit
def projections(elements: tl.tuple, numbers: tl.tuple) -> tl.tuple:
    return elements[1] * elements[0], elements[1]


@jit
def scale_and_means(state: tl.tuple, row_inputs: tl.tuple, numbers: tl.tuple) -> tl.tuple:
    row = (row_inputs[0],)
    for i in tl.static_range(len(state)):
        row = row + (state[i] / numbers[0],)
    return row


@jit
def dx(elements: tl.tuple, row: tl.tuple) -> tl.tensor:
    standardised, h, _, passed_on = elements
    if len(row) > 2:
        h = h - row[2]
    return row[0] * (h - standardised * row[1]) + passed_on


@jit
def dweight(elements: tl.tuple, row: tl.tuple) -> tl.tensor:
    return elements[2] * elements[0]


@jit
def dbias(elements: tl.tuple, row: tl.tuple) -> tl.tensor:
    return elements[2]
