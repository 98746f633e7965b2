"""Fake quantisation, with fixed limits and with learned ones along each kind of axis."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import triton_ops
from triton_ops._runtime.layout import Ints
from triton_ops.perf.workloads.base.kinds import Budget, Maker, Operator

_BITS = 4
_STEPS = 2**_BITS - 1


def _eager(x: Tensor, low: Tensor, high: Tensor, dim: int) -> Tensor:
    """PyTorch's own fake quantisation has other ties and other gradients to its limits."""
    if low.dim() and dim != -1:
        low, high = low[:, None, None], high[:, None, None]
    with torch.no_grad():
        step = (high - low) / _STEPS
        lo = -((-low / step).clamp(0, _STEPS) + 0.5).floor() * step
        hi = lo + _STEPS * step
        y = ((x.clamp(lo, hi) - lo) / step + 0.5).floor() * step + lo
    carrier = torch.where(x < lo, low, torch.where(x > hi, high, x))
    return (y + (carrier - carrier.detach())).to(x.dtype)


def _fake_quantize(x: Tensor, low: Tensor, high: Tensor, dim: int) -> Tensor:
    step = (high - low) / _STEPS
    return torch.fake_quantize_per_tensor_affine(x, step, (-low / step).round().int(), 0, _STEPS)


def _snapped(values: Tensor, unit: float) -> Tensor:
    """On a coarse grid, ties are exact, so float32 and its float64 reference break them alike."""
    with torch.no_grad():
        return values.copy_((values / unit).round() * unit)


def _row(
    variant: str,
    shape: Callable[[Maker], Ints],
    dim: int | None,
    launches: int,
    *,
    learned: bool = True,
) -> Operator:
    def inputs(make: Maker) -> list[Any]:
        x = _snapped(make.normal(*shape(make)), 1 / 256)
        channels = () if dim is None else (x.shape[dim],)
        # Limits stay in float32 beside 16-bit activations.
        options = {"grad": learned, "dtype": torch.promote_types(make.dtype, torch.float32)}
        low = make.uniform(*channels, low=-1.5, high=-0.5, **options)
        high = make.uniform(*channels, low=0.5, high=1.5, **options)
        return [x, _snapped(low, _STEPS / 64), _snapped(high, _STEPS / 64), dim or -1]

    return Operator(
        name="fake_quant_min_max",
        variant=variant,
        inputs=inputs,
        ours=lambda x, low, high, dim: triton_ops.fake_quant_min_max(x, low, high, _BITS, dim=dim),
        eager=_eager,
        rivals={} if learned else {"fake_quantize": _fake_quantize},
        # x, y, g and dx, and one bit each way. Learned limits need a second bit, within the 5%.
        floor=lambda x, *_: 4 * x.nbytes + x.numel() / 4,
        # Along the last axis, each thread holds the levels of the eight channels that it loads.
        budget=Budget(launches=launches, registers=96 if dim == -1 else 64),
        smooth=False,
    )


WORKLOADS = [
    _row("", Maker.matrix, None, 2, learned=False),
    _row("odd", lambda make: (make.size + 3,), None, 5),
    _row("last_axis", Maker.matrix, -1, 3),
    _row("channels", Maker.image, 1, 3),
]
