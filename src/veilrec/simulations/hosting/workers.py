"""Processes that each keep one resident value, such as the nodes, and run jobs on it."""

import multiprocessing
import os
import pickle
import sys
import threading
import time
import typing
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass
from typing import Any, Generic, Self, TypeVar

import cloudpickle
import loky
import numpy as np
from threadpoolctl import threadpool_limits

from veilrec.errors import VeilrecError
from veilrec.plugins import Plugin, loaded
from veilrec.startup import collect_rarely

Resident = TypeVar("Resident")
Result = TypeVar("Result")
Job = TypeVar("Job")

# One thread each, here and in the workers, so that sums are the same at any worker count.
ONE_THREAD = dict.fromkeys(
    ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "POLARS_MAX_THREADS"), "1"
)
# loky would take importing torch for a leak, and restart the worker.
_NEVER_RECYCLE = {"LOKY_MAX_MEMORY_LEAK_SIZE": "1e15"}

_resident: Any = None


class WorkerDied(VeilrecError):
    """A job's process ended without an answer. The jobs that were out are lost."""


def core_count() -> int:
    return int(loky.cpu_count())


@dataclass(frozen=True)
class WorkerSetup:
    """What a worker starts with. The resident travels packed, as it may hold the plugins' classes."""

    plugins: tuple[Plugin, ...]
    packed: bytes

    def unpack(self) -> Any:
        _keep_freed_memory()
        for plugin in self.plugins:
            plugin.install()
        return pickle.loads(self.packed)


class Pool(typing.Protocol):
    size: int

    def submit(self, job: Callable[[Any], Any]) -> Future[Any]: ...

    def result(self, future: Future[Any]) -> Any:
        """Raises the job's own error, or WorkerDied."""

    def close(self) -> None: ...


class Workers(Generic[Resident]):
    """`count` processes, or the CPUs of the Ray cluster at `ray`.

    This process is one of the `count`, unless jobs must be kept `apart` from it. It needs no start-up.
    """

    def __init__(
        self, resident: Resident, count: int, ray: str | None = None, *, apart: bool = False
    ) -> None:
        self.count, self._resident = count, resident
        self._pool: Pool | None = None
        _keep_freed_memory()
        self._takes_part = not (ray or apart)
        if not self._takes_part or count > 1:
            setup = WorkerSetup(loaded(), cloudpickle.dumps(resident))
            self._pool = _ray_pool(ray, setup) if ray else _LocalPool(count - self._takes_part, setup)
            self.count = self._pool.size + self._takes_part

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        if self._pool:
            self._pool.close()

    def map(self, jobs: Iterable[Callable[[Resident], Result]]) -> Iterator[Result]:
        """Results in any order. Only a few jobs are out at a time, so memory does not grow with them."""
        pool = self._pool
        running: set[Future[Result]] = set()
        with threadpool_limits(1):
            for job, is_last in _marking_last(jobs):
                if pool and running:
                    is_stuck = not self._takes_part and len(running) >= 2 * pool.size
                    yield from map(pool.result, _finished(running, block=is_stuck))
                # A worker has a job in hand and one waiting. This process would idle behind the last one.
                if pool and len(running) < 2 * pool.size and not (is_last and self._takes_part):
                    running.add(pool.submit(job))
                else:
                    yield job(self._resident)
        while pool and running:
            yield from map(pool.result, _finished(running, block=True))


class _LocalPool:
    _DIED = "a worker process died, perhaps for lack of memory; try fewer --workers"

    def __init__(self, size: int, setup: WorkerSetup) -> None:
        self.size = size
        # Unpickling imports veilrec. As bytes, the setup is handed over first and workers start together.
        self._executor = loky.ProcessPoolExecutor(
            size, initializer=_settle, initargs=(setup, os.getpid()), env=ONE_THREAD | _NEVER_RECYCLE
        )
        # loky starts its processes at the first job.
        self._executor.submit(int)

    def submit(self, job: Callable[[Any], Any]) -> Future[Any]:
        try:
            return self._executor.submit(_run, job)
        except loky.BrokenProcessPool as error:
            raise WorkerDied(self._DIED) from error

    def result(self, future: Future[Any]) -> Any:
        try:
            return future.result()
        except loky.BrokenProcessPool as error:
            raise WorkerDied(self._DIED) from error

    def close(self) -> None:
        self._executor.shutdown(kill_workers=True)


def _ray_pool(address: str, setup: WorkerSetup) -> Pool:
    from veilrec.simulations.hosting.cluster import RayPool

    return RayPool(address, setup)


def _marking_last(jobs: Iterable[Job]) -> Iterator[tuple[Job, bool]]:
    waiting = iter(jobs)
    job = next(waiting, None)
    while job is not None:
        following = next(waiting, None)
        yield job, following is None
        job = following


def _finished(running: set[Future[Result]], *, block: bool) -> set[Future[Result]]:
    done = wait(running, None if block else 0, return_when=FIRST_COMPLETED).done
    running -= done
    return done


def _keep_freed_memory() -> None:
    """Reports are large and short-lived. glibc reuses only blocks up to the largest yet freed."""
    np.empty(31 << 20, np.uint8)


def _settle(setup: WorkerSetup, parent: int) -> None:
    global _resident
    collect_rarely()
    threading.Thread(target=_exit_with, args=(parent,), daemon=True).start()
    _resident = setup.unpack()


def _exit_with(parent: int) -> None:
    """A killed run must not leave workers behind."""
    if sys.platform == "win32":
        # There, an orphan's parent id does not change.
        multiprocessing.parent_process().join()
    else:
        while os.getppid() == parent:
            time.sleep(0.5)
    os._exit(1)


def _run(job: Callable[[Any], Result]) -> Result:
    return job(_resident)
