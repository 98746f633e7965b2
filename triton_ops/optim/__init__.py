"""Optimizers whose step is one fused launch."""

from triton_ops.optim.adam import Adamax, AdamW
from triton_ops.optim.in_backward import StepInBackward, step_in_backward
from triton_ops.optim.penalised import AdagradDA, Ftrl, ProximalAdagrad
from triton_ops.optim.rule import RuleOptimizer

__all__ = [
    "AdagradDA",
    "AdamW",
    "Adamax",
    "Ftrl",
    "ProximalAdagrad",
    "RuleOptimizer",
    "StepInBackward",
    "step_in_backward",
]
