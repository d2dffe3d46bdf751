"""A deployment's rounds. Killed at any point, the server takes a round up where it stood."""

import math
import time
from collections import Counter
from collections.abc import Callable
from typing import Any

import numpy as np

from veilrec.aggregators.base import digest
from veilrec.aggregators.leader import Leader
from veilrec.aggregators.members import Members
from veilrec.client.reporting import hold_seconds
from veilrec.errors import RefusedError, ReportError, UnreachableError
from veilrec.privacy import participation
from veilrec.privacy.journal import as_array
from veilrec.privacy.ledger import Ledger, json_number
from veilrec.privacy.private_sum import Turnout
from veilrec.privacy.query import Query
from veilrec.privacy.rounds import Round
from veilrec.protocol.calls import Offer
from veilrec.protocol.federation import NEWCOMER
from veilrec.protocol.folder import PartyFolder
from veilrec.protocol.options import JobOptions
from veilrec.server.port import Port
from veilrec.server.uploads import OpenRound, remove_database

NOBODY = -1
"""In a roster, a place for whoever comes."""
_SECONDS_A_NODE, _LEAST_SECONDS, _MOST_SECONDS = 2, 600, 86_400
# A revocation changes a file, and wakes nobody.
_LONGEST_SLEEP = 60


def round_seconds(options: JobOptions, nodes: int) -> float:
    return options.round_timeout or min(max(_SECONDS_A_NODE * nodes, _LEAST_SECONDS), _MOST_SECONDS)


class DurableCollector:
    """Stores a round's query before any device sees it, and its cohort before any helper releases a sum.

    `roster` has each client that the job plans for, with its users. `job_ledger` is given if the job charges
    each client for its own rounds only.
    """

    def __init__(
        self,
        port: Port,
        folder: PartyFolder,
        members: Members,
        leader: Leader[Any],
        options: JobOptions,
        roster: tuple[np.ndarray, np.ndarray],
        job_ledger: Ledger | None = None,
    ) -> None:
        self._port, self._folder, self._members = port, folder, members
        self._leader, self._options, self._job_ledger = leader, options, job_ledger
        self._clients, self.sizes = roster
        self._journal = folder.journal("rounds")

    def collect(self, round_: Round, query: Query, cohort: np.ndarray) -> tuple[np.ndarray, Turnout]:
        started = time.monotonic()
        # The caller has stored the sum of the round before.
        self._journal.discard(f"{round_.task}-{round_.index - 1}")
        entry = self._journal.get(round_.key) or self._open(round_, query)
        self._folder.log("round", round=round_.key, name=round_.release.name, asked=round_.cohort)
        total, entry = self._release(round_, entry, cohort)
        self._folder.log(
            "released",
            round=round_.key,
            name=round_.release.name,
            **{name: count for name, count in entry["turnout"].items() if name != "reporters"},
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
        federation.admit(round_, self._folder.ledger, [NEWCOMER])
        for peer in self._leader.peers:
            peer.check(round_)
        self._folder.ledger.charge(round_.key, round_.charge.by([]))
        self._journal.put(round_.key, entry)
        return entry

    def _release(
        self, round_: Round, entry: dict[str, Any], cohort: np.ndarray
    ) -> tuple[np.ndarray, dict[str, Any]]:
        query = entry["query"]
        if "closed" in entry and "federation" not in entry:
            # Version 0.1.0 closed it on reports that name no federation, which nobody sums any more.
            try:
                return self._leader.finish(round_, entry["closed"]), entry
            except (ReportError, RefusedError) as error:
                self._folder.log("reopened", round=round_.key, reason=str(error))
                entry = {}
        if "closed" not in entry:
            entry = {"query": query, **self._gather(round_, query.tobytes(), cohort)}
            self._journal.put(round_.key, entry)
            self._folder.log("closed", round=round_.key, accepted=entry["turnout"]["accepted"])
        self._folder.ledger.charge(
            round_.key, round_.charge.by(participation.unpack(entry["turnout"]["reporters"]))
        )
        remove_database(self._port.database(round_.key))
        return self._leader.finish(round_, entry["closed"]), entry

    def _gather(self, round_: Round, query: bytes, cohort: np.ndarray) -> dict[str, Any]:
        federation, nodes = self._folder.federation, self._members.nodes()
        round_key = self._leader.round_key(round_)
        files = self._port.publish("round", query, round_key)
        offer = Offer(round=round_.model_dump_json(), query=files[0], round_key=files[1], held={})
        able, may_report = self._admission(round_, cohort)
        seconds, largest = round_seconds(self._options, len(nodes)), max((n.users for n in nodes), default=1)
        # A large node holds its reports back for long, and must not be taken for late.
        hold = hold_seconds(round_, largest, len(federation.items), federation.reply_jitter)
        tally, lease = self._leader.open(round_), min(seconds, _LEAST_SECONDS) + 4 * hold
        open_ = OpenRound(self._port.database(round_.key), tally, offer, may_report, lease, seconds)
        with self._port.offering(open_):
            self._await_reports(open_, able)
        # A client that is not a silo is one user.
        silos = {node.first: node.users for node in nodes} if round_.protocol.silos else {}
        turnout = Turnout(
            accepted=len(tally.accepted),
            rejected=tally.rejected,
            users=sum(silos.get(client, 1) for client in tally.accepted),
            bytes_up=tally.received_bytes,
            bytes_down=(len(offer.round) + len(query) + len(round_key)) * len(open_.reported),
            asked=round_.cohort,
            reporters=participation.pack(self._members.payers(tally.accepted)),
        )
        return {
            "closed": self._leader.close(tally),
            "federation": round_.protocol.federation,
            "turnout": vars(turnout),
            "missing": _missing(open_),
        }

    def _admission(self, round_: Round, cohort: np.ndarray) -> tuple[list[int], Callable[[int], bool]]:
        """The enrolled clients who can pay for the round, and whether a client may report right now."""
        clients = np.array([NOBODY, *self._members], np.int64)
        can_pay = self._folder.ledger.able(clients, round_.charge, round_.key)
        if self._job_ledger:
            can_pay &= self._job_ledger.able(clients, round_.charge, round_.key)
        able = dict(zip(clients.tolist(), can_pay.tolist(), strict=True))
        undrawn = set(self._clients.tolist()) - set(self._clients[cohort].tolist())
        shared_from = time.monotonic() + self._options.wait

        def may_report(client: int) -> bool:
            return bool(able.get(client, able[NOBODY])) and (
                client not in undrawn or time.monotonic() >= shared_from
            )

        return clients[1:][can_pay[1:]].tolist(), may_report

    def _await_reports(self, open_: OpenRound, unheard: list[int]) -> None:
        """Until the round is full, or has its quorum and either everyone's answer or its deadline."""
        round_, options, tally = open_.round, self._options, open_.tally
        quorum = max(round_.protocol.min_cohort, math.ceil(options.quorum * round_.cohort))
        gives_up, is_announced = max(open_.deadline, time.time()) + options.patience, False
        while True:
            while open_.unverified:
                open_.verify_batch()
            with open_.changed:
                if open_.unverified:
                    continue
                while unheard and (open_.has_answered(unheard[-1]) or unheard[-1] not in self._members):
                    unheard.pop()
                now, has_quorum, kept = time.time(), len(tally.accepted) >= quorum, open_.next_expiry()
                is_heard = not unheard and NOBODY not in self._clients[:1]
                open_.is_offered = not (has_quorum and now >= open_.deadline)
                is_full = len(tally.accepted) >= round_.cohort
                if is_full or (has_quorum and kept is None and (is_heard or not open_.is_offered)):
                    open_.is_open = False
                    return
                if not has_quorum and is_heard and kept is None:
                    raise RefusedError(f"{_short(open_, quorum)}; the devices' logs say why, or see --quorum")
                if not has_quorum and now >= gives_up:
                    raise UnreachableError(f"{_short(open_, quorum)}; repeat the command to resume")
                if not has_quorum and now >= open_.deadline and not is_announced:
                    is_announced = True
                    self._folder.log("waiting", round=round_.key, reason=_short(open_, quorum))
                times = open_.deadline - now, gives_up - now, kept or 0, _LONGEST_SLEEP
                open_.changed.wait(min(seconds for seconds in times if seconds > 0))


def _missing(open_: OpenRound) -> dict[str, int]:
    absent = open_.round.cohort - len(open_.reported) - len(open_.declined)
    return dict(Counter(open_.declined.values()) + Counter(absent=absent))


def _short(open_: OpenRound, quorum: int) -> str:
    counts = ", ".join(
        f"{n:,} {why}" for why, n in {**_missing(open_), "rejected": open_.rejected}.items() if n
    )
    return f"{open_.round.label} needs {quorum:,} reports and has {len(open_.tally.accepted):,} ({counts})"
