"""Jobs on a Ray cluster that the user started. veilrec never starts one (docs/reference/simulation.md)."""

import logging
import os
import pickle
import socket
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any
from urllib.parse import urlsplit

import cloudpickle

from veilrec.errors import SettingsError, VeilrecError, require_extra
from veilrec.simulations.hosting.workers import ONE_THREAD, WorkerDied, WorkerSetup

_RETRIES = 3
_CONNECT_SECONDS = 5
_LOOPBACK = ("127.0.0.1", "::1", "localhost")

_residents: dict[str, Any] = {}


class RayPool:
    """A job whose worker or node dies runs again elsewhere. Only one attempt's result is ever read."""

    def __init__(self, address: str, setup: WorkerSetup) -> None:
        self._ray = ray = _import_ray(_reachable_host(address))
        self._joined = not ray.is_initialized()
        if self._joined:
            try:
                ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
            except ConnectionError as error:
                raise VeilrecError(f"cannot join Ray at {address}; run this on one of its nodes") from error
        self.size = max(1, int(ray.cluster_resources().get("CPU", 0)))
        self._setup = ray.put(setup)
        self._task = ray.remote(num_cpus=1, max_retries=_RETRIES, runtime_env={"env_vars": ONE_THREAD})(_run)

    def submit(self, job: Callable[[Any], Any]) -> Future[Any]:
        # In a list, the setup is passed as a reference, which a worker fetches once.
        return self._task.remote([self._setup], cloudpickle.dumps(job)).future()

    def result(self, future: Future[Any]) -> Any:
        try:
            return pickle.loads(future.result())
        except self._ray.exceptions.RayTaskError as error:
            raise error.cause from None
        except self._ray.exceptions.RayError as error:
            raise WorkerDied(f"Ray could not finish a job: {str(error).splitlines()[0]}") from error

    def close(self) -> None:
        if self._joined:
            self._ray.shutdown()


def _reachable_host(address: str) -> str:
    """Given other words, Ray might start a cluster; given a dead address, it would wait for minutes."""
    try:
        parts = urlsplit(f"//{address}")
        host, port = parts.hostname, parts.port
    except ValueError:
        host = port = None
    if not host or not port or parts.netloc != address:
        raise SettingsError(f"--ray takes the HOST:PORT of a running cluster's head, not {address!r}")
    try:
        socket.create_connection((host, port), _CONNECT_SECONDS).close()
    except OSError as error:
        raise VeilrecError(f"no Ray cluster answers at {address}: {error.strerror or error}") from error
    return host


def _import_ray(host: str) -> Any:
    require_extra("ray", "--ray")
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    if host in _LOOPBACK:
        # Ray would swap loopback for this machine's address, which it finds with a socket toward 8.8.8.8.
        os.environ.setdefault("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
    import ray

    # Under `uv run`, Ray would send the working directory, with any keys and data in it, to the cluster.
    ray._private.ray_constants.RAY_ENABLE_UV_RUN_RUNTIME_ENV = False
    return ray


def _run(setup: list[Any], job: bytes) -> bytes:
    """Values travel as bytes: Ray would hand arrays over read-only, and before the plugins are loaded."""
    import ray

    (reference,) = setup
    if reference.hex() not in _residents:
        _residents.clear()
        _residents[reference.hex()] = ray.get(reference).unpack()
    return cloudpickle.dumps(pickle.loads(job)(_residents[reference.hex()]))
