"""What a function does with names, read from its bytecode."""

from __future__ import annotations

import dis
import functools
from collections.abc import Iterator
from types import CodeType
from typing import Literal


def instructions(code: CodeType) -> Iterator[dis.Instruction]:
    """Those of a function, and of the functions defined inside it."""
    yield from dis.get_instructions(code)
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from instructions(inner)


@functools.lru_cache(maxsize=1024)
def global_names(code: CodeType, access: Literal["LOAD", "STORE"]) -> tuple[str, ...]:
    """Not `co_names`, which lists attributes too: a formula named `cos` may call `tl.cos`."""
    names = (each.argval for each in instructions(code) if each.opname == f"{access}_GLOBAL")
    return tuple(dict.fromkeys(names))
