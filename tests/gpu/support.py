"""Streams, graphs and processes for the GPU tests. On a CPU each has a stand-in."""

import contextlib
import functools
import importlib
import os
import tempfile
import time
import traceback
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

import triton_ops
from tests.support import DEVICE
from triton_ops import optim
from triton_ops._runtime.torch_compat import keep_gpu_busy
from triton_ops.perf.common.workers import in_new_process

# The checker would synchronise, and so hide the races that these tests look for.
GPU_MARKS = [pytest.mark.gpu, pytest.mark.unchecked, pytest.mark.real_blocks]
ON_GPU = DEVICE.type == "cuda"
WIDTH = 64
accelerator = torch.get_device_module(DEVICE.type)


def normal(*shape, **options):
    return torch.randn(shape, device=DEVICE, **options)


def stall():
    """Hold up the current stream for about 30 ms, so that a missing wait shows."""
    if ON_GPU:
        keep_gpu_busy(50_000_000)


class LateGradient(torch.autograd.Function):
    """The identity, with a gradient that is written long after it is queued."""

    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, g):
        stall()
        return g.clone()


def fork(side, function):
    """Queue `function` on the stream `side`. Returns a function that waits for its result."""
    side.wait_stream(accelerator.current_stream())
    with accelerator.stream(side):
        result = function()

    def join():
        accelerator.current_stream().wait_stream(side)
        if ON_GPU and isinstance(result, torch.Tensor):
            result.record_stream(accelerator.current_stream())
        return result

    return join


def graph_of(step, warmups=3):
    """Warm up on a side stream and capture, as PyTorch's manual does. Returns the replay."""
    side = accelerator.Stream()
    for _ in range(warmups):
        fork(side, step)()
    if not ON_GPU:
        return step
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        step()
    return graph.replay


@contextlib.contextmanager
def forbid_synchronising():
    with contextlib.ExitStack() as stack:
        if ON_GPU:
            stack.callback(torch.cuda.set_sync_debug_mode, torch.cuda.get_sync_debug_mode())
            torch.cuda.set_sync_debug_mode("error")
        yield


@contextlib.contextmanager
def single_rank(backend="nccl"):
    """A process group of this process alone, on the loopback interface. It is left open."""
    local = {"NCCL_SOCKET_IFNAME": "lo", "GLOO_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}
    with mock.patch.dict(os.environ, local), tempfile.TemporaryDirectory() as folder:
        if ON_GPU:
            torch.cuda.set_device(DEVICE)
        store = dist.FileStore(f"{folder}/store", 1)
        dist.init_process_group(backend if ON_GPU else "gloo", store=store, rank=0, world_size=1)
        yield


def call_in_new_process(function, argument, **environment):
    with mock.patch.dict(os.environ, environment):
        return in_new_process(function, argument, time.monotonic() + 600)


def own_process(**environment):
    """Run a test in a new process, because it changes what cannot be changed back."""

    def decorate(test):
        @functools.wraps(test)
        def wrapper():
            name = test.__module__, test.__name__
            if failure := call_in_new_process(_failure_of, name, **environment):
                pytest.fail(failure, pytrace=False)

        return wrapper

    return decorate


def _failure_of(name):
    torch.manual_seed(0)
    try:
        getattr(importlib.import_module(name[0]), name[1]).__wrapped__()
        accelerator.synchronize()
    except Exception:
        return traceback.format_exc()
    return None


def tanh_network(depth=6, bias=True):
    torch.manual_seed(0)
    network = nn.Sequential()
    for _ in range(depth):
        network.extend([nn.Linear(WIDTH, WIDTH, bias), nn.Tanh()])
    return network.to(DEVICE)


class ImagesAndWords(nn.Module):
    """One operator of most families, on a fixed batch. Calling it gives the loss."""

    def __init__(self, momentum):
        super().__init__()
        self.conv = nn.Conv2d(4, 8, 3, bias=False, device=DEVICE)
        self.norm = nn.BatchNorm2d(8, momentum=momentum, device=DEVICE)
        self.bag = triton_ops.nn.EmbeddingBag(10, 8, padding_idx=0, device=DEVICE)
        self.images = normal(4, 4, 10, 10)
        self.words = torch.arange(12, device=DEVICE).view(4, 3) % 10

    def forward(self):
        features = triton_ops.batch_norm_act(self.conv(self.images), self.norm)
        pooled = triton_ops.mean(triton_ops.max_pool2d(features, 2), (2, 3))
        return triton_ops.cross_entropy(pooled + self.bag(self.words), self.words[:, 0] % 8)


def weights_of(model):
    local = (p.to_local() if hasattr(p, "to_local") else p for p in model.parameters())
    return [p.detach().clone() for p in local]


def trained_weights(model, optimizer, steps=5, shape=(16, WIDTH)):
    torch.manual_seed(1)
    for batch in normal(steps, *shape):
        LateGradient.apply(model(batch)).float().square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    return weights_of(model)


def assert_step_in_backward_changes_nothing(build, rule=optim.AdamW, **options):
    plain, early = build(), build()
    wanted = trained_weights(plain, rule(plain.parameters(), lr=0.01), **options)
    optimizer = rule(early.parameters(), lr=0.01)
    handle = optim.step_in_backward(optimizer, early)
    found = trained_weights(early, optimizer, **options)
    handle.remove()
    torch.testing.assert_close(found, wanted, rtol=1e-5, atol=1e-6)
