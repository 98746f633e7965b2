"""Cross entropy and negative log likelihood, as the stages of a `RowReduction`.

With p = softmax(x), class weights w and C classes, a row's loss is −Σ q·ln p and its gradient is
p·Σq − q, where q = w·((1 − ε)·t + ε/C) and t is the soft target, or the hard one made one-hot.

The elements are x, then t if it is soft, then w if there is one; the numbers are (1 − ε, ε/C).
A forward pass finds each row's loss and its share of the mean's divisor. In a backward pass
`row_inputs` is g, and then that divisor if there is one.
"""

from __future__ import annotations

from triton_ops._runtime.language import jit, tl
from triton_ops.formulas.elementary import INF
from triton_ops.formulas.statistics import share_of, shift_of


@jit
def weighted(weight: tl.tensor, x: tl.tensor) -> tl.tensor:
    """weight·x, where a weight of 0 silences an infinity too."""
    return weight * tl.where((weight == 0) & (tl.abs(x) == INF), 0, x)


@jit
def _weights(elements: tl.tuple, AT: tl.constexpr) -> tl.tensor:
    if len(elements) > AT:
        return elements[AT]
    else:
        return tl.full(elements[0].shape, 1, elements[0].dtype)


@jit
def _target_weight(target: tl.tuple) -> tl.tensor:
    live, elements = target
    return tl.where(live, _weights(elements, 1), 0)


@jit
def _incoming(row_inputs: tl.tuple) -> tl.tensor:
    if len(row_inputs) > 1:
        return row_inputs[0] / row_inputs[1]
    else:
        return row_inputs[0]


@jit
def mean_loss(state: tl.tuple, row_inputs: tl.tuple, numbers: tl.tuple) -> tl.tuple:
    return state[0] / state[1], state[1]


@jit
def likelihood(
    state: tl.tuple, row_inputs: tl.tuple, numbers: tl.tuple, target: tl.tuple
) -> tl.tuple:
    weight = _target_weight(target)
    return tl.where(target[0], weighted(weight, -target[1][0]), 0), weight


@jit
def likelihood_slope(
    state: tl.tuple, row_inputs: tl.tuple, numbers: tl.tuple, target: tl.tuple
) -> tl.tuple:
    """The only element is w, if there is one."""
    slope = -_incoming(row_inputs)
    if len(target[1]) > 0:
        slope *= target[1][0]
    return (slope,)


@jit
def likelihood_dx(elements: tl.tuple, row: tl.tuple, at_target: tl.tensor) -> tl.tensor:
    return tl.where(at_target, row[0], 0)


@jit
def _surprise(state: tl.tuple, x: tl.tensor) -> tl.tensor:
    """−ln p. The maximum is subtracted first, since adding it to the logarithm would round."""
    return shift_of(state[0]) - x + tl.log(state[1])


@jit
def _weighted_surprises(state: tl.tuple) -> tl.tensor:
    _, exponentials, mass, gaps = state
    return gaps + mass * tl.log(exponentials)


@jit
def hard_loss(
    state: tl.tuple, row_inputs: tl.tuple, numbers: tl.tuple, target: tl.tuple
) -> tl.tuple:
    """A state longer than the exponentials' is that of `GAPS`, for label smoothing."""
    live, elements = target
    weight = _target_weight(target)
    loss = weighted(numbers[0] * weight, _surprise(state, elements[0]))
    if len(state) > 2:
        loss += numbers[1] * _weighted_surprises(state)
    return tl.where(live, loss, 0), weight


@jit
def hard_slopes(
    state: tl.tuple, row_inputs: tl.tuple, numbers: tl.tuple, target: tl.tuple
) -> tl.tuple:
    """The shift; then g times the factor of exp(x − shift), the target's q, and the others' q/w."""
    g = tl.where(target[0], _incoming(row_inputs), 0)
    on_target = g * numbers[0] * _target_weight(target)
    on_all = g * numbers[1]
    mass = on_target
    if len(state) > 2:
        mass = on_target + on_all * state[2]
    return shift_of(state[0]), mass / state[1], on_target, on_all


@jit
def hard_dx(elements: tl.tuple, row: tl.tuple, at_target: tl.tensor) -> tl.tensor:
    shift, factor, on_target, _ = row
    return share_of(elements[0], shift) * factor - tl.where(at_target, on_target, 0)


@jit
def smoothed_dx(elements: tl.tuple, row: tl.tuple, at_target: tl.tensor) -> tl.tensor:
    return hard_dx(elements, row, at_target) - row[3] * _weights(elements, 1)


@jit
def _soft_q(elements: tl.tuple, keep: tl.tensor, spread: tl.tensor) -> tl.tensor:
    return _weights(elements, 2) * (keep * elements[1] + spread)


@jit
def soft_terms(elements: tl.tuple, numbers: tl.tuple) -> tl.tuple:
    return elements[0], _soft_q(elements, numbers[0], numbers[1])


@jit
def soft_loss(state: tl.tuple, row_inputs: tl.tuple, numbers: tl.tuple) -> tl.tuple:
    return _weighted_surprises(state), tl.full(state[0].shape, 1, state[0].dtype)


@jit
def soft_slopes(state: tl.tuple, row_inputs: tl.tuple, numbers: tl.tuple) -> tl.tuple:
    return state[0], state[1], state[2] / state[1], _incoming(row_inputs), numbers[0], numbers[1]


@jit
def soft_dx(elements: tl.tuple, row: tl.tuple) -> tl.tensor:
    top, _, factor, g, keep, spread = row
    return g * (share_of(elements[0], shift_of(top)) * factor - _soft_q(elements, keep, spread))


@jit
def soft_dt(elements: tl.tuple, row: tl.tuple) -> tl.tensor:
    _, _, _, g, keep, _ = row
    return weighted(g * keep * _weights(elements, 2), _surprise(row, elements[0]))


@jit
def soft_dw(
    x: tl.tensor,
    t: tl.tensor,
    top: tl.tensor,
    exponentials: tl.tensor,
    g: tl.tensor,
    divisor: tl.tensor,
    keep: tl.tensor,
    spread: tl.tensor,
) -> tl.tensor:
    """One row's term. This sum runs across the rows, so it is a formula of the pointwise engine."""
    return weighted(g / divisor * _soft_q((x, t), keep, spread), _surprise((top, exponentials), x))
