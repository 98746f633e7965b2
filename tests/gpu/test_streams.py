"""Work on several streams or threads, and steps that never wait for the GPU."""

import contextlib
import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import triton_ops
from tests.gpu.support import (
    GPU_MARKS,
    ON_GPU,
    WIDTH,
    ImagesAndWords,
    LateGradient,
    accelerator,
    assert_step_in_backward_changes_nothing,
    forbid_synchronising,
    fork,
    normal,
    tanh_network,
    weights_of,
)
from tests.support import DEVICE
from triton_ops import optim

pytestmark = GPU_MARKS


class TableOnTwoStreams(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.table = triton_ops.nn.Embedding(64, WIDTH, sparse=True, device=DEVICE)
        self.here, self.there = torch.arange(32, device=DEVICE).chunk(2)
        self.side = accelerator.Stream()

    def forward(self, x):
        here = self.table(self.here) * x
        late = LateGradient.apply
        return here + fork(self.side, lambda: late(late(self.table(self.there))) * x)()


class BranchesOnTwoStreams(nn.Module):
    def __init__(self):
        super().__init__()
        self.here, self.there, self.side = tanh_network(15), tanh_network(15), accelerator.Stream()

    def forward(self, x):
        join = fork(self.side, lambda: LateGradient.apply(self.there(x + 1)))
        return self.here(x) + join()


def test_a_tables_update_waits_for_its_lookups_on_every_stream():
    assert_step_in_backward_changes_nothing(TableOnTwoStreams, optim.ProximalAdagrad)


def test_a_buckets_update_waits_for_its_gradients_on_every_stream():
    assert_step_in_backward_changes_nothing(BranchesOnTwoStreams)


def test_a_training_step_never_synchronises():
    model = ImagesAndWords(momentum=None)
    table = triton_ops.nn.Embedding(10, 8, padding_idx=0, sparse=True, device=DEVICE)
    optimizer = optim.Adamax([table.weight, *model.parameters()], max_grad_norm=1.0)
    before = table.weight.detach().clone()
    with forbid_synchronising():
        for _ in range(3):
            penalty = triton_ops.xlogy(table(model.words), torch.tensor(2.0)).sum()
            (model() + penalty).backward()
            optimizer.step()
            optimizer.zero_grad()
    assert (table.weight[1:] < before[1:]).all()


@pytest.mark.parametrize("unscale_first", [False, True])
def test_grad_scaler_skips_an_overflow_as_with_pytorch_and_never_synchronises(unscale_first):
    batches = normal(6, 16, WIDTH)
    batches[2] *= torch.inf

    def outcome(rule):
        model, scaler = tanh_network(2), torch.amp.GradScaler(DEVICE.type, init_scale=2.0**10)
        optimizer = rule(model.parameters(), eps=1e-4, fused=True)
        for batch in batches:
            with torch.autocast(DEVICE.type, torch.float16):
                scaled = scaler.scale(model(batch).float().square().mean())
            scaled.backward()
            if unscale_first:
                scaler.unscale_(optimizer)
            # The first step makes the state.
            with forbid_synchronising() if optimizer.state else contextlib.nullcontext():
                scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
        steps = {float(state["step"]) for state in optimizer.state.values()}
        assert (steps, scaler.get_scale()) == ({5}, 2.0**9)
        return weights_of(model)

    assert_close(outcome(optim.AdamW), outcome(torch.optim.AdamW), rtol=1e-3, atol=1e-4)


def test_a_fused_model_runs_in_the_threads_of_data_parallel():
    plain = nn.Sequential(nn.Conv2d(4, 8, 3), nn.BatchNorm2d(8), nn.SiLU()).to(DEVICE)
    fused, images = copy.deepcopy(plain), normal(8, 4, 8, 8)
    assert triton_ops.nn.fuse(fused).fused

    def output_and_gradients(model):
        out = (nn.DataParallel(model, device_ids=[0, 0]) if ON_GPU else model)(images)
        out.square().mean().backward()
        return out, [p.grad for p in model.parameters()]

    assert_close(output_and_gradients(fused), output_and_gradients(plain), rtol=1e-3, atol=1e-5)
