"""The command line. `sweep` and `compare` must work without Triton, so it imports late."""

from __future__ import annotations

import argparse
import importlib.util
import math
import os
import subprocess
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch

from triton_ops._runtime.dtypes import FLOATS, short_name
from triton_ops._runtime.language import HAS_TRITON, INTERPRETING
from triton_ops.perf.common.results import BadInput
from triton_ops.perf.common.workers import cores
from triton_ops.perf.stub import TARGETS
from triton_ops.perf.workloads import select

_DTYPES = {short_name(dtype): dtype for dtype in FLOATS}
_EPILOG = "exit status: 0 all is well; 1 a budget, check or comparison failed; 2 bad input"


def _number(kind: Callable[[str], Any], least: float) -> Callable[[str], Any]:
    def parse(text: str) -> Any:
        if not least <= (value := kind(text)) < math.inf:
            raise argparse.ArgumentTypeError(f"must be at least {least:g}, but got {text}")
        return value

    parse.__name__ = kind.__name__
    return parse


def parser() -> argparse.ArgumentParser:
    top = argparse.ArgumentParser(
        prog="triton-ops-perf",
        description="Performance sweeps and kernel audits for triton_ops.",
        epilog=_EPILOG,
    )
    commands = top.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, summary: str, *, out: bool = True) -> Any:
        own = commands.add_parser(
            name, help=summary, description=f"{summary[0].upper()}{summary[1:]}.", epilog=_EPILOG
        )
        if out:
            own.add_argument(
                "names",
                nargs="*",
                metavar="NAME",
                help="a workload such as adamax, or one row such as xlogy:rows; all by default",
            )
            own.add_argument(
                "--out",
                type=Path,
                default=Path("results", name),
                metavar="DIR",
                help="where to write (default: %(default)s)",
            )
        return own.add_argument

    def jobs(add: Any) -> None:
        add(
            "--jobs",
            type=_number(int, 1),
            default=min(cores(), 12),
            metavar="N",
            help="processes to use (default: %(default)s)",
        )

    command("list", "name the workloads", out=False)

    add = command(
        "audit",
        "count bytes and compile for real cards, with no GPU, and hold each workload to its budget",
    )
    add(
        "--quick",
        action="store_true",
        help="compile everything for sm_90, but each kernel only once for the other cards",
    )
    add(
        "--targets",
        nargs="+",
        choices=TARGETS,
        default=tuple(TARGETS),
        metavar="CARD",
        help=f"some of {', '.join(TARGETS)}",
    )
    add(
        "--page",
        type=Path,
        metavar="FILE",
        help="a Markdown page whose figures and plot to replace",
    )
    jobs(add)

    add = command(
        "sweep", "time workloads beside PyTorch; with no GPU, time the plain PyTorch path"
    )
    add("--quick", action="store_true", help="fewer sizes and repeats, and no torch.compile")
    add(
        "--sizes",
        nargs="+",
        type=_number(int, 24),
        metavar="N",
        help="elements in the largest input",
    )
    add(
        "--dtypes",
        nargs="+",
        choices=_DTYPES,
        metavar="DTYPE",
        help=f"some of {', '.join(_DTYPES)}",
    )
    add(
        "--skip",
        nargs="+",
        default=[],
        metavar="RIVAL",
        help="leave out these rivals, such as compiled",
    )

    add = command("compare", "show what got slower between two sweeps, beyond the noise", out=False)
    add("old", type=Path, metavar="OLD.json", help="the earlier sweep.json, or its folder")
    add("new", type=Path, metavar="NEW.json", help="the later one")
    add(
        "--threshold",
        type=_number(float, 0),
        default=5.0,
        metavar="PERCENT",
        help="the least change to report (default: %(default)s)",
    )

    add = command("gpu-check", "check, time and tune on a GPU; with none, rehearse on the CPU")
    add(
        "--seconds",
        type=_number(float, 1),
        default=440.0,
        help="stop starting work in time to end by then (default: %(default)s)",
    )
    jobs(add)
    return top


def main(argv: Sequence[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else list(argv)
    args = parser().parse_args(argv)
    if INTERPRETING and args.command in ("audit", "sweep", "gpu-check"):
        # Triton has already made every kernel an interpreted one, which cannot be compiled.
        environment = {key: value for key, value in os.environ.items() if key != "TRITON_INTERPRET"}
        return subprocess.call([sys.executable, "-m", "triton_ops.perf", *argv], env=environment)
    try:
        if not all(map(importlib.util.find_spec, ("rich", "matplotlib"))):
            raise BadInput("this command needs rich and matplotlib: pip install 'triton-ops[perf]'")
        return 0 if _run(args) else 1
    except BadInput as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr)
        return 130


def _run(args: argparse.Namespace) -> bool:
    if args.command == "compare":
        from triton_ops.perf.sweep.compare import compare

        return compare(args.old, args.new, args.threshold / 100)
    workloads = select(getattr(args, "names", []))
    if args.command == "list":
        print("\n".join(workload.label for workload in workloads))
        return True
    try:
        args.out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise BadInput(
            f"cannot write to {args.out}: {error.strerror}; --out takes a folder"
        ) from error
    if args.command == "sweep":
        return _sweep(args, workloads)
    if not HAS_TRITON:
        raise BadInput(f"{args.command} needs Triton, which is not installed")
    if args.command == "audit":
        from triton_ops.perf.audit.report import run_audit

        return run_audit(
            workloads, args.targets, args.out, quick=args.quick, jobs=args.jobs, page=args.page
        )
    from triton_ops.perf.gpu.run import gpu_check

    return gpu_check(workloads, args.out, seconds=args.seconds, jobs=args.jobs)


def _sweep(args: argparse.Namespace, workloads: Sequence[Any]) -> bool:
    from triton_ops.perf.common.machine import this_machine
    from triton_ops.perf.sweep.report import run_sweep
    from triton_ops.perf.sweep.timing import Case, Sweep, default_sizes

    rivals = {"flag_gems", *(name for each in workloads for name in each.implementations())} - {
        "ours"
    }
    if unknown := set(args.skip) - rivals:
        raise BadInput(
            f"there is no rival {min(unknown)!r}; choose from {', '.join(sorted(rivals))}"
        )
    machine = this_machine()
    dtypes: list[torch.dtype] = [_DTYPES[name] for name in args.dtypes or ()]
    cases = [
        Case(workload, dtype, size)
        for workload in workloads
        for dtype in dtypes or workload.dtypes
        for size in sorted(
            set(args.sizes or default_sizes(workload, machine.device, quick=args.quick))
        )
    ]
    sweep = Sweep(
        machine,
        seconds=0.02 if args.quick else 0.25,
        skipped=[*args.skip, *["compiled"] * args.quick],
    )
    return run_sweep(sweep, cases, args.out)
