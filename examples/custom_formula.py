"""Trains a detector of a rare class with a focal loss and an optimizer that are written here.

Each is a few lines of PyTorch, from which `triton_ops` derives the kernels. With no GPU they run in
Triton's interpreter, which says nothing of their speed.
"""

import argparse
import importlib.util

import torch
import torch.nn.functional as F
from torch import nn

import triton_ops


@triton_ops.fused
def focal_loss(logits, target, gamma=2.0):
    p = torch.sigmoid(logits)
    miss = torch.where(target > 0.5, 1 - p, p)
    loss = F.binary_cross_entropy_with_logits(logits, target, reduction="none")
    return (miss**gamma * loss).mean()


class Signum(triton_ops.optim.RuleOptimizer):
    @staticmethod
    def rule(w, g, velocity=0.0, *, lr=1e-3, beta=0.9):
        velocity = beta * velocity + (1 - beta) * g
        return w - lr * torch.sign(velocity), velocity


def batch(size: int, device: str) -> tuple[torch.Tensor, torch.Tensor]:
    """Points in the plane. About one in twelve lies in the disc that is to be found."""
    points = torch.randn(size, 2, device=device)
    return points, ((points - 1).norm(dim=1, keepdim=True) < 0.7).float()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=150)
    steps = max(parser.parse_args().steps, 1)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(2, 32), nn.Tanh(), nn.Linear(32, 1)).to(device)
    optimizer = Signum(model.parameters(), lr=0.05, max_grad_norm=1.0)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)

    with triton_ops.use_backend("triton" if importlib.util.find_spec("triton") else "torch"):
        for step in range(steps):
            points, target = batch(256, device)
            # A float may change at every step, and nothing is compiled again.
            loss = focal_loss(model(points), target, gamma=2.0 * step / steps)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            schedule.step()

    points, target = batch(20_000, device)
    found = model(points) > 0
    print(f"precision {target[found].mean():.1%}, recall {found[target > 0].float().mean():.1%}")


if __name__ == "__main__":
    main()
