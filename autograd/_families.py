"""Every family's functions and classes. `triton_ops` keeps the first, and `autograd` the rest."""

from triton_ops.autograd.activations import *
from triton_ops.autograd.arithmetic import *
from triton_ops.autograd.batch_norm import *
from triton_ops.autograd.bias_add import *
from triton_ops.autograd.cells import *
from triton_ops.autograd.classification import *
from triton_ops.autograd.convolution import *
from triton_ops.autograd.densities import *
from triton_ops.autograd.embedding import *
from triton_ops.autograd.fake_quant import *
from triton_ops.autograd.fused import *
from triton_ops.autograd.gates import *
from triton_ops.autograd.huber import *
from triton_ops.autograd.indexing import *
from triton_ops.autograd.layouts import *
from triton_ops.autograd.normal_kl import *
from triton_ops.autograd.norms import *
from triton_ops.autograd.output_head import *
from triton_ops.autograd.pooling import *
from triton_ops.autograd.products import *
from triton_ops.autograd.reductions import *
from triton_ops.autograd.roi_align import *
from triton_ops.autograd.rotary import *
from triton_ops.autograd.softmax import *
from triton_ops.autograd.triplet import *
from triton_ops.autograd.xfamily import *
