"""Derives a package's `__all__` from what it imports, so that a name is listed only by its family.

Type checkers and editors follow the `import *` lines themselves.
"""

from __future__ import annotations

import inspect
import sys
from collections.abc import Sequence
from typing import Any


def publish(
    package: dict[str, Any],
    *,
    classes: bool = False,
    functions: bool = False,
    modules: Sequence[str] = (),
) -> None:
    """List the chosen kinds of name in a package's `__all__`, and remove the others."""
    public = [*modules]
    for name, value in [*package.items()]:
        if name.startswith("_") or inspect.ismodule(value):
            continue
        if classes if inspect.isclass(value) else functions:
            public.append(name)
        elif hidden := sys.modules.get(f"{package['__name__']}.{name}"):
            # The function `softmax` has taken the place of the module that defines it.
            package[name] = hidden
        else:
            del package[name]
    package["__all__"] = sorted(public)
