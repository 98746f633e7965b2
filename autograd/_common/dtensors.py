"""Runs an operator on DTensors, whose shards the kernels know nothing of."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

from torch import Tensor

from triton_ops._runtime.backend import fall_back, is_dtensor
from triton_ops._runtime.recording import mapped
from triton_ops._runtime.torch_compat import tree_leaves

# The keyword-only arguments that PyTorch has too. Any other is an extra of this package's.
_PYTORCH_KEYWORDS = ("correction", "dtype", "out")
_RUNNING_STATISTICS = ("running_mean", "running_var")


def call_on_dtensors(
    function: Callable[..., Any], pytorch: Callable[..., Any] | None, bound: inspect.BoundArguments
) -> Any:
    """PyTorch's operator if it can take the call, and else ours on the gathered tensors."""
    fall_back(f"{function.__name__} of a DTensor")
    given, has_extras = bound.arguments, False
    for name, parameter in bound.signature.parameters.items():
        if name in given and parameter.kind is parameter.KEYWORD_ONLY:
            if not isinstance(given[name], Tensor) and given[name] == parameter.default:
                del given[name]
            elif name not in _PYTORCH_KEYWORDS:
                has_extras = True
    if pytorch is not None and not has_extras:
        return pytorch(*bound.args, **bound.kwargs)
    return _on_gathered(function, bound)


def _on_gathered(function: Callable[..., Any], bound: inspect.BoundArguments) -> Any:
    """Every rank computes the whole result, which is then replicated."""
    from torch.distributed.tensor import DTensor, Replicate

    given, name = bound.arguments, function.__name__
    if given.get("out") is not None or given.get("inplace") or given.get("max_norm") is not None:
        raise NotImplementedError(
            f"{name}: DTensors are gathered for this call, so it cannot write to one; "
            "leave out `out`, `inplace` and `max_norm`"
        )
    mesh, *others = [t.device_mesh for t in tree_leaves([*given.values()]) if is_dtensor(t)]
    if any(other != mesh for other in others):
        raise RuntimeError(f"{name}: expected all DTensors to be on the same device mesh")
    moved = {key: given[key] for key in _RUNNING_STATISTICS if is_dtensor(given.get(key))}
    for argument, value in given.items():
        given[argument] = mapped(lambda t: t.full_tensor() if is_dtensor(t) else t, value)

    def replicated(result: Tensor) -> Tensor:
        return DTensor.from_local(result, mesh, [Replicate()] * mesh.ndim, run_check=False)

    result = function(*bound.args, **bound.kwargs)
    for key, original in moved.items() if given.get("training") else ():
        original.copy_(replicated(given[key].clone()))
    return mapped(replicated, result)
