"""One traced formula: its forward and backward passes on the pointwise engine."""

from __future__ import annotations

import functools
import hashlib
import itertools
import threading
import weakref
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from triton_ops._runtime.dtypes import compute_dtype
from triton_ops._runtime.language import JitFunction
from triton_ops._runtime.launch import allocate_as
from triton_ops._runtime.layout import Ints, Layout, dense_layout
from triton_ops._runtime.recording import Constant
from triton_ops._runtime.torch_compat import is_fake
from triton_ops._tracing.calls import domain_of, summed_shapes
from triton_ops._tracing.graph import Node, Source, upstream
from triton_ops._tracing.tracer import Tracer, Value
from triton_ops.kernels.engines.pointwise import alike, map_into

# The kinds of a graph's inputs: an argument, a value on the tape, and a result's gradient.
TENSOR, NUMBER, INCOMING = "x", "n", "g"

PROGRAMS: weakref.WeakValueDictionary[str, Program] = weakref.WeakValueDictionary()
_serial = itertools.count()


class _Kernel(NamedTuple):
    """Formulas that take the `inputs`, each a kind and an index."""

    formulas: tuple[JitFunction, ...]
    inputs: list[tuple[str, int]]
    compute: torch.dtype


class Program(Constant):
    """`gradients[j][i]` is what result j sends back to argument i."""

    def __init__(
        self,
        tracer: Tracer,
        operands: Sequence[Any],
        differentiable: Sequence[bool],
        results: list[Value],
        dtypes: list[torch.dtype],
        gradients: list[dict[int, Node]],
        *,
        single: bool,
    ) -> None:
        self._graph, self.tape, self._same_shapes = tracer.graph, tracer.tape, tracer.same_shapes
        self.operands, self._differentiable = operands, differentiable
        self._results, self._dtypes, self._gradients = results, dtypes, gradients
        self.single, self.nonlinear = single, tracer.nonlinear
        self._kernels: dict[tuple[Node, ...], _Kernel] = {}
        self._lock = threading.Lock()
        # Compiled graphs name a program, and outlive the process in PyTorch's cache.
        nodes = [*(each.node for each in results), *(n for own in gradients for n in own.values())]
        outline = (
            _source(nodes)[0].lines,
            [each[1:] for each in results],
            dtypes,
            [*map(list, gradients)],
        )
        self.name = f"{hashlib.sha256(repr(outline).encode()).hexdigest()[:16]}-{next(_serial)}"
        PROGRAMS[self.name] = self

    def serves(
        self, shapes: Sequence[Ints], floats: Sequence[float], wanted: Sequence[bool]
    ) -> bool:
        traced = all(
            own or not want for own, want in zip(self._differentiable, wanted, strict=True)
        )
        return traced and self.tape.replay([shapes, *floats], guards_only=True) is not None

    def needs_a_sum_first(self, shapes: Sequence[Ints], wanted: Sequence[bool]) -> bool:
        """Whether a custom backward pass must see its gradient summed, as a kernel's would not be.

        That makes no difference to one that is linear in the gradient, as nearly all are.
        """
        if not (self.nonlinear and any(wanted)):
            return False
        sending = [each for each, own in zip(self._results, self._gradients, strict=True) if own]
        domain = domain_of(shapes, sending[0].support)
        return len(sending) > 1 or any(shapes[i] != domain for i in sending[0].support if wanted[i])

    def differentiable_results(self, wanted: Sequence[bool]) -> list[bool]:
        return [any(wanted[i] for i in own) for own in self._gradients]

    def reads(self, wanted: Sequence[bool]) -> set[int]:
        """The arguments that the wanted gradients read."""
        nodes = [node for own in self._gradients for i, node in own.items() if wanted[i]]
        return {n.detail[1] for n in upstream(nodes) if n.is_input and n.detail[0] == TENSOR}

    def forward(self, tensors: Sequence[Tensor], floats: Sequence[float]) -> list[Tensor]:
        """One pass for each shape that results broadcast to, which is usually one in all."""
        shapes = [tuple(t.shape) for t in tensors]
        for first, second, complaint in self._same_shapes:
            if (own := domain_of(shapes, first)) != (other := domain_of(shapes, second)):
                raise (ValueError if "target" in complaint else RuntimeError)(
                    f"fused: {complaint}, but got {own} and {other}"
                )
        outputs, views, domains = [], [], self._domains(shapes)
        for result, dtype, domain in zip(self._results, self._dtypes, domains, strict=True):
            kept, shape = summed_shapes(domain, result.sums)
            like = [] if result.sums else [Layout.of(tensors[i]) for i in sorted(result.support)]
            outputs.append(allocate_as(dense_layout(shape, dtype, like), tensors[0].device))
            views.append(_with_axes(outputs[-1], kept))
        inputs = {TENSOR: tensors, NUMBER: self._numbers(outputs[0], shapes, floats)}
        for domain, places in _grouped(domains, range(len(domains))):
            nodes = [self._results[j].node for j in places]
            counts = any(
                self._results[j].sums and not self._dtypes[j].is_floating_point for j in places
            )
            self._map([views[j] for j in places], nodes, inputs, domain, counts)
        return outputs

    def backward(
        self,
        incoming: Sequence[Tensor | None],
        saved: Sequence[Tensor | None],
        shapes: Sequence[Ints],
        floats: Sequence[float],
        wanted: Sequence[bool],
    ) -> list[Tensor | None]:
        """The gradient of each wanted argument that any incoming one reaches."""
        domains, found = self._domains(shapes), list[Any]([None] * len(shapes))
        live = {
            j: _with_axes(g, summed_shapes(domains[j], self._results[j].sums)[0])
            for j, g in enumerate(incoming)
            if g is not None
        }
        for domain, places in _grouped(domains, live):
            terms = {
                i: [self._gradients[j][i] for j in places if i in self._gradients[j]]
                for i, want in enumerate(wanted)
                if want
            }
            outputs, nodes, g = {}, [], live[places[0]]
            for i, own in terms.items():
                if own:
                    like = alike(shapes[i], saved[i], *saved, *live.values())
                    layout = dense_layout(
                        shapes[i], self.operands[i].dtype, [*map(Layout.of, like)]
                    )
                    outputs[i] = allocate_as(layout, g.device)
                    nodes.append(self._total(own, compute_dtype(layout.dtype)))
            inputs = {TENSOR: saved, INCOMING: live, NUMBER: self._numbers(g, shapes, floats)}
            self._map([*outputs.values()], nodes, inputs, domain)
            for i, output in outputs.items():
                found[i] = output if found[i] is None else found[i].add_(output)
        return found

    def reached(self, incoming: Sequence[object], wanted: Sequence[bool]) -> list[bool]:
        """Which of `backward`'s results are tensors."""
        live = [own for own, g in zip(self._gradients, incoming, strict=True) if g is not None]
        return [bool(want) and any(i in own for own in live) for i, want in enumerate(wanted)]

    def _domains(self, shapes: Sequence[Ints]) -> list[Ints]:
        return [domain_of(shapes, each.support) for each in self._results]

    def _numbers(self, like: Tensor, shapes: Sequence[Ints], floats: Sequence[float]) -> Any:
        return None if is_fake(like) else self.tape.replay([shapes, *floats])

    def _total(self, terms: list[Node], dtype: torch.dtype) -> Node:
        with self._lock:
            terms = [self._graph.cast(each, dtype) for each in terms]
            return functools.reduce(lambda a, b: self._graph.node("{} + {}", (a, b), dtype), terms)

    def _map(
        self,
        outputs: list[Tensor],
        nodes: Sequence[Node],
        inputs: Mapping[str, Any],
        domain: Ints,
        counts: bool = False,
    ) -> None:
        if not outputs or is_fake(outputs[0]):
            return
        if (nodes := tuple(nodes)) not in self._kernels:
            self._kernels[nodes] = _kernel(nodes)
        formulas, keys, compute = self._kernels[nodes]
        operands = [inputs[kind][index] for kind, index in keys]
        # The engine sums in its compute dtype, and float32 stops counting at 2^24.
        compute = torch.float64 if counts else compute
        map_into(outputs, formulas, operands, compute, shape=domain, keep_integers=True)


def _with_axes(tensor: Tensor, shape: Ints) -> Tensor:
    return tensor if tensor.dim() == len(shape) else tensor.reshape(shape)


def _grouped(domains: Sequence[Ints], places: Any) -> list[tuple[Ints, list[int]]]:
    """A symbolic size cannot be a key."""
    groups: list[tuple[Ints, list[int]]] = []
    for j in places:
        if same := [own for domain, own in groups if domain == domains[j]]:
            same[0].append(j)
        else:
            groups.append((domains[j], [j]))
    return groups


def _source(results: Sequence[Node]) -> tuple[Source, list[tuple[str, int]]]:
    """`formula` gives all the results, and the engine calls `result<i>` for each.

    The compiler inlines those calls, and merges what they have in common.
    """
    inputs = [node for node in upstream(results) if node.is_input]
    # Without the tape's numbering in the text, formulas that differ only there share a kernel.
    keys, source = [*dict.fromkeys(node.detail for node in inputs)], Source()
    names = {key: f"{key[0]}{i if key[0] == NUMBER else key[1]}_" for i, key in enumerate(keys)}
    parameters = ", ".join(names.values())
    source.lines.append(f"def formula({parameters}):")
    found = source.compute(results, {node: names[node.detail] for node in inputs})
    source.lines.append(f"    return {', '.join(found)},")
    for i in range(len(results)):
        source.lines += [f"def result{i}({parameters}):", f"    return formula({parameters})[{i}]"]
    return source, keys


def _kernel(results: Sequence[Node]) -> _Kernel:
    source, keys = _source(results)
    functions = source.functions()
    wide = any(node.dtype == torch.float64 for node in upstream(results))
    formulas = tuple(functions[f"result{i}"] for i in range(len(results)))
    return _Kernel(formulas, keys, torch.float64 if wide else torch.float32)
