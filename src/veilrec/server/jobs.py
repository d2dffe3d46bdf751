"""A running server, and its training job, which leaves the same kind of run folder as a simulation."""

import contextlib
import itertools
import math
import shutil
import sqlite3
import time
from collections.abc import Callable, Collection, Iterator, Sized
from pathlib import Path
from typing import Any, NoReturn, TypeVar

import numpy as np
from scipy.optimize import brentq

from veilrec.aggregators.leader import Leader, leader_for
from veilrec.aggregators.members import Holder, Members
from veilrec.aggregators.monitoring import monitored
from veilrec.aggregators.rpc import Remote
from veilrec.crypto.randomness import Randomness
from veilrec.errors import (
    BudgetError,
    RefusedError,
    SettingsError,
    StorageError,
    UnreachableError,
    VeilrecError,
)
from veilrec.models.registry import trainer_for
from veilrec.privacy.accounting import Budget, Release, epsilon_of
from veilrec.privacy.guarantee import guarantee, spending
from veilrec.privacy.journal import Journal
from veilrec.privacy.ledger import Ledger, json_number
from veilrec.privacy.private_sum import Collector
from veilrec.privacy.rounds import ProtocolTerms
from veilrec.protocol.folder import PartyFolder
from veilrec.protocol.keys import Document
from veilrec.protocol.options import JobOptions, listen
from veilrec.server.changes import change_catalogue
from veilrec.server.port import Port
from veilrec.server.rounds import NOBODY, DurableCollector, round_seconds
from veilrec.server.sizing import run_rounds
from veilrec.server.uploads import remove_database, senders
from veilrec.storage import pack_arrays, write_atomically
from veilrec.training.continuing import Earlier, able_clients, is_worth_a_job
from veilrec.training.draft import Identity, draft
from veilrec.training.folder import RUN_FILES
from veilrec.training.job import Training
from veilrec.training.options import TrainingSettings
from veilrec.training.run import EVIDENCE, RESULT, SETTINGS, Run

Result = TypeVar("Result")

_JOBS, _SERVED = "jobs.json", "served"
_RETRY_SECONDS, _LONGEST_DAYS = 60, 3650
_LEAST_EPSILON = 0.02
# A federation that has grown so many times over does not wait for its next job.
_GROWTH = 10


def job_budget(folder: PartyFolder, epsilon: float | None) -> Budget:
    most = folder.federation.run_epsilon
    if epsilon is not None and not 0 < epsilon <= most:
        raise SettingsError(
            f"--epsilon must be above 0 and at most {most:g}, the federation's limit for a run"
        )
    return Budget(epsilon or most, folder.federation.delta)


def require_room(folder: PartyFolder, budget: Budget, rounds: int, able: int, enrolled: int) -> None:
    """`able` of the `enrolled` clients can pay for the job."""
    ledger, protocol = folder.ledger, folder.federation.protocol
    if enrolled < protocol.min_cohort:
        raise RefusedError(
            f"a round needs {protocol.min_cohort} clients, and {enrolled} are enrolled; enrol more, or plan "
            "for devices that will join with --target"
        )
    most = None if protocol.period_days else folder.federation.max_rounds
    if able == enrolled and most and len(ledger.releases) + rounds > most:
        raise BudgetError(
            f"this job can take {rounds} rounds, and {most - len(ledger.releases)} of the federation's "
            "--max-rounds are left"
        )
    if able >= protocol.min_cohort and is_worth_a_job(able, enrolled, served(folder)):
        return
    mechanism = protocol.mechanism

    def excess(epsilon: float) -> float:
        noise = Budget(epsilon, budget.delta).noise_multiplier(1, mechanism)
        whole = Release(name="", noise_multiplier=noise, mechanism=mechanism)
        return epsilon_of([*ledger.releases, whole], budget.noise_delta) - ledger.budget.epsilon

    spent = (
        f"only {able:,} of {enrolled:,} clients can pay: up to {ledger.spent:.3g} of the federation's "
        f"--total-epsilon of {ledger.budget.epsilon:g} is spent"
    )
    if excess(_LEAST_EPSILON) > 0 or excess(budget.epsilon) <= 0:
        raise BudgetError(f"{spent}, which leaves room for no other job")
    fits = math.floor(100 * brentq(excess, _LEAST_EPSILON, budget.epsilon)) / 100
    raise BudgetError(f"{spent}, which leaves room for --epsilon {fits:g}, and not {budget.epsilon:g}")


def remote_leader(folder: PartyFolder, options: JobOptions, members: Members | None = None) -> Leader[Any]:
    cards = folder.federation.aggregators
    addresses = options.aggregator or [card.address for card in cards]
    if len(addresses) != len(cards):
        raise SettingsError(f"this federation needs {len(cards)} --aggregator addresses, in its own order")
    peers = [
        Remote(folder, card, at, options.patience, members) for card, at in zip(cards, addresses, strict=True)
    ]
    return leader_for(folder.federation.protocol, Randomness.secure(), folder.keys.verify, peers)


class _Jobs(Document):
    served: str | None = None
    """The task of the run whose model devices get."""
    task: str | None = None
    job: str | None = None
    """The last job that was begun and not finished, in words."""
    protocol: ProtocolTerms | None = None
    """That job's, with the version of the terms and the period that it began in."""


def _jobs(folder: PartyFolder) -> _Jobs:
    return _Jobs.read(folder.path / _JOBS) if (folder.path / _JOBS).exists() else _Jobs()


def _note(folder: PartyFolder, **changes: Any) -> None:
    _jobs(folder).model_copy(update=changes).write(folder.path / _JOBS)


def unfinished(folder: PartyFolder) -> str | None:
    """The job that has opened a round and not ended, if there is one."""
    jobs = _jobs(folder)
    can_go_on = jobs.protocol and folder.federation.protocol.agrees(jobs.protocol)
    return jobs.job if can_go_on and f"{jobs.task}-0" in folder.ledger.charges else None


def served(folder: PartyFolder) -> Run | None:
    """The server's own copy of the run whose model it serves."""
    task = _jobs(folder).served
    return Run.open(folder.path / _SERVED / task) if task else None


class Server:
    def __init__(self, folder: PartyFolder, options: JobOptions) -> None:
        self.folder, self._options, self.members = folder, options, Members(folder)
        self.protocol = folder.federation.protocol_at(time.time())
        self.port = Port(folder, self.members, options.join_rate)

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        folder, options = self.folder, self._options
        address = options.listen or folder.card.address
        if run := served(folder):
            self.port.serve_model(pack_arrays(run.model.state()))
        with (
            listen(address) as listener,
            self.port.serving(listener),
            monitored(folder, options.metrics, self.port.figures),
        ):
            folder.log("listening", address=address, federation=folder.fingerprint)
            try:
                yield
            except VeilrecError as error:
                folder.log("stopped", reason=str(error))
                raise
            except sqlite3.Error as error:
                raise StorageError(f"a database in {folder.path} has failed: {error}") from error

    def require_room(self, budget: Budget, task: str, rounds: int) -> None:
        """A job that would strand another, or could not finish, is refused before it spends anything."""
        self._require_turn(task)
        jobs, self.protocol = _jobs(self.folder), self.folder.federation.protocol_at(time.time())
        if jobs.task == task and jobs.protocol and unfinished(self.folder):
            self.protocol = jobs.protocol
        if f"{task}-0" not in self.folder.ledger.charges:
            able, enrolled = len(self._able(budget)), len(self.members)
            if target := self._options.target:
                # Those who are still to join bring a whole budget.
                able, enrolled = min(target, able + max(0, target - enrolled)), target
            require_room(self.folder, budget, rounds, able, enrolled)

    def _require_turn(self, task: str) -> None:
        if (
            (other := unfinished(self.folder))
            and _jobs(self.folder).task != task
            and not self._options.abandon
        ):
            raise RefusedError(
                f"{other} is unfinished, and devices may have paid for it; resume it, or pass --abandon"
            )

    def _able(self, budget: Budget) -> np.ndarray:
        protocol = self.protocol
        return able_clients(self.folder.ledger, self.members, budget, protocol.mechanism, protocol.period)

    def begin(self, task: str, job: str) -> None:
        """Devices have paid for another job's open round, and a report with its own noise is a release."""
        ledger = self.folder.ledger
        for path in self.folder.path.glob("rounds/*.sqlite"):
            if not path.name.startswith(f"{task}-"):
                ledger.charge(path.stem, ledger.charges[path.stem].by(self.members.payers(senders(path))))
                remove_database(path)
        _note(self.folder, task=task, job=job, protocol=self.protocol)

    def end(self, task: str) -> None:
        if _jobs(self.folder).task == task:
            _note(self.folder, task=None, job=None)

    def run(
        self,
        work: Callable[[Collector], Result],
        journal: Journal,
        budget: Budget | None = None,
        job_ledger: Ledger | None = None,
    ) -> Result:
        """A job plans for the clients who can pay its `budget`, and keeps that plan in its `journal`."""
        if (stored := journal.get("roster")) is None:
            nodes, able = self.members.nodes(), set(self._able(budget).tolist() if budget else self.members)
            journal.put("roster", stored := self._roster([node for node in nodes if node.first in able]))
        elif "nodes" in stored:
            names = set(stored["nodes"])
            stored = self._roster(
                [Holder(n.first, n.users, b"") for n in self.folder.enrolment().nodes if n.name in names]
            )
        leader = remote_leader(self.folder, self._options, self.members)
        for peer in leader.peers if self.folder.federation.version else ():
            peer.update(self.folder.terms(0))
        roster = stored["clients"], stored["sizes"]
        return work(
            DurableCollector(self.port, self.folder, self.members, leader, self._options, roster, job_ledger)
        )

    def serve(self, run: Run) -> None:
        """From now on, devices get this run's model."""
        packed, task = pack_arrays(run.model.state()), run.result["federation"]["task"]
        self.folder.federation.check_size("the model", len(packed))
        copies = self.folder.path / _SERVED
        if _jobs(self.folder).served != task:
            # An unfinished job builds on the run that is served.
            self._require_turn(task)
            (copies / task).mkdir(mode=0o700, parents=True, exist_ok=True)
            for name in (EVIDENCE, *RUN_FILES):
                if run.path and (run.path / name).exists():
                    write_atomically(copies / task / name, (run.path / name).read_bytes(), secret=True)
            _note(self.folder, served=task)
        for path in copies.iterdir():
            if path.name != task:
                shutil.rmtree(path)
        self.end(task)
        self.port.serve_model(packed)

    def await_delivery(self) -> None:
        nodes = len(self.members.nodes())
        reached = self.port.await_delivery(self._options.wait, round_seconds(self._options, nodes))
        self.folder.log("delivered", asked=nodes, nodes=reached)

    def _roster(self, nodes: Collection[Holder]) -> dict[str, np.ndarray]:
        hosted = sorted(pair for node in nodes for pair in self.members.clients_of(node).items())
        clients, sizes = np.array(hosted or [(NOBODY, 1)], np.int64).T
        if target := self._options.target:
            clients, sizes = np.full(target, NOBODY), np.resize(np.sort(sizes)[::-1], target)
        return {"clients": clients, "sizes": sizes}


def own_run(folder: PartyFolder, path: Path) -> Run:
    run = Run.open(path)
    if run.result.get("federation", {}).get("fingerprint") != folder.fingerprint:
        raise StorageError(f"{path} holds a run that this federation did not make; choose another folder")
    return run


def train(
    folder: PartyFolder, out: Path, options: JobOptions, epsilon: float | None = None, *, stay: bool = False
) -> Run:
    """Start or resume the run in `out`, and serve its model. A finished run is only served."""
    server = Server(folder, options)
    with folder.running(), server.listening():
        server.serve(run := _finished(server, out, epsilon))
        if stay:
            # A signal that reaches another thread is handled only once this one wakes.
            while True:
                time.sleep(1)
        server.await_delivery()
    return run


def train_regularly(
    folder: PartyFolder,
    out: Path,
    options: JobOptions,
    days: float,
    epsilon: float | None = None,
    items: Path | None = None,
) -> NoReturn:
    """Serve for ever. A job starts `days` after the last one ended, in the next numbered folder of `out`.

    Before each job, the table `items` becomes the catalogue.
    """
    if not 0 < days <= _LONGEST_DAYS:
        raise SettingsError(f"--every takes a number of days above 0 and at most {_LONGEST_DAYS:,}")
    if (out / SETTINGS).exists():
        raise SettingsError(f"{out} is a run; with --every, --out is a folder that gets one run for each job")
    server, seconds, complaints = Server(folder, options), days * 86_400, dict[str, str]()

    def complain(event: str, reason: str) -> None:
        if complaints.get(event) != reason:
            complaints[event] = reason
            folder.log(event, reason=reason)

    with folder.running(), server.listening():
        enrolled = len(server.members)
        while True:
            last = max((int(path.parent.name) for path in out.glob(f"{'[0-9]' * 6}/{RESULT}")), default=0)
            if last:
                server.serve(own_run(folder, out / f"{last:06}"))
                due = (out / f"{last:06}" / RESULT).stat().st_mtime + seconds
                _await_job(server.members, due, math.inf if options.target else _GROWTH * max(1, enrolled))
            try:
                if items and not unfinished(folder):
                    change_catalogue(folder, items)
                complaints.pop("failed", None)
            except (VeilrecError, OSError) as error:
                complain("failed", f"the catalogue stays as it is: {error}")
            try:
                planned = len(server.members)
                _finished(server, _next_run(folder, out, last), epsilon)
                enrolled = planned
                complaints.clear()
            except (RefusedError, UnreachableError) as error:
                # Devices that join later may make the job possible.
                complain("waiting", str(error))
                time.sleep(min(seconds, _RETRY_SECONDS))


def _await_job(members: Sized, due: float, enough: float) -> None:
    """Until the time `due`, or until `enough` are enrolled."""
    while (left := due - time.time()) > 0 and len(members) < enough:
        time.sleep(min(left, _RETRY_SECONDS))


def _next_run(folder: PartyFolder, out: Path, last: int) -> Path:
    """One that was begun under earlier terms cannot go on, and is passed over."""
    paths = (out / f"{number:06}" for number in itertools.count(last + 1))
    return next(
        path
        for path in paths
        if not (path / SETTINGS).exists() or Identity.read(path).data == folder.federation.head
    )


def _finished(server: Server, out: Path, epsilon: float | None) -> Run:
    return (
        own_run(server.folder, out)
        if (out / RESULT).exists()
        else _train(server.folder, server, out, epsilon)
    )


def _train(folder: PartyFolder, server: Server, out: Path, epsilon: float | None) -> Run:
    started, federation, budget = time.perf_counter(), folder.federation, job_budget(folder, epsilon)
    stored = federation.training | {"epsilon": json_number(budget.epsilon), "delta": budget.delta}
    identity = Identity.of(out, stored, federation.head, Randomness.secure())
    settings = TrainingSettings.pinned_by(federation, epsilon=budget.epsilon, delta=budget.delta)
    trainer_for(settings).require_installed(settings)
    server.require_room(budget, identity.task, run_rounds(settings))
    with draft(out, identity, budget) as begun:
        server.begin(begun.task, f"the run in {out.absolute()}")
        folder.log("job", task=begun.task, kind="training", paid_rounds=len(begun.ledger.charges))
        catalogue, protocol = federation.catalogue, server.protocol
        training = Training(
            catalogue,
            settings,
            protocol,
            begun.ledger,
            begun.task,
            begun.journal,
            total_budget=federation.budget,
            earlier=Earlier(last, last.evidence(), folder.ledger) if (last := served(folder)) else None,
        )
        outcome = server.run(
            training.run, begun.journal or Journal(), budget, begun.ledger if settings.visits else None
        )
        run = begun.finish(
            outcome,
            catalogue,
            protocol,
            started,
            settings=stored,
            privacy=guarantee(begun.ledger, protocol, seeded=False),
            federation={"fingerprint": folder.fingerprint, "task": begun.task, **spending(folder.ledger)},
        )
    folder.log("finished", task=begun.task, epsilon=json_number(folder.ledger.spent))
    return run
