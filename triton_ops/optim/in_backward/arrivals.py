"""Orders a bucket's update after the streams that made its gradients."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from triton_ops._runtime.torch_compat import (
    coo_values,
)
from triton_ops.optim.sharding import is_sharded, local


class Arrivals:
    """Each gradient hook runs on the stream of its own branch of the model."""

    def __init__(self) -> None:
        self._made_on: list[tuple[Tensor, torch.cuda.Stream]] = []

    def note(self, parameter: Any, gradient: Tensor) -> None:
        memory = coo_values(gradient) if gradient.is_sparse else local(gradient)
        if memory.is_cuda:
            self._made_on.append((memory, torch.cuda.current_stream(memory.device)))
        elif is_sharded(parameter) and parameter.device_mesh.device_type == "cuda":
            # Under CPU offload, torch 2.11 calls the hook while its copy to the host is in flight.
            torch.cuda.current_stream().synchronize()

    def wait(self) -> None:
        """Make all that was noted safe to read, and to free, on the current streams."""
        made_on, self._made_on = self._made_on, []
        for memory, stream in made_on:
            current = torch.cuda.current_stream(memory.device)
            if current != stream:
                current.wait_stream(stream)
                memory.record_stream(current)
