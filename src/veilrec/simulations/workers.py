"""Processes that each keep one resident value, such as the nodes, and run jobs on it."""

import os
import pickle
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

Resident = TypeVar("Resident")
Result = TypeVar("Result")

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
class Cargo:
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

    With a `count` of 1, jobs run in this process, unless they must be kept `apart` from it.
    """

    def __init__(
        self, resident: Resident, count: int, ray: str | None = None, *, apart: bool = False
    ) -> None:
        self.count, self._resident = count, resident
        self._pool: Pool | None = None
        _keep_freed_memory()
        if ray or apart or count > 1:
            cargo = Cargo(loaded(), cloudpickle.dumps(resident))
            self._pool = _ray_pool(ray, cargo) if ray else _LocalPool(count, cargo)
            self.count = self._pool.size

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        if self._pool:
            self._pool.close()

    def map(self, jobs: Iterable[Callable[[Resident], Result]]) -> Iterator[Result]:
        """Results in any order. Only a few jobs are out at a time, so memory does not grow with them."""
        if self._pool is None:
            with threadpool_limits(1):
                yield from (job(self._resident) for job in jobs)
            return
        running: set[Future[Result]] = set()
        for job in jobs:
            running.add(self._pool.submit(job))
            if len(running) > 2 * self.count:
                yield from map(self._pool.result, _finished(running))
        while running:
            yield from map(self._pool.result, _finished(running))


class _LocalPool:
    _DIED = "a worker process died, perhaps for lack of memory; try fewer --workers"

    def __init__(self, size: int, cargo: Cargo) -> None:
        self.size = size
        # Unpickling imports veilrec. As bytes, the cargo is handed over first and workers start together.
        self._executor = loky.ProcessPoolExecutor(
            size, initializer=_settle, initargs=(cargo, os.getpid()), env=ONE_THREAD | _NEVER_RECYCLE
        )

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


def _ray_pool(address: str, cargo: Cargo) -> Pool:
    from veilrec.simulations.cluster import RayPool

    return RayPool(address, cargo)


def _finished(running: set[Future[Result]]) -> set[Future[Result]]:
    done = wait(running, return_when=FIRST_COMPLETED).done
    running -= done
    return done


def _keep_freed_memory() -> None:
    """Reports are large and short-lived. glibc reuses only blocks up to the largest yet freed."""
    np.empty(31 << 20, np.uint8)


def _settle(cargo: Cargo, parent: int) -> None:
    global _resident
    threading.Thread(target=_exit_with, args=(parent,), daemon=True).start()
    _resident = cargo.unpack()


def _exit_with(parent: int) -> None:
    """A killed run must not leave workers behind."""
    while os.getppid() == parent:
        time.sleep(0.5)
    os._exit(1)


def _run(job: Callable[[Any], Result]) -> Result:
    return job(_resident)
