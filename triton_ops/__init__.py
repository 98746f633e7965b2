"""Triton kernels for fused backward passes and optimizer updates in PyTorch."""

from triton_ops import autograd, nn, optim
from triton_ops._runtime.backend import active_backend, use_backend
from triton_ops.autograd.activations import (
    elu,
    gelu,
    hardsigmoid,
    hardswish,
    relu,
    relu6,
    sigmoid,
    silu,
    softsign,
    tanh,
)
from triton_ops.autograd.arithmetic import abs, axpby, cos, erf, maximum, minimum, reciprocal
from triton_ops.autograd.batch_norm import batch_norm, batch_norm_act
from triton_ops.autograd.bias_add import bias_add
from triton_ops.autograd.cells import lstm_cell, rnn_cell
from triton_ops.autograd.classification import cross_entropy, nll_loss
from triton_ops.autograd.convolution import conv2d
from triton_ops.autograd.densities import bernoulli_log_prob, gaussian, laplacian_of_gaussian
from triton_ops.autograd.embedding import embedding, embedding_bag
from triton_ops.autograd.fake_quant import fake_quant_min_max
from triton_ops.autograd.huber import huber_loss, smooth_l1_loss
from triton_ops.autograd.indexing import index_select, take
from triton_ops.autograd.layouts import from_fractal_nz, from_nc1hwc0, to_fractal_nz, to_nc1hwc0
from triton_ops.autograd.normal_kl import normal_kl
from triton_ops.autograd.pooling import adaptive_avg_pool2d, avg_pool2d, max_pool2d
from triton_ops.autograd.products import linear, matmul
from triton_ops.autograd.reductions import amax, amin, cumsum, mean, var
from triton_ops.autograd.roi_align import roi_align
from triton_ops.autograd.softmax import log_softmax, softmax
from triton_ops.autograd.triplet import triplet_margin_loss
from triton_ops.autograd.xfamily import xdivy, xlog1py, xlogy

__version__ = "0.1.0"

__all__ = [
    "abs",
    "active_backend",
    "adaptive_avg_pool2d",
    "amax",
    "amin",
    "autograd",
    "avg_pool2d",
    "axpby",
    "batch_norm",
    "batch_norm_act",
    "bernoulli_log_prob",
    "bias_add",
    "conv2d",
    "cos",
    "cross_entropy",
    "cumsum",
    "elu",
    "embedding",
    "embedding_bag",
    "erf",
    "fake_quant_min_max",
    "from_fractal_nz",
    "from_nc1hwc0",
    "gaussian",
    "gelu",
    "hardsigmoid",
    "hardswish",
    "huber_loss",
    "index_select",
    "laplacian_of_gaussian",
    "linear",
    "log_softmax",
    "lstm_cell",
    "matmul",
    "max_pool2d",
    "maximum",
    "mean",
    "minimum",
    "nll_loss",
    "nn",
    "normal_kl",
    "optim",
    "reciprocal",
    "relu",
    "relu6",
    "rnn_cell",
    "roi_align",
    "sigmoid",
    "silu",
    "smooth_l1_loss",
    "softmax",
    "softsign",
    "take",
    "tanh",
    "to_fractal_nz",
    "to_nc1hwc0",
    "triplet_margin_loss",
    "use_backend",
    "var",
    "xdivy",
    "xlog1py",
    "xlogy",
]
