"""Sums the gradients of a table's rows: sort the indices, then add up each run of equal ones."""

from triton_ops.kernels.engines.segments.dense import dense_gradient
from triton_ops.kernels.engines.segments.gradients import RowGradients
from triton_ops.kernels.engines.segments.summing import sum_rows

__all__ = ["RowGradients", "dense_gradient", "sum_rows"]
