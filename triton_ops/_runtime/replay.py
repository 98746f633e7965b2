"""The one cache of the launch path: from a call's layouts and options to its recording."""

from __future__ import annotations

import collections
import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any, cast

import torch
from torch import Tensor
from torch.nn import Parameter

from triton_ops._runtime import torch_compat as compat
from triton_ops._runtime.backend import backend_key
from triton_ops._runtime.language import is_jit, launch_settings
from triton_ops._runtime.recording import PLAIN_TYPES, Constant, Indirect, Recorder
from triton_ops._runtime.torch_compat import Function, dispatch_modes

# Recordings take a few kilobytes each. The oldest makes room for a new one.
CAPACITY = 2048
# Recording doubles a call's cost, which is wasted where shapes keep changing. Past this many keys,
# a new one is only noted, and is recorded if it comes back.
RECORDED_AT_ONCE = 64
# The recordings under one key, which differ in their guards.
_VARIANTS = 16
# On AMD's cards, Triton also specialises on whether a storage is under 2 GiB.
_SPECIALISES_ON_STORAGE = torch.version.hip is not None

Wanted = Callable[[Sequence[Any], torch.device], bool]


class Recording:
    """One call, ready to repeat. `refusal` says why it cannot be, and then `replay` is `None`.

    It serves a call that has its key and passes its three guards: `same_tensors`, `same_modes`, and
    `fits`, which takes the call's floats. PyTorch checks the first two in C++, in a fifth of the
    time that Python needs to put the same facts in a key.
    """

    __slots__ = ("constants", "fits", "refusal", "replay", "same_modes", "same_tensors", "source")

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self.same_tensors, self.same_modes = compat.layout_guard(tensors), compat.modes_guard()
        self.fits: Callable[[list[Any]], bool] | None = None
        self.replay: Callable[..., Any] | None = None

    def take(self, recorder: Recorder) -> None:
        self.refusal = recorder.refusal
        if self.refusal is None:
            self.source, self.constants = recorder.program(), recorder.constants
            # Compiling waits for a second call, which a shape that never comes back is spared.
            self.replay = self._compile_and_replay
            self.fits = self._compile_and_check if recorder.guards else None

    def _compile(self) -> Callable[[list[Any]], bool]:
        fits, self.replay = _compiled(self.source)(*self.constants)
        self.fits = self.fits and fits
        return fits

    def _compile_and_check(self, values: list[Any]) -> bool:
        return self._compile()(values)

    def _compile_and_replay(self, *arguments: Any) -> Any:
        self._compile()
        return self.replay(*arguments)  # type: ignore[misc]


@functools.lru_cache(maxsize=512)
def _compiled(source: str) -> Callable[..., Any]:
    """Sizes are constants, so one operator's recordings share a few sources."""
    names = ("enter_device", "leave_device", "reinterpret", "without_autocast")
    scope = {name: vars(compat)[name] for name in names}
    exec(compile(source, "<triton_ops replay>", "exec"), scope)
    return scope["make"]


recordings: collections.OrderedDict[Any, tuple[Recording, ...]] = collections.OrderedDict()
_lock = threading.Lock()
_generation = 0


def forget() -> None:
    """Drop every recording, and any that another thread is making now."""
    global _generation
    with _lock:
        _generation += 1
        recordings.clear()


def _describe(
    arguments: Sequence[Any],
    key: list[Any],
    tensors: list[Tensor],
    addresses: list[int],
    values: list[Any],
) -> None:
    """Put options, shapes and alignments in `key`, and what each call has anew in the others."""
    for each in arguments:
        kind = type(each)
        if kind is Tensor or kind is Parameter:
            address = each.data_ptr()
            key += (each.shape, address & 15)
            tensors.append(each)
            addresses.append(address)
        elif kind in PLAIN_TYPES:
            key.append(each)
        elif kind is bool:
            key += (bool, each)
        elif kind is float or kind is Indirect:
            key.append(kind)
            values.append(each)
        elif isinstance(each, Constant):
            key.append(each)
        elif kind is tuple or kind is list or hasattr(kind, "_fields"):
            key += (kind, len(each))
            _describe(each, key, tensors, addresses, values)
        elif is_jit(each):
            # Hashing a jit function takes a lock.
            key.append(each.fn)
        else:
            raise TypeError(kind)


def prepare(
    function: Callable[..., Any], arguments: Sequence[Any], wanted: Wanted | None = None
) -> Callable[[], Any] | None:
    """A callable that gives `function(*arguments)` by replaying it, or by recording it.

    `None` leaves the call to the caller: it is watched by a dispatch mode, has arguments that no
    key describes, cannot be repeated, or is new to a busy cache. `wanted(arguments, device)` is
    asked before recording.
    """
    if dispatch_modes():
        return None
    described = [function, _generation, backend_key(), launch_settings()]
    tensors: list[Tensor] = []
    addresses: list[int] = []
    values: list[Any] = []
    try:
        _describe(arguments, described, tensors, addresses, values)
    except (TypeError, RuntimeError):
        # A sparse, nested or batched tensor has no single address.
        return None
    if _SPECIALISES_ON_STORAGE:
        described += [each.untyped_storage().nbytes() < 2**31 for each in tensors]
    key, distinct = tuple(described), tensors
    while True:
        found = recordings.get(key)
        for recording in found or ():
            if (
                recording.same_tensors(*distinct)
                and recording.same_modes()
                and (recording.fits is None or recording.fits(values))
            ):
                replay = recording.replay
                return replay and functools.partial(replay, tensors, addresses, values)
        by_id = {id(each): each for each in distinct}
        if len(by_id) == len(distinct):
            break
        # Given one tensor twice, a recorder cannot tell which argument a launch took.
        key += tuple([[*by_id].index(id(each)) for each in tensors])
        distinct = [*by_id.values()]

    if not tensors or any(each.is_meta or each.is_neg() for each in tensors):
        return None
    device = next((each.device for each in tensors if not each.is_cpu), tensors[0].device)
    if device.type not in compat.EMPTY_STRIDED or (wanted and not wanted(arguments, device)):
        return None
    if found is None and len(recordings) >= RECORDED_AT_ONCE:
        _store(key)
        return None
    recorder, recording = Recorder(tensors, device), Recording(distinct)

    def record() -> Any:
        result = recorder.run(function, arguments)
        recording.take(recorder)
        _store(key, recording)
        return result

    return record


def _store(key: Any, *new: Recording) -> None:
    with _lock:
        recordings[key] = (*new, *recordings.get(key, ()))[:_VARIANTS]
        if len(recordings) > CAPACITY:
            recordings.popitem(last=False)


def replayed(function: Function, wanted: Wanted | None = None) -> Function:
    """Run a launching function once for each set of layouts and options, and then replay it.

    It must depend only on its positional arguments and on functions marked as a `setting`, and act
    only through `launch`, `allocate`, PyTorch's operators and functions marked `on_every_call`.
    """

    @compat.never_traced
    def call(*arguments: Any) -> Any:
        run = None if torch.compiler.is_compiling() else prepare(function, arguments, wanted)
        return function(*arguments) if run is None else run()

    return cast(Function, functools.update_wrapper(call, function))
