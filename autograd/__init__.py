"""The `torch.autograd.Function` classes behind the operators."""

from triton_ops._runtime import exports as _exports
from triton_ops.autograd._families import *

_exports.publish(globals(), classes=True)
