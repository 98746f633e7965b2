"""The activation modules of `torch.nn`, running this package's kernels."""

from __future__ import annotations

import torch
from torch import Tensor

from triton_ops.autograd import activations

__all__ = [
    "ELU",
    "GELU",
    "Hardsigmoid",
    "Hardswish",
    "ReLU",
    "ReLU6",
    "SiLU",
    "Sigmoid",
    "Softsign",
    "Tanh",
]


class ReLU(torch.nn.ReLU):
    """`torch.nn.ReLU`, through `triton_ops.relu`."""

    def forward(self, input: Tensor) -> Tensor:
        return activations.relu(input, self.inplace)


class ReLU6(torch.nn.ReLU6):
    """`torch.nn.ReLU6`, through `triton_ops.relu6`."""

    def forward(self, input: Tensor) -> Tensor:
        return activations.relu6(input, self.inplace)


class Hardsigmoid(torch.nn.Hardsigmoid):
    """`torch.nn.Hardsigmoid`, through `triton_ops.hardsigmoid`."""

    def forward(self, input: Tensor) -> Tensor:
        return activations.hardsigmoid(input, self.inplace)


class Hardswish(torch.nn.Hardswish):
    """`torch.nn.Hardswish`, through `triton_ops.hardswish`."""

    def forward(self, input: Tensor) -> Tensor:
        return activations.hardswish(input, self.inplace)


class Softsign(torch.nn.Softsign):
    """`torch.nn.Softsign`, through `triton_ops.softsign`."""

    def forward(self, input: Tensor) -> Tensor:
        return activations.softsign(input)


class ELU(torch.nn.ELU):
    """`torch.nn.ELU`, through `triton_ops.elu`."""

    def forward(self, input: Tensor) -> Tensor:
        return activations.elu(input, self.alpha, self.inplace)


class GELU(torch.nn.GELU):
    """`torch.nn.GELU`, through `triton_ops.gelu`."""

    def forward(self, input: Tensor) -> Tensor:
        return activations.gelu(input, self.approximate)


class SiLU(torch.nn.SiLU):
    """`torch.nn.SiLU`, through `triton_ops.silu`."""

    def forward(self, input: Tensor) -> Tensor:
        return activations.silu(input, self.inplace)


class Sigmoid(torch.nn.Sigmoid):
    """`torch.nn.Sigmoid`, through `triton_ops.sigmoid`."""

    def forward(self, input: Tensor) -> Tensor:
        return activations.sigmoid(input)


class Tanh(torch.nn.Tanh):
    """`torch.nn.Tanh`, through `triton_ops.tanh`."""

    def forward(self, input: Tensor) -> Tensor:
        return activations.tanh(input)
