"""The reports of the latest round, on disk before any of them is sent."""

import shutil
from pathlib import Path

from veilrec.errors import RefusedError
from veilrec.federation.documents import Document
from veilrec.privacy.journal import Journal, as_array
from veilrec.privacy.ledger import Ledger
from veilrec.privacy.reports import Report
from veilrec.privacy.rounds import Round


class _Current(Document):
    migrations = (lambda fields: fields | {"unbound": True},)

    unbound: bool = False
    """The reports name no federation, so no aggregator will sum them."""
    round: str = ""
    request: str = ""


class Outbox:
    """A ledger charges a round once, so each client must answer it once: the same bytes again, or nothing.

    A second answer would carry fresh noise or newer data, and so be a second release.
    """

    def __init__(self, home: Path) -> None:
        self._marker, self._folder = home / "round.json", home / "outbox"
        self._reports = Journal(self._folder)

    def open(self, round_: Round, request: str, ledger: Ledger) -> None:
        """Make `round_` the current one. `request` is a digest of all that it asks."""
        key, current = round_.key, _Current.read(self._marker) if self._marker.exists() else _Current()
        if current.round == key and current.unbound:
            # Reports with no noise of their own are released by the aggregators alone, who do so once.
            if round_.protocol.noise_at != "aggregators" or ledger.leak > ledger.budget.leak_delta:
                raise RefusedError(f"round {key} was answered before an upgrade, and cannot be again")
            self._start(key, request)
        elif current.round == key:
            if current.request != request:
                raise RefusedError(f"round {key} has already been answered, for another query")
        elif key in ledger.charges:
            raise RefusedError(f"round {key} is over, and its reports are gone")
        else:
            self.close()
            self._start(key, request)

    def _start(self, key: str, request: str) -> None:
        if self._folder.exists():
            shutil.rmtree(self._folder)
        self._folder.mkdir(mode=0o700)
        _Current(round=key, request=request).write(self._marker)

    def close(self) -> None:
        _Current().write(self._marker)
        if self._folder.exists():
            shutil.rmtree(self._folder)

    def get(self, client: int) -> Report | None:
        entry = self._reports.get(str(client))
        return Report(client, entry["body"].tobytes(), entry["envelopes"].tobytes()) if entry else None

    def put(self, report: Report) -> None:
        self._reports.put(
            str(report.client), {"body": as_array(report.body), "envelopes": as_array(report.envelopes)}
        )
