"""A real deployment on loopback, with every party in a process of its own.

    python benchmarks/deployment.py accuracy [--data ml-100k] [--nodes 10]
    python benchmarks/deployment.py round-trip [--rounds 8]

accuracy: NDCG@10 of the lists that the nodes make, against the simulator's on the same split.
round-trip: a whole private round with one device, against one message of the same size to a stock SuperNode
whose app imports torch and does nothing else. It also gives each node's peak memory.
"""

import argparse
import contextlib
import os
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil
from accuracy import ndcg, split
from cluster import found_federation, free_address
from common import data_folder, run_command
from superlink import OFFLINE

from veilrec.data.load import load
from veilrec.protocol.folder import PartyFolder
from veilrec.protocol.options import host_and_port

VEILREC = [sys.executable, "-m", "veilrec", "deploy"]
HEAD = 400

STOCK_PROJECT = """
[project]
name = "stock"
version = "1.0.0"
dependencies = []
[tool.flwr.app]
publisher = "veilrec"
[tool.flwr.app.components]
serverapp = "stock_server:app"
clientapp = "stock_client:app"
"""
STOCK_CLIENT = """
import torch
from flwr.app import ConfigRecord, Message, RecordDict
from flwr.clientapp import ClientApp
app = ClientApp()
@app.train()
def train(message, context):
    return Message(RecordDict({{"r": ConfigRecord({{"body": bytes({size})}})}}), reply_to=message)
"""
STOCK_SERVER = """
import pathlib, time
from flwr.app import Message, RecordDict
from flwr.serverapp import ServerApp
app = ServerApp()
@app.main()
def main(grid, context):
    while not (nodes := list(grid.get_node_ids())):
        time.sleep(0.1)
    seconds = []
    for _ in range({rounds}):
        start = time.monotonic()
        ids = list(grid.push_messages([Message(RecordDict(), nodes[0], "train")]))
        while not (replies := list(grid.pull_messages(ids))):
            time.sleep(0.05)
        if replies[0].has_error():
            raise RuntimeError(replies[0].error.reason)
        seconds.append(time.monotonic() - start)
    pathlib.Path({result!r}).write_text(" ".join(map(str, seconds)))
"""


@contextlib.contextmanager
def running(commands, log, environment=None):
    """The processes of `commands`. They and their children end with the block."""
    with log.open("a") as file:
        processes = [
            psutil.Popen(list(map(str, c)), stdout=file, stderr=file, env=environment) for c in commands
        ]
    try:
        yield processes
    finally:
        for member in [member for process in processes for member in family(process)]:
            with contextlib.suppress(psutil.NoSuchProcess):
                member.kill()


def family(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return [process, *process.children(recursive=True)]
    return []


def peak_memory(nodes, job, log):
    """The most resident megabytes of any one node, with its children, until `job` ends."""
    peak = 0
    while job.poll() is None:
        with contextlib.suppress(psutil.NoSuchProcess):
            peak = max(peak, *(sum(member.memory_info().rss for member in family(node)) for node in nodes))
        time.sleep(0.05)
    if job.returncode:
        sys.exit(log.read_text()[-2000:])
    return peak / 1e6


def deploy(folder, data, nodes, **settings):
    """The server's log of each round, and the nodes' peak memory."""
    found_federation(folder, data, nodes, **settings)
    commands = [[*VEILREC, "server", folder / "server", "--out", folder / "run", "--wait", 300]]
    commands += [[*VEILREC, "helper", folder / "helper"]]
    commands += [[*VEILREC, "client", device] for device in folder.glob("device-*")]
    with running(commands, folder / "log") as (server, _, *devices):
        memory = peak_memory(devices, server, folder / "log")
    return PartyFolder(folder / "server").log.read("released"), memory


def stock(folder, rounds, size):
    """The seconds of each round trip, and the node's peak memory. Both ends poll as fast as Flower allows."""
    address, app, result, log = free_address(), folder / "app", folder / "seconds", folder / "log"
    app.mkdir(parents=True)
    (app / "pyproject.toml").write_text(STOCK_PROJECT)
    (app / "stock_client.py").write_text(STOCK_CLIENT.format(size=size))
    (app / "stock_server.py").write_text(STOCK_SERVER.format(rounds=rounds, result=str(result)))
    (folder / "config.toml").write_text(f'[superlink.lab]\naddress = "{address}"\ninsecure = true\n')
    environment = os.environ | {
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "FLWR_HOME": str(folder),
        **OFFLINE,
        "FLWR_SUPEREXEC_TASK_POLL_INTERVAL": "0.05",
    }
    link = ["flower-superlink", "--insecure", "--host", "127.0.0.1", "--port", host_and_port(address)[1]]
    node = ["flower-supernode", "--insecure", "--superlink", address, "--host", "127.0.0.1"]
    with running([link], log, environment) as (superlink,):
        while superlink.poll() is None:
            with contextlib.suppress(OSError), socket.create_connection(host_and_port(address)):
                break
            time.sleep(0.2)
        commands = [
            [*node, "--port", host_and_port(free_address())[1]],
            ["flwr", "run", app, "lab", "--stream"],
        ]
        with running(commands, log, environment) as (supernode, job):
            memory = peak_memory([supernode], job, log)
    return [float(seconds) for seconds in result.read_text().split()], memory


def round_trip(folder, arguments):
    data = load("synthetic:users=300,items=1700,rows=30000")
    one_user = data.keep_users(np.arange(len(data.users)) == 0)
    settings = {"min_cohort": 1, "head": HEAD, "rounds": arguments.rounds}
    released, memory = deploy(folder / "veilrec", one_user, 1, **settings)
    pairs = [entry for entry in released if entry["name"] == "item pairs"]
    size = pairs[-1]["bytes_up"]
    stock_seconds, stock_memory = stock(folder / "stock", len(pairs), size)
    # The first message of each pays for loading code that later ones find ready.
    ours, theirs = statistics.median(e["seconds"] for e in pairs[1:]), statistics.median(stock_seconds[1:])
    print(f"Median of {len(pairs) - 1} round trips, with a reply of {size / 1e3:.0f} kB")
    print(f"veilrec device   {ours:6.3f} s  {memory:5.0f} MB")
    print(f"stock SuperNode  {theirs:6.3f} s  {stock_memory:5.0f} MB")
    print(f"ratio            {ours / theirs:6.3f}    {memory / stock_memory:5.2f}")


def accuracy(folder, arguments):
    test, history, lists = (
        split(load(data_folder() / arguments.data), folder, 0),
        folder / "train.csv",
        folder / "lists.csv",
    )
    for name, settings in {
        "epsilon 4": {},
        "no noise": {"epsilon": "inf", "head": HEAD, "rounds": 1},
    }.items():
        released, memory = deploy(folder / name, load(history), arguments.nodes, **settings)
        made = [
            subprocess.check_output([*VEILREC, "recommend", device], text=True).splitlines()
            for device in (folder / name).glob("device-*")
        ]
        lists.write_text("\n".join([made[0][0], *(line for own in made for line in own[1:])]))
        deployed, simulated = ndcg(lists, test), []
        options = [word for setting, value in settings.items() for word in (f"--{setting}", value)]
        for _ in range(1 if settings else 5):
            run = folder / "simulated"
            run_command("train", history, "--test", "none", "--out", run, "--overwrite", "--quiet", *options)
            run_command("recommend", run, "--history", history, "--out", lists, "--quiet")
            simulated.append(ndcg(lists, test))
        others = " ".join(f"{score:.4f}" for score in sorted(simulated))
        print(
            f"{name}: NDCG@10 deployed {deployed:.4f}, simulated {others}; "
            f"{len(released)} rounds of {min(entry['accepted'] for entry in released)} reports in "
            f"{sum(entry['seconds'] for entry in released):.0f} s; {memory:.0f} MB a node"
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    benchmarks = {"accuracy": accuracy, "round-trip": round_trip}
    parser.add_argument("what", choices=benchmarks)
    parser.add_argument("--data", default="ml-100k")
    parser.add_argument("--nodes", type=int, default=10)
    parser.add_argument("--rounds", type=int, default=8)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        benchmarks[arguments.what](Path(scratch), arguments)


if __name__ == "__main__":
    main()
