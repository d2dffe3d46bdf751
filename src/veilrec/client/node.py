"""A device's long-lived process: it runs the installed ClientApp on whatever messages the server has."""

import random
import time

from veilrec.client.app import client_app
from veilrec.client.reporting import DeviceClients, dither
from veilrec.client.store import CONTACT, Store
from veilrec.errors import BudgetError, RefusedError, ReportError, UnreachableError, require_extra
from veilrec.flower import Message, RecordDict, local_context
from veilrec.flower.messages import MODEL, SUM, Request, read_model, refusal
from veilrec.flower.node import Connection, https_client
from veilrec.protocol.federation import MAX_TEXT_BYTES
from veilrec.protocol.folder import PartyFolder
from veilrec.protocol.options import checked

_LEAST_PAUSE, _LONGEST_PAUSE = 0.2, 10.0


class Device:
    def __init__(self, folder: PartyFolder) -> None:
        self.folder, self.store = folder, Store(folder)
        self._app = client_app(lambda _: DeviceClients.of(self.store), self.store.screen.decode)

    def reply_to(self, message: Message) -> Message:
        """The details of a failure go to the device's own log. The server gets one of three fixed words."""
        try:
            with self.store.lock:
                return self._handle(message)
        except Exception as error:
            refused = isinstance(error, RefusedError | ReportError)
            reason = "over budget" if isinstance(error, BudgetError) else "refused" if refused else "failed"
            self.folder.log("declined", reason=reason, cause=f"{type(error).__name__}: {error}"[:300])
            return Message(refusal(reason), reply_to=message)

    def run(self, server: str | None = None) -> None:
        """Serve until the owner withdraws. An absent server is tried less often the longer it is away."""
        folder, federation = self.folder, self.folder.federation
        if self.store.is_withdrawn:
            raise RefusedError(f"{folder.path} has withdrawn; `veilrec deploy rejoin` undoes that")
        if federation.protocol.aggregation == "ckks":
            require_extra("ckks", "a device in a ckks federation")
        address = checked(server or federation.server.address)
        client = https_client(address, federation.server.certificate, federation.max_message_bytes)
        connection = Connection(client, folder.keys.node, (folder.path / CONTACT).touch)
        with folder.running(), client:
            folder.log("started", server=address, federation=folder.fingerprint)
            self._stay_online(connection)
            folder.log("withdrawn")

    def _stay_online(self, connection: Connection) -> None:
        last_seen, complaint = time.monotonic(), ""
        while not self.store.is_withdrawn:
            try:
                with connection.online():
                    while not self.store.is_withdrawn:
                        self._answer_one(connection)
                        last_seen, complaint = time.monotonic(), ""
            except UnreachableError as error:
                if str(error) != complaint:
                    complaint = str(error)
                    self.folder.log("offline", reason=complaint)
                pause = min(max((time.monotonic() - last_seen) / 20, _LEAST_PAUSE), _LONGEST_PAUSE)
                time.sleep(pause * random.uniform(0.5, 1))

    def _answer_one(self, connection: Connection) -> None:
        message = connection.receive()
        if message and not self.store.is_withdrawn:
            reply = self.reply_to(message)
            dither(self.folder.federation.reply_jitter)
            connection.send(reply)

    def _handle(self, message: Message) -> Message:
        if not message.has_content():
            raise RefusedError("the message is empty")
        if message.metadata.message_type == MODEL:
            self.store.keep_model(read_model(message.content))
            self.folder.log("model")
            return Message(RecordDict(), reply_to=message)
        if message.metadata.message_type != SUM:
            raise RefusedError("a device answers rounds and takes models, and does nothing else")
        if len(Request.read(message.content).round_json) > MAX_TEXT_BYTES:
            raise RefusedError("the round's terms are too long")
        return self._app(message, local_context())
