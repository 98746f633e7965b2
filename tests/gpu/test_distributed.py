"""DDP and FSDP2 over NCCL, whose collectives run on streams of their own even with one rank."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel

from tests.gpu.support import (
    GPU_MARKS,
    ON_GPU,
    assert_step_in_backward_changes_nothing,
    own_process,
    single_rank,
    stall,
    tanh_network,
    trained_weights,
)
from tests.support import DEVICE
from triton_ops import optim

pytestmark = [*GPU_MARKS, pytest.mark.xdist_group("nccl")]
OFFLOAD = {"offload_policy": CPUOffloadPolicy(pin_memory=ON_GPU)}


@pytest.fixture(scope="module")
def process_group():
    with single_rank():
        yield
        dist.destroy_process_group()


def shard(model, axes=("shard",), **options):
    mesh = init_device_mesh(DEVICE.type, (1,) * len(axes), mesh_dim_names=axes)
    for module in (*(each for each in model if isinstance(each, nn.Linear)), model):
        fully_shard(module, mesh=mesh, **options)
    return model


@pytest.mark.parametrize(
    "option", [None, "gradient_as_bucket_view", "find_unused_parameters", "static_graph"]
)
def test_ddp_with_the_step_in_backward(option, process_group):
    options = {option: True} if option else {}
    assert_step_in_backward_changes_nothing(
        lambda: DistributedDataParallel(tanh_network(), bucket_cap_mb=0.02, **options)
    )


def test_ddp_with_channels_last_weights(process_group, monkeypatch):
    def build():
        torch.manual_seed(0)
        model = nn.Sequential(nn.Conv2d(4, 8, 3), nn.Tanh(), nn.Conv2d(8, 4, 3))
        model.to(DEVICE, memory_format=torch.channels_last)
        return DistributedDataParallel(model, bucket_cap_mb=0.001)

    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    assert_step_in_backward_changes_nothing(build, shape=(2, 4, 8, 8))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"mp_policy": MixedPrecisionPolicy(torch.bfloat16, torch.bfloat16)},
        {"axes": ("replicate", "shard")},
        OFFLOAD,
    ],
    ids=["default", "bfloat16", "hybrid", "offload"],
)
def test_fsdp_with_the_step_in_backward(options, process_group):
    assert_step_in_backward_changes_nothing(lambda: shard(tanh_network(), **options))


def test_fsdp_keeps_a_gradient_that_the_all_reduce_stream_still_reads(process_group):
    """With this hook the update runs on one stream, in memory that another stream allocated."""

    def build():
        model = shard(tanh_network(bias=False))
        for layer in model[::2]:
            layer.set_all_reduce_hook(lambda _: stall())
        return model

    assert_step_in_backward_changes_nothing(build)


@own_process()
def test_clipping_offloaded_shards_in_a_group_whose_backend_was_not_named():
    """Such a group has only NCCL, which cannot reduce a norm that lies on the CPU."""

    def clipped(model):
        return trained_weights(model, optim.AdamW(model.parameters(), max_grad_norm=0.01), steps=2)

    with single_rank(backend=None):
        found, wanted = clipped(shard(tanh_network(), **OFFLOAD)), clipped(tanh_network())
    torch.testing.assert_close(found, wanted, rtol=1e-3, atol=1e-4, check_device=False)
