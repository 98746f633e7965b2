"""Plans and launches an LSTM cell's gate kernels."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from triton_ops._runtime.dtypes import compute_dtype, index_dtype
from triton_ops._runtime.language import JitFunction
from triton_ops._runtime.launch import allocate, launch
from triton_ops._runtime.layout import Ints, ceil_div, vector_multiple
from triton_ops._runtime.tuning import Config, Tunable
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


def _run(
    kernel: JitFunction, config: Config, tensors: Sequence[Any], states: Sequence[Any], *rest: int
) -> None:
    """`tensors` open the kernel's arguments. `states` are c and the incoming gradients."""
    c, bias_strides = states[0], tuple([bias.stride(0) for bias in tensors[1]])
    strides = tuple([(0, 0) if t is None else t.stride() for t in states])
    (batch, hidden), units = c.shape, config["bytes"] // c.itemsize
    reaches = [batch * down + hidden * across for down, across in strides]
    launch(
        kernel, (_walks(config, batch) * ceil_div(hidden, units),), c.device,
        *tensors, batch, hidden, bias_strides, strides, *rest,
        MULTIPLE=min(vector_multiple(n) for n in (hidden, *(down for down, _ in strides))),
        INDEX=index_dtype(max(4 * hidden * max((batch, *bias_strides)), *reaches)),
        ROWS=config["rows"], UNITS=units, num_warps=config["warps"],
    )  # fmt: skip


def _walks(config: Config, batch: int) -> int:
    # An empty batch still takes a walk, which writes the bias's zeros.
    return max(ceil_div(batch, config["rows"] * config["steps"]), 1)


def gates_into(
    next_h: Tensor, next_c: Tensor, products: Tensor, biases: tuple[Tensor, ...], c: Tensor
) -> None:
    """`c` is (batch, hidden), and the outputs are dense."""
    _run(lstm_kernel, _FORWARD.on(c.device), (products, biases, c, next_h, next_c), (c,))


def gate_gradients_into(
    outputs: Sequence[Any],
    incoming: Sequence[Tensor | None],
    products: Tensor,
    biases: tuple[Tensor, ...],
    c: Tensor,
) -> None:
    """From the gradients of h′ and c′, fill the dense ones of `products`, a bias and c."""
    config, (d_products, dbias, dc) = _BACKWARD.on(c.device), outputs
    parts, wide, walks = dbias, compute_dtype(c.dtype), _walks(config, len(c))
    if dbias is not None and walks > 1:
        parts = allocate((walks, *dbias.shape), wide, c.device)
    tensors = (products, biases, c, *incoming, d_products, dc, parts)
    _run(lstm_backward_kernel, config, tensors, (c, *incoming), config["steps"])
    if parts is not dbias:
        map_into((dbias,), (identity,), (parts,), wide)
