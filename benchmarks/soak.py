"""Faults in a real deployment: the run must finish, with each round paid for once and answered once.

    python benchmarks/soak.py [--only TEXT ...]

Each fault gets a new federation of three devices, whose total budget pays for exactly one run. Every party is
a process of its own that runs the real command. The victim sends itself SIGKILL at an exact point, and is
started again. `--only` keeps the faults whose names contain one of the texts.
"""

import argparse
import contextlib
import dataclasses
import functools
import hashlib
import importlib
import multiprocessing
import os
import pkgutil
import signal
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import numpy as np
import psutil
from cluster import Relay, found_federation

from veilrec.cli import app
from veilrec.client.store import Store
from veilrec.data.load import load
from veilrec.privacy.accounting import Budget
from veilrec.privacy.ledger import Ledger
from veilrec.privacy.query import decode_query
from veilrec.privacy.rounds import read_round
from veilrec.privacy.users import Users
from veilrec.protocol.folder import Events, PartyFolder
from veilrec.simulations.options import Settings
from veilrec.simulations.simulation import Simulation
from veilrec.storage import read_arrays, write_arrays
from veilrec.training.job import Training
from veilrec.training.run import Run

DEVICES = ["device-1", "device-2", "device-3"]
# So little noise that a sum with a report too many or too few cannot pass for the right one.
EPSILON = 5000
SETTINGS = {"epsilon": EPSILON, "min_cohort": 3, "rounds": 2, "rank": 2}
DATA = "synthetic:users=3,items=16,rows=21"
DEADLINE_SECONDS = 180

WRITE, EVENT = "pathlib:Path.replace", "veilrec.protocol.folder:Events.__call__"
SERVICES = "veilrec.aggregators."
# Where a victim dies: before or after the nth call of a method whose arguments contain a text.
POINTS = {
    "server": {
        "with the run's ledger charged": ("after", WRITE, "run/ledger.json", 3),
        "with its own ledger charged": ("after", WRITE, "server/ledger.json", 2),
        "with the query stored": ("after", EVENT, "'round'", 2),
        "with the round offered": ("after", "veilrec.server.port:Port.publish", "'round'", 2),
        "with a report stored and not acknowledged": ("after", "veilrec.server.uploads:OpenRound.put", "", 5),
        "with a sum saved": ("after", "veilrec.server.uploads:OpenRound.verify_batch", "", 2),
        "with reports summed": ("after", "veilrec.aggregators.tallies:Tally.add_batch", "", 2),
        "with the cohort not yet stored": ("before", WRITE, "server/rounds/", 4),
        "with the cohort stored": ("after", EVENT, "'closed'", 2),
        "with the sum released and not stored": ("after", EVENT, "'released'", 2),
        "with the sum stored": ("after", WRITE, "run/unfinished/", 4),
        "before the result is written": ("before", WRITE, "run/result.json", 1),
        "before the model is sent": ("after", EVENT, "'finished'", 1),
    },
    "helper": {
        "on hearing of a round": ("before", SERVICES + "base:Aggregator.check", "index=1", 1),
        "with a report examined": ("after", SERVICES + "helper:ShareVerifier._answer", "", 5),
        "with a report vouched for": ("after", SERVICES + "helper:HelperKeys.voucher", "", 8),
        "before its ledger is charged": ("before", WRITE, "helper/ledger.json", 2),
        "with its ledger charged": ("after", WRITE, "helper/ledger.json", 2),
        "with its answer stored": ("after", WRITE, "helper/rounds/", 2),
        "as it answers": ("after", EVENT, "'released'", 2),
    },
    "key-holder": {
        "before the round's key is stored": ("before", WRITE, "round-keys", 2),
        "with the round's key stored": ("after", WRITE, "round-keys", 2),
        "with reports encrypted": ("after", SERVICES + "key_holder:EnvelopeVerifier.seed", "", 8),
        "with its ledger charged": ("after", WRITE, "key-holder/ledger.json", 2),
        "with the sum decrypted": ("before", WRITE, "-1.safetensors", 1),
        "with its answer stored": ("after", WRITE, "-1.safetensors", 1),
        "as it answers": ("after", EVENT, "'released'", 2),
    },
    "device-1": {
        "with a request received": ("before", "veilrec.client.node:Participant.reply_to", "", 2),
        "before its ledger is charged": ("before", WRITE, "device-1/ledger.json", 2),
        "with its ledger charged": ("after", WRITE, "device-1/ledger.json", 2),
        "with its report stored": ("after", WRITE, "outbox/", 2),
        "with its report sent": ("after", "veilrec.client.connection:Connection.upload", "", 2),
        "before the model is stored": ("before", WRITE, "model.safetensors", 1),
    },
}


@dataclasses.dataclass(frozen=True)
class Fault:
    name: str
    settings: dict
    victim: str = ""
    point: tuple = ()
    for_good: bool = False
    late: bool = False
    cut: tuple = ()
    """The party whose connection is cut, and the bytes after which that happens."""


def faults():
    for aggregation, aggregator in (("shares", "helper"), ("ckks", "key-holder")):
        settings = {"aggregation": aggregation}
        for victim in ("server", aggregator, "device-1"):
            for name, point in POINTS[victim].items():
                yield Fault(f"{aggregation}: {victim} killed {name}", settings, victim, point)
        point = POINTS["device-1"]["with its report stored"]
        gone = settings | {"min_cohort": 2}
        yield Fault(f"{aggregation}: a third of the devices gone", gone, "device-1", point, for_good=True)
        yield Fault(f"{aggregation}: a device is late", settings, late=True)
        for party, after in (("device-1", 40_000), ("device-1", 100_000), ("server", 20_000)):
            yield Fault(f"{aggregation}: {party} cut off after {after} bytes", settings, cut=(party, after))
    local = {"aggregation": "plain", "noise_at": "device"}
    for victim, name in (("server", "with reports summed"), ("device-1", "with its report stored")):
        yield Fault(f"local noise: {victim} killed {name}", local, victim, POINTS[victim][name])


def wrap(target, before=None, after=None):
    owner_name, _, method = target.rpartition(".")
    owner = pkgutil.resolve_name(owner_name)
    original = getattr(owner, method)

    @functools.wraps(original)
    def wrapped(*arguments, **keywords):
        if before:
            before(arguments)
        result = original(*arguments, **keywords)
        if after:
            after(arguments, result)
        return result

    setattr(owner, method, wrapped)


def play(folder, arguments, point):
    """One party's process. It records what leaves it, apart from the product's own logs."""
    os.chdir(folder)
    log = os.open("output.log", os.O_WRONLY | os.O_APPEND | os.O_CREAT)
    os.dup2(log, 1), os.dup2(log, 2)
    sent = Events(Path("sent.jsonl"))

    def record_reports(call):
        _, key, report, _ = call
        digest = hashlib.sha256(report.body + report.envelopes).hexdigest()
        sent("released", round=f"{key} {report.client}", digest=digest)

    def record_sum(call, result):
        fields = {"round": call[1].model_dump_json(), "query": np.frombuffer(call[2].encode(), np.uint8)}
        write_arrays(Path(f"sum-{call[1].index}"), fields | {"total": result[0], "users": result[1].users})

    wrap("veilrec.client.connection:Connection.upload", before=record_reports)
    wrap("veilrec.server.rounds:DurableCollector.collect", after=record_sum)
    if point:
        when, target, text, nth = point
        calls = []

        def strike(call, *_):
            calls.extend([None] * (not text or text in repr(call)))
            if len(calls) == nth:
                os.kill(os.getpid(), signal.SIGKILL)

        wrap(target, **{when: strike})
    app(["deploy", *arguments])


def run_through(fault, folder, processes, stack):
    """Runs the federation until its server ends. Returns whether the fault really happened."""
    federation, relay = PartyFolder(folder / "server").federation, None
    commands = {name: ["client", name] for name in DEVICES}
    commands |= {role: [role, role] for role in ("helper", "key-holder") if (folder / role).exists()}
    commands["server"] = ["server", "server", "--out", "run", "--wait", "4" if fault.for_good else "60"]
    commands["server"] += ["--round-timeout", "2" if fault.for_good or fault.late else "60"]
    if fault.cut:
        party, limit = fault.cut
        target = federation.aggregators[0] if party == "server" else federation.server
        relay = stack.enter_context(Relay(target.address, cut_after=limit))
        commands[party] += ["--aggregator" if party == "server" else "--server", relay.address]
    running, struck, log = {}, False, Events(folder / "server/events.jsonl")

    def start(name, point=()):
        running[name] = processes.Process(target=play, args=(folder, commands[name], point))
        running[name].start()

    try:
        for name in commands:
            if not (fault.late and name == "device-1"):
                start(name, fault.point if name == fault.victim else ())
        deadline = time.monotonic() + DEADLINE_SECONDS
        while time.monotonic() < deadline and running["server"].exitcode in (None, -signal.SIGKILL):
            time.sleep(0.05)
            if not struck and fault.victim and running[fault.victim].exitcode == -signal.SIGKILL:
                struck = True
                if not fault.for_good:
                    start(fault.victim)
            if not struck and fault.late and log.read("waiting"):
                struck = True
                start("device-1")
    finally:
        for process in running.values():
            process.kill()
            process.join()
    return struck or bool(relay and relay.cut_at)


def releases(ledger):
    return {key: charge.release for key, charge in ledger.charges.items()}


def problems(fault, folder):
    """What went wrong, if anything."""
    if not (folder / "run/result.json").exists():
        yield f"the run did not finish: {(folder / 'output.log').read_text()[-600:]}"
        return
    run, present = Run.open(folder / "run"), DEVICES[fault.for_good :]
    paid = releases(run.ledger)
    if len(paid) != run.result["cost"]["rounds"] or not 0.999 * EPSILON < run.ledger.spent <= EPSILON:
        yield f"the run paid {run.ledger.spent} for {len(paid)} rounds"
    for path in folder.glob("*/ledger.json"):
        absent = fault.for_good and path.parent.name == "device-1"
        if releases(Ledger.open(path)) != (dict(list(paid.items())[:2]) if absent else paid):
            yield f"the ledger of {path.parent.name} is not the run's"
    for path in (folder / "sent.jsonl", *folder.glob("*/events.jsonl")):
        answers = defaultdict(set)
        for entry in Events(path).read("released"):
            answers[entry["round"]].add(entry["digest"])
        yield from (f"{path} has two answers to {key}" for key, own in answers.items() if len(own) > 1)
    stores = {name: Store(PartyFolder(folder / name)) for name in DEVICES}
    yield from (f"{name} has no model" for name in present if not stores[name].has_model)
    for index in range(len(paid)):
        released = read_arrays(folder / f"sum-{index}")
        round_, query = read_round(released["round"]), decode_query(released["query"].tobytes())
        cohort = [stores[name].users().reseeded(index) for name in (present if index else DEVICES)]
        exact = sum(query.clipped(users, round_.bounds).total() for users in cohort)
        deviation = round_.release.noise_multiplier * round_.limit * round_.protocol.noise_draws(3) ** 0.5
        if released["users"] != len(cohort) or np.abs(released["total"] - exact).max() > 6 * deviation:
            yield f"the sum of round {index} is not that of its {len(cohort)} devices"


def load_code():
    """Compiling, which five parties would each do after an install, must not count against a deadline."""
    for name in "server.jobs", "client.node":
        importlib.import_module(f"veilrec.{name}")
    data, budget = load(DATA), Budget(EPSILON, 1e-5)
    for aggregation in "shares", "ckks":
        settings = Settings(aggregation=aggregation, workers=1, **SETTINGS)
        simulation = Simulation(Users.from_dataset(data), settings, budget)
        simulation.run(Training(data.catalogue, settings, simulation.protocol, Ledger(budget), "a").run)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--only", nargs="+", default=[""])
    only = parser.parse_args().only
    chosen = [fault for fault in faults() if any(text in fault.name for text in only)]
    # Parties are forked from one process that has loaded all code, which makes a start cheap.
    os.environ["PYTHONPATH"] = os.pathsep.join(sys.path)
    processes = multiprocessing.get_context("forkserver")
    processes.set_forkserver_preload(["soak"])
    data, lost = load(DATA), 0
    for fault in chosen:
        with tempfile.TemporaryDirectory() as scratch, contextlib.ExitStack() as stack:
            folder, started = Path(scratch) / "federation", time.monotonic()
            found_federation(folder, data, len(DEVICES), reply_jitter=0.02, **SETTINGS | fault.settings)
            found = [] if run_through(fault, folder, processes, stack) else ["the fault did not happen"]
            found += problems(fault, folder)
        lost += bool(found)
        print(f"{time.monotonic() - started:5.1f} s  {fault.name}: {'; '.join(found) or 'ok'}", flush=True)
    seconds = sum(sum(own.cpu_times()[:4]) for own in (psutil.Process(), *psutil.Process().children()))
    print(f"In {seconds:.0f} CPU seconds: {len(chosen)} faults, {lost} lost")
    sys.exit(lost > 0 or not chosen)


if __name__ == "__main__":
    main()
elif __name__ == "soak":
    load_code()
