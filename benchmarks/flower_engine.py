"""Client updates per second against Flower's own simulation engine: the same two apps, 1,000 clients.

An update is a report of item pairs, the default trainer's main round. Flower runs one node a client, as
usual, on two actors. Both sides are timed from inside the ServerApp, after a round of warming up.
This file is also the app that Flower runs. It needs the ray extra.
"""

import functools
import shutil
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from veilrec.client.app import client_app
from veilrec.client.clients import Clients
from veilrec.crypto.randomness import Randomness
from veilrec.data.synthetic import generate
from veilrec.flower import ServerApp
from veilrec.models.spectral.counts import ItemPairs
from veilrec.privacy.accounting import Budget
from veilrec.privacy.ledger import Ledger
from veilrec.privacy.private_sum import PrivateSum
from veilrec.privacy.rounds import ProtocolTerms
from veilrec.privacy.users import Users
from veilrec.simulations.options import Settings
from veilrec.simulations.simulation import Simulation

CLIENTS, ITEMS, HEAD, RANK = 1000, 3706, 436, 24
BUDGET = Budget(4, 1e-5)
PROJECT = """
[project]
name = "engine"
version = "1.0.0"
dependencies = []
[tool.flwr.app]
publisher = "veilrec"
components = { serverapp = "flower_engine:server", clientapp = "flower_engine:client" }
config = { folder = "", aggregation = "" }
"""


@functools.cache
def users():
    return Users.of(generate(CLIENTS, ITEMS, 130 * CLIENTS).matrix)


def device(client, protocol):
    rows = np.array([client])
    return Clients(rows, np.ones(1, int), users()[rows], protocol, Randomness.secure())


def federation(aggregation):
    return Simulation(users(), Settings(aggregation=aggregation, workers=1), BUDGET)


def updates_per_second(protocol, repeats, collector):
    head = np.argsort(-users().histories.sum(0))[:HEAD]
    directions = np.linalg.qr(np.random.default_rng(0).normal(size=(HEAD, RANK)))[0].astype(np.float32)
    query = ItemPairs(head, directions, np.ones(RANK, np.float32), 0.25)
    sums = PrivateSum(collector, protocol, Ledger(BUDGET))
    sums(query, 0.1, fraction=0.05)
    started = time.perf_counter()
    if any(sums(query, 0.1).users != CLIENTS for _ in range(repeats)):
        raise RuntimeError("some reports were lost")
    return repeats * CLIENTS / (time.perf_counter() - started)


server = ServerApp()


@server.main()
def _serve(grid, context):
    folder, simulation = Path(context.run_config["folder"]), federation(context.run_config["aggregation"])
    (folder / "protocol").write_text(simulation.protocol.model_dump_json())
    while len(list(grid.get_node_ids())) < CLIENTS:
        time.sleep(0.5)
    rate = simulation.run_on(grid, functools.partial(updates_per_second, simulation.protocol, 1))
    (folder / "rate").write_text(str(rate))


def _device_of(context):
    protocol = ProtocolTerms.model_validate_json(Path(context.run_config["folder"], "protocol").read_text())
    return device(int(context.node_config["partition-id"]), protocol)


client = client_app(_device_of)


def on_flower(aggregation):
    # Imported here because Flower's copy of this file has no neighbours.
    from superlink import flwr_run

    with tempfile.TemporaryDirectory() as folder:
        app, rate = Path(folder, "app"), Path(folder, "rate")
        app.mkdir()
        shutil.copy(__file__, app)
        (app / "pyproject.toml").write_text(PROJECT)
        nodes = f"num-supernodes={CLIENTS} client-resources-num-cpus=1 init-args-num-cpus=2"
        log = flwr_run(app, nodes, folder=folder, aggregation=aggregation)
        if not rate.exists():
            sys.exit(log)
        return float(rate.read_text())


def on_veilrec(aggregation, *, batched):
    """In one process. Unbatched, each client has a node of its own, as on Flower."""
    simulation = federation(aggregation)
    if not batched:
        simulation.nodes = [device(client, simulation.protocol) for client in range(CLIENTS)]
    return simulation.run(functools.partial(updates_per_second, simulation.protocol, 8 if batched else 1))


def main():
    for aggregation in sys.argv[1:] or ("plain", "shares"):
        peer = on_flower(aggregation)
        print(f"{aggregation:<7} Flower's engine           {peer:9,.0f} updates a second")
        for name, batched in (("veilrec, a node a client", False), ("veilrec", True)):
            ours = on_veilrec(aggregation, batched=batched)
            ratio = f"{ours / peer:5.0f}x"
            print(f"{aggregation:<7} {name:<25} {ours:9,.0f} updates a second  {ratio}", flush=True)


if __name__ == "__main__":
    main()
