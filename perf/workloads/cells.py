"""One step of an LSTM and of a plain recurrent cell, with their products."""

from __future__ import annotations

import torch
from torch import Tensor

import triton_ops
from triton_ops.perf.workloads.base.kinds import COUNTED, TINY, Budget, Maker, Operator


def _inputs(make: Maker, gates: int, states: int) -> list[Tensor]:
    """The input is narrow, so that the gates and not PyTorch's products move most of the bytes."""
    if make.size < COUNTED:
        batch, hidden = (2, 3) if make.size <= TINY else (11, 18)
    else:
        hidden = make.matrix()[1] // 4
        batch = make.size // hidden
    features, rows, bound = min(hidden + 1, 32), gates * hidden, hidden**-0.5
    parameters = ((rows, features), (rows, hidden), (rows,), (rows,))
    return [
        make.normal(batch, features),
        *(make.normal(batch, hidden) for _ in range(states)),
        # As `torch.nn.LSTMCell` initialises them.
        *(make.uniform(*shape, low=-bound, high=bound) for shape in parameters),
    ]


def _products_floor(input: Tensor, h: Tensor, w_ih: Tensor, w_hh: Tensor) -> float:
    """Six products touch each factor three times. They write the gates, read and write them again
    to add the second product, and read their gradient four times."""
    gates = h.nbytes * len(w_hh) / h.shape[1]
    return 3 * sum(t.nbytes for t in (input, h, w_ih, w_hh)) + 7 * gates


def _lstm_floor(input: Tensor, h: Tensor, c: Tensor, *parameters: Tensor) -> float:
    """Forward reads four gates and c, and writes two states. Backward reads those five and two
    gradients, and writes five."""
    return _products_floor(input, h, *parameters[:2]) + (7 + 12) * h.nbytes


def _rnn_floor(input: Tensor, h: Tensor, *parameters: Tensor) -> float:
    return _products_floor(input, h, *parameters[:2]) + (2 + 3) * h.nbytes


WORKLOADS = [
    Operator(
        name="lstm_cell",
        inputs=lambda make: _inputs(make, gates=4, states=2),
        ours=lambda input, h, c, *parameters: triton_ops.lstm_cell(input, (h, c), *parameters),
        eager=lambda input, h, c, *parameters: torch.lstm_cell(input, (h, c), *parameters),
        floor=_lstm_floor,
        budget=Budget(launches=9),
        real_size=2**24,
    ),
    Operator(
        name="rnn_cell",
        inputs=lambda make: _inputs(make, gates=1, states=1),
        ours=triton_ops.rnn_cell,
        eager=torch.rnn_tanh_cell,
        floor=_rnn_floor,
        budget=Budget(launches=9),
        real_size=2**24,
    ),
]
