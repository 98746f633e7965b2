"""Finds the hot path of a kernel in its SASS: what one thread runs on a full, aligned block."""

from __future__ import annotations

import dataclasses
import re
from typing import NamedTuple

_LINE = re.compile(r"/\*([0-9a-f]{4,})\*/\s+(@!?U?P\w+\s+)?([A-Z][\w.]*)\s*([^;]*);")
_WIDTHS = {"256": 32, "128": 16, "64": 8, "U16": 2, "S16": 2, "U8": 1, "S8": 1}


class _Instruction(NamedTuple):
    opcode: str
    # Where control may go next, by position; past the end is the exit.
    successors: tuple[int, ...]
    loaded: int
    stored: int
    targets: frozenset[int]
    # −1 stands for the thread's number.
    sources: frozenset[int]


@dataclasses.dataclass(frozen=True)
class HotPath:
    instructions: int
    bytes: int
    wide_bytes: int
    float64: int


def hot_path(sass: str) -> HotPath:
    """The path that moves most in 16-byte accesses, with the fewest instructions.

    If most of that is inside a loop, it is one turn of the loop.
    """
    code = _parse(sass)
    sizes = [each.loaded + each.stored for each in code]
    gains = [size if size >= 16 else 0 for size in sizes] if max(sizes) >= 16 else sizes

    best = [(0, 0, len(code))] * (len(code) + 1)
    for here in reversed(range(len(code))):
        onward = [each for each in code[here].successors if each > here] or [here + 1]
        following = max(onward, key=lambda each: best[each][:2])
        best[here] = (best[following][0] + gains[here], best[following][1] - 1, following)
    path = [0]
    while best[path[-1]][2] < len(code):
        path.append(best[path[-1]][2])

    # A load that every thread makes from one address costs the warp next to nothing.
    varying = {-1}
    for i in path:
        if varying.isdisjoint(code[i].sources):
            varying -= code[i].targets
            sizes[i] = 0
        else:
            varying |= code[i].targets

    loops = [
        [each for each in path if start <= each <= end]
        for end in path
        for start in code[end].successors
        if start <= end
    ]
    busiest = max(loops, key=lambda loop: (sum(gains[i] for i in loop), -len(loop)), default=[])
    if 2 * sum(gains[i] for i in busiest) >= best[0][0] > 0:
        path = busiest
    return HotPath(
        instructions=len(path),
        bytes=sum(sizes[i] for i in path),
        wide_bytes=sum(sizes[i] for i in path if sizes[i] >= 16),
        float64=sum(code[i].opcode in ("DADD", "DMUL", "DFMA", "DSETP") for i in path),
    )


def widest_accesses(sass: str) -> tuple[int, int]:
    """The widest global load and store, in bytes."""
    code = _parse(sass)
    return max(each.loaded for each in code), max(each.stored for each in code)


def _parse(sass: str) -> list[_Instruction]:
    lines = _LINE.findall(sass)
    places = {int(address, 16): place for place, (address, *_) in enumerate(lines)}
    code = []
    for place, (_, predicate, name, operands) in enumerate(lines):
        opcode, *modifiers = name.split(".")
        successors = [place + 1]
        if opcode in ("BRA", "EXIT", "RET"):
            target = int(operands.rpartition("0x")[2], 16) if opcode == "BRA" else None
            conditional = predicate or (opcode == "BRA" and "," in operands)
            successors = [places.get(target or -1, len(lines)), *successors[: bool(conditional)]]
        width = next((_WIDTHS[each] for each in modifiers if each in _WIDTHS), 4)
        loaded = width if opcode in ("LDG", "LDGSTS") else 0
        stored = width if opcode == "STG" else 0
        targets, sources = _registers(name, operands, width)
        if predicate:
            sources |= targets
        code.append(_Instruction(opcode, tuple(successors), loaded, stored, targets, sources))
    return code


def _registers(name: str, operands: str, width: int) -> tuple[frozenset[int], frozenset[int]]:
    """The registers that an instruction writes, and those that it reads."""
    first, _, rest = re.sub(r"^PT?\d*, ", "", operands).partition(",")
    if not re.fullmatch(r"R\d+", first.strip()) or "SETP" in name:
        first, rest = "", operands
    count = 2 if ".WIDE" in name else max(width // 4, 1) if name.startswith("LD") else 1
    targets = range(int(first.strip()[1:]), int(first.strip()[1:]) + count) if first else ()
    sources = set(map(int, re.findall(r"(?<![A-Z])R(\d+)", rest)))
    if "SR_TID" in rest or "SR_LANEID" in rest:
        sources.add(-1)
    return frozenset(targets), frozenset(sources)
