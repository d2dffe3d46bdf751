"""A real federation on this machine's loopback, for the benchmarks and tests of deployments."""

import asyncio
import contextlib
import itertools
import math
import os
import socket
import tempfile
import threading
import time
from pathlib import Path

import numpy as np
import polars as pl

from veilrec.api.deploy import init
from veilrec.client.store import Store
from veilrec.protocol.folder import PartyFolder
from veilrec.protocol.options import host_and_port
from veilrec.server.founding import enrol

# Below the ports that the kernel gives to outgoing connections, and apart for each process.
_PORTS = itertools.cycle(range(10_000 + os.getpid() % 220 * 100, 10_100 + os.getpid() % 220 * 100))


def free_address():
    for port in itertools.islice(_PORTS, 100):
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return f"127.0.0.1:{port}"
    raise OSError("no free port")


def found_federation(folder, data, nodes, *, labelled=False, **settings):
    """Nodes `device-1` and on, which hold the users of `data` between them, in order."""
    aggregators = {"shares": settings.get("helpers", 1), "ckks": 1, "plain": 0}
    count = aggregators[settings.get("aggregation", "shares")] - len(settings.get("card", ()))
    addresses = {"server": free_address(), "aggregator": [free_address() for _ in range(count)]}
    with tempfile.TemporaryDirectory() as scratch:
        items = Path(scratch) / "items.csv"
        pl.DataFrame(
            {"item": data.catalogue.ids} | (data.catalogue.attributes if labelled else {})
        ).write_csv(items)
        init(folder, items, **addresses | settings)
    rows = np.arange(len(data.users))
    for number, own in enumerate(np.array_split(rows, nodes), 1):
        enrol(folder, [f"device-{number}"], len(own))
        Store(PartyFolder(folder / f"device-{number}")).add(data.keep_users(np.isin(rows, own)))


class Relay:
    """A network on loopback, between its `address` and `target`.

    Each direction takes `delay` seconds and carries `rate` bytes a second. After `cut_after` bytes it drops
    each connection, and refuses more for `outage` seconds. With `tunnels` it is an HTTP proxy that reaches
    `target` alone, and with `tls`, a pair of contexts, a reverse proxy.
    """

    def __init__(
        self, target, *, delay=0, rate=math.inf, cut_after=math.inf, outage=1, tunnels=False, tls=None
    ):
        self._target, self._delay, self._rate, self._tunnels = target, delay, rate, tunnels
        self._cut_after, self._outage, self._tls = cut_after, outage, tls or (None, None)
        self.forwarded, self.cut_at, self._writers = 0, None, set()

    def __enter__(self):
        listener, started = socket.create_server(("127.0.0.1", 0)), threading.Event()
        self.address = f"127.0.0.1:{listener.getsockname()[1]}"

        async def serve():
            self._loop, self._stop = asyncio.get_running_loop(), asyncio.Event()
            server = await asyncio.start_server(self._connect, sock=listener, ssl=self._tls[0])
            started.set()
            await self._stop.wait()
            server.close()
            self._drop()

        self._thread = threading.Thread(target=asyncio.run, args=[serve()], daemon=True)
        self._thread.start()
        started.wait(10)
        return self

    def __exit__(self, *_):
        self._loop.call_soon_threadsafe(self._stop.set)
        self._thread.join(10)

    def _drop(self):
        for writer in self._writers:
            writer.transport.abort()

    async def _connect(self, reader, writer):
        with contextlib.closing(writer), contextlib.suppress(OSError, asyncio.CancelledError):
            if self.cut_at and time.monotonic() < self.cut_at + self._outage:
                return
            if self._tunnels:
                await reader.readuntil(b"\r\n\r\n")
                writer.write(b"HTTP/1.1 200 OK\r\n\r\n")
            secure = {"ssl": self._tls[1], "server_hostname": "veilrec"} if self._tls[1] else {}
            far_reader, far = await asyncio.open_connection(*host_and_port(self._target), **secure)
            self._writers |= {writer, far}
            for own in (writer, far):
                own.get_extra_info("socket").setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            await asyncio.gather(self._carry(reader, far), self._carry(far_reader, writer))

    async def _carry(self, reader, writer):
        def deliver(chunk):
            if not writer.is_closing():
                writer.write(chunk) if chunk else writer.close()

        while True:
            chunk = b""
            with contextlib.suppress(OSError):
                chunk = b"" if writer.is_closing() else await reader.read(16384)
            self.forwarded += len(chunk)
            if self.forwarded > self._cut_after and self.cut_at is None:
                self.cut_at = time.monotonic()
                self._drop()
            await asyncio.sleep(len(chunk) / self._rate)
            self._loop.call_later(self._delay, deliver, chunk) if self._delay else deliver(chunk)
            if not chunk:
                return await asyncio.sleep(self._delay)
