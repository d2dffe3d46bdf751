"""Client updates per second against Flower's own simulation engine: the same two apps, 1,000 clients.

An update is a report of item pairs, the default trainer's main round. Flower runs one node a client, as
usual, on two actors. Both sides are timed from inside the ServerApp, after a round of warming up.
This file is also the app that Flower runs. It needs the ray extra.
"""

import contextlib
import functools
import os
import shutil
import signal
import socket
import subprocess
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
from veilrec.models.spectral.queries import ItemPairs
from veilrec.privacy.accounting import Budget
from veilrec.privacy.ledger import Ledger
from veilrec.privacy.private_sum import PrivateSum
from veilrec.privacy.rounds import Protocol
from veilrec.privacy.users import Users
from veilrec.simulations.settings import Settings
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
OFFLINE = {
    "FLWR_TELEMETRY_ENABLED": "0",
    "FLWR_DISABLE_UPDATE_CHECK": "1",
    "FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
}


@functools.cache
def users():
    return Users.of(generate(CLIENTS, ITEMS, 130 * CLIENTS).matrix)


def device(client, protocol):
    rows = np.array([client])
    return Clients(rows, np.ones(1, int), users()[rows], protocol, Randomness.secure())


def federation(aggregation, workers=1):
    return Simulation(users(), Settings(aggregation=aggregation, workers=workers), BUDGET)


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
    protocol = Protocol.model_validate_json(Path(context.run_config["folder"], "protocol").read_text())
    return device(int(context.node_config["partition-id"]), protocol)


client = client_app(_device_of)


def on_flower(aggregation):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as home:
        app = Path(home, "app")
        app.mkdir()
        shutil.copy(__file__, app)
        (app / "pyproject.toml").write_text(PROJECT)
        # Without this file in its home, Ray probes cloud metadata addresses.
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        Path(home, "config.toml").write_text(
            f'[superlink]\ndefault = "here"\nhere = {{ address = "127.0.0.1:{port}", insecure = true }}'
        )
        path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        environment = (
            os.environ | OFFLINE | {"HOME": home, "FLWR_HOME": home, "RAY_TMPDIR": home, "PATH": path}
        )
        quiet = {"env": environment, "stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        words = ["flower-superlink", "--insecure", "--simulation", "--host", "127.0.0.1", "--port", str(port)]
        link = subprocess.Popen(words, start_new_session=True, **quiet)
        try:
            while link.poll() is None and not listens(port):
                time.sleep(0.2)
            nodes = f"num-supernodes={CLIENTS} client-resources-num-cpus=1 init-args-num-cpus=2"
            config = f'folder="{home}" aggregation="{aggregation}"'
            words = ["flwr", "run", app, "--stream", "--federation-config", nodes, "--run-config", config]
            log = subprocess.run(words, env=environment, capture_output=True, text=True, timeout=900)
            if not Path(home, "rate").exists():
                sys.exit(log.stdout + log.stderr)
            return float(Path(home, "rate").read_text())
        finally:
            link.terminate()
            link.wait()
            with contextlib.suppress(ProcessLookupError):
                os.killpg(link.pid, signal.SIGKILL)


def listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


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
            print(
                f"{aggregation:<7} {name:<25} {ours:9,.0f} updates a second  {ours / peer:5.0f}x", flush=True
            )


if __name__ == "__main__":
    main()
