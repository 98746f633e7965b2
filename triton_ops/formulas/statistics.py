"""Statistics that can be built up a tile at a time, and merged.

`fold(state, values, lanes, AXIS)` adds a tile of values to a running state, and `merge`, with the
same signature, a tile of other states. `lanes` is the tile's mask, outside which it may hold
anything, and how many lanes of each row are inside.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from triton_ops._runtime.language import JitFunction, jit, tl
from triton_ops.formulas.elementary import INF

_LOG2_E = tl.constexpr(math.log2(math.e))


class Statistic(NamedTuple):
    """`empty` is the state of no elements. The values folded are the elements, or their `terms`."""

    fold: JitFunction
    merge: JitFunction
    empty: tuple[float, ...]
    terms: JitFunction | None = None

    def of(self, terms: JitFunction) -> Statistic:
        """The same statistic of `terms(elements, numbers)`, which returns a tuple."""
        return self._replace(terms=terms)

    def of_states(self) -> Statistic:
        return Statistic(self.merge, self.merge, self.empty)


@jit
def total(x: tl.tensor, AXIS: tl.constexpr) -> tl.tensor:
    return tl.sum(x, AXIS, keep_dims=True)


@jit
def inside(x: tl.tensor, lanes: tl.tuple) -> tl.tensor:
    return tl.where(lanes[0], x, 0)


@jit
def _ones(like: tl.tensor, lanes: tl.tuple) -> tl.tensor:
    return inside(tl.full(like.shape, 1, like.dtype), lanes)


@jit
def _candidates(x: tl.tensor, lanes: tl.tuple) -> tl.tensor:
    return tl.where(lanes[0], x, -INF)


@jit
def _largest(top: tl.tensor, x: tl.tensor, AXIS: tl.constexpr) -> tl.tensor:
    """Compiled, this drops a NaN, so the states below carry one in their other fields."""
    return tl.maximum(top, tl.max(x, AXIS, keep_dims=True))


@jit
def _merge_sums(state: tl.tuple, parts: tl.tuple, lanes: tl.tuple, AXIS: tl.constexpr) -> tl.tuple:
    added = ()
    for i in tl.static_range(len(state)):
        added = added + (state[i] + total(inside(parts[i], lanes), AXIS),)
    return added


# Moments: (n, c, Σ(x − c), Σ(x − c)²), about a centre c that follows the mean. The first moment
# holds what rounding keeps c from the mean, so that error cancels.


@jit
def _moved(state: tl.tuple, centre: tl.tensor) -> tl.tuple:
    """The two moments about another centre."""
    count, own_centre, first, second = state
    shift = own_centre - centre
    moved = first + count * shift
    return moved, second + shift * (first + moved)


@jit
def _recentred(state: tl.tuple, added: tl.tensor, pull: tl.tensor) -> tl.tuple:
    """Make room for `added` elements, whose distances from the centre sum to `pull`."""
    count = state[0] + added
    centre = state[1] + pull / tl.maximum(count, 1)
    first, second = _moved(state, centre)
    return count, centre, first, second


@jit
def _fold_moments(
    state: tl.tuple, values: tl.tuple, lanes: tl.tuple, AXIS: tl.constexpr
) -> tl.tuple:
    pull = total(inside(values[0] - state[1], lanes), AXIS)
    count, centre, first, second = _recentred(state, lanes[1], pull)
    deviation = inside(values[0] - centre, lanes)
    return (
        count,
        centre,
        first + total(deviation, AXIS),
        second + total(deviation * deviation, AXIS),
    )


@jit
def _merge_moments(
    state: tl.tuple, parts: tl.tuple, lanes: tl.tuple, AXIS: tl.constexpr
) -> tl.tuple:
    pull = total(inside(parts[0] * (parts[1] - state[1]), lanes), AXIS)
    count, centre, first, second = _recentred(state, total(inside(parts[0], lanes), AXIS), pull)
    moments = _merge_sums((first, second), _moved(parts, centre), lanes, AXIS)
    return (count, centre) + moments


# An extreme: the maximum, and how many elements tie for it, which is NaN after a NaN.


@jit
def _ties_for(top: tl.tensor, state: tl.tuple) -> tl.tensor:
    return state[1] * (state[0] == top).to(top.dtype)


@jit
def _fold_extreme(
    state: tl.tuple, values: tl.tuple, lanes: tl.tuple, AXIS: tl.constexpr
) -> tl.tuple:
    x = _candidates(values[0], lanes)
    top = _largest(state[0], x, AXIS)
    ties = tl.where(x == top, _ones(x, lanes), tl.where(x == x, 0, x))
    return top, _ties_for(top, state) + total(ties, AXIS)


@jit
def _merge_extreme(
    state: tl.tuple, parts: tl.tuple, lanes: tl.tuple, AXIS: tl.constexpr
) -> tl.tuple:
    top = _largest(state[0], _candidates(parts[0], lanes), AXIS)
    return top, _ties_for(top, state) + total(inside(_ties_for(top, parts), lanes), AXIS)


# Exponentials: the maximum m, and Σ exp(x − m).


@jit
def shift_of(top: tl.tensor) -> tl.tensor:
    """What to subtract before exp: the maximum, unless every element so far is −∞."""
    return tl.where(top == -INF, 0, top)


@jit
def share_of(x: tl.tensor, shift: tl.tensor) -> tl.tensor:
    """exp(x − shift), for use beside terms near 1. exp2 skips exp's care for subnormal results."""
    return tl.exp2((x - shift) * _LOG2_E)


@jit
def _add_exponentials(
    state: tl.tuple, x: tl.tensor, factors: tl.tensor, AXIS: tl.constexpr
) -> tl.tuple:
    top = _largest(state[0], x, AXIS)
    shift = shift_of(top)
    return top, state[1] * share_of(state[0], shift) + total(factors * share_of(x, shift), AXIS)


@jit
def _fold_exponentials(
    state: tl.tuple, values: tl.tuple, lanes: tl.tuple, AXIS: tl.constexpr
) -> tl.tuple:
    return _add_exponentials(state, _candidates(values[0], lanes), 1.0, AXIS)


@jit
def _merge_exponentials(
    state: tl.tuple, parts: tl.tuple, lanes: tl.tuple, AXIS: tl.constexpr
) -> tl.tuple:
    return _add_exponentials(state, _candidates(parts[0], lanes), inside(parts[1], lanes), AXIS)


# Gaps: the exponentials, then Σ q and Σ q·(m − x) for weights q. Measured from the maximum, the
# terms of the last sum do not cancel however large x is.


@jit
def gap(x: tl.tensor, q: tl.tensor, top: tl.tensor) -> tl.tensor:
    # A NaN that this hides is still in the sum of the exponentials.
    return q * tl.where(q == 0, 0, shift_of(top) - x)


@jit
def _gaps_below(
    top: tl.tensor, state: tl.tuple, x: tl.tensor, q: tl.tensor, AXIS: tl.constexpr
) -> tl.tensor:
    return state[3] + gap(state[0], state[2], top) + total(gap(x, q, top), AXIS)


@jit
def _fold_gaps(state: tl.tuple, values: tl.tuple, lanes: tl.tuple, AXIS: tl.constexpr) -> tl.tuple:
    """The values are x and its weights q, which are ones if left out."""
    top, exponentials = _fold_exponentials(state, values, lanes, AXIS)
    if len(values) == 1:
        weights = _ones(values[0], lanes)
        mass = lanes[1]
    else:
        weights = inside(values[1], lanes)
        mass = total(weights, AXIS)
    return top, exponentials, state[2] + mass, _gaps_below(top, state, values[0], weights, AXIS)


@jit
def _merge_gaps(state: tl.tuple, parts: tl.tuple, lanes: tl.tuple, AXIS: tl.constexpr) -> tl.tuple:
    top, exponentials = _merge_exponentials(state, parts, lanes, AXIS)
    gaps = _gaps_below(top, state, parts[0], inside(parts[2], lanes), AXIS)
    rest = _merge_sums((state[2], gaps), (parts[2], parts[3]), lanes, AXIS)
    return (top, exponentials) + rest


# Expected gaps: the exponentials, then Σ exp(x − m)·(m − x), from which the entropy follows.


@jit
def _moved_gaps(state: tl.tuple, top: tl.tensor) -> tl.tensor:
    """The last sum, about a higher maximum."""
    share = share_of(state[0], shift_of(top))
    return share * state[2] + gap(state[0], share * state[1], top)


@jit
def _fold_expected_gaps(
    state: tl.tuple, values: tl.tuple, lanes: tl.tuple, AXIS: tl.constexpr
) -> tl.tuple:
    top, exponentials = _fold_exponentials(state, values, lanes, AXIS)
    x = _candidates(values[0], lanes)
    gaps = total(gap(x, share_of(x, shift_of(top)), top), AXIS)
    return top, exponentials, _moved_gaps(state, top) + gaps


@jit
def _merge_expected_gaps(
    state: tl.tuple, parts: tl.tuple, lanes: tl.tuple, AXIS: tl.constexpr
) -> tl.tuple:
    top, exponentials = _merge_exponentials(state, parts, lanes, AXIS)
    gaps = total(inside(_moved_gaps(parts, top), lanes), AXIS)
    return top, exponentials, _moved_gaps(state, top) + gaps


def sums(count: int) -> Statistic:
    """The sums of the first `count` values."""
    return Statistic(_merge_sums, _merge_sums, (0.0,) * count)


SUM = sums(1)
GAPS = Statistic(_fold_gaps, _merge_gaps, (-math.inf, 0.0, 0.0, 0.0))
EXPECTED_GAPS = Statistic(_fold_expected_gaps, _merge_expected_gaps, (-math.inf, 0.0, 0.0))
MOMENTS = Statistic(_fold_moments, _merge_moments, (0.0, 0.0, 0.0, 0.0))
EXTREME = Statistic(_fold_extreme, _merge_extreme, (-math.inf, 0.0))
EXPONENTIALS = Statistic(_fold_exponentials, _merge_exponentials, (-math.inf, 0.0))
