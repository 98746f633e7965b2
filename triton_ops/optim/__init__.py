"""Optimizers whose step is one fused launch."""

from triton_ops.optim.adagrad import Adagrad
from triton_ops.optim.adam import Adam, Adamax, AdamW
from triton_ops.optim.in_backward import StepInBackward, step_in_backward
from triton_ops.optim.momentum import SGD, Lion
from triton_ops.optim.penalised import AdagradDA, Ftrl, ProximalAdagrad
from triton_ops.optim.rule import RuleOptimizer

__all__ = [
    "SGD",
    "Adagrad",
    "AdagradDA",
    "Adam",
    "AdamW",
    "Adamax",
    "Ftrl",
    "Lion",
    "ProximalAdagrad",
    "RuleOptimizer",
    "StepInBackward",
    "step_in_backward",
]
