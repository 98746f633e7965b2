"""Finds what got slower between two sweeps."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from triton_ops.perf.common.display import console, table
from triton_ops.perf.common.results import SWEEP_KEY, BadInput, Row, read_sweep


def compare(old_path: Path, new_path: Path, threshold: float) -> bool:
    """Show the changes in our own times, and say whether none is a regression.

    A change counts if the medians differ by over `threshold` and the quartiles do not overlap.
    """
    old, new = read_sweep(old_path), read_sweep(new_path)
    before, after = _ours(old), _ours(new)
    failed = {key[:2] for key, row in after.items() if row.get("error")}
    lost = [
        key
        for key, row in before.items()
        if not row.get("error") and key[:2] in failed and after.get(key, {"error": 1}).get("error")
    ]
    shared = [
        key
        for key in before
        if key in after and not (before[key].get("error") or after[key].get("error"))
    ]
    if not shared and not lost:
        raise BadInput(
            f"the sweeps share no timed row: {old_path} has {_names(before)}; "
            f"{new_path} has {_names(after)}"
        )
    for fact in ("device", "backend"):
        if (was := old["environment"].get(fact)) != (now := new["environment"].get(fact)):
            console.print(f"The {fact} differs: {was}, then {now}.", style="yellow")

    lines = [[*key[:4], "", "", "", "", "FAILS"] for key in lost]
    for key in shared:
        a, b = before[key], after[key]
        for clock in ("wall", "kernel"):
            was, now = a.get(f"{clock}_us"), b.get(f"{clock}_us")
            if was and now:
                slower = now > was * (1 + threshold) and b[f"{clock}_p25"] > a[f"{clock}_p75"]
                faster = was > now * (1 + threshold) and a[f"{clock}_p25"] > b[f"{clock}_p75"]
                if slower or faster:
                    figures = [f"{was:,.1f}", f"{now:,.1f}", f"{now / was - 1:+.0%}"]
                    lines.append([*key[:4], clock, *figures, "SLOWER" if slower else "faster"])
    regressions = sum(line[-1] != "faster" for line in lines)
    if lines:
        table(
            "Changes beyond the noise",
            [*SWEEP_KEY[:4], "clock", "old µs", "new µs", "change", ""],
            lines,
            left=2,
        )
    console.print(f"{len(shared)} rows compared, {regressions} regressions.")
    return not regressions


def _ours(document: Row) -> dict[tuple[Any, ...], Row]:
    rows = (row for row in document["rows"] if row["implementation"] == "ours")
    return {tuple(row[key] for key in SWEEP_KEY): row for row in rows}


def _names(rows: dict[tuple[Any, ...], Row]) -> str:
    return ", ".join(sorted({key[0] for key in rows})) or "nothing"
