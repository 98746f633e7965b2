"""`embedding` and `embedding_bag`."""

from __future__ import annotations

import weakref
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from triton_ops._runtime.backend import PYTORCH, choose_path, fall_back, uses_kernels
from triton_ops._runtime.checks import check_dtype, check_tensor, common_device
from triton_ops._runtime.dtypes import TRITON_DTYPES, short_name
from triton_ops._runtime.library import signs_resolved
from triton_ops._runtime.recording import on_every_call
from triton_ops._runtime.torch_compat import outside_compiled_graphs
from triton_ops.autograd._common.function import KernelFunction
from triton_ops.autograd._common.gradients import first_order, padded
from triton_ops.autograd._common.public import public
from triton_ops.autograd.indexing import check_index_tensor, dense_gradient
from triton_ops.kernels.engines.segments import RowGradients
from triton_ops.kernels.engines.segments.consumers import consumed
from triton_ops.kernels.indexing.ops import bag_owners, bag_sums, gather, weight_gradient
from triton_ops.kernels.indexing.plain import composed_weight_gradient, over_frequency
from triton_ops.kernels.indexing.sparse import sparse_rows, sparse_values

__all__ = ["Embedding", "EmbeddingBag", "embedding", "embedding_bag"]

# PyTorch promotes indices of these dtypes to that of the offsets.
_NARROW = (torch.int16, torch.int8, torch.uint8)
_weak_reference = on_every_call(weakref.ref)
_apply_uncompiled = outside_compiled_graphs(lambda function, args: function.apply(*args))


class Embedding(KernelFunction):
    """`Embedding.apply(input, weight, padding_idx=None, max_norm=None, norm_type=2.0, ...)`.

    The arguments are those of `triton_ops.embedding`.
    """

    @staticmethod
    def forward(
        ctx: Any,
        input: Tensor,
        weight: Tensor,
        padding_idx: int | None = None,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        sparse: bool = False,
    ) -> Tensor:
        name, options = "embedding", (max_norm, norm_type, scale_grad_by_freq, sparse)
        _check_table(name, input, weight, RuntimeError)
        _prepare_table(ctx, name, input, weight, padding_idx, *options)
        ctx.save_for_backward(input)
        return gather(name, weight, input, 0, False, ctx.kernels)

    @staticmethod
    def backward(ctx: Any, g: Tensor) -> tuple[Tensor | None, ...]:
        gradients = RowGradients(ctx.saved_tensors[0], g, ctx.height, ctx.padding)
        return padded(ctx, None, _table_gradient(ctx, gradients))


class EmbeddingBag(KernelFunction):
    """`EmbeddingBag.apply(input, weight, offsets=None, max_norm=None, norm_type=2, ...)`.

    The arguments are those of `triton_ops.embedding_bag`; `mode` is `"sum"` or `"mean"`.
    """

    @staticmethod
    def forward(
        ctx: Any,
        input: Tensor,
        weight: Tensor,
        offsets: Tensor | None = None,
        max_norm: float | None = None,
        norm_type: float = 2,
        scale_grad_by_freq: bool = False,
        mode: str = "mean",
        sparse: bool = False,
        per_sample_weights: Tensor | None = None,
        include_last_offset: bool = False,
        padding_idx: int | None = None,
    ) -> Tensor:
        name, weights = "embedding_bag", per_sample_weights
        options: Any = (max_norm, norm_type, scale_grad_by_freq, sparse)
        _check_table(name, input, weight, ValueError)
        _check_bags(input, weight, offsets, mode, weights, include_last_offset)
        _prepare_table(ctx, name, input, weight, padding_idx, *options)
        ctx.mean = mode == "mean"
        options = (ctx.padding, ctx.mean, bool(include_last_offset), ctx.kernels)
        out, sizes = bag_sums(weight, input, offsets, weights, *options)
        ctx.reads_table = weights is not None and ctx.needs_input_grad[8]
        ctx.save_for_backward(input, offsets, weights, sizes, weight if ctx.reads_table else None)
        return out

    @staticmethod
    def backward(ctx: Any, g: Tensor) -> tuple[Tensor | None, ...]:
        (indices, offsets, weights, sizes, table), mean = ctx.saved_tensors, ctx.mean
        if offsets is None:
            values, owners = g[:, None].expand(*indices.shape, -1), None
            shares = sizes.clamp_min(1).reciprocal()[:, None].expand_as(indices) if mean else None
        else:
            values, counts = g, (indices.numel(), g.shape[0])
            owners, shares = bag_owners(offsets, sizes, *counts, mean, ctx.kernels)
        gradients = RowGradients(indices, values, ctx.height, ctx.padding, owners)

        found: list[Tensor | None] = [None] * len(ctx.needs_input_grad)
        # This comes first, since the table's consumer may update it.
        if ctx.reads_table:
            found[8] = _sample_weight_gradient(table, gradients, ctx.kernels)
        if ctx.needs_input_grad[1]:
            found[1] = _table_gradient(ctx, gradients._replace(weights=shares if mean else weights))
        return tuple(found)


def _check_table(name: str, input: Tensor, weight: Tensor, error: type[Exception]) -> None:
    check_index_tensor(name, "input", input)
    if check_tensor(name, "weight", weight).dim() != 2:
        raise error(f"{name}: weight must be 2-D, but got shape {tuple(weight.shape)}")
    common_device(name, {"input": input.device, "weight": weight.device})


def _check_bags(
    input: Tensor,
    weight: Tensor,
    offsets: Tensor | None,
    mode: str,
    weights: Tensor | None,
    include_last_offset: bool,
) -> None:
    name = "embedding_bag"
    check_dtype(name, "weight", weight.dtype)
    if mode not in ("sum", "mean"):
        raise ValueError(f"{name}: mode has to be one of sum, mean or max, but got {mode!r}")
    if input.dim() not in (1, 2):
        raise ValueError(f"{name}: input has to be 1D or 2D, but got shape {tuple(input.shape)}")
    if (offsets is None) != (input.dim() == 2):
        needed = "None" if input.dim() == 2 else "a 1D Tensor"
        raise ValueError(f"{name}: if input is {input.dim()}D, then offsets has to be {needed}")
    if offsets is not None:
        if check_index_tensor(name, "offsets", offsets).dim() != 1:
            raise ValueError(f"{name}: offsets has to be 1D, but got shape {tuple(offsets.shape)}")
        if include_last_offset and offsets.shape[0] == 0:
            raise RuntimeError(f"{name}: with include_last_offset, offsets cannot be empty")
        common_device(name, {"input": input.device, "offsets": offsets.device})
    if weights is None:
        return
    if check_tensor(name, "per_sample_weights", weights).shape != input.shape:
        raise ValueError(
            f"{name}: per_sample_weights must have the shape of input, {tuple(input.shape)}, "
            f"but got {tuple(weights.shape)}"
        )
    if mode != "sum":
        raise NotImplementedError(f"{name}: per_sample_weights needs mode='sum', but got {mode!r}")
    if weights.dtype != weight.dtype:
        raise RuntimeError(
            f"{name}: per_sample_weights must have the dtype of weight, "
            f"{short_name(weight.dtype)}, but got {short_name(weights.dtype)}"
        )
    common_device(name, {"input": input.device, "per_sample_weights": weights.device})


def _prepare_table(
    ctx: Any, name: str, input: Tensor, weight: Tensor, padding_idx: int | None, *options: Any
) -> None:
    """Save what the table's gradient needs, and apply `max_norm` to the rows that are read."""
    max_norm, norm_type, by_frequency, sparse = options
    height = weight.shape[0]
    if padding_idx and not -height <= padding_idx < height:
        raise AssertionError(
            f"{name}: padding_idx must be in [{-height}, {height}), but got {padding_idx}"
        )
    if padding_idx is not None and padding_idx < 0:
        padding_idx += height
    ctx.height, ctx.padding = height, -1 if padding_idx is None else int(padding_idx)
    ctx.by_frequency, ctx.kernels = by_frequency, uses_kernels(weight.device)
    ctx.sparse_table = _weak_reference(weight) if sparse and ctx.needs_input_grad[1] else None
    if max_norm is not None:
        fall_back(f"{name} with max_norm")
        torch.embedding_renorm_(weight.detach(), input.contiguous(), max_norm, norm_type)


def _table_gradient(ctx: Any, gradients: RowGradients) -> Tensor | None:
    kernels = ctx.kernels
    if ctx.by_frequency:
        gradients = over_frequency(gradients)
    if ctx.sparse_table is None:
        return dense_gradient(gradients, 0, kernels)
    # An optimizer that consumes the rows launches on them directly.
    gradients = signs_resolved(gradients)
    if consumed(ctx.sparse_table(), gradients, kernels):
        return None
    (values,) = first_order(
        lambda *fields: [sparse_values(RowGradients(*fields), kernels)],
        lambda *fields: [sparse_values(RowGradients(*fields), False)],
        *gradients,
    )
    assert values is not None
    rows, shape = sparse_rows(gradients), (gradients.height, gradients.width)
    return torch.sparse_coo_tensor(rows[None], values, shape, check_invariants=False)


def _sample_weight_gradient(table: Tensor, gradients: RowGradients, kernels: bool) -> Tensor | None:
    def fused(table: Tensor, *fields: Any) -> list[Tensor]:
        indices, values, _, padding, owners, _, _ = fields
        return [weight_gradient(table, indices, values, owners, padding, kernels)]

    def composed(table: Tensor, *fields: Any) -> list[Tensor]:
        return [composed_weight_gradient(table, RowGradients(*fields))]

    return first_order(fused, composed, table, *gradients)[0]


def _apply(function: Any, sparse: bool, *args: Any) -> Tensor:
    """`torch.compile` can trace neither a sparse gradient nor a Function that writes its input."""
    weight, max_norm = args[1], args[3]
    if torch.compiler.is_compiling() and (
        max_norm is not None or (sparse and weight.requires_grad and torch.is_grad_enabled())
    ):
        return _apply_uncompiled(function, args)
    return function.apply(*args)


@public(F.embedding)
def embedding(
    input: Tensor,
    weight: Tensor,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Tensor:
    """The rows of `weight` that `input` lists, as `torch.nn.functional.embedding`.

    The gradients of repeated indices are summed in float32, in a fixed order.
    """
    args = (input, weight, padding_idx, max_norm, norm_type, scale_grad_by_freq, sparse)
    if choose_path("embedding", weight, input, dtypes=TRITON_DTYPES) == PYTORCH:
        return F.embedding(*args)
    return _apply(Embedding, sparse, *args)


@public()
def embedding_bag(
    input: Tensor,
    weight: Tensor,
    offsets: Tensor | None = None,
    max_norm: float | None = None,
    norm_type: float = 2,
    scale_grad_by_freq: bool = False,
    mode: str = "mean",
    sparse: bool = False,
    per_sample_weights: Tensor | None = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
) -> Tensor:
    """The sum or mean of each bag of rows, as `torch.nn.functional.embedding_bag`.

    Bags, and the gradients of repeated indices, are summed in float32, in a fixed order.
    """
    if isinstance(input, Tensor) and input.layout == torch.jagged and input.dim() == 2:
        input, offsets, include_last_offset = input.values(), input.offsets(), True  # type: ignore[attr-defined]
        if per_sample_weights is not None:
            if not per_sample_weights.is_nested:
                raise ValueError("embedding_bag: input is nested, so per_sample_weights must be")
            per_sample_weights = per_sample_weights.values()
    if isinstance(input, Tensor) and isinstance(offsets, Tensor) and input.dtype in _NARROW:
        input = input.to(torch.promote_types(input.dtype, offsets.dtype))
    args = (
        input, weight, offsets, max_norm, norm_type, scale_grad_by_freq, mode, sparse,
        per_sample_weights, include_last_offset, padding_idx,
    )  # fmt: skip
    lacking = "with mode='max'" if mode == "max" else ""
    if choose_path("embedding_bag", weight, dtypes=TRITON_DTYPES, lacking=lacking) == PYTORCH:
        return F.embedding_bag(*args)
    return _apply(EmbeddingBag, sparse, *args)
