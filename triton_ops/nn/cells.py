"""`LSTMCell` and `RNNCell`."""

from __future__ import annotations

import torch
from torch import Tensor

from triton_ops.autograd.cells import lstm_cell, rnn_cell

__all__ = ["LSTMCell", "RNNCell"]


def _check_ranks(cell: torch.nn.RNNCellBase, tensors: dict[str, Tensor]) -> None:
    """PyTorch's modules raise `ValueError` for these, where its functions raise `RuntimeError`."""
    for name, tensor in tensors.items():
        if isinstance(tensor, Tensor) and tensor.dim() not in (1, 2):
            raise ValueError(
                f"{type(cell).__name__}: Expected {name} to be 1D or 2D, "
                f"got {tensor.dim()}D instead"
            )


def _zero_state(cell: torch.nn.RNNCellBase, input: Tensor) -> Tensor:
    return input.new_zeros(*input.shape[:-1], cell.hidden_size)


class LSTMCell(torch.nn.LSTMCell):
    """`torch.nn.LSTMCell` on `triton_ops.lstm_cell`."""

    def forward(
        self, input: Tensor, hx: tuple[Tensor, Tensor] | None = None
    ) -> tuple[Tensor, Tensor]:
        if hx is None:
            zeros = _zero_state(self, input)
            hx = (zeros, zeros)
        _check_ranks(self, {"input": input, **dict(zip(("hx[0]", "hx[1]"), hx, strict=False))})
        return lstm_cell(input, hx, self.weight_ih, self.weight_hh, self.bias_ih, self.bias_hh)


class RNNCell(torch.nn.RNNCell):
    """`torch.nn.RNNCell` on `triton_ops.rnn_cell`, whose `nonlinearity` may also be `"relu6"`."""

    def forward(self, input: Tensor, hx: Tensor | None = None) -> Tensor:
        h = _zero_state(self, input) if hx is None else hx
        _check_ranks(self, {"input": input, "hidden": h})
        parameters = (self.weight_ih, self.weight_hh, self.bias_ih, self.bias_hh)
        return rnn_cell(input, h, *parameters, nonlinearity=self.nonlinearity)
