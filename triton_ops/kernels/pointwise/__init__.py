"""The pointwise engine: formulas mapped over broadcast operands, and summed into small outputs."""

from triton_ops.kernels.pointwise.evaluate import (
    Result,
    alike,
    as_operator,
    evaluate,
    gradients_to,
)
from triton_ops.kernels.pointwise.plan import Operand, map_into

__all__ = ["Operand", "Result", "alike", "as_operator", "evaluate", "gradients_to", "map_into"]
