"""Helpers for the tests of the matrix products and the convolution."""

import contextlib

from triton_ops._runtime.launch import launching_with
from triton_ops.perf.audit.compiling import LaunchList


def launched(function):
    """The launches of `function()`, listed and not run: on meta tensors, it may be of any size."""
    with launching_with(recorder := LaunchList()):
        function()
    return recorder.calls


@contextlib.contextmanager
def fp32_precision(settings, precision):
    """Set the precision of `torch.backends.cuda.matmul` or `torch.backends.cudnn.conv`."""
    previous, settings.fp32_precision = settings.fp32_precision, precision
    try:
        yield
    finally:
        settings.fp32_precision = previous
