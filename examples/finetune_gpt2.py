"""Fine-tunes a language model in bfloat16 on a text file, with no float32 copy of the weights.

Needs `transformers`, and downloads distilbert/distilgpt2 unless given another model.
"""

import argparse
import math
import sys
import tempfile
from pathlib import Path
from typing import NoReturn

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import triton_ops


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
    optimizer = triton_ops.optim.AdamW(
        model.parameters(), args.lr, rounding=args.rounding, max_grad_norm=1.0
    )
    print(f"{len(tokens):,} tokens; backend {triton_ops.active_backend(device)} on {device}")

    step, interrupted = 0, False
    try:
        for step in range(1, args.steps + 1):
            batch = samples[torch.randint(len(samples), (args.batch,))].to(device)
            logits = model(batch[:, :-1]).logits
            loss = triton_ops.cross_entropy(logits.flatten(0, 1), batch[:, 1:].flatten())
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            if step in (1, args.steps) or step % 10 == 0:
                norm = optimizer.grad_norm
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
