"""The optimizer's step, taken inside the backward pass."""

from triton_ops.optim.in_backward.handle import StepInBackward, step_in_backward

__all__ = ["StepInBackward", "step_in_backward"]
