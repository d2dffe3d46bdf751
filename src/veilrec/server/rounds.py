"""A deployment's rounds. Killed at any point, the server takes a round up where it stood."""

import time
from collections import Counter
from typing import Any

import numpy as np

from veilrec.aggregators.base import digest
from veilrec.aggregators.leader import Leader
from veilrec.errors import RefusedError, ReportError, UnreachableError
from veilrec.flower import Grid
from veilrec.flower.grid import batches
from veilrec.flower.messages import Request, reason_of
from veilrec.privacy.journal import as_array
from veilrec.privacy.ledger import json_number
from veilrec.privacy.private_sum import Turnout
from veilrec.privacy.query import Query
from veilrec.privacy.rounds import Round
from veilrec.protocol.folder import PartyFolder
from veilrec.protocol.options import JobOptions
from veilrec.server.app import REPLY_BYTES, Roster, add_replies, round_messages, turnout_of

_RETRY_SECONDS = 0.5
# About twice what a node allows each of its users in an audit, which is its slowest round.
_USER_SECONDS, _USER_ITEM_SECONDS = 0.05, 2.5e-6


def round_timeout(roster: Roster, items: int, slack: float) -> float:
    """A node paces its reply by its number of users, so a large one must not be taken for late."""
    places = np.unique(roster.nodes, return_inverse=True)[1]
    most_users = np.bincount(places, roster.sizes).max(initial=0)
    return slack + most_users * (_USER_SECONDS + _USER_ITEM_SECONDS * items)


class DurableCollector:
    """Stores a round's query before any device sees it, and its cohort before any helper is asked."""

    def __init__(
        self, grid: Grid, folder: PartyFolder, leader: Leader[Any], roster: Roster, options: JobOptions
    ) -> None:
        self._grid, self._folder, self._leader, self._options = grid, folder, leader, options
        self._roster, self.sizes = roster, roster.sizes
        self._journal = folder.journal("rounds")
        self._reply_bytes = min(REPLY_BYTES, folder.federation.max_message_bytes // 2)
        self._timeout = round_timeout(roster, len(folder.federation.items), options.round_timeout)

    def collect(self, round_: Round, query: Query, cohort: np.ndarray) -> tuple[np.ndarray, Turnout]:
        started = time.monotonic()
        # The caller has stored the sum of the round before.
        self._journal.discard(f"{round_.task}-{round_.index - 1}")
        entry = self._journal.get(round_.key) or self._open(round_, query)
        self._folder.log("round", round=round_.key, name=round_.release.name, asked=len(cohort))
        total, entry = self._release(round_, entry, cohort)
        self._folder.log(
            "released",
            round=round_.key,
            name=round_.release.name,
            **entry["turnout"],
            missing=entry["missing"],
            digest=digest(total),
            epsilon=json_number(self._folder.ledger.spent),
            seconds=round(time.monotonic() - started, 3),
        )
        return total, Turnout(**entry["turnout"])

    def _open(self, round_: Round, query: Query) -> dict[str, Any]:
        """A resumed trainer's query may differ in its last bits, and devices would refuse that one."""
        federation, entry = self._folder.federation, {"query": as_array(query.encode())}
        federation.check_size("a query", len(entry["query"]))
        federation.admit(round_, self._folder.ledger)
        for peer in self._leader.peers:
            peer.check(round_)
        self._folder.ledger.charge(round_.key, round_.charge)
        self._journal.put(round_.key, entry)
        return entry

    def _release(
        self, round_: Round, entry: dict[str, Any], cohort: np.ndarray
    ) -> tuple[np.ndarray, dict[str, Any]]:
        query, refused = entry["query"], None
        while True:
            if "closed" not in entry:
                entry = {"query": query, **self._gather(round_, query.tobytes(), cohort)}
                self._journal.put(round_.key, entry)
                self._folder.log("closed", round=round_.key, accepted=entry["turnout"]["accepted"])
            try:
                return self._leader.finish(round_, entry["closed"]), entry
            except (ReportError, RefusedError) as error:
                # Version 0.1.0 closed rounds on reports that name no federation, which nobody sums any more.
                if "federation" in entry:
                    # The key holder has revoked a client since it counted the report, and released nothing.
                    # If the very same reports fail twice, the cause is another.
                    counted = self._leader.counted(entry["closed"])
                    if isinstance(error, RefusedError) or counted in (None, refused):
                        raise
                    refused = counted
                self._folder.log("reopened", round=round_.key, reason=str(error))
                entry = {"query": query}

    def _gather(self, round_: Round, query: bytes, cohort: np.ndarray) -> dict[str, Any]:
        """Ask until there are enough reports. A device that is asked again resends the same bytes."""
        broadcast = round_.model_dump_json(), query, self._leader.round_key(round_)
        tally, least = self._leader.open(round_), round_.protocol.min_cohort
        unheard, reasons = cohort, Counter[str]()
        deadline = None
        while True:
            heard: list[int] = []
            messages = round_messages(round_, broadcast, self._roster, unheard, self._reply_bytes)
            for batch in batches(self._grid, messages, self._timeout):
                add_replies(tally, batch)
                for request, reply in batch:
                    if (reason := reason_of(reply)) != "gone":
                        heard += (clients := Request.read(request.content).clients)
                        reasons.update([reason] * len(clients) if reason else [])
            unheard = unheard[~np.isin(self._roster.clients[unheard], heard)]
            missing = dict(reasons + Counter(absent=len(unheard)))
            if len(tally.accepted) >= least:
                turnout = turnout_of(tally, broadcast, self._roster, len(cohort))
                return {
                    "closed": self._leader.close(tally),
                    "federation": round_.protocol.federation,
                    "turnout": vars(turnout),
                    "missing": missing,
                }
            counts = ", ".join(
                f"{n} {why}" for why, n in {**missing, "rejected": tally.rejected}.items() if n
            )
            short = f"{round_.label} needs {least} reports and has {len(tally.accepted)} ({counts})"
            if len(tally.accepted) + len(unheard) < least:
                raise RefusedError(f"{short}; the devices' logs say why")
            if deadline is None:
                deadline = time.monotonic() + self._options.patience
                self._folder.log("waiting", round=round_.key, reason=short)
            if time.monotonic() >= deadline:
                raise UnreachableError(f"{short}; repeat the command to resume")
            time.sleep(_RETRY_SECONDS)
