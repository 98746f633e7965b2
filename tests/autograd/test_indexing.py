"""`take` and `index_select`."""

import functools

import pytest
import torch

import triton_ops
from tests.support import DEVICE, assert_same_as, launches, op_info, randn, relaid, tensor
from triton_ops.kernels.indexing.plan import copy_rows

on_the_cpu = pytest.mark.skipif(DEVICE.type != "cpu", reason="a GPU trips a device assertion")
on_both_paths = pytest.mark.parametrize("backend", ["triton", "torch"])


def index(values):
    return tensor(values, torch.int64)


@on_both_paths
@pytest.mark.parametrize("name", ["take", "index_select"])
def test_pytorchs_samples(name, backend):
    with triton_ops.use_backend(backend), launches(backend == "triton"):
        for sample in op_info(name).sample_inputs(DEVICE, torch.float64, requires_grad=True):
            functions = (getattr(triton_ops, name), getattr(torch, name))
            assert_same_as(*functions, sample.input, *sample.args)


@on_both_paths
@pytest.mark.parametrize("dim", [0, 1, -1])
def test_index_select_along_each_axis_of_a_transposed_input(dim, backend):
    x = relaid(randn(6, 5, 8, grad=True), "transposed")
    chosen = torch.randint(5, (30,), device=DEVICE, dtype=torch.int32)
    with triton_ops.use_backend(backend), launches(backend == "triton"):
        assert_same_as(triton_ops.index_select, torch.index_select, x, dim, chosen)
        assert triton_ops.index_select(x, dim, chosen).is_contiguous()


def test_take_counts_negative_indices_from_the_end():
    x = relaid(randn(3, 4, 5, grad=True), "transposed")
    with launches():
        assert_same_as(
            triton_ops.take, torch.take, x, torch.randint(-60, 60, (9, 9), device=DEVICE)
        )


@pytest.mark.parametrize("dtype", [torch.int64, torch.uint8, torch.bool], ids=str)
def test_integers_are_copied_exactly(dtype):
    x = torch.randint(2**62, (5, 20), device=DEVICE).mul(torch.arange(20, device=DEVICE) % 2)
    with launches():
        assert_same_as(
            triton_ops.index_select, torch.index_select, x.to(dtype), 0, index([4, 0, 4])
        )
        assert_same_as(triton_ops.take, torch.take, x.to(dtype), index([99, 0, 1]))


@on_both_paths
@pytest.mark.real_blocks
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_a_16_bit_sum_of_repeats_does_not_stall(dtype, backend):
    x = torch.ones(3, dtype=dtype, device=DEVICE, requires_grad=True)
    with triton_ops.use_backend(backend), launches(backend == "triton"):
        triton_ops.take(x, index([1] * 4096)).sum().backward()
    assert x.grad.tolist() == [0, 4096, 0]


@on_both_paths
def test_batched_and_second_derivatives(backend):
    function = functools.partial(triton_ops.index_select, dim=1, index=index([2, 0, 2]))
    with triton_ops.use_backend(backend):
        x = randn(2, 3, grad=True)
        assert torch.autograd.gradcheck(function, x, fast_mode=True, check_batched_grad=True)
        assert torch.autograd.gradgradcheck(function, x, fast_mode=True)


def test_the_result_can_be_written_to_and_sent_to_out():
    x, out = randn(3, 2, grad=True), randn(0)
    triton_ops.index_select(x, 0, index(1)).mul_(2).sum().backward()
    assert x.grad.tolist() == [[0, 0], [2, 2], [0, 0]]
    assert triton_ops.take(x.detach(), index([5]), out=out) is out
    assert out == x[2, 1]


def test_what_has_no_kernel_goes_to_pytorch_except_under_triton():
    x = torch.randn(4, dtype=torch.complex64, device=DEVICE)
    with pytest.raises(NotImplementedError, match="complex64"):
        triton_ops.take(x, index([1]))
    with triton_ops.use_backend("auto"):
        assert triton_ops.take(x, index([1])) == x[1]
        gradient = torch.func.grad(lambda t: triton_ops.take(t, index([1, 1])).sum())(x.real)
        assert gradient.tolist() == [0, 2, 0, 0]


@on_the_cpu
@on_both_paths
@pytest.mark.parametrize("bad", [-7, 6, 2**32])
def test_an_index_out_of_range_raises(bad, backend):
    with triton_ops.use_backend(backend):
        with pytest.raises(IndexError, match=rf"index {bad} is out of range.*\[-6, 6\)"):
            triton_ops.take(randn(2, 3), index([0, bad]))
        with pytest.raises(IndexError, match=rf"index {bad} is out of range.*\[0, 3\)"):
            triton_ops.index_select(randn(2, 3), 1, index([0, bad]))


def test_the_kernel_reads_nothing_for_an_index_out_of_range():
    x = randn(3, 4)
    with launches():
        found = copy_rows(x, index([-1, 3, 2**32 + 1, 2]), 0, 1)
    assert torch.equal(found, torch.cat([torch.zeros_like(x), x[2:]]))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: triton_ops.take(x, index([0]).int()), RuntimeError, "int64, but got int32"),
        (lambda x: triton_ops.take(x[:0], index([0])), IndexError, r"shape \(0, 3\)"),
        (lambda x: triton_ops.take([1.0], index([0])), TypeError, "input must be a Tensor"),
        (lambda x: triton_ops.index_select(x, 2, index([0])), IndexError, r"\[-2, 1\], but got 2"),
        (lambda x: triton_ops.index_select(x, 0, index([[0]])), IndexError, "must be a vector"),
        (lambda x: triton_ops.index_select(x, 0, x[0]), RuntimeError, "but got float64"),
        (lambda x: triton_ops.index_select(x[0, 0], 0, index([0, 0])), RuntimeError, "only 1"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call(randn(2, 3))
