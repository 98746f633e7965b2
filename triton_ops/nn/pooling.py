"""The pools as modules. Each is a subclass of its `torch.nn` namesake."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from triton_ops.autograd.pooling import Sizes, Ties, adaptive_avg_pool2d, avg_pool2d, max_pool2d

__all__ = ["AdaptiveAvgPool2d", "AvgPool2d", "MaxPool2d"]


class MaxPool2d(torch.nn.MaxPool2d):
    """`torch.nn.MaxPool2d` on `triton_ops.max_pool2d`, with its `ties` and four-sided padding."""

    ties: Ties = "first"

    def __init__(
        self,
        kernel_size: Sizes,
        stride: Sizes | None = None,
        padding: Sizes = 0,
        dilation: Sizes = 1,
        return_indices: bool = False,
        ceil_mode: bool = False,
        *,
        ties: Ties = "first",
    ) -> None:
        window: tuple[Any, Any, Any, Any] = (kernel_size, stride, padding, dilation)
        super().__init__(*window, return_indices, ceil_mode)
        self.ties = ties

    def forward(self, input: Tensor) -> Any:
        window = (self.kernel_size, self.stride, self.padding, self.dilation)
        return max_pool2d(input, *window, self.ceil_mode, self.return_indices, ties=self.ties)

    def extra_repr(self) -> str:
        return super().extra_repr() + ("" if self.ties == "first" else f", ties={self.ties!r}")


class AvgPool2d(torch.nn.AvgPool2d):
    """`torch.nn.AvgPool2d` on `triton_ops.avg_pool2d`, with its four-sided padding."""

    def forward(self, input: Tensor) -> Tensor:
        options = (self.ceil_mode, self.count_include_pad, self.divisor_override)
        return avg_pool2d(input, self.kernel_size, self.stride, self.padding, *options)


class AdaptiveAvgPool2d(torch.nn.AdaptiveAvgPool2d):
    """`torch.nn.AdaptiveAvgPool2d` on `triton_ops.adaptive_avg_pool2d`."""

    def forward(self, input: Tensor) -> Tensor:
        return adaptive_avg_pool2d(input, self.output_size)  # type: ignore[arg-type]
