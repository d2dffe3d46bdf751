"""A real deployment on loopback, with every party in a process of its own.

    python benchmarks/deployment.py accuracy [--data ml-100k] [--nodes 10]
    python benchmarks/deployment.py round-trip [--rounds 8]
    python benchmarks/deployment.py fleet [--devices 10000] [--kills 4]
    python benchmarks/deployment.py latency [--devices 300]
    python benchmarks/deployment.py slow-link [--kbits 256]
    python benchmarks/deployment.py memory

accuracy: NDCG@10 of the lists that the nodes make, against the simulator's on the same split.
round-trip: a whole private round with one device, against one message of the same size to a stock SuperNode
whose app imports torch and does nothing else. It also gives each node's peak memory.
fleet: devices each join, sync once and leave for good, while the server and the helper are killed in turn.
latency: a round with a relay that adds 40 ms each way between server and helper, against one that adds none.
slow-link: one sync with a model and a report of 6 MB each, over a slow link that is cut once in each.
memory: the peak resident memory of an app that joins, adds likes, syncs through a whole run and recommends.
"""

import argparse
import contextlib
import math
import multiprocessing
import os
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import polars as pl
import psutil
from accuracy import ndcg, split
from cluster import Relay, found_federation, free_address
from common import data_folder
from superlink import OFFLINE

import veilrec
from veilrec.client.clients import Clients
from veilrec.client.connection import Connection, https_client
from veilrec.crypto.randomness import Randomness
from veilrec.data.dataset import binary_matrix
from veilrec.data.load import load
from veilrec.data.options import DataOptions
from veilrec.errors import UnreachableError
from veilrec.models.factors import FactorModel
from veilrec.models.spectral.counts import ItemCounts, ItemPairs
from veilrec.privacy.accounting import Release
from veilrec.privacy.journal import Journal
from veilrec.privacy.query import decode_query
from veilrec.privacy.rounds import Round, read_round
from veilrec.privacy.users import Users
from veilrec.protocol import joining
from veilrec.protocol.calls import FILES, JOIN, Contact
from veilrec.protocol.folder import PartyFolder
from veilrec.protocol.options import JobOptions, host_and_port
from veilrec.protocol.reports import report_bytes
from veilrec.server.jobs import Server
from veilrec.storage import pack_arrays, read_arrays, write_arrays

VEILREC = [sys.executable, "-m", "veilrec", "deploy"]
HEAD = 400

APP = """
import contextlib, sys, time, veilrec
folder, invitation, *liked = sys.argv[1:]
device = None
for _ in range(3000):
    with contextlib.suppress(veilrec.errors.UnreachableError):
        if not device:
            device = veilrec.Device.join(folder, invitation)
            device.add(liked)
        if device.sync_in_background().result().new_model:
            break
    time.sleep(1)
device.recommend(explain=True)
peak = next(line for line in open("/proc/self/status") if line.startswith("VmHWM"))
print(f"Peak: {int(peak.split()[1]) * 1024 / 1e6:.0f} MB")
"""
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
    settings = {"min_cohort": 1, "trainer": "spectral", "head": HEAD, "rounds": arguments.rounds}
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


def one_round(folder, round_, query, aggregator=(), model=b""):
    """The server's process. It stores the round's sum, and goes on answering."""
    os.dup2(os.open(folder / "log", os.O_WRONLY | os.O_APPEND | os.O_CREAT), 2)
    home = PartyFolder(folder / "server")
    server = Server(
        home, JobOptions(target=round_.cohort, quorum=1, round_timeout=3000, aggregator=aggregator)
    )
    with home.running(), server.listening():
        if model:
            server.port.serve_model(model)
        total, turnout = server.run(lambda own: own.collect(round_, query, np.arange(0)), Journal())
        write_arrays(folder / round_.key, {"total": total, "accepted": turnout.accepted})
        time.sleep(3000)


def helper(folder):
    os.dup2(os.open(folder / "log", os.O_WRONLY | os.O_APPEND | os.O_CREAT), 2)
    veilrec.deploy.helper(folder / "helper")


class Federation(contextlib.ExitStack):
    """A server and a helper that add no noise, so that a sum shows one report too many or too few."""

    def __init__(self, folder, items, **settings):
        super().__init__()
        self.folder, self._parties = folder / "fed", {}
        (folder / "items.csv").write_text("item\n" + "".join(f"{number}\n" for number in range(items)))
        addresses = {"server": free_address(), "aggregator": [free_address()]}
        terms = {"epsilon": math.inf, "delta": 1e-7, "min_cohort": 1, "trainer": "spectral"} | settings
        veilrec.deploy.init(self.folder, folder / "items.csv", **addresses, **terms)
        veilrec.deploy.invite(self.folder, folder / "invitation.json")
        self.terms = PartyFolder(self.folder / "server").federation
        self._token = joining.Invitation.read(folder / "invitation.json").token
        # Forking from one process that has done the imports makes a restart cheap.
        self._processes = multiprocessing.get_context("forkserver")
        self._processes.set_forkserver_preload(["__main__"])
        self.callback(lambda: [self._kill(party) for party in list(self._parties)])
        self.restart(helper)

    def round(self, query, cohort, task="a"):
        release = Release(name=query.name, noise_multiplier=0)
        terms = {"protocol": self.terms.protocol, "task": task, "index": 0}
        return Round(release=release, shape=query.shape, cohort=cohort, **terms)

    def restart(self, party, *arguments):
        self._kill(party)
        self._parties[party] = self._processes.Process(target=party, args=(self.folder, *arguments))
        self._parties[party].start()

    def _kill(self, party):
        if process := self._parties.pop(party, None):
            process.kill()
            process.join()

    def released(self, round_):
        for _ in range(6000):
            if (self.folder / round_.key).exists():
                return read_arrays(self.folder / round_.key)
            time.sleep(0.05)
        return sys.exit(f"the round did not close: {(self.folder / 'log').read_text()[-2000:]}")

    def visit(self, number):
        """A device with keys, a history and a TLS connection of its own, but no folder. Returns its vector.

        It tries until its report is acknowledged, and never comes back.
        """
        terms, report = self.terms, None
        keys = joining._with_token(joining._new_keys(terms), terms, self._token)
        liked = np.sort(np.random.default_rng(number).choice(len(terms.items), 5, False))
        users = Users.of(binary_matrix(liked, np.array([5]), len(terms.items)))
        own = Clients(
            np.array([keys.first]), np.ones(1, int), users, terms.protocol, Randomness.secure(), keys.signing
        )
        for _ in range(1200):
            with (
                contextlib.suppress(UnreachableError),
                https_client(terms.server.address, terms.server.certificate) as client,
            ):
                connection = Connection(client, terms.fingerprint, keys.signing, ())
                connection.call("POST", JOIN, keys.record)
                if not report and (offer := connection.sync(Contact(waits=True)).offer):
                    round_ = read_round(offer.round)
                    query = decode_query(connection.call("GET", f"{FILES}/{offer.query.digest}/0"))
                    (report,) = own.reports(round_, query, b"", [keys.first])
                if report:
                    connection.upload(round_.key, report)
                    return query.clipped(users, round_.bounds).total()
            time.sleep(0.1)
        return sys.exit(f"a device gave up: {(self.folder / 'log').read_text()[-2000:]}")


def fleet(folder, arguments):
    devices, query = arguments.devices or 10_000, ItemCounts(64, 1.0, False)
    kills = np.linspace(0, devices, 2 * arguments.kills + 2).astype(int)[1:-1].tolist()
    with Federation(folder, query.items) as federation, ThreadPoolExecutor(4) as pool:
        round_, expected, started = federation.round(query, devices), 0, time.monotonic()
        federation.restart(one_round, round_, query)
        for count, vector in enumerate(pool.map(federation.visit, range(devices))):
            expected += vector
            if count in kills:
                federation.restart(*([helper] if kills.index(count) % 2 else [one_round, round_, query]))
        released = federation.released(round_)
    wrong = np.count_nonzero(released["total"] - expected)
    known = veilrec.deploy.status(federation.folder / "helper")["nodes"]
    print(f"{devices:,} acknowledged, {released['accepted']:,} counted, {known:,} known to the helper")
    print(f"{wrong} of {len(expected)} entries differ from the exact sum")
    print(f"{arguments.kills} kills each of server and helper, in {time.monotonic() - started:.0f} s")
    sys.exit(int(wrong > 0))


def latency(folder, arguments):
    devices, query, seconds = arguments.devices or 300, ItemCounts(64, 1.0, False), {0: [], 0.04: []}
    with Federation(folder, query.items) as federation, ThreadPoolExecutor(4) as pool:
        for trial, delay in enumerate([0, *[0, 0.04, 0.04, 0] * 2]):
            with Relay(federation.terms.aggregators[0].address, delay=delay) as relay:
                round_ = federation.round(query, devices, f"{trial:x}")
                federation.restart(one_round, round_, query, (relay.address,))
                list(pool.map(federation.visit, range(devices)))
                federation.released(round_)
            seconds[delay].append(
                PartyFolder(federation.folder / "server").log.read("released")[-1]["seconds"]
            )
    # The first round loads code.
    near, far = seconds[0][1:], seconds[0.04]
    print(f"Rounds of {devices} devices, in seconds: {near} with no delay, {far} with 40 ms each way")
    print(f"Ratio of the medians: {statistics.median(far) / statistics.median(near):.2f}")


def slow_link(folder, arguments):
    factors, head = np.ones((1500, 500), np.float32), np.arange(1500)
    model = pack_arrays(FactorModel(np.ones(1500), head, factors, factors + 1, np.zeros(1500)).state())
    query = ItemPairs(head[:1220], np.ones((1220, 1)), np.ones(1), 0.5)
    with Federation(folder, 1500, head=1500, rank=500, devices=1) as federation:
        round_, address = federation.round(query, 1), federation.terms.server.address
        federation.restart(one_round, round_, query, (), model)
        first = federation.enter_context(Relay(address, cut_after=3e6))
        link = federation.enter_context(Relay(first.address, rate=125 * arguments.kbits, cut_after=9e6))
        device = veilrec.Device(federation.folder / "device-1", server=link.address)
        device.add(["1", "2"])
        for _ in range(600):
            if PartyFolder(federation.folder / "server").log.read("round"):
                break
            time.sleep(0.2)
        time.sleep(2)
        started = time.monotonic()
        print(device.sync(), f"Counted: {federation.released(round_)['accepted']}.")
    sizes, cuts = (len(model), report_bytes(round_)), sum(bool(own.cut_at) for own in (first, link))
    print(f"Model and report: {np.divide(sizes, 1e6).round(2)} MB, in {time.monotonic() - started:.0f} s")
    print(f"{cuts} cuts; {link.forwarded / sum(sizes):.3f} times their bytes travelled")


def memory(folder, arguments):
    """With so little noise, a few users get the rounds and the sizes of a large federation."""
    for name, users, rows, settings in (
        ("pairs", 10, 3000, {"head": 1200, "epsilon": 5000}),
        ("groups", 200, 4000, {"rank": 64, "epsilon": 200}),
    ):
        data = load(f"synthetic:users={users},items=4000,rows={rows}")
        home = folder / name
        found_federation(home, data, 1, labelled=True, rounds=1, **settings)
        veilrec.deploy.invite(home, home / "invitation.json")
        commands = [
            [*VEILREC, "server", home / "server", "--out", home / "run", "--target", users + 1, "--stay"],
            [*VEILREC, "helper", home / "helper"],
            [*VEILREC, "client", home / "device-1"],
        ]
        with running(commands, home / "log"):
            app = [
                sys.executable,
                "-c",
                APP,
                home / "app",
                home / "invitation.json",
                *data.catalogue.ids[::8],
            ]
            ended = subprocess.run(app, capture_output=True, text=True, check=False)
        if ended.returncode:
            sys.exit(ended.stderr[-2000:] + (home / "log").read_text()[-2000:])
        log = PartyFolder(home / "app").log
        if log.read("zeros", "declined"):
            sys.exit(f"the device did not report in full: {log.read('zeros', 'declined')}")
        largest = max(
            own["bytes_up"] / own["accepted"] for own in PartyFolder(home / "server").log.read("released")
        )
        print(", ".join(dict.fromkeys(own["name"] for own in log.read("answered"))))
        print(
            f"Reports of up to {largest / 1e6:.1f} MB, {len(log.read('overran'))} late. {ended.stdout}",
            end="",
            flush=True,
        )


def accuracy(folder, arguments):
    data = load(data_folder() / arguments.data)
    (train, test), table = split(data, "split", 0), {"item": data.catalogue.ids} | data.catalogue.attributes
    train.write_csv(history := folder / "train.csv")
    pl.DataFrame(table).write_csv(items := folder / "items.csv")
    held = load(history, DataOptions(items=str(items)))
    released, memory = deploy(folder / "fed", held, arguments.nodes, labelled=True)
    lists = pl.concat(map(veilrec.deploy.recommend, folder.glob("fed/device-*")))
    options = {"items": items, "test": "none", "sums": "direct", "workers": 1, "quiet": True}
    simulated = [ndcg(veilrec.recommend(veilrec.train(history, **options), history), test) for _ in range(5)]
    print(
        f"NDCG@10 deployed {ndcg(lists, test):.4f}, simulated {np.sort(simulated).round(4)}; "
        f"{len(released)} rounds of up to {max(entry['accepted'] for entry in released)} reports in "
        f"{sum(entry['seconds'] for entry in released):.0f} s; {memory:.0f} MB a node"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    benchmarks = {"accuracy": accuracy, "round-trip": round_trip, "fleet": fleet, "latency": latency}
    benchmarks |= {"slow-link": slow_link, "memory": memory}
    parser.add_argument("what", choices=benchmarks)
    parser.add_argument("--data", default="ml-100k")
    parser.add_argument("--nodes", type=int, default=10)
    parser.add_argument("--rounds", type=int, default=8)
    parser.add_argument("--devices", type=int)
    parser.add_argument("--kills", type=int, default=4)
    parser.add_argument("--kbits", type=int, default=256)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        benchmarks[arguments.what](Path(scratch), arguments)


if __name__ == "__main__":
    main()
