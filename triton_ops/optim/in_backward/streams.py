"""Orders an update after the CUDA streams that made its gradients."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from triton_ops._runtime.backend import is_dtensor


def current_stream(tensor: Tensor) -> torch.cuda.Stream | None:
    return torch.cuda.current_stream(tensor.device) if tensor.is_cuda else None


class StreamOrder:
    """Each gradient hook runs on the stream of its own branch of the model, or on FSDP's."""

    def __init__(self) -> None:
        self._ready_on: list[tuple[Tensor, Any]] = []

    def note(self, parameter: Any, *tensors: Tensor) -> None:
        """The parameter's update will read these tensors, which are ready on the current stream."""
        for tensor in tensors:
            if (stream := current_stream(tensor)) is not None:
                self._ready_on.append((tensor, stream))
            elif is_dtensor(parameter) and parameter.device_mesh.device_type == "cuda":
                # With CPU offload, torch 2.11 calls the hook while the copy to the host is running.
                torch.cuda.current_stream().synchronize()

    def wait(self) -> None:
        """Make every noted tensor safe to read on the current stream, and then to free."""
        ready_on, self._ready_on = self._ready_on, []
        waited = set()
        for tensor, stream in ready_on:
            current: Any = current_stream(tensor)
            if stream != current and stream not in waited:
                current.wait_stream(stream)
                waited.add(stream)
            # The stream that allocated it may be yet another: FSDP2 allocates a gradient on its
            # reduce-scatter stream, and calls the hook on its all-reduce stream.
            tensor.record_stream(current)
