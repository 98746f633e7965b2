"""Compiles launches for real cards with no driver, and reads the result."""

from __future__ import annotations

import dataclasses
import re
import subprocess
import tempfile
from typing import Any

import triton

from triton_ops._runtime.devices import H100
from triton_ops._runtime.launch import Launch, Launcher, for_card, launching_with
from triton_ops._runtime.tuning import overridden, read_table
from triton_ops.perf.audit import sass
from triton_ops.perf.stub import TARGETS, driver_for
from triton_ops.perf.workloads.base.kinds import Trial


@dataclasses.dataclass(frozen=True)
class Code:
    """One compiled kernel. `hot_path` is read from SASS, so only NVIDIA's targets have one."""

    registers: int
    spilled_bytes: int
    shared_bytes: int
    load_bytes: int
    store_bytes: int
    tensor_core: str | None
    pipelined: bool
    hot_path: sass.HotPath | None


class LaunchList(Launcher):
    """Lists launches in place of running them."""

    def __init__(self) -> None:
        self.calls: list[Launch] = []

    def run(self, call: Launch) -> None:
        self.calls.append(call)


def launches_of(trial: Trial, target: str) -> list[tuple[str, Launch]]:
    """What each phase of a trial on meta tensors launches, with the target's tuned blocks."""
    found = []
    with overridden(read_table(target)):
        for phase in trial.phases:
            trial.prepare(phase)
            with launching_with(recorder := LaunchList()):
                trial.run(phase)
            found += [(phase, call) for call in recorder.calls]
    return found


def compile_launch(call: Launch, target: str) -> Any:
    """Triton's compiled kernel, specialised on the arguments as a real launch would be."""
    meta = for_card(call.meta, H100._replace(architecture=target, lanes=TARGETS[target].lanes))
    with driver_for(target):
        return call.kernel.warmup(*call.args, grid=call.grid, **meta)


_inspected: dict[str, Code] = {}


def inspect(kernel: Any) -> Code:
    if kernel.hash not in _inspected:
        _inspected[kernel.hash] = _nvidia(kernel) if "cubin" in kernel.asm else _amd(kernel)
    return _inspected[kernel.hash]


def _nvidia(kernel: Any) -> Code:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", "-sass", file.name]
        dump = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    ptx = kernel.asm["ptx"]
    load_bytes, store_bytes = sass.widest_accesses(dump)
    return Code(
        registers=_number(r"REG:(\d+)", dump),
        spilled_bytes=_number(r"STACK:(\d+)", dump),
        shared_bytes=kernel.metadata.shared,
        load_bytes=load_bytes,
        store_bytes=store_bytes,
        tensor_core=next((name for name in ("tcgen05", "wgmma", "mma") if f"{name}." in ptx), None),
        pipelined="cp.async" in ptx,
        hot_path=sass.hot_path(dump),
    )


def _amd(kernel: Any) -> Code:
    text = kernel.asm["amdgcn"]

    def widest(verb: str) -> int:
        kinds = re.findall(rf"(?:global|buffer)_{verb}_[us]?(dword|short|byte)(?:x(\d))?", text)
        unit = {"dword": 4, "short": 2, "byte": 1}
        return max((unit[kind] * int(times or 1) for kind, times in kinds), default=0)

    return Code(
        registers=_number(r"\.vgpr_count:\s+(\d+)", text),
        spilled_bytes=4 * _number(r"\.vgpr_spill_count:\s+(\d+)", text),
        shared_bytes=kernel.metadata.shared,
        load_bytes=widest("load"),
        store_bytes=widest("store"),
        tensor_core="mfma" if "v_mfma" in text else None,
        pipelined=False,
        hot_path=None,
    )


def _number(pattern: str, text: str) -> int:
    return int(re.findall(pattern, text)[0])
