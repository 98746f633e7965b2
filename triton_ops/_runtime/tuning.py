"""Block sizes and warps: a default for each kernel, and a table of winners per architecture.

Nothing is tuned at run time. `make gpu-check` searches each `Tunable`'s candidates and writes
`tuned/<architecture>.json`.
"""

from __future__ import annotations

import contextlib
import functools
import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import torch

from triton_ops._runtime import replay
from triton_ops._runtime.devices import card_of

Config = Mapping[str, int]

TABLES = Path(__file__).with_name("tuned")
TUNABLES: dict[str, Tunable] = {}

_overrides: dict[str, Config] = {}


class Tunable:
    """The launch parameters of one kernel.

    `small` is for tests: blocks so small that small inputs cross them.
    """

    def __init__(
        self, name: str, default: Config, *, small: Config, candidates: Sequence[Config] = ()
    ) -> None:
        self.name, self.default, self.small, self.candidates = name, default, small, candidates
        TUNABLES[name] = self

    def on(self, device: torch.device) -> Config:
        return _overrides.get(self.name) or _winners(device).get(self.name, self.default)


def read_table(name: str) -> dict[str, Config]:
    """The committed winners for an architecture, if it has been tuned."""
    path = TABLES / f"{name}.json"
    return json.loads(path.read_text())["configs"] if path.exists() else {}


@functools.cache
def _winners(device: torch.device) -> dict[str, Config]:
    return read_table(card_of(device).architecture) if device.type == "cuda" else {}


@contextlib.contextmanager
def overridden(configs: Mapping[str, Config]) -> Iterator[None]:
    """Use `configs`, by the name of their `Tunable`, on every device."""
    previous = dict(_overrides)
    _replace_overrides(previous | dict(configs))
    try:
        yield
    finally:
        _replace_overrides(previous)


def _replace_overrides(configs: Mapping[str, Config]) -> None:
    _overrides.clear()
    _overrides.update(configs)
    replay.forget()
