"""Fuse a model's batch norms, check that it trains as before, and time it three ways.

    python examples/fuse_resnet.py                          # pretrained ResNet-18; needs timm
    python examples/fuse_resnet.py --model my_package:build  # any function that returns a model

The model must take a batch of RGB images and return a tensor. The images are random.
"""

from __future__ import annotations

import argparse
import copy
import pkgutil
import statistics
import time
from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor, nn

import triton_ops

# The check runs in float64, where rounding is too small to carry a value across a ReLU's kink.
TOLERANCE = 1e-7


def load(name: str) -> nn.Module:
    if ":" in name:
        return pkgutil.resolve_name(name)()
    import timm

    return timm.create_model(f"hf_hub:{name}", pretrained=True)


def forward_and_backward(model: nn.Module, images: Tensor, *, autocast: bool = False) -> Tensor:
    model.zero_grad()
    with torch.autocast(images.device.type, torch.bfloat16, enabled=autocast):
        out = model(images)
    out.square().mean().backward()
    return out.detach()


def difference(found: Iterable[Tensor], wanted: Iterable[Tensor]) -> float:
    """The largest difference, over the largest value."""
    ours, theirs = (torch.cat([t.flatten().double() for t in each]) for each in (found, wanted))
    return float((ours - theirs).abs().max() / theirs.abs().max())


def compare(plain: nn.Module, fused: nn.Module, images: Tensor, steps: int) -> bool:
    """Train copies of both side by side, and say whether they stay equal."""
    models = [copy.deepcopy(model).double() for model in (fused, plain)]
    optimizers = [torch.optim.SGD(model.parameters(), lr=1e-3) for model in models]
    equal = True
    print("\nRelative difference from the plain model, in float64")
    print(f"{'step':>4} {'outputs':>12} {'gradients':>12} {'statistics':>12}")
    for step in range(1, steps + 1):
        batch, results = torch.randn_like(images, dtype=torch.float64), []
        for model, optimizer in zip(models, optimizers, strict=True):
            torch.manual_seed(step)  # The same dropout in both.
            out = forward_and_backward(model, batch)
            gradients = [p.grad for p in model.parameters() if p.grad is not None]
            results.append(([out], gradients, list(model.buffers())))
            optimizer.step()
        errors = [difference(*pair) for pair in zip(*results, strict=True)]
        print(f"{step:>4}", *(f"{error:>12.1e}" for error in errors))
        equal &= all(error < TOLERANCE for error in errors)
    return equal


def milliseconds(step: Callable[[], object], device: torch.device, repeats: int) -> float:
    """The median time of a step, after two to warm up."""
    times = []
    for _ in range(2 + repeats):
        start = time.perf_counter()
        step()
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        times.append((time.perf_counter() - start) * 1e3)
    return statistics.median(times[2:])


def time_models(models: dict[str, nn.Module], images: Tensor, repeats: int) -> None:
    device, gpu = images.device, images.is_cuda
    where = (
        f"{torch.cuda.get_device_name(device)}, bfloat16 autocast" if gpu else "the CPU, float32"
    )
    print(f"\nForward and backward of {tuple(images.shape)} on {where}")
    for name, model in models.items():
        taken = milliseconds(
            lambda model=model: forward_and_backward(model, images, autocast=gpu), device, repeats
        )
        print(f"{name:>8} {taken:10.2f} ms")
    if not gpu:
        print("These times say nothing of the kernels, which need a GPU.")


def main(argv: Sequence[str] | None = None) -> int:
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    gpu = device.type == "cuda"
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add(
        "--model",
        default="timm/resnet18.a1_in1k",
        help="a timm model on the Hub, or module:function",
    )
    add("--batch", type=int, default=256 if gpu else 4, help="images in a timed batch")
    add("--size", type=int, default=224 if gpu else 64, help="their height and width")
    add("--steps", type=int, default=3, help="training steps to compare")
    add("--repeats", type=int, default=20 if gpu else 3, help="timed steps")
    add("--nchw", action="store_true", help="use the default layout, not channels-last")
    add("--compiler", default="inductor", help="the backend of torch.compile, or 'none'")
    args = parser.parse_args(argv)
    if min(args.batch, args.size, args.steps, args.repeats) < 1:
        parser.error("--batch, --size, --steps and --repeats must be at least 1")
    if args.compiler not in ("none", *torch.compiler.list_backends(exclude_tags=())):
        parser.error(f"torch.compile has no backend {args.compiler!r}")

    layout = torch.contiguous_format if args.nchw else torch.channels_last
    try:
        plain = load(args.model).to(device, memory_format=layout).train()
    except Exception as error:  # The user's function may raise anything.
        cause = str(error).partition("\n")[0]
        parser.exit(2, f"error: cannot load the model {args.model}: {cause}\n")
    fused = copy.deepcopy(plain)
    print(triton_ops.nn.fuse(fused))
    print(f"Fused places run on: {triton_ops.active_backend(device)}")

    images = torch.randn(args.batch, 3, args.size, args.size).to(device, memory_format=layout)
    if not compare(plain, fused, images[:8], args.steps):
        print(f"The models differ by more than {TOLERANCE}.")
        return 1
    models = {"plain": plain, "fused": fused}
    if args.compiler != "none":
        models["compiled"] = torch.compile(plain, backend=args.compiler)
    time_models(models, images, args.repeats)
    return 0


if __name__ == "__main__":
    raise SystemExit(main())
