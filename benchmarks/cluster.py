"""A real federation on this machine's loopback, for the benchmarks and tests of deployments."""

import contextlib
import itertools
import os
import socket
import tempfile
from pathlib import Path

import numpy as np
import polars as pl

from veilrec.api.deploy import init
from veilrec.client.store import Store
from veilrec.protocol.folder import PartyFolder
from veilrec.server.founding import enrol

# Below the ports that the kernel gives to outgoing connections, and apart for each process.
_PORTS = itertools.cycle(range(10_000 + os.getpid() % 220 * 100, 10_100 + os.getpid() % 220 * 100))


def free_address():
    for port in itertools.islice(_PORTS, 100):
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return f"127.0.0.1:{port}"
    raise OSError("no free port")


def found_federation(folder, data, nodes, **settings):
    """Nodes `device-1` and on, which hold the users of `data` between them, in order."""
    aggregators = {"shares": settings.get("helpers", 1), "ckks": 1, "plain": 0}
    count = aggregators[settings.get("aggregation", "shares")] - len(settings.get("card", ()))
    addresses = {"server": free_address(), "aggregator": [free_address() for _ in range(count)]}
    with tempfile.TemporaryDirectory() as scratch:
        items = Path(scratch) / "items.csv"
        pl.DataFrame({"item": data.catalogue.ids}).write_csv(items)
        init(folder, items, **addresses | settings)
    rows = np.arange(len(data.users))
    for number, own in enumerate(np.array_split(rows, nodes), 1):
        enrol(folder, [f"device-{number}"], len(own))
        Store(PartyFolder(folder / f"device-{number}")).add(data.keep_users(np.isin(rows, own)))
