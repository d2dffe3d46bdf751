"""Runs one round over a Flower Grid: requests out, reports into a tally, the noisy sum back."""

import time
import typing
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from veilrec.errors import ReportError
from veilrec.flower import Grid, Message, RecordDict
from veilrec.privacy.factors import factor_bytes
from veilrec.privacy.messages import ROSTER, SUM, Request, read_reports, read_roster
from veilrec.privacy.private_sum import Turnout, require_cohort
from veilrec.privacy.query import Query
from veilrec.privacy.rounds import Round
from veilrec.progress import Progress
from veilrec.server.aggregation import Aggregation
from veilrec.server.tallies import Tally

# A node that hosts many clients is asked for a few at a time, so that a reply stays in the processor's cache.
_REPLY_BYTES = 8 << 20
_POLL_SECONDS = 0.05
_PULLED_AT_ONCE = 64


@typing.runtime_checkable
class TallyingGrid(typing.Protocol):
    """A grid that can run the aggregators' first step beside the nodes, so that reports need not travel."""

    def tally(self, messages: Sequence[Message], open_tally: Callable[[], Tally]) -> Iterable[Tally]:
        """Tallies that hold the replies to `messages` between them."""


def add_reply(tally: Tally, request: Message, reply: Message) -> None:
    """A node that fails has dropped out, which does no harm."""
    if reply.has_error():
        return
    asked = Request.read(request.content).clients
    try:
        reports = read_reports(reply.content)
    except ReportError:
        tally.rejected += len(asked)
    else:
        tally.add(reports, asked)


class GridCollector:
    """`timeout` is how many seconds a round waits for slow nodes."""

    def __init__(self, grid: Grid, aggregation: Aggregation[Any], progress: Progress, timeout: float) -> None:
        self._grid, self._aggregation, self._progress, self._timeout = grid, aggregation, progress, timeout
        hosted: dict[int, tuple[int, int]] = {}
        greetings = [Message(RecordDict(), node, ROSTER) for node in grid.get_node_ids()]
        for request, reply in self._exchange(greetings):
            try:
                roster = {} if reply.has_error() else read_roster(reply.content)
            except ReportError:
                continue
            for client, size in roster.items():
                hosted.setdefault(client, (request.metadata.dst_node_id, size))
        self.clients = np.array(sorted(hosted), np.int64)
        self.nodes = np.array([hosted[client][0] for client in self.clients.tolist()], np.uint64)
        self.sizes = np.array([hosted[client][1] for client in self.clients.tolist()], np.int64)

    def collect(self, round_: Round, query: Query, cohort: np.ndarray) -> tuple[np.ndarray, Turnout]:
        broadcast = round_.model_dump_json(), query.encode(), self._aggregation.round_key(round_)
        messages = [
            Message(Request(*broadcast, clients).record(), node, SUM, group_id=round_.key)
            for node, clients in self._batches(round_, cohort)
        ]
        tally = self._aggregation.open(round_)
        if isinstance(self._grid, TallyingGrid):
            for part in self._grid.tally(messages, lambda: self._aggregation.open(round_)):
                tally.merge(part)
                self._progress.show(round_.label, len(tally.accepted), len(cohort))
        else:
            for request, reply in self._exchange(messages):
                add_reply(tally, request, reply)
                self._progress.show(round_.label, len(tally.accepted), len(cohort))
        require_cohort(round_.protocol, len(tally.accepted))
        turnout = Turnout(
            accepted=len(tally.accepted),
            rejected=tally.rejected,
            users=int(self.sizes[np.searchsorted(self.clients, list(tally.accepted))].sum()),
            bytes_up=tally.received_bytes,
            bytes_down=sum(map(len, broadcast)) * len(cohort),
        )
        return self._aggregation.release(tally), turnout

    def _batches(self, round_: Round, cohort: np.ndarray) -> Iterator[tuple[int, list[int]]]:
        protocol = round_.protocol
        factored = protocol.aggregation == "plain" and protocol.noise_at == "aggregators"
        report_bytes = factor_bytes(round_.shape) if factored else 8 * round_.shape.size
        step = 1 if protocol.silos else max(1, _REPLY_BYTES // report_bytes)
        cohort = cohort[np.argsort(self.nodes[cohort], kind="stable")]
        for hosted in np.split(cohort, np.flatnonzero(np.diff(self.nodes[cohort])) + 1):
            for start in range(0, len(hosted), step):
                yield int(self.nodes[hosted[0]]), self.clients[hosted[start : start + step]].tolist()

    def _exchange(self, messages: Sequence[Message]) -> Iterator[tuple[Message, Message]]:
        """Replies as they arrive. Flower's `send_and_receive` would hold them all, and polls slowly."""
        waiting = dict(zip(self._grid.push_messages(messages), messages, strict=True))
        deadline = time.monotonic() + self._timeout
        while waiting and time.monotonic() < deadline:
            pending = list(waiting)
            for start in range(0, len(pending), _PULLED_AT_ONCE):
                for reply in self._grid.pull_messages(pending[start : start + _PULLED_AT_ONCE]):
                    if request := waiting.pop(reply.metadata.reply_to_message_id, None):
                        yield request, reply
            if waiting:
                time.sleep(_POLL_SECONDS)
