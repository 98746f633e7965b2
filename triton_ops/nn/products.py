"""`Linear` and `Conv2d`."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from triton_ops.autograd.convolution import conv2d
from triton_ops.autograd.products import linear
from triton_ops.formulas.activations import activation_named

__all__ = ["Conv2d", "Linear"]


class Linear(torch.nn.Linear):
    """`torch.nn.Linear` on `triton_ops.linear`, which can apply an `activation` too."""

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: Any = None,
        dtype: torch.dtype | None = None,
        *,
        activation: str | None = None,
    ) -> None:
        activation_named("Linear", activation)
        super().__init__(in_features, out_features, bias, device, dtype)
        self.activation = activation

    def forward(self, input: Tensor) -> Tensor:
        return linear(input, self.weight, self.bias, activation=self.activation)

    def extra_repr(self) -> str:
        own = "" if self.activation is None else f", activation={self.activation!r}"
        return super().extra_repr() + own


class Conv2d(torch.nn.Conv2d):
    """`torch.nn.Conv2d` on `triton_ops.conv2d`; `padding` may be (top, bottom, left, right)."""

    def _conv_forward(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        padding: Any = self.padding
        if self.padding_mode != "zeros":
            sides = self._reversed_padding_repeated_twice
            if not isinstance(padding, str) and len(padding) == 4:
                sides = [*padding[2:], *padding[:2]]
            input, padding = F.pad(input, sides, mode=self.padding_mode), 0
        return conv2d(input, weight, bias, self.stride, padding, self.dilation, self.groups)
