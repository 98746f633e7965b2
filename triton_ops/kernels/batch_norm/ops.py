"""Batch norm's registered operators: the coefficients, the forward pass and the backward pass."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from triton_ops._runtime.dtypes import FLOATS
from triton_ops._runtime.launch import allocate
from triton_ops._runtime.library import operator
from triton_ops._runtime.traced_float import as_float
from triton_ops.formulas.activations import ACTIVATIONS
from triton_ops.kernels.batch_norm.kernels import (
    coefficients_kernel,
    gradient_kernel,
    moments_kernel,
    normalise_kernel,
    parameter_gradient_kernel,
)
from triton_ops.kernels.batch_norm.plan import (
    bits_shape,
    dense_strides,
    finish,
    operand,
    plan_walk,
    vector,
    walk_tunable,
)

_MOMENTS = walk_tunable("moments", steps=16)


def _fake_coefficients(x: Tensor, compute: torch.dtype, *_: Any) -> Tensor:
    return x.new_empty((4, x.shape[1]), dtype=compute)


@operator("batch_norm_coefficients", _fake_coefficients, ("running_mean", "running_var", "batches"))
def coefficients(
    x: Tensor,
    compute: torch.dtype,
    channels_last: bool,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    batches: Tensor | None,
    training: bool,
    momentum: float | None,
    eps: float,
) -> Tensor:
    """The table for x. With `momentum=None` the running statistics average all `batches`."""
    channels, device = x.shape[1], x.device
    parts, length = None, 0
    if training:
        walk = plan_walk(_MOMENTS, x.shape, channels_last, device, True)
        parts, length = allocate((3, channels, walk.parts), compute, device), walk.parts
        walk.run(moments_kernel, operand(x, channels_last), parts, batches)
    table = allocate((4, channels), compute, device)
    vectors = map(vector, (weight, bias, running_mean, running_var))
    rate = (batches, 0.0) if momentum is None else (None, as_float(momentum))
    finish(
        coefficients_kernel, channels, device, table, parts, *vectors, *rate, as_float(eps), length
    )
    return table


_NORMALISE = walk_tunable("normalise", steps=4)


def _fake_normalise(
    x: Tensor, dtype: torch.dtype, channels_last: bool, save_bits: bool, *_: Any
) -> list[Tensor]:
    out = x.new_empty_strided(x.shape, dense_strides(x.shape, channels_last), dtype=dtype)
    if not save_bits:
        return [out]
    return [out, x.new_empty(bits_shape(x.shape, channels_last), dtype=torch.uint8)]


@operator("batch_norm_act", _fake_normalise)
def normalise(
    x: Tensor,
    dtype: torch.dtype,
    channels_last: bool,
    save_bits: bool,
    table: Tensor,
    residual: Tensor | None,
    residual_table: Tensor | None,
    activation: str | None,
) -> list[Tensor]:
    """The result in `dtype`, then with `save_bits` the activation's mask."""
    walk = plan_walk(_NORMALISE, x.shape, channels_last, x.device, False)
    out, bits = walk.dense(dtype), None
    if save_bits:
        bits = allocate(bits_shape(x.shape, channels_last), torch.uint8, x.device)
    value, gradient = ACTIVATIONS[activation]
    inputs = (operand(x, channels_last), table, operand(residual, channels_last), residual_table)
    walk.run(normalise_kernel, out, bits, *inputs, VALUE=value, GRADIENT=gradient)
    return [out] if bits is None else [out, bits]


_SUMS = walk_tunable("sums", steps=16)
_GRADIENTS = walk_tunable("gradients", steps=4)


def _fake_gradients(wanted: list[int], channels_last: bool, g: Tensor, *_: Any) -> list[Tensor]:
    strides = dense_strides(g.shape, channels_last)
    return [
        g.new_empty(g.shape[1], dtype=FLOATS[code])
        if place % 3
        else g.new_empty_strided(g.shape, strides, dtype=FLOATS[code])
        for place, code in enumerate(wanted)
        if code >= 0
    ]


@operator("batch_norm_act_backward", _fake_gradients)
def gradients(
    wanted: list[int],
    channels_last: bool,
    g: Tensor,
    other_g: Tensor | None,
    bits: Tensor | None,
    x: Tensor,
    residual: Tensor | None,
    table: Tensor,
    residual_table: Tensor | None,
    training: list[bool],
    activation: str | None,
) -> list[Tensor]:
    """The gradients to x, its weight and bias, then the residual, its weight and bias.

    `wanted` gives the dtype of each as a place in `FLOATS`, or −1 to leave it out. `training` says
    which of the two branches used batch statistics.
    """
    shape, device, tables = x.shape, x.device, (table, residual_table)
    channels = shape[1]
    last = plan_walk(_GRADIENTS, shape, channels_last, device, False)
    found: list[Any] = [
        None
        if code < 0
        else allocate((channels,), FLOATS[code], device)
        if place % 3
        else last.dense(FLOATS[code])
        for place, code in enumerate(wanted)
    ]
    dx, dresidual = found[::3]
    # A gradient through batch statistics has to wait for the sums.
    fits = [
        allocate((2, channels), table.dtype, device) if batch and gradient is not None else None
        for batch, gradient in zip(training, (dx, dresidual), strict=True)
    ]
    finished = [(fits[i], *found[3 * i + 1 : 3 * i + 3]) for i in range(2)]
    branches = [i for i in range(2) if any(t is not None for t in finished[i])]

    recomputed = (
        None if bits is not None or activation is None else ACTIVATIONS[activation].gradient
    )
    incoming = (operand(g, channels_last), operand(other_g, channels_last), bits)
    saved = [operand(t, channels_last) for t in (x, residual)]
    if branches:
        first = plan_walk(_SUMS, shape, channels_last, device, True)
        planes = 2 if residual_table is None else 3
        parts = allocate((planes, channels, first.parts), table.dtype, device)
        early = [t if fit is None else None for t, fit in zip((dx, dresidual), fits, strict=True)]
        arguments = (*incoming, *saved, *tables, None, None, *early, parts)
        first.run(gradient_kernel, *arguments, GRADIENT=recomputed)
        count = float(math.prod(shape) // channels)
        for i in branches:
            arguments = (parts, tables[i], *finished[i], count, i + 1, first.parts)
            finish(parameter_gradient_kernel, channels, device, *arguments)
        if residual_table is None and dresidual is not None and dresidual.dtype == g.dtype:
            # A plain residual's gradient is d itself.
            incoming, recomputed = ((dresidual,), None, None), None
        dx, dresidual = (t if e is None else None for t, e in zip(found[::3], early, strict=True))

    if dx is not None or dresidual is not None:
        if recomputed is None:
            saved = [None if fit is None else t for t, fit in zip(saved, fits, strict=True)]
        arguments = (*incoming, *saved, *tables, *fits, dx, dresidual, None)
        last.run(gradient_kernel, *arguments, GRADIENT=recomputed)
    return [t for t in found if t is not None]
