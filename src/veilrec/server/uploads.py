"""An open round: who has a place in it, what has arrived, and the running sum, in one SQLite file."""

import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import closing
from pathlib import Path

from veilrec.aggregators.members import database
from veilrec.aggregators.tallies import Tally
from veilrec.privacy.rounds import Round
from veilrec.protocol.calls import MOST_OFFERED, PIECE_BYTES, Offer, unpack_report
from veilrec.protocol.reports import Report, report_bytes

_SCHEMA = """
CREATE TABLE IF NOT EXISTS state (opened REAL, total BLOB, received_bytes INTEGER);
CREATE TABLE IF NOT EXISTS pieces (client INTEGER, start INTEGER, content BLOB, PRIMARY KEY (client, start));
CREATE TABLE IF NOT EXISTS reports (client INTEGER PRIMARY KEY, is_accepted INTEGER, vouchers BLOB);
"""
_BATCH_BYTES, _BATCH_REPORTS = 64 << 20, 4096


def remove_database(path: Path) -> None:
    for suffix in ("-wal", "-shm", ""):
        path.with_name(path.name + suffix).unlink(missing_ok=True)


def senders(path: Path) -> list[int]:
    """The clients of whose reports a round's file holds anything."""
    with closing(database(path, _SCHEMA)) as store:
        return [own for (own,) in store.execute("SELECT client FROM reports UNION SELECT client FROM pieces")]


class OpenRound:
    """A report is acknowledged once it is stored, and is later summed in the transaction that deletes it.

    A device pays for a round before it uploads. So it is offered the round only while a place is free, and
    that place is kept for `lease` seconds after its last progress.
    """

    def __init__(
        self,
        path: Path,
        tally: Tally,
        offer: Offer,
        may_report: Callable[[int], bool],
        lease: float,
        seconds: float,
    ) -> None:
        self.tally, self.round, self.terms = tally, tally.round, offer
        self._may_report, self._lease = may_report, lease
        self.changed = threading.Condition()
        """Guards everything here but `tally`, which belongs to the thread that verifies."""
        self.is_offered = self.is_open = True
        self.declined: dict[int, str] = {}
        self._leases: dict[int, float] = {}
        self._store = store = database(path, _SCHEMA)
        with store:
            if not store.execute("SELECT 1 FROM state").fetchone():
                store.execute("INSERT INTO state VALUES (?, NULL, 0)", [time.time()])
        opened, total, tally.received_bytes = store.execute("SELECT * FROM state").fetchone()
        self.deadline = opened + seconds
        rows = store.execute("SELECT * FROM reports").fetchall()
        tally.restore(total, {client: vouchers for client, is_accepted, vouchers in rows if is_accepted})
        self.reported = {client for client, _, _ in rows}
        self.unverified = dict.fromkeys(client for client, is_accepted, _ in rows if is_accepted is None)
        self.rejected = tally.rejected = len(rows) - len(self.unverified) - len(tally.accepted)
        self._held = Counter(
            dict(store.execute("SELECT client, sum(length(content)) FROM pieces GROUP BY 1"))
        )

    def has_answered(self, client: int) -> bool:
        return client in self.reported or client in self.declined

    def next_expiry(self) -> float | None:
        """Seconds until the first of the places that are kept lapses, if any is kept."""
        while self._leases:
            client, until = next(iter(self._leases.items()))
            if (left := until - time.monotonic()) > 0:
                return left
            del self._leases[client]
        return None

    def offer(self, clients: Iterable[int]) -> Offer | None:
        with self.changed:
            self.next_expiry()
            held: dict[int, int] = {}
            for client in clients:
                if len(held) == MOST_OFFERED or not self.is_open:
                    break
                if (
                    self.is_offered
                    and client not in self._leases
                    and self._has_room(client, len(self._leases))
                ):
                    self._keep_place(client)
                if client in self._leases:
                    held[client] = self._held[client]
            return self.terms.model_copy(update={"held": held}) if held else None

    def decline(self, clients: Iterable[int], reason: str) -> None:
        with self.changed:
            for client in clients:
                if client not in self.reported:
                    self.declined[client] = reason
                    self._leases.pop(client, None)
            self.changed.notify()

    def put(self, client: int, size: int, start: int, piece: bytes) -> bool:
        """Store a piece of a report of `size` bytes. False if the round has no room for it."""
        if not 0 < len(piece) == min(PIECE_BYTES, size - start) or size > _longest(self.round):
            raise ValueError("the piece does not fit its report, or the report the round")
        with self.changed:
            if client in self.reported or start < self._held[client]:
                return True
            # A late report takes no place that is kept for another.
            self.next_expiry()
            kept = len(self._leases) - (client in self._leases)
            if not (self.is_open and start == self._held[client] and self._has_room(client, kept)):
                return False
            if not start and len(self._held) >= self.round.cohort:
                self._drop_lapsed()
            with self._store:
                self._store.execute("INSERT INTO pieces VALUES (?, ?, ?)", [client, start, piece])
                if is_whole := start + len(piece) == size:
                    self._store.execute("INSERT INTO reports (client) VALUES (?)", [client])
            self._held[client] += len(piece)
            self._keep_place(client)
            if is_whole:
                del self._leases[client], self._held[client]
                self.reported.add(client)
                self.unverified[client] = None
                self.changed.notify()
            return True

    def verify_batch(self) -> None:
        """Take what has arrived to the helpers in one go. Uploads go on meanwhile."""
        tally, count = self.tally, min(_BATCH_REPORTS, max(1, _BATCH_BYTES // _longest(self.round)))
        with self.changed:
            reports = [self._report(client) for client in list(self.unverified)[:count]]
        clients = [report.client for report in reports]
        tally.add(reports, clients)
        rows = [(own in tally.accepted, tally.saved_vouchers(own), own) for own in clients]
        state = tally.saved_total() if tally.accepted else None, tally.received_bytes
        with self.changed:
            with self._store:
                self._store.execute("UPDATE state SET total = ?, received_bytes = ?", state)
                self._store.executemany(
                    "UPDATE reports SET is_accepted = ?, vouchers = ? WHERE client = ?", rows
                )
                self._store.executemany("DELETE FROM pieces WHERE client = ?", [[own] for own in clients])
            self.rejected = tally.rejected
            for client in clients:
                del self.unverified[client]

    def close(self) -> None:
        with self.changed:
            self.is_open = False
            self._store.close()

    def _has_room(self, client: int, kept: int) -> bool:
        is_full = len(self.reported) - self.rejected + kept >= self.round.cohort
        return not is_full and not self.has_answered(client) and self._may_report(client)

    def _drop_lapsed(self) -> None:
        """Else devices could fill the disk with uploads that they never finish."""
        lapsed = self._held.keys() - self._leases.keys() - self.reported
        with self._store:
            self._store.executemany("DELETE FROM pieces WHERE client = ?", [[own] for own in lapsed])
        for client in lapsed:
            del self._held[client]

    def _keep_place(self, client: int) -> None:
        self._leases.pop(client, None)
        self._leases[client] = time.monotonic() + self._lease

    def _report(self, client: int) -> Report:
        pieces = self._store.execute("SELECT content FROM pieces WHERE client = ? ORDER BY start", [client])
        return unpack_report(client, b"".join(piece for (piece,) in pieces))


def _longest(round_: Round) -> int:
    return 4 + report_bytes(round_)
