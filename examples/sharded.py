"""Trains with FSDP2, clips over all shards, and resumes from a checkpoint at any world size.

torchrun --standalone --nproc-per-node 2 examples/sharded.py results/sharded
"""

import argparse
import logging
import os
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import triton_ops

BATCH = 64


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint", type=Path, help="a folder to resume from and to save in")
    parser.add_argument("--steps", type=int, default=50)
    args = parser.parse_args()
    if args.steps < 1:
        parser.error("--steps must be at least 1")
    try:
        args.checkpoint.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=args.checkpoint).close()
    except OSError as error:
        parser.exit(2, f"error: cannot use {args.checkpoint} as a folder: {error.strerror}\n")
    if "LOCAL_RANK" not in os.environ:
        parser.error("start this with torchrun")

    on_gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if on_gpus else torch.device("cpu")
    if on_gpus:
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if on_gpus else "gloo")
    rank, world = dist.get_rank(), dist.get_world_size()

    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(16, 64), nn.GELU(), nn.Linear(64, 1)).to(device)
    mesh = init_device_mesh(device.type, (world,))
    for module in (model[0], model):
        fully_shard(module, mesh=mesh)
    optimizer = triton_ops.optim.Adamax(model.parameters(), lr=0.02, max_grad_norm=1.0)

    def snapshot(step: int) -> dict:
        weights, moments = get_state_dict(model, optimizer)
        return {"model": weights, "optimizer": moments, "step": step}

    first = 0
    if (args.checkpoint / ".metadata").exists():
        saved = snapshot(0)
        # PyTorch logs a traceback for each place where it looks for the metadata.
        logging.disable(logging.WARNING)
        try:
            dcp.load(saved, checkpoint_id=args.checkpoint)
        except dcp.CheckpointException as error:
            cause, _ = next(iter(error.failures.values()))
            parser.exit(2, f"error: the checkpoint in {args.checkpoint} is damaged: {cause!r}\n")
        logging.disable(logging.NOTSET)
        set_state_dict(
            model, optimizer, model_state_dict=saved["model"], optim_state_dict=saved["optimizer"]
        )
        first = saved["step"]

    last = first + args.steps
    for step in range(first + 1, last + 1):
        x = torch.randn(BATCH, 16, generator=torch.Generator().manual_seed(step))[rank::world].to(
            device
        )
        loss = nn.functional.mse_loss(model(x), x.sin().mean(1, keepdim=True))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if rank == 0 and (step % 10 == 0 or step == last):
            print(f"step {step}: loss {loss.item():.4f}, gradient norm {optimizer.grad_norm:.4f}")

    dcp.save(snapshot(last), checkpoint_id=args.checkpoint)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
