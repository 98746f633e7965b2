"""Finds the user's own code from a name on the command line."""

from __future__ import annotations

import os
import pkgutil
import sys
from typing import Any

from triton_ops.perf.common.results import BadInput, describe_error


def imported(name: str) -> Any:
    """What `package.module:function` names."""
    # `python -m` looks in the current folder, but an installed command does not.
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    try:
        return pkgutil.resolve_name(name)
    except Exception as error:
        raise BadInput(
            f"cannot import {name} as package.module:function: {describe_error(error)}"
        ) from error
