"""Gated linear units: activation(gate)·up."""

from __future__ import annotations

from triton_ops._runtime.language import jit, tl
from triton_ops.formulas.activations import (
    coarse_gelu,
    coarse_gelu_dx,
    gelu,
    gelu_dx,
    gelu_tanh,
    gelu_tanh_dx,
    silu,
    silu_dx,
)

# KIND is an index into these: SiLU, and then the forms of GELU.
KINDS = ("silu", "none", "tanh", "16-bit")


@jit
def gated(gate: tl.tensor, up: tl.tensor, KIND: tl.constexpr) -> tl.tensor:
    if KIND == 0:
        return silu(gate) * up
    elif KIND == 1:
        return gelu(gate) * up
    elif KIND == 2:
        return gelu_tanh(gate) * up
    else:
        return coarse_gelu(gate) * up


@jit
def gated_dgate(g: tl.tensor, gate: tl.tensor, up: tl.tensor, KIND: tl.constexpr) -> tl.tensor:
    if KIND == 0:
        return silu_dx(g * up, gate)
    elif KIND == 1:
        return gelu_dx(g * up, gate)
    elif KIND == 2:
        return gelu_tanh_dx(g * up, gate)
    else:
        return coarse_gelu_dx(g * up, gate)


@jit
def gated_dup(g: tl.tensor, gate: tl.tensor, up: tl.tensor, KIND: tl.constexpr) -> tl.tensor:
    return gated(gate, g, KIND)
