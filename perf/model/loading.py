"""Finds a model by its name, or makes one from a user's `package.module:function`."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

import triton_ops
from triton_ops._runtime.torch_compat import tree_leaves
from triton_ops.perf.common.importing import imported
from triton_ops.perf.common.results import BadInput
from triton_ops.perf.model.built_in import MODELS, adamw
from triton_ops.perf.model.training import Model, Setup, Training


def load_model(name: str, input_shape: Sequence[int] | None = None) -> Model:
    """`input_shape` is for a user's function that returns a model with no inputs."""
    if name.lower() in MODELS:
        return MODELS[name.lower()]
    if ":" not in name:
        raise BadInput(
            f"there is no model {name!r}; choose from {', '.join(MODELS)}, "
            "or give package.module:function"
        )
    function = imported(name)
    if not callable(function) or isinstance(function, nn.Module):
        raise BadInput(f"{name} must be a function that builds a model")
    return Model(name, functools.partial(_build, name, function, input_shape))


def _build(
    name: str, function: Callable[..., Any], input_shape: Sequence[int] | None, setup: Setup
) -> Training:
    ours = setup.library == "ours"
    chooses_operators = "ours" in inspect.signature(function).parameters
    result = function(ours=ours) if chooses_operators else function()
    parts = list(result) if isinstance(result, (tuple, list)) else [result]
    if not 1 <= len(parts) <= 4 or not isinstance(parts[0], nn.Module):
        raise BadInput(
            f"{name} must return a model, or a tuple (model, inputs[, loss[, optimizer]]), "
            f"but returned {', '.join(type(each).__name__ for each in parts)}"
        )
    model, inputs, loss, optimizer = parts + [None] * (4 - len(parts))
    if inputs is None:
        if not input_shape:
            raise BadInput(
                f"{name} returned no inputs; return (model, inputs), "
                "or give a shape such as --input-shape 8 3 224 224"
            )
        inputs = torch.randn(*input_shape)
    if loss is not None and not callable(loss):
        raise BadInput(
            f"the third result of {name} must be a function from the model's output to the loss, "
            f"but is a {type(loss).__name__}"
        )
    model.to(setup.device).train()
    if ours and not chooses_operators:
        triton_ops.nn.fuse(model)

    def moved(value: Any) -> Any:
        return value.to(setup.device) if isinstance(value, Tensor) else value

    args, kwargs = [], {}
    if isinstance(inputs, Mapping):
        kwargs = {key: moved(value) for key, value in inputs.items()}
    else:
        args = [moved(each) for each in (inputs if isinstance(inputs, tuple) else (inputs,))]
    to_loss = loss or _default_loss
    weights = list(model.parameters())
    if optimizer is None:
        optimizer = adamw(setup, weights)
    count = sum(each.numel() for each in weights)
    dtypes = [each.dtype for each in weights if each.is_floating_point()]
    return Training(
        setup.compile(lambda: to_loss(model(*args, **kwargs))),
        optimizer,
        f"{count:,} parameters, {type(optimizer).__name__}",
        max([torch.float32, *dtypes], key=lambda dtype: torch.finfo(dtype).eps),
    )


def _default_loss(output: Any) -> Tensor:
    """The loss that the model computed, or else the mean square of its outputs."""
    if isinstance(output, Mapping) and output.get("loss") is not None:
        return output["loss"]
    if isinstance(output, Tensor) and output.dim() == 0:
        return output
    tensors = [t for t in tree_leaves(output) if isinstance(t, Tensor) and t.requires_grad]
    return torch.stack([t.float().square().mean() for t in tensors]).sum()
