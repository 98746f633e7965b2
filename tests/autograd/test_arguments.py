"""Arguments that are unusual, yet that PyTorch takes."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

import triton_ops
from tests.support import DEVICE, assert_same_as, launches, randn, relaid, tensor

both_paths = pytest.mark.parametrize("path", ["triton", "torch"])

SPELLINGS = {
    "float32": (torch.xlogy, lambda f, x: f(x, np.float32(2))),
    "int64": (torch.xlogy, lambda f, x: f(x, np.int64(2))),
    "0-d alpha": (F.elu, lambda f, x: f(x, torch.tensor(2.0))),
    "0-d delta": (F.huber_loss, lambda f, x: f(x, x.flip(0), delta=torch.tensor(0.5))),
    "correction": (torch.var, lambda f, x: f(x, 1, correction=np.int64(0))),
    "axis": (torch.softmax, lambda f, x: f(x, axis=1)),
    "keepdims": (torch.amax, lambda f, x: f(x, axis=np.int8(1), keepdims=True)),
    "x1 and x2": (torch.maximum, lambda f, x: f(x1=x, x2=x.flip(0))),
    "dtype": (torch.mean, lambda f, x: f(x, dtype=float)),
    "stacklevel": (F.softmax, lambda f, x: f(x, 1, 3, torch.float64)),
}


@both_paths
@pytest.mark.parametrize("case", SPELLINGS)
def test_pytorchs_spellings(case, path):
    theirs, call = SPELLINGS[case]
    ours, x = getattr(triton_ops, theirs.__name__), randn(2, 3, dtype=torch.float32, grad=True)
    with triton_ops.use_backend(path), launches(path == "triton"):
        assert_same_as(lambda x: call(ours, x), lambda x: call(theirs, x), x)


def test_spellings_that_pytorch_refuses():
    with pytest.raises(TypeError, match="multiple values"):
        triton_ops.mean(randn(2, 3), dim=0, axis=1)
    with pytest.raises(TypeError, match="alpha must be a number"):
        triton_ops.elu(randn(2), tensor(2.0, grad=True))


def test_each_function_has_its_own_limit_on_recompiles():
    assert triton_ops.relu.__code__ != triton_ops.tanh.__code__


@both_paths
def test_writing_to_a_lazily_negated_tensor(path):
    x, out, mean, variance = (relaid(tensor([-2, 3]), "negated") for _ in range(4))
    assert x.is_neg()
    with triton_ops.use_backend(path):
        assert triton_ops.abs(x, out=out).tolist() == [2, 3]
        assert triton_ops.relu(x, inplace=True).tolist() == x.tolist() == [0, 3]
        triton_ops.batch_norm(tensor([[0, 0], [4, 2]]), mean, variance, None, None, True, 0.5)
    assert (mean.tolist(), variance.tolist()) == ([0, 2], [3, 2.5])


def test_a_saved_tensor_may_come_back_lazily_negated():
    x = tensor([-0.5, 2], grad=True)
    with torch.autograd.graph.saved_tensors_hooks(lambda t: t, lambda t: relaid(t, "negated")):
        assert_same_as(triton_ops.silu, F.silu, x)


def test_a_lazily_conjugated_input():
    z = torch.complex(randn(2, 3), randn(2, 3)).requires_grad_()
    with triton_ops.use_backend("auto"):
        assert_same_as(lambda z: triton_ops.mean(z.conj(), 1), lambda z: z.conj().mean(1), z)


def test_a_compiled_call_resolves_a_lazy_negation():
    torch._dynamo.reset()
    compiled = torch.compile(triton_ops.relu, fullgraph=True, backend="aot_eager")
    assert compiled(relaid(tensor([-2, 3]), "negated")).tolist() == [0, 3]


@pytest.mark.parametrize("outer", [torch.func.jacfwd, torch.func.jacrev])
def test_nested_forward_mode(outer):
    second = outer(torch.func.jacfwd(triton_ops.tanh))
    assert second(tensor(0.7)).item() == pytest.approx(-0.7672, abs=1e-4)
    third = torch.func.jacfwd(second)
    assert third(tensor(0.7)).item() == pytest.approx(0.1216, abs=1e-4)


@both_paths
def test_batch_norm_in_evaluation_with_strided_statistics_that_then_move(path):
    statistics, x = tensor([[0, 1], [0, 4], [0, 16]]), tensor([[1, 1, 1]] * 2, grad=True)
    for mean, variance in (statistics.unbind(1), statistics.t().contiguous()):
        with triton_ops.use_backend(path):
            y = triton_ops.batch_norm(x, mean, variance, eps=1e-30)
            moved = [mean.clone(), variance.clone()] if mean.stride(0) > 1 else [mean, variance]
            triton_ops.batch_norm(10 * randn(4, 3).float(), *moved, training=True)
        assert torch.autograd.grad(y.sum(), x)[0].tolist() == [[1, 0.5, 0.25]] * 2


@both_paths
def test_nll_loss_of_a_channels_last_input(path):
    x = relaid(randn(2, 3, 5, 4, grad=True), "channels-last")
    target = torch.zeros(2, 5, 4, dtype=torch.long, device=DEVICE)
    with triton_ops.use_backend(path):
        assert_same_as(triton_ops.nll_loss, lambda x, t: F.nll_loss(x.contiguous(), t), x, target)


class HostCopies(TorchDispatchMode):
    """Counts the copies from the CPU to another device, which a CUDA graph cannot capture."""

    count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        if func in (torch.ops.aten._to_copy.default, torch.ops.aten.copy_.default):
            source = args[1 if func is torch.ops.aten.copy_.default else 0]
            self.count += source.is_cpu and not result.is_cpu
        return result


@pytest.mark.parametrize("dtype", [torch.float64, torch.int64, torch.bool])
def test_a_0d_cpu_operand_is_passed_by_value(dtype):
    x, number = torch.empty(3, dtype=torch.float16, device="meta"), torch.ones((), dtype=dtype)
    with HostCopies() as copies:
        assert triton_ops.xlogy(x, number).dtype == torch.float16
        assert triton_ops.xlogy(x[0], number).dtype == torch.xlogy(x[0], number).dtype
        triton_ops.fake_quant_min_max(x, torch.tensor(-1.0), torch.tensor(1.0))
    assert copies.count == 0


def test_a_0d_cpu_operand_gets_its_gradient_on_the_cpu():
    with torch._subclasses.FakeTensorMode():
        number = torch.ones((), dtype=torch.float64, requires_grad=True)
        found = triton_ops.xlogy(torch.empty(3, device="meta"), number)
        (gradient,) = torch.autograd.grad(found.sum(), number)
    assert (gradient.device.type, gradient.dtype) == ("cpu", torch.float64)
