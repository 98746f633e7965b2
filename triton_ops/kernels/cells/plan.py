"""Plans and launches an LSTM cell's gate kernels."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from triton_ops._runtime.dtypes import compute_dtype, index_dtype
from triton_ops._runtime.launch import allocate, launch
from triton_ops._runtime.layout import Ints, ceil_div, vector_multiple
from triton_ops._runtime.tuning import Tunable
from triton_ops.formulas.elementary import identity
from triton_ops.kernels.cells.kernels import lstm_backward_kernel, lstm_kernel
from triton_ops.kernels.engines.pointwise import map_into


def _tunable(name: str, shapes: Sequence[Ints], steps: int) -> Tunable:
    """A tile is `rows` by `bytes` of each gate. A program walks `steps` tiles down the batch."""
    configs = [
        {"rows": rows, "bytes": size, "warps": warps, "steps": steps}
        for rows, size, warps in shapes
    ]
    small = {"rows": 4, "bytes": 32, "warps": 1, "steps": min(steps, 2)}
    return Tunable(name, configs[0], small=small, candidates=configs)


_FORWARD = _tunable("lstm.forward", [(8, 256, 4), (4, 512, 4), (16, 256, 8)], steps=1)
# Up to 256 rows, one program holds a bias's whole sum and no second launch is needed.
_BACKWARD = _tunable("lstm.backward", [(32, 128, 8), (32, 64, 4), (16, 128, 4)], steps=8)


class _Plan(NamedTuple):
    grid: tuple[int]
    walks: int
    steps: int
    geometry: tuple[Any, ...]
    meta: dict[str, Any]


def _plan(
    tunable: Tunable,
    shape: Ints,
    bias_strides: Ints,
    state_strides: tuple[Ints, ...],
    dtype: torch.dtype,
    device: torch.device,
) -> _Plan:
    batch, hidden = shape
    config = tunable.on(device)
    units = config["bytes"] // dtype.itemsize
    # An empty batch still takes a walk, which writes the bias's zeros.
    walks = max(ceil_div(batch, config["rows"] * config["steps"]), 1)
    reaches = [batch * down + hidden * across for down, across in state_strides]
    meta = {
        "MULTIPLE": min(vector_multiple(n) for n in (hidden, *(down for down, _ in state_strides))),
        "INDEX": index_dtype(max(4 * hidden * max((batch, *bias_strides)), *reaches)),
        "ROWS": config["rows"],
        "UNITS": units,
        "num_warps": config["warps"],
    }
    geometry = (batch, hidden, bias_strides, state_strides)
    return _Plan((walks * ceil_div(hidden, units),), walks, config["steps"], geometry, meta)


def _planned(tunable: Tunable, biases: Sequence[Tensor], c: Tensor, *others: Any) -> _Plan:
    bias_strides = tuple([bias.stride(0) for bias in biases])
    state_strides = tuple([(0, 0) if t is None else t.stride() for t in (c, *others)])
    return _plan(tunable, c.shape, bias_strides, state_strides, c.dtype, c.device)


def gates_into(
    next_h: Tensor, next_c: Tensor, products: Tensor, biases: tuple[Tensor, ...], c: Tensor
) -> None:
    """`c` is (batch, hidden), and the outputs are dense."""
    plan = _planned(_FORWARD, biases, c)
    arguments = (products, biases, c, next_h, next_c, *plan.geometry)
    launch(lstm_kernel, plan.grid, c.device, *arguments, **plan.meta)


def gate_gradients_into(
    outputs: Sequence[Tensor | None],
    incoming: Sequence[Tensor | None],
    products: Tensor,
    biases: tuple[Tensor, ...],
    c: Tensor,
) -> None:
    """From the gradients of h′ and c′, fill the dense ones of `products`, a bias and c."""
    plan, (d_products, dbias, dc) = _planned(_BACKWARD, biases, c, *incoming), outputs
    parts, wide = dbias, compute_dtype(c.dtype)
    if dbias is not None and plan.walks > 1:
        parts = allocate((plan.walks, *dbias.shape), wide, c.device)
    arguments = (products, biases, c, *incoming, d_products, dc, parts, *plan.geometry, plan.steps)
    launch(lstm_backward_kernel, plan.grid, c.device, *arguments, **plan.meta)
    if dbias is not None and parts is not None and parts is not dbias:
        map_into((dbias,), (identity,), (parts,), wide)
