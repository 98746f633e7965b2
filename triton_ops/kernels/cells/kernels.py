"""An LSTM cell's gate arithmetic: one kernel each way, between products that PyTorch runs.

`products` is input·w_ihᵀ + h·w_hhᵀ, dense and of shape (batch, 4·hidden). The backward kernel
recomputes the gates from it, so the forward kernel writes nothing but the new state.
"""

from __future__ import annotations

from triton_ops._runtime.language import jit, tl
from triton_ops.formulas.cells import lstm, lstm_gradients
from triton_ops.kernels.common.addressing import known_multiple
from triton_ops.kernels.common.memory import store, widen


@jit
def _biases(
    biases: tl.tuple, strides: tl.tuple, unit: tl.tensor, hidden: tl.tensor, like: tl.tensor
) -> tl.tuple:
    """For each gate, the sum of the biases that there are."""
    found = ()
    for gate in tl.static_range(4):
        total = widen(tl.zeros(unit.shape, like.dtype.element_ty))
        for i in tl.static_range(len(biases)):
            total += widen(tl.load(biases[i] + (gate * hidden + unit) * strides[i], unit < hidden))
        found = found + (total,)
    return found


@jit
def _gates(first: tl.tensor, biases: tl.tuple, hidden: tl.tensor, mask: tl.tensor) -> tl.tuple:
    found = ()
    for gate in tl.static_range(4):
        found = found + (widen(tl.load(first + gate * hidden, mask)) + biases[gate],)
    return found


@jit
def _state(
    state: tl.tensor,
    strides: tl.tuple,
    row: tl.tensor,
    unit: tl.tensor,
    mask: tl.tensor,
    MULTIPLE: tl.constexpr,
) -> tl.tensor:
    """A tile of a (batch, hidden) tensor of any strides."""
    offsets = row * known_multiple(strides[0], MULTIPLE) + unit * strides[1]
    return widen(tl.load(state + offsets, mask))


@jit(do_not_specialize=["batch", "hidden"])
def lstm_kernel(
    products: tl.tensor,
    biases: tl.tuple,
    c: tl.tensor,
    next_h: tl.tensor,
    next_c: tl.tensor,
    batch: tl.tensor,
    hidden: tl.tensor,
    bias_strides: tl.tuple,
    state_strides: tl.tuple,
    MULTIPLE: tl.constexpr,
    INDEX: tl.constexpr,
    ROWS: tl.constexpr,
    UNITS: tl.constexpr,
) -> None:
    """Each program reads a tile of c and of each gate, and writes that tile of h′ and c′."""
    hidden = known_multiple(hidden.to(INDEX), MULTIPLE)
    program, across = tl.program_id(0).to(INDEX), tl.cdiv(hidden, UNITS)
    row = program // across * ROWS + tl.arange(0, ROWS)[:, None]
    unit = program % across * UNITS + tl.arange(0, UNITS)[None, :]
    mask = (row < batch) & (unit < hidden)
    added = _biases(biases, bias_strides, unit, hidden, products)
    gates = _gates(products + row * 4 * hidden + unit, added, hidden, mask)
    h, cell = lstm(gates, _state(c, state_strides[0], row, unit, mask, MULTIPLE))
    store(next_h + row * hidden + unit, h, mask)
    store(next_c + row * hidden + unit, cell, mask)


@jit(do_not_specialize=["batch", "hidden", "steps"])
def lstm_backward_kernel(
    products: tl.tensor,
    biases: tl.tuple,
    c: tl.tensor,
    g_h: tl.tensor,
    g_c: tl.tensor,
    d_products: tl.tensor,
    dc: tl.tensor,
    bias_parts: tl.tensor,
    batch: tl.tensor,
    hidden: tl.tensor,
    bias_strides: tl.tuple,
    state_strides: tl.tuple,
    steps: tl.tensor,
    MULTIPLE: tl.constexpr,
    INDEX: tl.constexpr,
    ROWS: tl.constexpr,
    UNITS: tl.constexpr,
) -> None:
    """Each program walks `steps` tiles down the batch, and writes their gradients to the gates and
    to c, then one part of the bias's. An incoming or outgoing gradient may be `None`."""
    hidden = known_multiple(hidden.to(INDEX), MULTIPLE)
    program, across = tl.program_id(0).to(INDEX), tl.cdiv(hidden, UNITS)
    walk = program // across
    unit = program % across * UNITS + tl.arange(0, UNITS)[None, :]
    added = _biases(biases, bias_strides, unit, hidden, products)

    zeros = tl.zeros((ROWS, UNITS), added[0].dtype)
    totals = (zeros, zeros, zeros, zeros)
    end = tl.minimum((walk + 1) * steps, tl.cdiv(batch, ROWS))
    # The sums and biases take too many registers for other warps to hide the loads, so these are
    # started two steps ahead.
    for tile in tl.range(walk * steps, end, num_stages=3):
        row = tl.cast(tile, INDEX) * ROWS + tl.arange(0, ROWS)[:, None]
        mask = (row < batch) & (unit < hidden)
        first = row * 4 * hidden + unit
        from_h, from_c = zeros, zeros
        if g_h is not None:
            from_h = _state(g_h, state_strides[1], row, unit, mask, MULTIPLE)
        if g_c is not None:
            from_c = _state(g_c, state_strides[2], row, unit, mask, MULTIPLE)
        gates = _gates(products + first, added, hidden, mask)
        cell = _state(c, state_strides[0], row, unit, mask, MULTIPLE)
        to_gates, to_c = lstm_gradients(from_h, from_c, gates, cell)
        if dc is not None:
            store(dc + row * hidden + unit, to_c, mask)
        summed = ()
        for gate in tl.static_range(4):
            if d_products is not None:
                store(d_products + first + gate * hidden, to_gates[gate], mask)
            summed = summed + (totals[gate] + tl.where(mask, to_gates[gate], 0.0),)
        totals = summed

    if bias_parts is not None:
        for gate in tl.static_range(4):
            part = bias_parts + (walk * 4 + gate) * hidden + unit
            store(part, tl.sum(totals[gate], 0, keep_dims=True), unit < hidden)
