"""Turns pairs of features (a, b) to (a·cos − b·sin, b·cos + a·sin), each with its own angles."""

from __future__ import annotations

from typing import NamedTuple

from triton_ops._runtime.language import jit, tl
from triton_ops.kernels.common.addressing import known_multiple
from triton_ops.kernels.common.memory import store

_SIZES = ["first_heads", "heads", "row_count", "tokens", "pairs", "width", "steps", "splits"]


class Form(NamedTuple):
    """A tile is `tokens` by `pairs`, and `rest` more features that are only copied.

    `multiple` divides the number of pairs, the width, and every stride but the features'.
    """

    tokens: int
    pairs: int
    rest: int
    multiple: int
    interleaved: bool
    transposed: bool
    compute: tl.dtype
    index: tl.dtype


@jit
def _rows(
    tensor: tl.tuple, batch: tl.tensor, head: tl.tensor, token: tl.tensor, FORM: tl.constexpr
) -> tl.tuple:
    """Pointers to some tokens' first features, and the features' stride."""
    pointer, strides = tensor
    offset = batch * known_multiple(strides[0], FORM.multiple)
    offset += head * known_multiple(strides[1], FORM.multiple)
    return pointer + offset + token * known_multiple(strides[2], FORM.multiple), strides[3]


@jit
def _load_pairs(rows: tl.tuple, live: tl.tensor, pairs: tl.tensor, FORM: tl.constexpr) -> tl.tuple:
    start, step = rows
    if FORM.interleaved:
        column = tl.arange(0, 2 * FORM.pairs)[None, :].to(FORM.index)
        both = tl.load(start + column * step, live & (column < 2 * pairs)).to(FORM.compute)
        a, b = tl.split(tl.reshape(both, (FORM.tokens, FORM.pairs, 2)))
    else:
        column = tl.arange(0, FORM.pairs)[None, :].to(FORM.index)
        a = tl.load(start + column * step, live & (column < pairs)).to(FORM.compute)
        b = tl.load(start + (pairs + column) * step, live & (column < pairs)).to(FORM.compute)
    return a, b


@jit
def _store_pairs(
    rows: tl.tuple, values: tl.tuple, live: tl.tensor, pairs: tl.tensor, FORM: tl.constexpr
) -> None:
    start, step = rows
    if FORM.interleaved:
        column = tl.arange(0, 2 * FORM.pairs)[None, :].to(FORM.index)
        both = tl.reshape(tl.join(values[0], values[1]), (FORM.tokens, 2 * FORM.pairs))
        store(start + column * step, both, live & (column < 2 * pairs))
    else:
        column = tl.arange(0, FORM.pairs)[None, :].to(FORM.index)
        store(start + column * step, values[0], live & (column < pairs))
        store(start + (pairs + column) * step, values[1], live & (column < pairs))


@jit(do_not_specialize=_SIZES)
def rotary_kernel(
    cos: tl.tuple,
    sin: tl.tuple,
    sources: tl.tuple,
    targets: tl.tuple,
    first_heads: tl.tensor,
    heads: tl.tensor,
    row_count: tl.tensor,
    tokens: tl.tensor,
    pairs: tl.tensor,
    width: tl.tensor,
    steps: tl.tensor,
    splits: tl.tensor,
    FORM: tl.constexpr,
) -> None:
    """Each program loads the tables for a tile of tokens, and turns `steps` heads with them.

    Every tensor comes with its four strides. The `heads` of the one or two sources are numbered in
    one run, in which the first has `first_heads`. The gradient is the `transposed` turn.
    """
    program = tl.program_id(0).to(FORM.index)
    row = program // splits * FORM.tokens + tl.arange(0, FORM.tokens)[:, None]
    batch, token, live = row // tokens, row % tokens, row < row_count
    pairs, width = known_multiple(pairs, FORM.multiple), known_multiple(width, FORM.multiple)
    cos_a, cos_b = _load_pairs(_rows(cos, batch, 0, token, FORM), live, pairs, FORM)
    sin_a, sin_b = _load_pairs(_rows(sin, batch, 0, token, FORM), live, pairs, FORM)
    if FORM.transposed:
        sin_a, sin_b = -sin_b, -sin_a

    begin = program % splits * steps
    for i in tl.static_range(len(sources)):
        first = 0 if i == 0 else first_heads
        end = tl.minimum(begin + steps, first_heads if i == 0 else heads)
        for number in range(tl.maximum(begin, first), end):
            head = tl.cast(number - first, FORM.index)
            source = _rows(sources[i], batch, head, token, FORM)
            target = _rows(targets[i], batch, head, token, FORM)
            a, b = _load_pairs(source, live, pairs, FORM)
            _store_pairs(target, (a * cos_a - b * sin_a, b * cos_b + a * sin_b), live, pairs, FORM)
            if FORM.rest > 0:
                column = 2 * pairs + tl.arange(0, FORM.rest)[None, :].to(FORM.index)
                inside = live & (column < width)
                copied = tl.load(source[0] + column * source[1], inside)
                tl.store(target[0] + column * target[1], copied, inside)
