"""The `torch.autograd.Function` classes behind the operators."""

from triton_ops.autograd.activations import (
    Elu,
    Gelu,
    Hardsigmoid,
    Hardswish,
    Relu,
    Relu6,
    Sigmoid,
    Silu,
    Softsign,
    Tanh,
)
from triton_ops.autograd.arithmetic import Abs, Axpby, Cos, Erf, Maximum, Minimum, Reciprocal
from triton_ops.autograd.batch_norm import BatchNorm, BatchNormAct
from triton_ops.autograd.bias_add import BiasAdd
from triton_ops.autograd.cells import LstmCell, RnnCell
from triton_ops.autograd.classification import CrossEntropy, NllLoss
from triton_ops.autograd.convolution import Conv2d
from triton_ops.autograd.densities import BernoulliLogProb, Gaussian, LaplacianOfGaussian
from triton_ops.autograd.embedding import Embedding, EmbeddingBag
from triton_ops.autograd.fake_quant import FakeQuantMinMax
from triton_ops.autograd.huber import HuberLoss, SmoothL1Loss
from triton_ops.autograd.indexing import IndexSelect, Take
from triton_ops.autograd.layouts import FromFractalNz, FromNc1hwc0, ToFractalNz, ToNc1hwc0
from triton_ops.autograd.normal_kl import NormalKl
from triton_ops.autograd.pooling import AdaptiveAvgPool2d, AvgPool2d, MaxPool2d
from triton_ops.autograd.products import Linear, Matmul
from triton_ops.autograd.reductions import Amax, Amin, Cumsum, Mean, Var
from triton_ops.autograd.roi_align import RoiAlign
from triton_ops.autograd.softmax import LogSoftmax, Softmax
from triton_ops.autograd.triplet import TripletMarginLoss
from triton_ops.autograd.xfamily import Xdivy, Xlog1py, Xlogy

__all__ = [
    "Abs",
    "AdaptiveAvgPool2d",
    "Amax",
    "Amin",
    "AvgPool2d",
    "Axpby",
    "BatchNorm",
    "BatchNormAct",
    "BernoulliLogProb",
    "BiasAdd",
    "Conv2d",
    "Cos",
    "CrossEntropy",
    "Cumsum",
    "Elu",
    "Embedding",
    "EmbeddingBag",
    "Erf",
    "FakeQuantMinMax",
    "FromFractalNz",
    "FromNc1hwc0",
    "Gaussian",
    "Gelu",
    "Hardsigmoid",
    "Hardswish",
    "HuberLoss",
    "IndexSelect",
    "LaplacianOfGaussian",
    "Linear",
    "LogSoftmax",
    "LstmCell",
    "Matmul",
    "MaxPool2d",
    "Maximum",
    "Mean",
    "Minimum",
    "NllLoss",
    "NormalKl",
    "Reciprocal",
    "Relu",
    "Relu6",
    "RnnCell",
    "RoiAlign",
    "Sigmoid",
    "Silu",
    "SmoothL1Loss",
    "Softmax",
    "Softsign",
    "Take",
    "Tanh",
    "ToFractalNz",
    "ToNc1hwc0",
    "TripletMarginLoss",
    "Var",
    "Xdivy",
    "Xlog1py",
    "Xlogy",
]
