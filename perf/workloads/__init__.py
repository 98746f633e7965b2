"""The table of workloads: each module here lists one family's rows in `WORKLOADS`."""

from __future__ import annotations

import functools
import importlib
import pkgutil
from collections.abc import Sequence

from triton_ops.perf.common.results import BadInput
from triton_ops.perf.workloads.base.kinds import Workload


@functools.cache
def all_workloads() -> tuple[Workload, ...]:
    names = (module.name for module in pkgutil.iter_modules(__path__) if not module.ispkg)
    modules = (importlib.import_module(f"{__name__}.{name}") for name in names)
    return tuple(row for module in modules for row in module.WORKLOADS)


def by_label(label: str) -> Workload:
    return next(row for row in all_workloads() if row.label == label)


def select(names: Sequence[str]) -> list[Workload]:
    """The rows with these names, or all of them if there are none.

    `name:variant` picks one row, and `name:` the one with no variant.
    """
    table = all_workloads()
    chosen: list[Workload] = []
    for name in names:
        rows = [row for row in table if name.lower() in (row.name, f"{row.name}:{row.variant}")]
        if not rows:
            labels = [row.label for row in table if row.name == name.lower().partition(":")[0]]
            known = labels or sorted({row.name for row in table})
            own = "; a sweep of your own function needs --shapes" * (":" in name and not labels)
            raise BadInput(f"there is no workload {name!r}; choose from {', '.join(known)}{own}")
        chosen += [row for row in rows if not any(row is other for other in chosen)]
    return chosen or list(table)
