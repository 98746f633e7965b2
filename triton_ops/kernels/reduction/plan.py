"""Plans the launches of a sweep or a scan once per set of layouts, and runs them."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from triton_ops._runtime.dtypes import compute_dtype
from triton_ops._runtime.language import JitFunction
from triton_ops._runtime.launch import ASSERTING, allocate, allocate_as, launch
from triton_ops._runtime.layout import Ints, Layout, dense_layout
from triton_ops.formulas.statistics import SUM, Statistic
from triton_ops.kernels.reduction.addressing import address
from triton_ops.kernels.reduction.device import scan_kernel, sweep_kernel
from triton_ops.kernels.reduction.tiling import ROWS, Tiling, Work, choose_tiling, sides


@dataclasses.dataclass(frozen=True, eq=False)
class Sweep:
    """What happens to each row, in up to three stages. Formulas take and return tuples.

    1. `statistic` folds the row's elements into a state.
    2. `found = finish(state, given, picked, numbers)`, whose first entries are the row's results.
       `given` holds the row's entries of `Operands.per_row`. With targets, `picked` is whether the
       row has one, and the elements there.
    3. `outputs[i] = emits[i](elements, found, at_target)`, element by element. A sweep that emits
       keeps no state and stores no results.
    """

    statistic: Statistic | None
    finish: JitFunction | None
    emits: tuple[JitFunction, ...] = ()


class Operands(NamedTuple):
    """The tensors of a sweep, in the order of the kernel's arguments.

    `elements` and `outputs` have the whole shape, but for 1-D weights along the row. The others
    hold one number a row, with or without the reduced axes, or are 0-d.
    """

    elements: tuple[Any, ...] = ()
    outputs: tuple[Any, ...] = ()
    # None or one: each row's target column.
    targets: tuple[Any, ...] = ()
    # The engine's own: what the launch that folds split rows picks for the one that merges them.
    picks: tuple[Any, ...] = ()
    per_row: tuple[Any, ...] = ()
    # A state that an earlier sweep `kept`, which spares this one the fold.
    known: tuple[Any, ...] = ()
    kept: tuple[Any, ...] = ()
    results: tuple[Any, ...] = ()


def reduced_shape(shape: Sequence[int], dims: Sequence[int], keepdim: bool) -> list[int]:
    return [1 if i in dims else size for i, size in enumerate(shape) if keepdim or i not in dims]


def allocate_like(
    shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype, device: torch.device
) -> Tensor:
    """A tensor with no gaps, in the memory order that `strides` have."""
    return allocate_as(Layout(tuple(shape), tuple(strides), dtype).dense(), device)


def allocate_state(
    statistic: Statistic,
    x: Tensor,
    dims: Sequence[int],
    dtype: torch.dtype,
    *,
    always: bool = False,
) -> tuple[Tensor, ...]:
    """Room for a state that the backward pass needs; none, if that had better fold again."""
    length = 1
    for dim in dims:
        length *= x.shape[dim]
    if length <= ROWS.on(x.device)["short"] and not always:
        return ()
    shape, device = reduced_shape(x.shape, dims, True), x.device
    return tuple([allocate(shape, compute_dtype(dtype), device) for _ in statistic.empty])


def sweep(
    what: Sweep,
    dims: Sequence[int],
    tensors: Operands,
    numbers: tuple[float, float] = (0.0, 0.0),
    *,
    ignored: int = 0,
    summed: int = 0,
) -> Sequence[Tensor]:
    """Sweep the rows that lie along `dims`, which are sorted. A target of `ignored` is none.

    With `summed`, that many results are added up over the rows of each program, and the partial
    sums are returned.
    """
    keys = tuple([ts and tuple([(t.shape, t.stride(), t.dtype) for t in ts]) for ts in tensors])
    device = (tensors.elements or tensors.outputs)[0].device
    return _plan_sweep(what, tuple(dims), keys, summed, device)(tensors, (ignored, *numbers))


def scan_into(out: Tensor, x: Tensor, dim: int, *, reverse: bool) -> None:
    """Write the running sums of x along `dim`, from its end if `reverse`."""
    if out.numel():
        _plan_scan(Layout.of(out), Layout.of(x), dim, reverse, x.device, True)(out, x)


_Run = Callable[[Operands, tuple[Any, ...]], Sequence[Tensor]]


@dataclasses.dataclass(frozen=True)
class _Rows:
    """The rows that a plan works on. Its `Operands` hold layouts, all of the full rank."""

    shape: Ints
    dims: Ints
    compute: torch.dtype
    device: torch.device

    def tiling(self, what: Sweep, layouts: Operands, merging: bool = False) -> Tiling:
        if what.statistic and not layouts.known:
            work = Work.MERGE if merging else Work.BOTH if what.emits else Work.FOLD
        else:
            work = Work.EMIT if what.emits else Work.NOTHING
        loaded = [each for each in layouts.elements if each.shape == self.shape]
        full = [*loaded, *layouts.outputs]
        arguments = (len(loaded), work, self.compute, self.device)
        return choose_tiling(self.shape, self.dims, full, *arguments, may_split=not merging)

    def state(self, like: Layout, copies: int = 1) -> Layout:
        """One field of a state, or stacked copies of it, with the rows in the order of `like`."""
        shape, _ = sides(self.shape, self.dims)
        one, axis = dense_layout(shape, self.compute, [like]), self.dims[0]
        return Layout(
            (*shape[:axis], copies, *shape[axis + 1 :]),
            (*one.strides[:axis], one.numel, *one.strides[axis + 1 :]),
            self.compute,
        )

    def allocate(self, layouts: Sequence[Layout]) -> tuple[Tensor, ...]:
        return tuple([allocate(t.shape, t.dtype, self.device, t.strides) for t in layouts])

    def one_launch(self, what: Sweep, layouts: Operands, tiling: Tiling, summed: int = 0) -> _Run:
        tiled = (*layouts.elements, *layouts.outputs)
        per_row = [layout for group in layouts[2:] for layout in group]
        grid, geometry, meta = address(self.shape, self.dims, tiled, per_row, tiling, self.compute)
        statistic = None if layouts.known else what.statistic
        meta |= {
            "FOLD": statistic and statistic.fold,
            "EMPTY": statistic and statistic.empty,
            "FINISH": what.finish,
            "SUMMED": summed > 0,
            **(ASSERTING if layouts.targets else {}),
        }
        opening = (*geometry, what.emits)
        partial_sums = [Layout(grid, (1,), self.compute)] * summed

        def run(tensors: Operands, scalars: tuple[Any, ...]) -> Sequence[Tensor]:
            results = self.allocate(partial_sums) if summed else tensors.results
            arguments = (*opening, *tensors[:-1], results, *scalars)
            launch(sweep_kernel, grid, self.device, *arguments, **meta)
            return results

        return run

    def split_launches(self, what: Sweep, layouts: Operands, tiling: Tiling, summed: int) -> _Run:
        """Fold each split, merge their states, and emit from the merged state."""
        assert what.statistic is not None
        fields, leader = len(what.statistic.empty), layouts.elements[0]
        state, parts = (self.state(leader),) * fields, (self.state(leader, tiling.splits),) * fields
        picks = state[:1] * (1 + len(layouts.elements)) if layouts.targets else ()
        folding = Operands(layouts.elements, targets=layouts.targets, picks=picks, kept=state)
        fold = self.one_launch(Sweep(what.statistic, None), folding, tiling)

        merging = Sweep(what.statistic.of_states(), None if what.emits else what.finish)
        if what.emits:
            merged, rest = Operands(parts, kept=state), layouts._replace(known=state)
            emit = self.one_launch(what, rest, self.tiling(what, rest))
        else:
            merged = layouts._replace(elements=parts, targets=(), picks=picks)
        stack = dataclasses.replace(self, shape=parts[0].shape)
        merge = stack.one_launch(merging, merged, stack.tiling(merging, merged, True), summed)

        def run(tensors: Operands, scalars: tuple[Any, ...]) -> Sequence[Tensor]:
            states, picked = self.allocate(parts), self.allocate(picks)
            fold(Operands(tensors.elements, (), tensors.targets, picked, kept=states), scalars)
            if not what.emits:
                return merge(tensors._replace(elements=states, targets=(), picks=picked), scalars)
            known = self.allocate(state)
            merge(Operands(states, kept=known), scalars)
            return emit(tensors._replace(known=known), scalars)

        return run


def _plan_sweep(
    what: Sweep, dims: Ints, keys: tuple[Any, ...], summed: int, device: torch.device
) -> _Run:
    given = Operands(*(tuple(Layout(tuple(k[0]), k[1], k[2]) for k in group) for group in keys))
    tiled = (*given.elements, *given.outputs)
    shape = max((layout.shape for layout in tiled), key=len)
    across = tuple(axis for axis in range(len(shape)) if axis not in dims)
    layouts = Operands(
        *(
            tuple(_on_axes(layout, dims if i < 2 else across, len(shape)) for layout in group)
            for i, group in enumerate(given)
        )
    )
    wide = any(layout.dtype == torch.float64 for group in given for layout in group)
    rows = _Rows(shape, dims, torch.float64 if wide else torch.float32, device)
    tiling = rows.tiling(what, layouts)
    if tiling.splits > 1 and what.statistic and not layouts.known:
        return rows.split_launches(what, layouts, tiling, summed)
    return rows.one_launch(what, layouts, tiling, summed)


def _on_axes(layout: Layout, axes: Ints, rank: int) -> Layout:
    """A layout of lower rank, laid along `axes` with a size of 1 elsewhere."""
    if len(layout.shape) == rank:
        return layout
    own = dict(zip(axes, zip(layout.shape, layout.strides, strict=True), strict=False))
    sizes, strides = zip(*(own.get(axis, (1, 0)) for axis in range(rank)), strict=True)
    return Layout(sizes, strides, layout.dtype)


def _plan_scan(
    out: Layout, x: Layout, dim: int, reverse: bool, device: torch.device, may_split: bool
) -> Callable[[Tensor, Tensor], None]:
    """Split rows are summed first, so that each split knows the total of those before it."""
    compute = compute_dtype(torch.promote_types(out.dtype, x.dtype))
    rows = _Rows(x.shape, (dim,) if x.shape else (), compute, device)
    tiling = choose_tiling(
        x.shape, rows.dims, (x, out), 1, Work.SCAN, compute, device, may_split=may_split
    )
    total = (rows.state(x),) if tiling.splits > 1 else ()
    grid, geometry, meta = address(x.shape, rows.dims, (x, out), total, tiling, compute)

    def scan(out: Tensor, x: Tensor, totals: tuple[Tensor, ...] = ()) -> None:
        launch(scan_kernel, grid, device, *geometry, x, out, totals, REVERSE=reverse, **meta)

    if not total:
        return scan
    parts = rows.state(x, tiling.splits)
    fold = rows.one_launch(Sweep(SUM, None), Operands((x,), kept=total), tiling)
    scan_parts = _plan_scan(parts, parts, dim, reverse, device, False)

    def run(out: Tensor, x: Tensor) -> None:
        sums, totals = rows.allocate((parts, parts))
        fold(Operands((x,), kept=(sums,)), (0, 0.0, 0.0))
        scan_parts(totals, sums)
        scan(out, x, (totals,))

    return run
