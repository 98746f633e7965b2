"""Batch norm modules."""

from __future__ import annotations

from torch import nn

from triton_ops.autograd.batch_norm import module_forward

__all__ = ["BatchNorm1d", "BatchNorm2d", "BatchNorm3d"]


class BatchNorm1d(nn.BatchNorm1d):
    """`torch.nn.BatchNorm1d` on the kernels of `triton_ops.batch_norm`."""

    forward = module_forward


class BatchNorm2d(nn.BatchNorm2d):
    """`torch.nn.BatchNorm2d` on the kernels of `triton_ops.batch_norm`."""

    forward = module_forward


class BatchNorm3d(nn.BatchNorm3d):
    """`torch.nn.BatchNorm3d` on the kernels of `triton_ops.batch_norm`."""

    forward = module_forward
