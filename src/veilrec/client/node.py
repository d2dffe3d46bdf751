"""A device's side of a contact: it runs the installed ClientApp on the open round, and takes the model."""

import contextlib
import random
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, cast

from veilrec.client.app import client_app
from veilrec.client.connection import Connection, NotEnrolled, RoundClosed, UnknownServer, https_client
from veilrec.client.reporting import DeviceClients, hold_seconds, leaving_on_time, rehearse
from veilrec.client.store import CONTACT, Store
from veilrec.errors import BudgetError, RefusedError, ReportError, UnreachableError, require_extra
from veilrec.flower import Message, local_context, start_local_run
from veilrec.flower.messages import SUM, Request, reason_of, refusal
from veilrec.jit import is_interpreting
from veilrec.privacy.rounds import Round, read_round
from veilrec.protocol import joining
from veilrec.protocol.calls import JOIN, Contact, File, Notice, Offer, Reason
from veilrec.protocol.folder import PartyFolder
from veilrec.protocol.joining import Invitation
from veilrec.protocol.keys import KEYS, Document
from veilrec.protocol.reports import report_bytes
from veilrec.storage import write_atomically

_LEAST_PAUSE, _LONGEST_PAUSE = 0.2, 10.0
_NODE, _ROUTE = 2, "route.json"
# Of the reports that a host holds in memory at once.
_BATCH_BYTES = 8 << 20
# In units of reply_jitter. It covers the uncompiled work on a history that has every item.
_HOLD_AN_ITEM = 1 / 8000


@dataclass
class Synced:
    """What one contact with the server did."""

    reports: int = 0
    """How many the server has acknowledged. It has them on disk."""
    waiting: int = 0
    """Reports that were made and not sent: they were deferred, or the round had closed."""
    declined: str | None = None
    """Why the device left the open round out: `over budget`, `refused` or `failed`."""
    new_model: bool = False

    def __str__(self) -> str:
        report = f"Reports sent: {self.reports:,}" + (f", not sent: {self.waiting:,}" if self.waiting else "")
        report = f"Round declined: {self.declined}" if self.declined else report
        return f"{report}. {'A new model has arrived' if self.new_model else 'No new model'}."


class _Route(Document):
    url: str | None = None


def join(
    path: Path,
    file: Path,
    server: str | None,
    proxy: str | None,
    *,
    token: str | None,
    identity: bytes | None,
) -> None:
    """A device that has its folder and the invitation's terms calls nobody. It enrols again at need."""
    invitation, folder = (
        Invitation.read(file),
        PartyFolder(path, "client") if (path / KEYS).exists() else None,
    )
    address, terms = server or invitation.url or invitation.server.address, b""
    if not folder or (folder.fingerprint == invitation.federation and not folder.has(invitation.head)):
        # The invitation vouches for the terms, and they name the server's present certificate.
        with https_client(address, None, proxy) as client:
            terms = Connection(client).terms(None)
    joined = joining.join(path, invitation, terms, token=token, identity=identity)
    _Route(url=invitation.url).write(path / _ROUTE)
    if joined.record and not (path / CONTACT).exists():
        with _connected(joined, server, proxy) as connection:
            connection.call("POST", JOIN, joined.record)
        (path / CONTACT).touch()


@contextlib.contextmanager
def _connected(
    folder: PartyFolder, server: str | None, proxy: str | None, *, is_pinned: bool = True, **options: Any
) -> Iterator[Connection]:
    card, route = folder.federation.server, folder.path / _ROUTE
    address = server or (route.exists() and _Route.read(route).url) or card.address
    with https_client(address, card.certificate if is_pinned else None, proxy) as client:
        yield Connection(client, folder.fingerprint, folder.keys.signing if is_pinned else b"", **options)


class Participant:
    def __init__(self, folder: PartyFolder) -> None:
        self.folder, self.store = folder, Store(folder)
        # A missing plugin is an error now, and not a refusal in each round.
        _ = self.store.screen
        self._app = client_app(
            lambda _: DeviceClients.of(self.store), lambda own: self.store.screen.decode(own)
        )
        self._downloads, self._model_name = folder.path / "downloads", folder.path / "model.sha256"

    def reply_to(self, message: Message) -> Message:
        """The details of a failure go to the device's own log. The server gets one of three fixed words."""
        try:
            with self.store.lock:
                return self._app(message, local_context())
        except Exception as error:
            return Message(refusal(self._declined(error)), reply_to=message)

    def sync(self, server: str | None = None, proxy: str | None = None, *, defer: bool = False) -> Synced:
        with self._running():
            return self._visit(server, proxy, defer=defer)

    def run(self, server: str | None = None, proxy: str | None = None) -> None:
        """Sync until the owner withdraws. An absent server is tried less often the longer it is away."""
        with self._running():
            self.folder.log("started", federation=self.folder.fingerprint)
            last_seen, complaint = time.monotonic(), ""
            while not self.store.is_withdrawn:
                try:
                    self._visit(server, proxy, waits=not complaint, pauses=())
                    last_seen, complaint = time.monotonic(), ""
                except (UnreachableError, RefusedError) as error:
                    if str(error) != complaint:
                        complaint = str(error)
                        self.folder.log("offline", reason=complaint)
                    pause = min(max((time.monotonic() - last_seen) / 20, _LEAST_PAUSE), _LONGEST_PAUSE)
                    time.sleep(pause * random.uniform(0.5, 1))
            self.folder.log("withdrawn")

    @contextlib.contextmanager
    def _running(self) -> Iterator[None]:
        folder, federation = self.folder, self.folder.federation
        if self.store.is_withdrawn:
            raise RefusedError(f"{folder.path} has withdrawn; `veilrec deploy rejoin` undoes that")
        if federation.protocol.aggregation == "ckks":
            require_extra("ckks", "a device in a ckks federation")
        with folder.running(), self.store.computing():
            self._downloads.mkdir(exist_ok=True)
            start_local_run()
            yield

    def _visit(
        self,
        server: str | None,
        proxy: str | None,
        *,
        waits: bool = False,
        defer: bool = False,
        **options: Any,
    ) -> Synced:
        folder = self.folder
        try:
            with _connected(folder, server, proxy, **options) as connection:
                return self._contact(connection, waits=waits, defer=defer)
        except UnknownServer as error:
            # The server's keys may have changed. Then there is an update, which the old keys have signed.
            try:
                with _connected(folder, server, proxy, is_pinned=False) as stranger:
                    is_updated = folder.update(stranger.terms(folder.federation.version))
            except RefusedError as cause:
                raise UnknownServer(f"{error}; its terms are refused: {cause}") from cause
            if not is_updated:
                raise
            return self._visit(server, proxy, waits=waits, defer=defer, **options)

    def _contact(self, connection: Connection, *, waits: bool = False, defer: bool = False) -> Synced:
        synced, notice = Synced(), self._ask(connection, waits=waits)
        offer = notice.offer
        wanted = {
            file.digest for file in (notice.model, offer and offer.query, offer and offer.round_key) if file
        }
        for path in self._downloads.iterdir():
            if path.name not in wanted:
                path.unlink()
        # The model comes first, so that no call follows deferred work.
        if notice.model:
            synced.new_model = self._take_model(connection, notice.model)
            offer = self._ask(connection).offer
        if offer and offer.held and not self.store.is_withdrawn:
            self._report(connection, offer, synced, defer=defer)
        return synced

    def _ask(
        self, connection: Connection, *, waits: bool = False, declines: tuple[str, Reason] | None = None
    ) -> Notice:
        model = self._model_name.read_text("ascii", "replace") if self._model_name.exists() else ""
        contact = Contact(model=model[:64], declines=declines, waits=waits)
        try:
            notice = connection.sync(contact)
        except NotEnrolled:
            # The device's keys are new, or the server's folder is from a backup.
            if not self.folder.record:
                raise
            connection.call("POST", JOIN, self.folder.record)
            notice = connection.sync(contact)
        (self.folder.path / CONTACT).touch()
        if notice.version > (version := self.folder.federation.version):
            self.folder.update(connection.terms(version))
        return notice

    def _take_model(self, connection: Connection, file: File) -> bool:
        """One that is refused is noted too, or it would be fetched for ever."""
        is_kept = False
        try:
            self.store.keep_model(self._fetch(connection, file))
            self.folder.log("model")
            is_kept = True
        except RefusedError as error:
            self._declined(error)
        write_atomically(self._model_name, file.digest.encode())
        (self._downloads / file.digest).unlink(missing_ok=True)
        return is_kept

    def _fetch(self, connection: Connection, file: File) -> bytes:
        self.folder.federation.check_size("a file", file.size)
        return connection.download(file, self._downloads)

    def _report(self, connection: Connection, offer: Offer, synced: Synced, *, defer: bool) -> None:
        clients, outbox = sorted(offer.held), self.store.outbox
        try:
            round_ = read_round(offer.round)
        except RefusedError as error:
            raise UnreachableError(f"no usable answer from the server: {error}") from error
        is_made = round_.key in self.folder.ledger.charges and all(map(outbox.get, clients))
        try:
            # A round that the device cannot pay for is not worth a download.
            self.folder.federation.admit(round_, self.folder.ledger)
            query, round_key = (self._fetch(connection, file) for file in (offer.query, offer.round_key))
            if not defer:
                rehearse(self.store, round_, self.store.screen.decode(query), round_key)
        except RefusedError as error:
            synced.declined = self._declined(error)
        else:
            if defer and not is_made:
                # Hanging up afterwards would show how long the work took.
                connection.close()
            with contextlib.nullcontext() if defer else self._held(round_, len(clients)):
                synced.declined = self._make(round_, Request(offer.round, query, round_key, clients))
            synced.waiting = 0 if synced.declined else len(clients)
            if defer and not is_made:
                return
        if synced.declined:
            self._ask(connection, declines=(round_.key, cast("Reason", synced.declined)))
            return
        with contextlib.suppress(RoundClosed):
            for client in clients:
                # The owner may have erased it meanwhile.
                with self.store.lock:
                    report = outbox.get(client)
                if report:
                    connection.upload(round_.key, report, offer.held[client])
                    synced.reports, synced.waiting = synced.reports + 1, synced.waiting - 1

    def _held(self, round_: Round, clients: int) -> contextlib.AbstractContextManager[None]:
        federation = self.folder.federation
        users = self.folder.keys.users if federation.protocol.silos else clients
        seconds = hold_seconds(round_, users, len(federation.items), federation.reply_jitter)
        seconds += is_interpreting() * _HOLD_AN_ITEM * len(federation.items) * federation.reply_jitter
        return leaving_on_time(seconds, lambda at: self.folder.log("overran", round=round_.key, seconds=at))

    def _make(self, round_: Round, request: Request) -> str | None:
        """Fill the outbox, or say why not."""
        step = max(1, _BATCH_BYTES // report_bytes(round_))
        for start in range(0, len(request.clients), step):
            part = replace(request, clients=request.clients[start : start + step])
            if reason := reason_of(self.reply_to(Message(part.record(), _NODE, SUM))):
                return reason
        return None

    def _declined(self, error: Exception) -> Reason:
        refused = isinstance(error, RefusedError | ReportError)
        reason: Reason = (
            "over budget" if isinstance(error, BudgetError) else "refused" if refused else "failed"
        )
        self.folder.log("declined", reason=reason, cause=f"{type(error).__name__}: {error}"[:300])
        return reason
