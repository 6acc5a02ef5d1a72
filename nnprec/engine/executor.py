"""Runs a job on every batch. A batch's result depends on nothing else, so anyone may compute it."""

import math
import os
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from typing import Any, TypeVar

from nnprec.engine import blas, cgroups
from nnprec.engine.memory import threads_that_fit
from nnprec.engine.model import Model
from nnprec.engine.program import Program
from nnprec.numerics.arrays import Array

Progress = Callable[[str, int, int], None]  # (stage, done, total)

Result = TypeVar("Result")

POLL_SECONDS = 0.5
_MOST_THREADS = 8
_STEPS = 100  # of progress, for each evaluation


def silent(stage: str, done: int, total: int) -> None:
    """For a caller that gave no `Progress`."""


@dataclass
class Batch:
    model: Model
    evaluations: range
    done: float = 0.0  # the part of it, which a long job updates as it goes

    def feed(self) -> dict[int, Array]:
        return self.model.feed(self.evaluations)


Submit = Callable[[Batch], "Future[Any]"]


class Executor:
    """This machine's threads."""

    is_local = True

    def __init__(self, progress: Progress | None = None) -> None:
        self.progress = progress or silent
        self.threads = thread_count()

    def __reduce__(self) -> tuple[Any, ...]:
        """A job may hold its executor, and has no use for it elsewhere."""
        return Executor, ()

    def announce(self, stage: str) -> None:
        """Of work that is not in batches."""
        self.progress(stage, 0, 1)

    def fit(self, model: Model, program: Program, runs: int, paired: bool) -> None:
        """Takes no more threads than memory allows, and refuses a job that cannot fit at all."""
        self.threads = threads_that_fit(model, program, runs, paired, self.threads)

    def map(
        self,
        job: Callable[[Batch], Result],
        model: Model,
        program: Program,
        batches: Sequence[range],
        stage: str,
    ) -> Iterator[Result]:
        """In order. A cluster pickles the job, which must get its samples from the batch."""
        total, done = _STEPS * sum(map(len, batches)), 0
        self.progress(stage, 0, total)
        with self._workers(job, model, program) as (submit, count):
            started = ((x, submit(x)) for x in (Batch(model, each) for each in batches))
            running = deque(islice(started, 2 * count))
            while running:
                if self._finishes(running[0][1]):
                    batch, future = running.popleft()
                    running += islice(started, 1)
                    yield future.result()
                    done += _STEPS * len(batch.evaluations)
                under_way = sum(int(_STEPS * x.done * len(x.evaluations)) for x, _ in running)
                self.progress(stage, done + under_way, total)

    def _finishes(self, future: "Future[Any]") -> bool:
        return bool(wait([future], POLL_SECONDS).done)

    @contextmanager
    def _workers(
        self, job: Callable[[Batch], Any], model: Model, program: Program
    ) -> Iterator[tuple[Submit, int]]:
        """How to start a batch, and how many run at once."""
        with blas.single_threaded():
            pool = ThreadPoolExecutor(self.threads, initializer=blas.limit_this_thread)
            try:
                yield lambda batch: pool.submit(job, batch), self.threads
            finally:
                pool.shutdown(wait=False, cancel_futures=True)  # Ctrl-C must not wait for a batch


def thread_count() -> int:
    if (wanted := os.environ.get("NNPREC_THREADS", "")).isdecimal():
        return max(1, int(wanted))
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return math.ceil(min(cores or 1, cgroups.cpu_quota(), _MOST_THREADS))
