"""Processes that each keep one resident value, such as the nodes, and run jobs on it."""

import os
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, wait
from typing import Any, Generic, Self, TypeVar

import loky
import numpy as np
from threadpoolctl import threadpool_limits

from veilrec.errors import VeilrecError

Resident = TypeVar("Resident")
Result = TypeVar("Result")

# One thread each, here and in the workers, so that sums are the same at any worker count.
_ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")

_resident: Any = None


def core_count() -> int:
    return int(loky.cpu_count())


class Workers(Generic[Resident]):
    """With a `count` of 1, jobs run in this process."""

    def __init__(self, resident: Resident, count: int) -> None:
        self.count, self._resident = count, resident
        self._pool = None
        _keep_freed_memory()
        if count > 1:
            self._pool = loky.ProcessPoolExecutor(
                count, initializer=_settle, initargs=(resident, os.getpid()), env=_ONE_THREAD
            )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._pool:
            self._pool.shutdown(kill_workers=True)

    def map(self, jobs: Iterable[Callable[[Resident], Result]]) -> Iterator[Result]:
        """Results in any order. Only a few jobs are out at a time, so memory does not grow with them."""
        if self._pool is None:
            with threadpool_limits(1):
                yield from (job(self._resident) for job in jobs)
            return
        running: set[Future[Result]] = set()
        try:
            for job in jobs:
                running.add(self._pool.submit(_run, job))
                if len(running) > 2 * self.count:
                    yield from _next_results(running)
            while running:
                yield from _next_results(running)
        except loky.BrokenProcessPool as error:
            raise VeilrecError(
                "a worker process died, perhaps for lack of memory; try fewer --workers"
            ) from error


def _next_results(running: set[Future[Result]]) -> Iterator[Result]:
    for future in wait(running, return_when=FIRST_COMPLETED).done:
        running.remove(future)
        yield future.result()


def _keep_freed_memory() -> None:
    """Reports are large and short-lived. glibc reuses only blocks up to the largest yet freed."""
    np.empty(31 << 20, np.uint8)


def _settle(resident: object, parent: int) -> None:
    global _resident
    _resident = resident
    _keep_freed_memory()
    threading.Thread(target=_exit_with, args=(parent,), daemon=True).start()


def _exit_with(parent: int) -> None:
    """A killed run must not leave workers behind."""
    while os.getppid() == parent:
        time.sleep(0.5)
    os._exit(1)


def _run(job: Callable[[Any], Result]) -> Result:
    return job(_resident)
