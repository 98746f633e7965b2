"""Tables and progress bars for the commands."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

from rich import box
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Table

Item = TypeVar("Item")

# A log has no width, and 80 columns would fold every table.
console = Console(markup=False, highlight=False, width=None if sys.stdout.isatty() else 175)


def progress(
    items: Iterable[Item], label: Callable[[Item], str], total: int | None = None
) -> Iterator[Item]:
    columns = (
        BarColumn(),
        MofNCompleteColumn(),
        TimeElapsedColumn(),
        TextColumn("{task.description}"),
    )
    # A thread that redraws would disturb the timings.
    with Progress(*columns, console=console, transient=True, auto_refresh=False) as bar:
        task = bar.add_task("", total=len(items) if isinstance(items, Sequence) else total)
        for item in items:
            bar.update(task, description=label(item), refresh=True)
            yield item
            bar.advance(task)


def table(
    title: str, columns: Sequence[str], lines: Iterable[Sequence[Any]], left: int = 1
) -> None:
    """The first `left` columns are words, and the rest figures."""
    shown = Table(title=title, box=box.SIMPLE_HEAD, title_justify="left", pad_edge=False)
    for i, column in enumerate(columns):
        shown.add_column(column, justify="left" if i < left else "right", overflow="fold")
    for line in lines:
        shown.add_row(*map(str, line))
    console.print(shown)
