"""The files that the commands write: versioned JSON, with the hardware and the versions."""

from __future__ import annotations

import csv
import datetime
import importlib.metadata
import io
import json
import platform
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

import triton_ops
from triton_ops._runtime.devices import card_of

Row = dict[str, Any]

FORMAT_VERSION = 1
OUT_OF_MEMORY = "out of memory"
# The fields that identify a row of a sweep.
SWEEP_KEY = ("workload", "dtype", "elements", "phase", "implementation")
_TIMES = tuple(f"{clock}_{part}" for clock in ("wall", "kernel") for part in ("us", "p25", "p75"))


class BadInput(Exception):
    """An argument or an input file is wrong. The command prints the message and exits with 2."""


def describe_error(error: Exception) -> str:
    """One line for a row's `error` field."""
    text = str(error).strip()
    if isinstance(error, (torch.OutOfMemoryError, MemoryError)) or "can't allocate memory" in text:
        return OUT_OF_MEMORY
    return f"{type(error).__name__}: {text.splitlines()[0] if text else ''}"


def what_is_timed(device: torch.device) -> str:
    if device.type == "cuda":
        return "Triton kernels"
    return "the plain PyTorch path, not the kernels (no GPU)"


def environment(device: torch.device) -> Row:
    def version(package: str) -> str | None:
        try:
            return importlib.metadata.version(package)
        except importlib.metadata.PackageNotFoundError:
            return None

    return {
        "date": datetime.date.today().isoformat(),
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else _processor(),
        "architecture": card_of(device).architecture if device.type == "cuda" else device.type,
        "threads": torch.get_num_threads(),
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "triton": version("triton"),
        "triton_ops": triton_ops.__version__,
    }


def _processor() -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return next(names, platform.processor() or platform.machine())


def write_json(path: Path, kind: str, content: Mapping[str, Any]) -> None:
    document = {"format": f"triton_ops.{kind}", "version": FORMAT_VERSION, **content}
    _replace_file(path, json.dumps(document, indent=1) + "\n")


def write_csv(path: Path, rows: Sequence[Row]) -> None:
    text = io.StringIO()
    writer = csv.DictWriter(text, list(dict.fromkeys(key for row in rows for key in row)))
    writer.writeheader()
    writer.writerows(rows)
    _replace_file(path, text.getvalue())


def _replace_file(path: Path, text: str) -> None:
    """Write and then rename, so that an interruption leaves the last whole file."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_suffix(".partial")
    partial.write_text(text, encoding="utf-8", newline="")
    partial.replace(path)


def read_sweep(path: Path) -> Row:
    """A sweep's results, from its JSON file or the folder that holds it."""
    path = path / "sweep.json" if path.is_dir() else path
    try:
        document = json.loads(path.read_bytes())
    except OSError as error:
        raise BadInput(f"cannot read {path}: {error.strerror}; {_advice(path)}") from error
    except (ValueError, RecursionError) as error:
        raise BadInput(f"{path} is not JSON ({error}); {_advice(path)}") from error
    if not isinstance(document, dict) or document.get("format") != "triton_ops.sweep":
        raise BadInput(f"{path} is not the result of a sweep; {_advice(path)}")
    if type(document.get("version")) is not int:
        raise BadInput(f"{path} needs a whole number for 'version'")
    if document["version"] != FORMAT_VERSION:
        raise BadInput(
            f"{path} has format version {document.get('version')!r}, and this release reads "
            f"version {FORMAT_VERSION}; upgrade triton-ops"
        )
    if not isinstance(document.get("rows"), list) or not isinstance(
        document.get("environment"), dict
    ):
        raise BadInput(f"{path} needs a list of rows and an environment")
    timed: dict[tuple[Any, ...], int] = {}
    for number, row in enumerate(document["rows"], start=1):
        if fault := _fault(row):
            raise BadInput(f"{path}: row {number} {fault}")
        row["error"] = row.get("error") or None
        if not row["error"] and (first := timed.setdefault(sweep_key(row), number)) != number:
            raise BadInput(f"{path}: rows {first} and {number} time the same thing")
    return document


def sweep_key(row: Row) -> tuple[Any, ...]:
    return tuple(row[field] for field in SWEEP_KEY)


def _fault(row: Any) -> str | None:
    if not isinstance(row, dict):
        return "is not an object"
    for key in SWEEP_KEY:
        if type(row.get(key)) is not (int if key == "elements" else str):
            return f"needs {'a whole number' if key == 'elements' else 'a string'} for {key!r}"
    if not isinstance(row.get("error"), str | None):
        return f"needs a string or null for 'error', but has {row['error']!r}"
    for key in () if row.get("error") else _TIMES:
        value: Any = row.get(key)
        needed = key.startswith("wall") or row.get("kernel_us") is not None
        # The bounds keep every ratio of two times finite.
        if needed and not (type(value) in (int, float) and 1e-9 < value < 1e18):
            return f"needs a time above 0 for {key!r}, but has {value!r:.40}"
    return None


def _advice(path: Path) -> str:
    folder = path.parent if path.parent.is_dir() else Path()
    found = sorted({*folder.glob("sweep*.json"), *folder.glob("*/sweep*.json")} - {path})
    advice = "give a sweep.json that the `sweep` command wrote"
    return f"{advice}, such as {', '.join(map(str, found[:8]))}" if found else advice
