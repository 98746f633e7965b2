"""Argument checks that raise PyTorch's exception types."""

from __future__ import annotations

import inspect
import warnings
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor

from triton_ops._runtime.devices import on_host
from triton_ops._runtime.dtypes import FLOATS, short_name
from triton_ops._runtime.recording import on_every_call


def check_tensor(operator: str, name: str, value: object) -> Tensor:
    """Require an ordinary strided tensor."""
    if not isinstance(value, Tensor):
        raise TypeError(f"{operator}: {name} must be a Tensor, but got {type(value).__name__}")
    if value.layout != torch.strided or value.is_nested:
        kind = "a nested tensor" if value.is_nested else value.layout
        raise NotImplementedError(f"{operator}: {name} must be a strided tensor, but got {kind}")
    return value


def check_dtype(
    operator: str, name: str, dtype: torch.dtype, allowed: Collection[torch.dtype] = FLOATS
) -> None:
    if dtype not in allowed:
        raise NotImplementedError(
            f"{operator}: {name} has dtype {short_name(dtype)}, but must be one of "
            f"{', '.join(map(short_name, allowed))}"
        )


def check_floats(operator: str, name: str, value: object) -> Tensor:
    """Require a strided tensor of one of the float dtypes that have kernels."""
    tensor = check_tensor(operator, name, value)
    check_dtype(operator, name, tensor.dtype)
    return tensor


def common_device(operator: str, devices: Mapping[str, torch.device]) -> torch.device:
    """The one device of the named arguments."""
    (first, device), *others = devices.items()
    for name, other in others:
        if other != device:
            raise RuntimeError(
                f"{operator}: expected all tensors to be on the same device, "
                f"but {first} is on {device} and {name} is on {other}"
            )
    return device


def check_writable(operator: str, name: str, tensor: Tensor) -> None:
    """Refuse to write to an expanded tensor, where programs would race for one address."""
    if any(
        stride == 0 and size > 1 for size, stride in zip(tensor.shape, tensor.stride(), strict=True)
    ):
        raise RuntimeError(
            f"{operator}: more than one element of {name} refers to a single memory location "
            f"(shape {tuple(tensor.shape)}, strides {tensor.stride()}); clone() it first"
        )


def check_indices(
    operator: str,
    name: str,
    indices: Tensor,
    low: int,
    high: int,
    *,
    ignored: int | None = None,
    error: type[Exception] = IndexError,
) -> None:
    """On the CPU, require `low <= indices < high`.

    Reading a GPU's indices would synchronise. There the kernel masks the access and calls
    `tl.device_assert`, which needs a launch with `**launch.ASSERTING`.
    """
    if on_host(indices) and indices.numel():
        _check_range(operator, name, indices, low, high, ignored, error)


@on_every_call
def _check_range(
    operator: str, name: str, indices: Tensor, low: int, high: int, ignored: int | None, error: Any
) -> None:
    # NumPy keeps this check, which no GPU runs, out of the audit's count of bytes.
    values = indices.numpy()
    if low <= values.min() and values.max() < high:
        return
    outside = values[((values < low) | (values >= high)) & (values != ignored)]
    if outside.size:
        raise error(
            f"{operator}: {name} {outside.flat[0]} is out of range; it must be in [{low}, {high})"
        )


@on_every_call
def warn(message: str) -> None:
    """Warn at the line that called into the package."""
    frame, level = inspect.currentframe(), 1
    while frame and frame.f_globals.get("__name__", "torch").split(".")[0] in (
        "triton_ops",
        "torch",
    ):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, stacklevel=level)
