"""Packs a convolution's operands, plans its three kernels, and launches them."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from triton_ops._runtime.dtypes import compute_dtype, index_dtype
from triton_ops._runtime.launch import allocate, launch
from triton_ops._runtime.layout import Ints, ceil_div, vector_multiple
from triton_ops.formulas.elementary import identity
from triton_ops.kernels.common.gemm_config import Tiler, Tiling, input_precision, split_depth
from triton_ops.kernels.convolution.kernels import (
    conv_input_gradient_kernel,
    conv_kernel,
    conv_weight_gradient_kernel,
)
from triton_ops.kernels.engines.pointwise import map_into
from triton_ops.kernels.matmul.plan import multiply_into

_FORWARD = Tiler("conv2d.forward")
_INPUT_GRADIENT = Tiler("conv2d.input_gradient")
_WEIGHT_GRADIENT = Tiler("conv2d.weight_gradient")
_SETTINGS = torch.backends.cudnn.conv  # type: ignore[attr-defined]
# Up to this product of a dividend and its divisor, a 32-bit reciprocal gives the exact quotient.
_RECIPROCAL_LIMIT = 2**32


class ConvOptions(NamedTuple):
    """How the window moves. `padding` is (top, bottom, left, right)."""

    stride: Ints
    padding: Ints
    dilation: Ints
    groups: int


def packed(tensor: Tensor, groups: int) -> Tensor:
    """Images or filters as the kernels read them: dense, with the channels moved last."""
    return _dense(tensor.movedim(-3, -1), groups)


def _dense(view: Tensor, groups: int) -> Tensor:
    """A copy if need be, in which zeros fill a single group's channels up to whole vectors.

    Loads narrower than 4 bytes cannot be pipelined, so an image's three channels would be slow.
    """
    *outer, channels = view.shape
    vector = 4 if channels <= 4 else 16 // view.itemsize
    padded = ceil_div(channels, vector) * vector if groups == 1 else channels
    if padded == channels and view.is_contiguous() and view.data_ptr() % 16 == 0:
        return view
    dense = allocate((*outer, padded), view.dtype, view.device, filled=padded == channels)
    if padded > channels:
        dense.zero_()
    map_into((dense[..., :channels],), (identity,), (view,), compute_dtype(view.dtype))
    return dense


def convolve_into(
    out: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None, options: ConvOptions
) -> None:
    """`x` and `weight` are packed, and `out` is contiguous or channels-last."""
    if x.shape[3] == 0:
        # The kernel divides by the number of channels.
        out.movedim(1, -1).copy_(out.new_zeros(()) if bias is None else bias)
        return
    if _is_pointwise(weight.shape[1:3], options) and _channels_last(out):
        multiply_into(out.movedim(1, -1), x, weight[:, 0, 0].t(), bias, settings=_SETTINGS)
        return
    problem = _problem(x.shape[:3], out.shape[2:], weight.shape[1:3], options, x)
    bias_stride = 0 if bias is None else bias.stride(0)
    channels, filters = x.shape[3] // options.groups, out.shape[1] // options.groups
    pixels = problem.batch * math.prod(problem.out_sides)
    tiles, _, meta = problem.tile(_FORWARD, pixels, filters, problem.taps * channels, channels)
    meta |= problem.meta(channels, filters, reach=bias_stride * out.shape[1]) | _output_meta(out)
    meta["CHANNEL_MULTIPLE"] = _summed_multiple(channels, meta["BLOCK_K"])
    arguments = (x, weight, bias, out, bias_stride, *problem.sizes(channels, filters))
    launch(conv_kernel, (options.groups * tiles,), x.device, *arguments, **meta)


def input_gradient_into(dx: Tensor, g: Tensor, weight: Tensor, options: ConvOptions) -> None:
    """`g` is packed, `weight` is the caller's own, and `dx` is contiguous or channels-last."""
    if _is_pointwise(weight.shape[2:], options) and _channels_last(dx):
        unpadded = g[..., : weight.shape[0]]
        multiply_into(dx.movedim(1, -1), unpadded, weight[:, :, 0, 0], settings=_SETTINGS)
        return
    (stride, _, dilation, groups), (batch, _, *sides) = options, dx.shape
    problem = _problem((batch, *sides), g.shape[1:3], weight.shape[2:], options, g)
    channels, filters = dx.shape[1] // groups, g.shape[3] // groups
    pixels = batch * math.prod(map(ceil_div, sides, stride))
    tiles, _, meta = problem.tile(
        _INPUT_GRADIENT, pixels, channels, problem.taps * filters, filters
    )
    meta |= problem.meta(channels, filters) | _output_meta(dx)
    meta["FILTER_MULTIPLE"] = _summed_multiple(filters, meta["BLOCK_K"])
    # Taps that read one pixel lie PERIOD apart in the window, for outputs that lie MOVE apart.
    meta["PERIOD"] = tuple(s // math.gcd(s, d) for s, d in zip(stride, dilation, strict=True))
    meta["MOVE"] = tuple(-d // math.gcd(s, d) for s, d in zip(stride, dilation, strict=True))
    by_group = weight.unflatten(0, (groups, weight.shape[0] // groups))
    arguments = (g, _dense(by_group.movedim(1, -1), groups), dx, *problem.sizes(channels, filters))
    grid = (math.prod(stride) * groups * tiles,)
    launch(conv_input_gradient_kernel, grid, g.device, *arguments, **meta)


def weight_gradient_into(dw: Tensor, g: Tensor, x: Tensor, options: ConvOptions) -> None:
    """`g` and `x` are packed, and `dw` has no gaps."""
    filters, channels, *window = dw.shape
    if _is_pointwise(window, options):
        g, x = g[..., :filters].mT, x[..., :channels]
        multiply_into(dw[:, :, 0, 0], g, x, settings=_SETTINGS)
        return
    problem = _problem(x.shape[:3], g.shape[1:3], window, options, x)
    groups, pixels = options.groups, problem.batch * math.prod(problem.out_sides)
    # Packing may have padded a group's channels and filters.
    own = x.shape[3] // groups, g.shape[3] // groups
    tiles, steps, meta = problem.tile(_WEIGHT_GRADIENT, own[1], problem.taps * own[0], pixels, *own)
    count, share = split_depth(groups * tiles, steps, x.device)
    shape = (count, g.shape[3], *window, own[0])
    meta |= problem.meta(*own, reach=math.prod(shape))
    meta["RECIPROCAL"] = pixels * max(problem.out_sides) <= _RECIPROCAL_LIMIT
    target, wide = dw.movedim(1, -1), compute_dtype(x.dtype)
    direct = shape == (1, *target.shape) and target.is_contiguous()
    parts = target if direct else allocate(shape, wide, x.device)
    arguments = (g, x, parts, share, *problem.sizes(*own))
    launch(conv_weight_gradient_kernel, (count * groups * tiles,), x.device, *arguments, **meta)
    if not direct:
        map_into((target,), (identity,), (parts[:, :filters, :, :, :channels],), wide)


def _channels_last(images: Tensor) -> bool:
    return images.is_contiguous(memory_format=torch.channels_last)


def _is_pointwise(window: Any, options: ConvOptions) -> bool:
    """Whether there is nothing to gather, so that the convolution is a plain matrix product."""
    return (*window, *options.stride, options.groups) == (1,) * 5 and not any(options.padding)


class _Problem(NamedTuple):
    """What the three plans share. Each has its own counts of channels, since packing pads them."""

    batch: int
    sides: Ints
    out_sides: Ints
    window: Ints
    options: ConvOptions
    dtype: torch.dtype
    precision: str
    device: torch.device

    @property
    def taps(self) -> int:
        return math.prod(self.window)

    def tile(self, tiler: Tiler, rows: int, columns: int, depth: int, *runs: int) -> Tiling:
        """`runs` are the counts of channels that the kernel's loads run along."""
        arithmetic = (self.dtype, self.precision, self.device)
        vectors = all(vector_multiple(run) > 1 for run in runs)
        return tiler.tile(rows, columns, depth, *arithmetic, vectors=vectors)

    def sizes(self, channels: int, filters: int) -> Ints:
        top, _, left, _ = self.options.padding
        groups = self.options.groups
        return self.batch, *self.sides, *self.out_sides, top, left, groups, channels, filters

    def meta(self, channels: int, filters: int, reach: int = 0) -> dict[str, Any]:
        stride, padding, dilation, groups = self.options
        padded = math.prod(side + sum(padding) + max(stride) for side in self.sides)
        counts = (
            self.batch * padded * channels,
            self.batch * math.prod(self.out_sides) * filters,
            self.taps * channels * filters,
        )
        return {
            "WINDOW": self.window,
            "STRIDE": stride,
            "DILATION": dilation,
            "CHANNEL_MULTIPLE": vector_multiple(channels),
            "FILTER_MULTIPLE": vector_multiple(filters),
            "INDEX": index_dtype(max(groups * max(counts), reach)),
        }


def _problem(
    images: Any, out_sides: Any, window: Any, options: ConvOptions, like: Tensor
) -> _Problem:
    batch, height, width = images
    arithmetic = (like.dtype, input_precision(like.dtype, _SETTINGS), like.device)
    return _Problem(batch, (height, width), tuple(out_sides), tuple(window), options, *arithmetic)


def _summed_multiple(channels: int, block: int) -> int:
    """The factor of the channels that a kernel sums over. A whole block keeps a step in one tap."""
    return block if channels % block == 0 else vector_multiple(channels)


def _output_meta(images: Tensor) -> dict[str, Any]:
    multiple = 1 if _channels_last(images) else vector_multiple(math.prod(images.shape[2:]))
    return {"AREA_MULTIPLE": multiple, "CHANNELS_LAST": _channels_last(images)}
