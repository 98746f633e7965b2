"""Processes that mix the GPU with the CPU or the interpreter, and assertions on the device."""

import pytest
import torch
from torch.testing import assert_close

import triton_ops
from tests.gpu.support import GPU_MARKS, accelerator, call_in_new_process, normal, own_process
from tests.support import DEVICE, tensor
from triton_ops import optim

pytestmark = GPU_MARKS


@own_process(TRITON_INTERPRET="1")
def test_the_interpreter_is_mended_for_gpu_tensors_too():
    assert triton_ops.active_backend(DEVICE) == "interpreter"
    x = normal(999).bfloat16()
    # Unmended, the interpreter truncates to bfloat16, which misrounds half of the results.
    assert (triton_ops.sigmoid(x) != x.double().sigmoid().bfloat16()).sum() < 20
    a = normal(20, 40)
    assert_close(triton_ops.matmul(a, a.T), a @ a.T, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", ["softmax", "cumsum"])
def test_one_process_interprets_and_compiles_in_turn(name):
    with triton_ops.use_backend("triton"):
        for device in ("cpu", DEVICE, "cpu"):
            x = torch.randn(5, 37, device=device)
            assert_close(getattr(triton_ops, name)(x, 1), getattr(torch, name)(x, 1))


@pytest.mark.parametrize("rule", [optim.AdamW, optim.AdagradDA, optim.Ftrl])
@pytest.mark.parametrize("backend", ["auto", "torch"])
def test_a_default_device_does_not_capture_host_tensors(backend, rule):
    def after_a_step(**placement):
        weight = torch.ones(1, 3000, requires_grad=True, **placement)
        triton_ops.xdivy(weight, 2.0).sum().backward()
        triton_ops.triplet_margin_loss(weight, 2 * weight, 1.5 * weight).backward()
        rule([weight], max_grad_norm=1.0).step()
        return weight

    with DEVICE, triton_ops.use_backend(backend):
        assert_close(after_a_step(), after_a_step(device="cpu"), check_device=False)


def error_from_a_bad_index(name):
    x, indices = normal(4, 8), tensor([0, 9, 1, 2], torch.int64)
    arguments = {
        "embedding": (indices, x),
        "embedding_bag": (indices[None], x),
        "cross_entropy": (x, indices),
        "nll_loss": (x, indices),
        "roi_align": (x[None, None], tensor([[3, 0, 0, 2, 2]]), 2),
    }
    try:
        with triton_ops.use_backend("triton"):
            getattr(triton_ops, name)(*arguments[name])
        accelerator.synchronize()
    except Exception as error:
        return str(error)
    return None


@pytest.mark.parametrize(
    "name", ["embedding", "embedding_bag", "cross_entropy", "nll_loss", "roi_align"]
)
def test_a_bad_index_is_an_error_that_says_so(name, capfd):
    """A device-side assertion ends the CUDA context, and the driver prints its message."""
    error = call_in_new_process(error_from_a_bad_index, name)
    assert error is not None
    assert "out of range" in error + "".join(capfd.readouterr())
