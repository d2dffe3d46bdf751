"""A running server, and its training job, which leaves the same kind of run folder as a simulation."""

import contextlib
import math
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

from scipy.optimize import brentq

from veilrec.aggregators.leader import Leader, leader_for
from veilrec.aggregators.rpc import Remote
from veilrec.crypto.randomness import Randomness
from veilrec.errors import BudgetError, RefusedError, SettingsError, StorageError, VeilrecError
from veilrec.flower import Message
from veilrec.flower.grid import exchange
from veilrec.flower.link import Link
from veilrec.flower.messages import MODEL, model_record, reason_of
from veilrec.models.base import Model
from veilrec.models.registry import trainer_for
from veilrec.privacy.accounting import Budget, Release, epsilon_of
from veilrec.privacy.guarantee import guarantee, spending
from veilrec.privacy.journal import Journal
from veilrec.privacy.ledger import json_number
from veilrec.privacy.private_sum import Collector
from veilrec.protocol.folder import PartyFolder
from veilrec.protocol.keys import Node
from veilrec.protocol.options import JobOptions, listen
from veilrec.server.app import Roster, run_server_app
from veilrec.server.rounds import DurableCollector
from veilrec.server.sizing import run_rounds
from veilrec.storage import pack_arrays
from veilrec.training.draft import Identity, draft
from veilrec.training.job import Training
from veilrec.training.options import TrainingSettings
from veilrec.training.run import RESULT, Run

Result = TypeVar("Result")

_POLL_SECONDS = 0.05
_LEAST_EPSILON = 0.02


def job_budget(folder: PartyFolder, epsilon: float | None) -> Budget:
    most = folder.federation.run_epsilon
    if epsilon is not None and not 0 < epsilon <= most:
        raise SettingsError(
            f"--epsilon must be above 0 and at most {most:g}, the federation's limit for a run"
        )
    return Budget(epsilon or most, folder.federation.delta)


def require_room(folder: PartyFolder, budget: Budget, task: str, rounds: int) -> None:
    """A job that lacks the clients, the rounds or the budget to finish is refused before it spends any."""
    ledger, mechanism = folder.ledger, folder.federation.protocol.mechanism
    if f"{task}-0" in ledger.charges:
        return
    if (clients := folder.enrolment().clients) < (least := folder.federation.protocol.min_cohort):
        raise RefusedError(f"a round needs {least} clients, and {clients} are enrolled; enrol more")
    if (most := folder.federation.max_rounds) and len(ledger.charges) + rounds > most:
        raise BudgetError(
            f"this job can take {rounds} rounds, and {most - len(ledger.charges)} of the federation's "
            "--max-rounds are left"
        )
    if math.isinf(ledger.budget.epsilon):
        return

    def excess(epsilon: float) -> float:
        noise = Budget(epsilon, budget.delta).noise_multiplier(1, mechanism)
        whole = Release(name="", noise_multiplier=noise, mechanism=mechanism)
        return epsilon_of([*ledger.releases, whole], budget.noise_delta) - ledger.budget.epsilon

    if excess(budget.epsilon) <= 0:
        return
    spent = f"{ledger.spent:.3g} of the federation's --total-epsilon of {ledger.budget.epsilon:g} is spent"
    if excess(_LEAST_EPSILON) > 0:
        raise BudgetError(f"{spent}, which leaves room for no other job")
    fits = math.floor(100 * brentq(excess, _LEAST_EPSILON, budget.epsilon)) / 100
    raise BudgetError(f"{spent}, which leaves room for --epsilon {fits:g}, and not {budget.epsilon:g}")


def remote_leader(folder: PartyFolder, options: JobOptions) -> Leader[Any]:
    cards = folder.federation.aggregators
    addresses = options.aggregator or [card.address for card in cards]
    if len(addresses) != len(cards):
        raise SettingsError(f"this federation needs {len(cards)} --aggregator addresses, in its own order")
    peers = [Remote(folder, card, at, options.patience) for card, at in zip(cards, addresses, strict=True)]
    return leader_for(folder.federation.protocol, Randomness.secure(), folder.keys.verify, peers)


class Server:
    def __init__(self, folder: PartyFolder, options: JobOptions) -> None:
        self._folder, self._options = folder, options
        self._leader = remote_leader(folder, options)
        self.link = Link(lambda: folder.enrolment().active, folder.federation.max_message_bytes)
        self._wait = options.wait

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        folder = self._folder
        address = self._options.listen or folder.card.address
        with listen(address) as listener, self.link.serving(listener, folder.tls):
            folder.log("listening", address=address, federation=folder.fingerprint)
            try:
                yield
            except VeilrecError as error:
                folder.log("stopped", reason=str(error))
                raise

    def run(self, work: Callable[[Collector], Result], journal: Journal) -> Result:
        """Run `work` in the ServerApp. A job keeps the roster that it started with, in its `journal`."""
        folder, enrolled = self._folder, self._folder.enrolment()
        if (stored := journal.get("roster")) is None:
            journal.put("roster", stored := {"nodes": [node.name for node in enrolled.active.values()]})
        names = set(stored["nodes"])
        nodes = [node for node in enrolled.nodes if node.name in names]
        if len(nodes) != len(names):
            raise RefusedError("the enrolment has lost nodes that this job started with; restore it")
        roster = Roster.of(
            {
                client: (node_id, size)
                for node, node_id in zip(nodes, self._ids(nodes), strict=True)
                for client, size in enrolled.clients_of(node).items()
            }
        )
        self._await_nodes()
        return run_server_app(
            self.link.grid,
            lambda grid: work(DurableCollector(grid, folder, self._leader, roster, self._options)),
        )

    def deliver(self, model: Model, *, stay: bool = False) -> None:
        """Send the model to each node that is online. With `stay`, go on serving those that come later."""
        packed = pack_arrays(model.state())
        self._folder.federation.check_size("the model", len(packed))
        self._await_nodes()
        served = self._send(packed, self._ids(self._folder.enrolment().active.values()))
        while stay:
            time.sleep(1)
            if late := set(self.link.grid.get_node_ids()) - served:
                served |= self._send(packed, late)

    def _send(self, model: bytes, nodes: Collection[int]) -> set[int]:
        """The nodes that have answered, whether or not they took the model."""
        messages = [Message(model_record(model), node, MODEL) for node in nodes]
        replies = list(exchange(self.link.grid, messages, self._options.round_timeout))
        self._folder.log(
            "delivered", asked=len(nodes), nodes=sum(reply.has_content() for _, reply in replies)
        )
        return {asked.metadata.dst_node_id for asked, reply in replies if reason_of(reply) != "gone"}

    def _ids(self, nodes: Collection[Node]) -> Sequence[int]:
        return [self.link.node_id(node.node_key) for node in nodes]

    def _await_nodes(self) -> None:
        """Only a server's first job or delivery waits."""
        deadline, self._wait, announced = time.monotonic() + self._wait, 0, False
        while time.monotonic() < deadline:
            online, enrolled = len(list(self.link.grid.get_node_ids())), len(self._folder.enrolment().active)
            if online >= enrolled:
                return
            if not announced:
                announced = True
                reason = f"{online} of {enrolled} nodes are online; up to {self._options.wait:g} s (--wait)"
                self._folder.log("waiting", reason=reason)
            time.sleep(_POLL_SECONDS)


def own_run(folder: PartyFolder, path: Path) -> Run:
    run = Run.open(path)
    if run.result.get("federation", {}).get("fingerprint") != folder.fingerprint:
        raise StorageError(f"{path} holds a run that this federation did not make; choose another folder")
    return run


def train(
    folder: PartyFolder, out: Path, options: JobOptions, epsilon: float | None = None, *, stay: bool = False
) -> Run:
    """Start or resume the run in `out`, and deliver its model. A finished run is only delivered."""
    server = Server(folder, options)
    with folder.running(), server.listening():
        run = own_run(folder, out) if (out / RESULT).exists() else _train(folder, server, out, epsilon)
        server.deliver(run.model, stay=stay)
    return run


def _train(folder: PartyFolder, server: Server, out: Path, epsilon: float | None) -> Run:
    started, federation, budget = time.perf_counter(), folder.federation, job_budget(folder, epsilon)
    stored = federation.training | {"epsilon": json_number(budget.epsilon), "delta": budget.delta}
    identity = Identity.of(out, stored, folder.fingerprint, Randomness.secure())
    settings = TrainingSettings.pinned_by(federation, epsilon=budget.epsilon, delta=budget.delta)
    trainer_for(settings).require_installed(settings)
    require_room(folder, budget, identity.task, run_rounds(settings))
    with draft(out, identity, budget) as begun:
        folder.log("job", task=begun.task, kind="training", paid_rounds=len(begun.ledger.charges))
        catalogue, protocol = federation.catalogue, federation.protocol
        training = Training(
            catalogue,
            settings,
            protocol,
            begun.ledger,
            begun.task,
            begun.journal,
            total_budget=federation.budget,
        )
        outcome = server.run(training.run, begun.journal or Journal())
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
