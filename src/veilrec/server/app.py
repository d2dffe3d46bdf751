"""The ServerApp. It runs rounds over a Flower Grid: requests out, reports into a tally, a sum back."""

import typing
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from veilrec.aggregators.leader import Leader
from veilrec.aggregators.tallies import Tally
from veilrec.errors import ReportError
from veilrec.flower import Grid, Message, RecordDict, ServerApp, local_context
from veilrec.flower.grid import exchange
from veilrec.flower.messages import ROSTER, SUM, Request, read_reports, read_roster
from veilrec.privacy.private_sum import Turnout, require_cohort
from veilrec.privacy.query import Query
from veilrec.privacy.rounds import Round
from veilrec.progress import Progress
from veilrec.protocol.reports import report_bytes

# A node that hosts many clients is asked for a few at a time: enough to share a message's fixed cost, and
# few enough for the reply to stay in the processor's cache.
REPLY_BYTES = 16 << 20
_SIMULATED_ROUND_SECONDS = 3600

Result = typing.TypeVar("Result")
Broadcast = tuple[str, bytes, bytes]
"""What every node gets: the round, the query and the round's key."""


@typing.runtime_checkable
class TallyingGrid(typing.Protocol):
    """A grid that can run the aggregators' first step beside the nodes, so that reports need not travel."""

    def tally(self, messages: Sequence[Message], open_tally: Callable[[], Tally]) -> Iterable[Tally]:
        """Tallies that hold the replies to `messages` between them."""


def add_replies(tally: Tally, replies: Iterable[tuple[Message, Message]]) -> None:
    """A node that fails has dropped out, which does no harm."""
    batch = []
    for request, reply in replies:
        if reply.has_error():
            continue
        asked = Request.read(request.content).clients
        try:
            reports = read_reports(reply.content)
        except ReportError:
            reports = None
        if reports is None or len(reports) > len(asked):
            tally.rejected += len(asked)
        else:
            batch.append((reports, asked))
    tally.add_batch(batch)


class Roster(NamedTuple):
    """The clients in ascending order, with the node and the number of users of each."""

    clients: np.ndarray
    nodes: np.ndarray
    sizes: np.ndarray

    @classmethod
    def of(cls, hosted: Mapping[int, tuple[int, int]]) -> "Roster":
        clients = sorted(hosted)
        return cls(
            np.array(clients, np.int64),
            np.array([hosted[client][0] for client in clients], np.uint64),
            np.array([hosted[client][1] for client in clients], np.int64),
        )


def ask_roster(grid: Grid, timeout: float) -> Roster:
    """What the nodes claim. A deployment goes by its enrolment instead."""
    hosted: dict[int, tuple[int, int]] = {}
    greetings = [Message(RecordDict(), node, ROSTER) for node in grid.get_node_ids()]
    for request, reply in exchange(grid, greetings, timeout):
        try:
            roster = {} if reply.has_error() else read_roster(reply.content)
        except ReportError:
            continue
        for client, size in roster.items():
            hosted.setdefault(client, (request.metadata.dst_node_id, size))
    return Roster.of(hosted)


def round_messages(
    round_: Round, broadcast: Broadcast, roster: Roster, cohort: np.ndarray, reply_bytes: int = REPLY_BYTES
) -> list[Message]:
    """The requests for the clients at positions `cohort` of the roster."""
    step = 1 if round_.protocol.silos else max(1, reply_bytes // report_bytes(round_))
    cohort = cohort[np.argsort(roster.nodes[cohort], kind="stable")]
    return [
        Message(
            Request(*broadcast, roster.clients[hosted[start : start + step]].tolist()).record(),
            int(roster.nodes[hosted[0]]),
            SUM,
            group_id=round_.key,
        )
        for hosted in np.split(cohort, np.flatnonzero(np.diff(roster.nodes[cohort])) + 1)
        for start in range(0, len(hosted), step)
    ]


def turnout_of(tally: Tally, broadcast: Broadcast, roster: Roster, asked: int) -> Turnout:
    return Turnout(
        accepted=len(tally.accepted),
        rejected=tally.rejected,
        users=int(roster.sizes[np.searchsorted(roster.clients, list(tally.accepted))].sum()),
        bytes_up=tally.received_bytes,
        bytes_down=sum(map(len, broadcast)) * asked,
    )


class GridCollector:
    def __init__(self, grid: Grid, leader: Leader[Any], progress: Progress) -> None:
        self._grid, self._leader, self._progress = grid, leader, progress
        self._roster = ask_roster(grid, _SIMULATED_ROUND_SECONDS)
        self.clients, self.nodes, self.sizes = self._roster

    def collect(self, round_: Round, query: Query, cohort: np.ndarray) -> tuple[np.ndarray, Turnout]:
        broadcast = round_.model_dump_json(), query.encode(), self._leader.round_key(round_)
        messages = round_messages(round_, broadcast, self._roster, cohort)
        tally = self._leader.open(round_)
        if isinstance(self._grid, TallyingGrid):
            for part in self._grid.tally(messages, lambda: self._leader.open_part(round_)):
                self._leader.merge(tally, part)
                self._progress.show(round_.label, len(tally.accepted), len(cohort))
        else:
            for reply in exchange(self._grid, messages, _SIMULATED_ROUND_SECONDS):
                add_replies(tally, [reply])
                self._progress.show(round_.label, len(tally.accepted), len(cohort))
        require_cohort(round_.protocol, len(tally.accepted))
        return self._leader.release(tally), turnout_of(tally, broadcast, self._roster, len(cohort))


def run_server_app(grid: Grid, main: Callable[[Grid], Result]) -> Result:
    """Run `main` as a ServerApp, outside Flower's own runtimes."""
    app, results = ServerApp(), []
    app.main()(lambda grid, _: results.append(main(grid)))
    app(grid, local_context())
    return results[0]
