"""RoI align on PyTorch: a sparse matrix from pixels to bins, applied one way or the other."""

from __future__ import annotations

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from triton_ops._runtime.dtypes import compute_dtype
from triton_ops._runtime.torch_compat import (
    assert_async,
)
from triton_ops.formulas import roi_align as formulas
from triton_ops.formulas.on_torch import on_torch

_box_side = on_torch(formulas.box_side)
_neighbours = on_torch(formulas.neighbours)
_sample_position = on_torch(formulas.sample_position)
_samples_over = on_torch(formulas.samples_over)


class Sampling(NamedTuple):
    """The arguments of a call, apart from its tensors and its scale."""

    batch: int
    height: int
    width: int
    out_height: int
    out_width: int
    ratio: int
    aligned: int
    channels_last: int


def _axis_weights(
    low: Tensor, high: Tensor, scale: float, bins: int, size: int, sampling: Sampling
) -> tuple[Tensor, Tensor]:
    """Each pixel's weight in each bin's mean, as (boxes, bins, size); and the finite boxes."""
    factor, count, ratio, extent = low.new_tensor([scale, bins, sampling.ratio, size])
    start, pitch, samples, finite = _box_side(low, high, factor, count, ratio, sampling.aligned)
    start, pitch, samples = start[:, None, None], pitch[:, None, None], samples[:, None, None]
    bin_start = start + torch.arange(bins, device=low.device)[:, None] * pitch
    first, end = _samples_over(0.0, extent - 1, bin_start, pitch, samples)

    weights = low.new_zeros(len(low), bins, size + 1)
    for i in range(int((end - first).max())):
        position = _sample_position(bin_start, pitch, samples, first + i)
        pixel, here, beyond = _neighbours(torch.where(first + i < end, position, -2.0), extent)
        weights.scatter_add_(2, pixel.long(), here).scatter_add_(2, pixel.long() + 1, beyond)
    return weights[..., :size] / samples.clamp_min(1), finite


def _matrix(boxes: Tensor, scale: float, sampling: Sampling) -> tuple[Tensor, ...]:
    """The bin, the pixel and the weight of each entry; and which boxes are finite."""
    batch, height, width, out_height, out_width = sampling[:5]
    image, left, top, right, bottom = boxes.unbind(1)
    assert_async(((image >= 0) & (image < batch)).all())
    down, finite_down = _axis_weights(top, bottom, scale, out_height, height, sampling)
    across, finite_across = _axis_weights(left, right, scale, out_width, width, sampling)
    box, i, y = down.nonzero(as_tuple=True)
    owner, j, x = across.nonzero(as_tuple=True)

    # Pair each entry of a box's vertical side with each of its horizontal side.
    counts = torch.bincount(owner, minlength=len(boxes))
    partners = counts[box]
    a = torch.repeat_interleave(partners)
    b = torch.arange(len(a), device=a.device) + (counts.cumsum(0)[box] - partners.cumsum(0))[a]
    bins = ((box * out_height + i) * out_width)[a] + j[b]
    pixels = ((image.long()[box] * height + y) * width)[a] + x[b]
    return bins, pixels, down[box, i, y][a] * across[owner, j, x][b], finite_down & finite_across


def _applied(
    images: Tensor, sources: Tensor, targets: Tensor, weights: Tensor, shape: tuple[int, int, int]
) -> Tensor:
    """Add the weighted source pixels into the target pixels of `shape`, each in a fixed order."""
    rows = images.permute(0, 2, 3, 1).reshape(-1, images.shape[1]).to(weights.dtype).contiguous()
    targets, order = targets.sort(stable=True)
    every_target = torch.arange(shape[0] * shape[1] * shape[2], device=targets.device)
    starts = torch.searchsorted(targets, every_target)
    sums = F.embedding_bag(
        sources[order], rows, starts, mode="sum", per_sample_weights=weights[order]
    )
    return sums.view(*shape, -1).permute(0, 3, 1, 2)


def forward(x: Tensor, boxes: Tensor, scale: float, sampling: Sampling, out: Tensor) -> None:
    bins, pixels, weights, finite = _matrix(boxes.to(compute_dtype(x.dtype)), scale, sampling)
    shape = (len(boxes), sampling.out_height, sampling.out_width)
    out.copy_(_applied(x, pixels, bins, weights, shape))
    out[~finite] = torch.nan


def backward(g: Tensor, boxes: Tensor, scale: float, sampling: Sampling, dx: Tensor) -> None:
    bins, pixels, weights, _ = _matrix(boxes.to(compute_dtype(g.dtype)), scale, sampling)
    dx.copy_(_applied(g, bins, pixels, weights, sampling[:3]))
