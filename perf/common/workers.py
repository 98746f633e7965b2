"""Runs tasks in other processes, so that kernels compile on every core."""

from __future__ import annotations

import math
import multiprocessing
import os
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import torch

Task = TypeVar("Task")
Result = TypeVar("Result")


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class Workers:
    """A pool that starts when it is first needed. With one job, tasks run in this process."""

    def __init__(self, jobs: int) -> None:
        self._jobs = jobs
        self._pool: Any = None

    def __enter__(self) -> Workers:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def stop(self) -> None:
        if self._pool is not None:
            self._pool.terminate()
            self._pool = None

    def map(
        self, function: Callable[[Task], Result], tasks: Sequence[Task], deadline: float = math.inf
    ) -> Iterator[Result]:
        """The results in order, for as long as `time.monotonic` is short of `deadline`."""
        if self._jobs == 1:
            yield from (function(task) for task in tasks if time.monotonic() < deadline)
            return
        if self._pool is None:
            self._pool = multiprocessing.get_context("spawn").Pool(
                self._jobs, torch.set_num_threads, (1,)
            )
        pending = [self._pool.apply_async(function, (task,)) for task in tasks]
        for each in pending:
            # A worker that crashed never answers, so no wait is endless.
            each.wait(min(max(deadline - time.monotonic(), 0), 900))
            if each.ready():
                yield each.get()
        if not all(each.ready() for each in pending):
            self.stop()
