"""A deployment's training job. It leaves the same kind of run folder as a simulation."""

import time
from importlib.metadata import version
from pathlib import Path

from veilrec.crypto.randomness import Randomness
from veilrec.errors import StorageError
from veilrec.federation.home import Home
from veilrec.federation.options import JobOptions
from veilrec.options import parse
from veilrec.privacy.guarantee import guarantee, spending
from veilrec.privacy.journal import Journal
from veilrec.privacy.ledger import json_number
from veilrec.runs.draft import Identity, draft
from veilrec.runs.run import RESULT, Run
from veilrec.server.operations.server import Server, job_budget, require_room
from veilrec.server.operations.sizing import run_rounds
from veilrec.server.settings import TrainingSettings
from veilrec.server.training import Training


def own_run(home: Home, folder: Path) -> Run:
    run = Run.open(folder)
    if run.result.get("federation", {}).get("fingerprint") != home.fingerprint:
        raise StorageError(f"{folder} holds a run that this federation did not make; choose another folder")
    return run


def train(
    home: Home, out: Path, options: JobOptions, epsilon: float | None = None, *, stay: bool = False
) -> Run:
    """Start or resume the run in `out`, and deliver its model. A finished run is only delivered."""
    server = Server(home, options)
    with home.running(), server.listening():
        run = own_run(home, out) if (out / RESULT).exists() else _train(home, server, out, epsilon)
        server.deliver(run.model, stay=stay)
    return run


def _train(home: Home, server: Server, out: Path, epsilon: float | None) -> Run:
    started, federation, budget = time.perf_counter(), home.federation, job_budget(home, epsilon)
    stored = federation.training | {"epsilon": json_number(budget.epsilon), "delta": budget.delta}
    identity = Identity.of(out, stored, home.fingerprint, Randomness.secure())
    settings = parse(TrainingSettings, stored)
    require_room(home, budget, identity.task, run_rounds(settings))
    with draft(out, identity, budget) as begun:
        home.log("job", task=begun.task, kind="training", paid_rounds=len(begun.ledger.charges))
        catalogue, protocol = federation.catalogue, federation.protocol
        training = Training(catalogue, settings, protocol, begun.ledger, begun.task, begun.journal)
        outcome = server.run(training.run, begun.journal or Journal())
        result = {
            "veilrec": version("veilrec"),
            "settings": stored,
            "federation": {"fingerprint": home.fingerprint, "task": begun.task, **spending(home.ledger)},
            "choices": outcome.trained.choices,
            "notes": list(outcome.trained.notes),
            "metrics": {},
            "privacy": guarantee(begun.ledger, protocol, seeded=False),
            "defence": outcome.defence(catalogue, protocol),
            "cost": outcome.cost() | {"seconds": round(time.perf_counter() - started, 2)},
        }
        run = begun.finish(Run(outcome.trained.model, catalogue, begun.ledger, result))
    home.log("finished", task=begun.task, epsilon=json_number(home.ledger.spent))
    return run
