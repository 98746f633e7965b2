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


# A column's field, what to divide it by, and its label.
_STEP_FIGURES = (
    ("wall_us", 1e3, "step time, ms"),
    ("host_us", 1e3, "host time, ms"),
    ("peak_bytes", 2**20, "peak memory, MiB"),
    ("first_step_us", 1e6, "first step, s"),
)


def training_steps(rows: Sequence[Row], title: str, path: Path) -> None:
    """A row of bar charts for each model, with the quartiles of the step time marked."""
    models = list(dict.fromkeys(row["model"] for row in rows))
    figure = Figure(figsize=(12, 0.5 + 2 * len(models)), layout="constrained")
    figure.suptitle(title, fontsize="medium")
    for panel, model in zip(
        figure.subfigures(len(models), squeeze=False).flat, models, strict=True
    ):
        own = [row for row in rows if row["model"] == model]
        names = [row["implementation"] for row in own]
        colours = ["C0" if name.startswith("ours") else "0.7" for name in names]
        panel.suptitle(f"{model}: {own[0]['description']}", x=0.01, ha="left", weight="bold")
        charts = panel.subplots(1, len(_STEP_FIGURES), sharey=True)
        for axes, (field, unit, label) in zip(charts, _STEP_FIGURES, strict=True):
            values = [(row[field] or 0) / unit for row in own]
            errors = None
            if field == "wall_us":
                errors = [
                    [abs(row[edge] - row[field]) / unit for row in own]
                    for edge in ("wall_p25", "wall_p75")
                ]
            bars = axes.barh(names, values, xerr=errors, color=colours)
            axes.bar_label(bars, [_bar_text(each) for each in values], padding=3)
            axes.set(xlabel=label, xticks=[], xlim=(0, 1.25 * axes.get_xlim()[1]))
            axes.spines[["top", "right", "bottom"]].set_visible(False)
        charts[0].invert_yaxis()
    figure.savefig(path, dpi=100)


def _bar_text(value: float) -> str:
    if not value:
        return "not measured"
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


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
