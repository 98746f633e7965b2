"""Fine-tunes a whole language model on a text file, in the least memory, and prints the peak.

The weights are bfloat16 with no float32 copy, AdamW's state is in 8 bits, the logits never exist
whole, and the gradients are clipped, applied and freed inside the backward pass.

Needs `transformers`, and downloads distilbert/distilgpt2 unless given another model.
"""

import argparse
import contextlib
import math
import sys
import tempfile
from pathlib import Path
from typing import NoReturn

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import triton_ops
from triton_ops.perf.common.machine import this_machine


def refuse(message: str) -> NoReturn:
    print(f"error: {message.splitlines()[0]}", file=sys.stderr)
    sys.exit(2)


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="a UTF-8 text file")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name or a folder")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--batch", type=int, default=8)
    parser.add_argument("--length", type=int, default=128, help="tokens in each sample")
    parser.add_argument("--lr", type=float, default=5e-5)
    parser.add_argument(
        "--rounding", choices=["stochastic", "kahan", "nearest"], default="stochastic"
    )
    parser.add_argument("--out", type=Path, help="a folder to save the model in")
    args = parser.parse_args()
    if min(args.steps, args.batch, args.length - 1) < 1:
        refuse("--steps and --batch must be at least 1, and --length at least 2")
    if not 0 <= args.lr < math.inf:
        refuse(f"--lr must be finite and at least 0, but got {args.lr}")
    if args.out:
        try:
            args.out.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=args.out).close()
        except OSError as error:
            refuse(f"cannot write to {args.out}: {error.strerror}; --out takes a folder")
    return args


def print_memory(model: torch.nn.Module, above_weights: int) -> None:
    total = above_weights + sum(each.nbytes for each in model.parameters())
    each = total / sum(each.numel() for each in model.parameters())
    print(
        f"peak memory {total / 2**20:,.0f} MiB with the activations, {each:.2f} bytes a parameter"
    )


def main() -> None:
    args = arguments()
    try:
        text = args.text.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        refuse(f"cannot read {args.text} as UTF-8 text: {error}")
    try:
        tokenizer = AutoTokenizer.from_pretrained(args.model)
        model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.bfloat16)
    except Exception as error:  # Each file format's reader raises a class of its own.
        refuse(f"cannot load the model {args.model}: {error}")
    tokens = torch.tensor(tokenizer(text, verbose=False)["input_ids"])
    if len(tokens) < args.length:
        refuse(f"{args.text} has {len(tokens)} tokens, fewer than --length {args.length}")
    samples = tokens.unfold(0, args.length, 1)

    torch.manual_seed(0)
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    model.to(device).train()
    if args.length > (most := model.config.max_position_embeddings):
        refuse(f"--length must be at most the model's {most}")
    triton_ops.nn.fuse(model, loss=True, scratch_bytes=2**24)
    optimizer = triton_ops.optim.AdamW(
        model.parameters(),
        args.lr,
        rounding=args.rounding,
        state_dtype=torch.int8,
        max_grad_norm=1.0,
    )
    handle = triton_ops.optim.step_in_backward(optimizer, model, passes=2)
    if model.supports_gradient_checkpointing:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    print(f"{len(tokens):,} tokens; backend {triton_ops.active_backend(device)} on {device}")

    step, interrupted = 0, False
    try:
        for step in range(1, args.steps + 1):
            batch = samples[torch.randint(len(samples), (args.batch,))].to(device)
            with this_machine().peak_memory() if step == 1 else contextlib.nullcontext() as peak:
                loss = model(batch, labels=batch, use_cache=False).loss
                handle.backward(loss)
                optimizer.step()
                optimizer.zero_grad()
            if peak:
                print_memory(model, peak.bytes)
            if step in (1, args.steps) or step % 10 == 0:
                norm = handle.grad_norm
                print(f"step {step}: loss {loss.item():.3f}, gradient norm {norm:.2f}")
                if not loss.isfinite():
                    sys.exit("error: training diverged, so nothing is saved; lower --lr")
    except KeyboardInterrupt:
        print(f"Interrupted in step {step}.")
        interrupted = True

    if args.out:
        model.save_pretrained(args.out)
        tokenizer.save_pretrained(args.out)
        print(f"Saved the model in {args.out}")
    if interrupted:
        sys.exit(130)


if __name__ == "__main__":
    main()
