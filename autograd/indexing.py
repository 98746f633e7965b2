"""`take` and `index_select`, and what they share with the embeddings."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor

from triton_ops._runtime.backend import PYTORCH, choose_path, uses_kernels
from triton_ops._runtime.checks import check_tensor, common_device
from triton_ops._runtime.dtypes import TRITON_DTYPES, short_name
from triton_ops.autograd._common.arguments import checked_dim, into
from triton_ops.autograd._common.function import KernelFunction, replay_if_recorded
from triton_ops.autograd._common.gradients import first_order
from triton_ops.autograd._common.public import public
from triton_ops.kernels.engines.segments import RowGradients
from triton_ops.kernels.indexing.ops import dense, gather
from triton_ops.kernels.indexing.plain import composed_dense

__all__ = ["IndexSelect", "Take", "index_select", "take"]

INDEX_DTYPES = (torch.int64, torch.int32)


def check_index_tensor(
    name: str, argument: str, value: object, dtypes: Collection[torch.dtype] = INDEX_DTYPES
) -> Tensor:
    indices = check_tensor(name, argument, value)
    if indices.dtype not in dtypes:
        raise RuntimeError(
            f"{name}: {argument} must have dtype {' or '.join(map(short_name, dtypes))}, "
            f"but got {short_name(indices.dtype)}"
        )
    return indices


def dense_gradient(gradients: RowGradients, dim: int, kernels: bool) -> Any:
    """The table's gradient, which can be differentiated again."""
    return first_order(
        lambda *fields: [dense(*RowGradients(*fields), dim, kernels)],
        lambda *fields: [composed_dense(RowGradients(*fields), dim)],
        *gradients,
    )[0]


def _check_lookup(name: str, input: Tensor, index: Tensor, dtypes: Collection[torch.dtype]) -> bool:
    """Check the tensors, and say whether they go to the kernels."""
    check_tensor(name, "input", input)
    check_index_tensor(name, "index", index, dtypes)
    return uses_kernels(common_device(name, {"input": input.device, "index": index.device}))


class Take(KernelFunction):
    """`Take.apply(input, index)`; see `triton_ops.take`."""

    @staticmethod
    def forward(ctx: Any, input: Tensor, index: Tensor) -> Tensor:
        ctx.kernels = _check_lookup("take", input, index, (torch.int64,))
        ctx.shape = input.shape
        ctx.save_for_backward(index)
        return gather("take", input, index, None, True, ctx.kernels)

    @staticmethod
    def backward(ctx: Any, g: Tensor) -> tuple[Tensor, None]:
        gradients = RowGradients(ctx.saved_tensors[0], g, ctx.shape.numel(), wraps=True)
        return dense_gradient(gradients, 0, ctx.kernels).view(ctx.shape), None


class IndexSelect(KernelFunction):
    """`IndexSelect.apply(input, dim, index)`; see `triton_ops.index_select`."""

    @staticmethod
    def forward(ctx: Any, input: Tensor, dim: int, index: Tensor) -> Tensor:
        ctx.kernels = _check_lookup("index_select", input, index, INDEX_DTYPES)
        ctx.dim, ctx.shape = checked_dim("index_select", dim, input.dim()), input.shape
        if index.dim() > 1:
            raise IndexError(
                f"index_select: index must be a vector, but got shape {tuple(index.shape)}"
            )
        if input.dim() == 0 and index.numel() != 1:
            raise RuntimeError(
                f"index_select: an index into a scalar can have only 1 value, but got {len(index)}"
            )
        ctx.save_for_backward(index)
        if input.dim() == 0:
            return gather("index_select", input, index.reshape(()), None, False, ctx.kernels)
        return gather("index_select", input, index.flatten(), ctx.dim, False, ctx.kernels)

    @staticmethod
    def backward(ctx: Any, g: Tensor) -> tuple[Tensor, None, None]:
        if not ctx.shape:
            return g, None, None
        (index,), dim = ctx.saved_tensors, ctx.dim
        gradients = RowGradients(index.flatten(), g.movedim(dim, 0), ctx.shape[dim])
        return dense_gradient(gradients, dim, ctx.kernels), None, None


@public()
def take(input: Tensor, index: Tensor, *, out: Tensor | None = None) -> Tensor:
    """The elements of `input` at `index`, counted in row-major order, as `torch.take`.

    The gradients of repeated indices are summed in float32, in a fixed order.
    """
    if choose_path("take", input, dtypes=TRITON_DTYPES) == PYTORCH:
        return into("take", out, torch.take(input, index))
    return into("take", out, Take.apply(input, index))


@public()
def index_select(input: Tensor, dim: int, index: Tensor, *, out: Tensor | None = None) -> Tensor:
    """The slices of `input` along `dim` that `index` lists, as `torch.index_select`.

    The gradients of repeated indices are summed in float32, in a fixed order.
    """
    if (result := replay_if_recorded(IndexSelect, input, dim, index)) is None:
        left = choose_path("index_select", input, dtypes=TRITON_DTYPES) == PYTORCH
        result = (
            torch.index_select(input, dim, index) if left else IndexSelect.apply(input, dim, index)
        )
    return into("index_select", out, result)
