"""Writes a trace back as Python, with `batch_norm_act` in place of each match."""

from __future__ import annotations

import functools
import linecache
import operator
from collections.abc import Callable, Iterator, Sequence
from types import CodeType
from typing import Any, NamedTuple

from torch import Tensor, nn

from triton_ops._runtime.dtypes import FLOATS
from triton_ops.autograd.batch_norm import batch_norm_act
from triton_ops.kernels.batch_norm.plan import is_channels_last
from triton_ops.nn._fusing.kinds import kind_of
from triton_ops.nn._fusing.patterns import Match, find_matches
from triton_ops.nn._fusing.tracer import Step, Tracer


class Program(NamedTuple):
    """While `holds(block)`, `run(block, *tensors)` acts as `forward` on `arity` tensors."""

    holds: Callable[[nn.Module], bool]
    run: Callable[..., Any]
    arity: int


class Analysis(NamedTuple):
    program: Program
    matches: list[Match]
    reasons: list[tuple[nn.Module, str]]


def analyse(block: nn.Module) -> Analysis:
    """Raises `Untraceable`."""
    trace = Tracer(block)
    matches, reasons = find_matches(trace.steps)
    lines = [
        "def holds(self):",
        f"    return {' and '.join(trace.guards.values()) or True}",
        f"def run({', '.join(['self', *trace.inputs])}):",
        *(f"    {line}" for line in _body(trace.steps, matches)),
    ]
    scope = _HELPERS | trace.objects
    exec(_compiled("\n".join(lines)), scope)
    return Analysis(Program(scope["holds"], scope["run"], len(trace.inputs)), matches, reasons)


def _body(steps: Sequence[Step], matches: Sequence[Match]) -> Iterator[str]:
    ending_at = {match.steps[-1]: match for match in matches}
    inner = {step for match in matches for step in match.steps[:-1]}
    statements = []
    for step in steps[:-1]:
        if step in ending_at:
            statements.append((step.result, *_fused(ending_at[step])))
        elif step not in inner:
            statements.append((step.result, [f"{step.result} = {step.code}"], step.reads))
    last_use = {name: i for i, (made, _, reads) in enumerate(statements) for name in (made, *reads)}
    for i, (_, lines, _) in enumerate(statements):
        yield from lines
        # Tensors are freed no later than the original frees them.
        if dead := [n for n, last in last_use.items() if last == i and n not in steps[-1].reads]:
            yield f"del {', '.join(dead)}"
    yield f"return {steps[-1].code}"


def _fused(match: Match) -> tuple[list[str], tuple[str, ...]]:
    """The lines for a match, which keep the original steps for odd inputs, and what they read."""
    reads = (*(norm.reads[0] for norm in match.norms), *filter(None, [match.residual]))
    modules = [norm.callee.code for norm in match.norms if norm.callee]
    arguments = [reads[0], modules[0], f"activation={match.activation!r}"]
    arguments += [f"residual={name}" for name in reads[1:]]
    arguments += [f"residual_bn={code}" for code in modules[1:]]
    condition = f"alike({reads[0]}, {reads[-1]})"
    if match.steps[len(match.norms)].reads[0] != match.norms[0].result:
        # A sum takes the layout of its left side, and `batch_norm_act` that of x.
        condition += f" and is_channels_last({reads[0]}) == is_channels_last({reads[-1]})"
    lines = [
        f"if {condition}:",
        f"    {match.steps[-1].result} = batch_norm_act({', '.join(arguments)})",
        "else:",
        *(f"    {step.result} = {step.code}" for step in match.steps),
        f"    del {', '.join(step.result for step in match.steps[:-1])}",
    ]
    return lines, reads


def _alike(x: Any, residual: Any) -> bool:
    """Whether the two are ordinary floats, whose sum neither broadcasts nor promotes."""
    if not _is_ordinary(x) or x.dtype not in FLOATS:
        return False
    return residual is x or (
        _is_ordinary(residual) and residual.shape == x.shape and residual.dtype == x.dtype
    )


def _is_ordinary(value: Any) -> bool:
    """Subclasses are left to PyTorch, since they may give its operators another meaning."""
    return type(value) is Tensor and not value.is_nested and not value.is_mkldnn


def _same(value: Any, constant: Any) -> bool:
    return type(value) is type(constant) and value == constant


_HELPERS: dict[str, Any] = {
    "alike": _alike,
    "batch_norm_act": batch_norm_act,
    "is_channels_last": is_channels_last,
    "kind_of": kind_of,
    "operator": operator,
    "same": _same,
}


@functools.cache
def _compiled(source: str) -> CodeType:
    name = f"<fused forward {_compiled.cache_info().currsize}>"
    # Tracebacks and debuggers then show the lines.
    linecache.cache[name] = (len(source), None, source.splitlines(keepends=True), name)
    return compile(source, name, "exec")
