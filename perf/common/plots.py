"""PNG plots of sweeps and audits."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from matplotlib.figure import Figure

from triton_ops.perf.common.results import Row


def sweeps(rows: Sequence[Row], title: str, out: Path) -> None:
    """For each workload, wall time against size, with the quartiles shaded."""
    timed = [row for row in rows if row["phase"] == "total" and not row["error"]]
    for workload in dict.fromkeys(row["workload"] for row in timed):
        own = [row for row in timed if row["workload"] == workload]
        dtypes = list(dict.fromkeys(row["dtype"] for row in own))
        figure = Figure(figsize=(2 + 4.5 * len(dtypes), 4), layout="constrained")
        figure.suptitle(title, fontsize="small")
        for axes, dtype in zip(
            figure.subplots(1, len(dtypes), squeeze=False)[0], dtypes, strict=True
        ):
            for name in dict.fromkeys(row["implementation"] for row in own):
                line = [r for r in own if (r["dtype"], r["implementation"]) == (dtype, name)]
                sizes, median, low, high = (
                    [r[key] for r in line]
                    for key in ("elements", "wall_us", "wall_p25", "wall_p75")
                )
                axes.loglog(sizes, median, "o-", label=name, linewidth=2.5 if name == "ours" else 1)
                axes.fill_between(sizes, low, high, alpha=0.2)
            axes.set(title=f"{workload}, {dtype}", xlabel="elements", ylabel="wall time, µs")
            axes.legend()
        figure.savefig(out / f"{workload.replace(':', '-')}.png", dpi=110)


def traffic(rows: Sequence[Row], path: Path) -> None:
    """Counted bytes as a multiple of the floor."""

    def multiple(row: Row, who: str) -> float:
        return row["counted"][who]["bytes"] / row["counted"]["floor"]

    shown = sorted(rows, key=lambda row: multiple(row, "eager"))
    figure = Figure(figsize=(8, 1.2 + 0.28 * len(shown)), layout="constrained")
    axes = figure.subplots()
    labels = [row["workload"] for row in shown]
    for who, name, colour, height in (
        ("eager", "eager PyTorch", "0.78", 0.8),
        ("ours", "triton_ops", "C0", 0.5),
    ):
        axes.barh(labels, [multiple(row, who) for row in shown], height, label=name, color=colour)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set(xlabel="bytes moved ÷ the floor (counted, not timed)", ymargin=0.01)
    axes.legend(loc="lower right")
    figure.savefig(path, dpi=100)
