"""The server's port. Devices join, sync, fetch files and upload reports there, and can do nothing else."""

import asyncio
import contextlib
import functools
import hashlib
import ipaddress
import os
import re
import socket
import sqlite3
import threading
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import uvicorn
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send
from uvicorn.protocols.http.h11_impl import H11Protocol

from veilrec.aggregators.members import Holder, Members
from veilrec.errors import RefusedError, StorageError
from veilrec.protocol import calls
from veilrec.protocol.calls import HOLD_SECONDS, PIECE_BYTES, Contact, File, Notice
from veilrec.protocol.folder import PartyFolder
from veilrec.protocol.options import JobOptions
from veilrec.server.uploads import OpenRound

_FILE = re.compile(rf"{calls.FILES}/([0-9a-f]{{64}})/([0-9]{{1,12}})")
_PIECE = re.compile(rf"{calls.REPORTS}/([0-9a-f]{{1,64}}-[0-9]{{1,10}})" + r"/([0-9]{1,15})" * 3)
_TERMS = re.compile(rf"{calls.TERMS}/(all|[0-9]{{1,9}})/([0-9]{{1,12}})")
_SMALL_BYTES = 1 << 15
_STRANGER_SECONDS, _CALL_SECONDS = 20, 300
# A connection takes a third of a megabyte. The server's own files need descriptors too.
_MOST_CONNECTIONS = min(4000, os.sysconf("SC_OPEN_MAX") // 2) if os.name == "posix" else 4000


def source_of(host: str) -> ipaddress.IPv4Network | ipaddress.IPv6Network:
    """The addresses that one subscriber has."""
    return ipaddress.ip_network((host.partition("%")[0], 56 if ":" in host else 32), strict=False)


class Listener(socket.socket):
    """When it is full, it cuts the oldest connections of the sources that have most."""

    def __init__(self, listener: socket.socket) -> None:
        super().__init__(fileno=listener.detach())
        self._open: list[tuple[object, socket.socket]] = []

    def accept(self) -> tuple[socket.socket, Any]:
        if len(self._open) >= _MOST_CONNECTIONS:
            self._make_room()
            # The event loop must close those before more come in.
            raise BlockingIOError
        connection, address = super().accept()
        self._open.append((source_of(address[0]), connection))
        return connection, address

    def _make_room(self) -> None:
        live = [(source, own) for source, own in reversed(self._open) if own.fileno() >= 0]
        newer, places = Counter[object](), {}
        for source, own in live:
            newer[source] += 1
            places[own] = newer[source]
        cut = set(sorted(places, key=places.__getitem__)[_MOST_CONNECTIONS * 9 // 10 :])
        for own in cut:
            with contextlib.suppress(OSError):
                own.shutdown(socket.SHUT_RDWR)
        self._open = [(source, own) for source, own in reversed(live) if own not in cut]


class TimedConnection(H11Protocol):
    """It is cut if it brings no call, or one that takes too long. The default parser has no size limit."""

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self.app_state = {"connection": self}
        self._dismissal = self.loop.call_later(_STRANGER_SECONDS, transport.abort)

    def connection_lost(self, exc: Exception | None) -> None:
        self._dismissal.cancel()
        super().connection_lost(exc)

    def prolong(self) -> None:
        self._dismissal.cancel()
        self._dismissal = self.loop.call_later(_CALL_SECONDS, self.transport.abort)


class Port:
    def __init__(
        self, folder: PartyFolder, members: Members, joins_an_hour: int = JobOptions().join_rate
    ) -> None:
        self._folder, self._members, self._joins_an_hour = folder, members, joins_an_hour
        self._hour, self._joins = 0, Counter[object]()
        self.counts = Counter(dict.fromkeys(["joins", "syncs", "received_bytes", "sent_bytes"], 0))
        self.round: OpenRound | None = None
        self._files: dict[str, dict[str, bytes]] = {}
        self._updates = functools.lru_cache(4)(lambda _head, since: folder.terms(since))
        # Apart, so that no stranger can push the dearest answer out of the cache.
        self._terms = functools.lru_cache(1)(lambda _head: folder.terms())
        self._model: File | None = None
        self._served: set[bytes] = set()
        self._fetching = threading.Event()
        self._loop: asyncio.AbstractEventLoop | None = None
        self._news = asyncio.Event()

    @contextlib.contextmanager
    def serving(self, listener: socket.socket) -> Iterator[None]:
        listener = Listener(listener)
        config = uvicorn.Config(
            self._app,
            interface="asgi3",
            http=TimedConnection,
            ssl_certfile=self._folder.tls,
            lifespan="off",
            ws="none",
            # Anyone can cause its complaints, and they quote what was sent.
            log_level="critical",
            proxy_headers=False,
            server_header=False,
            # It runs from when an answer is handed to the kernel, and a slow device may still be reading it.
            timeout_keep_alive=_CALL_SECONDS,
            timeout_graceful_shutdown=1,
        )
        config.load()
        server, stop = uvicorn.Server(config), asyncio.Event()
        server.lifespan = config.lifespan_class(config)

        async def serve() -> None:
            # Uvicorn's own loop would wake ten times a second.
            await server.startup([listener])
            await stop.wait()
            # Asyncio leaves a socket open that it accepts just before it closes. Windows has no such reader.
            with contextlib.suppress(NotImplementedError):
                loop.remove_reader(listener)
            await asyncio.sleep(0)
            await server.shutdown([listener])
            # A handshake under way is no connection yet, and its device would wait for its own timeout.
            handshakes = [task for task in asyncio.all_tasks() if task is not asyncio.current_task()]
            for task in handshakes:
                task.cancel()
            await asyncio.gather(*handshakes, return_exceptions=True)
            for connection in list(server.server_state.connections):
                connection.transport.abort()
            await loop.shutdown_default_executor()

        loop = self._loop = asyncio.new_event_loop()
        self._news = asyncio.Event()
        thread = threading.Thread(target=loop.run_until_complete, args=[serve()], daemon=True)
        thread.start()
        try:
            yield
        finally:
            self._loop = None
            loop.call_soon_threadsafe(self._news.set)
            loop.call_soon_threadsafe(stop.set)
            thread.join()
            loop.close()

    def database(self, round_key: str) -> Path:
        return self._folder.path / "rounds" / f"{round_key}.sqlite"

    def figures(self) -> dict[str, float]:
        figures: dict[str, float] = {f"{name}_total": count for name, count in self.counts.items()}
        if round_ := self.round:
            figures |= {
                "round_target": round_.round.cohort,
                "round_accepted": len(round_.tally.accepted),
                "round_unverified": len(round_.unverified),
                "round_rejected": round_.rejected,
                "round_declined": len(round_.declined),
                "round_deadline_seconds": round_.deadline,
            }
        return figures | {"clients": len(self._members)}

    def publish(self, shelf: str, *contents: bytes) -> list[File]:
        """Let devices fetch these, in place of what was on `shelf`."""
        files = list(map(File.of, contents))
        self._files = self._files | {shelf: {f.digest: own for f, own in zip(files, contents, strict=True)}}
        return files

    @contextlib.contextmanager
    def offering(self, round_: OpenRound) -> Iterator[None]:
        self.round = round_
        self._announce()
        try:
            yield
        finally:
            self.round = None
            round_.close()

    def serve_model(self, packed: bytes) -> None:
        (model,) = self.publish("model", packed)
        if model != self._model:
            self._model, self._served = model, set()
            self._announce()

    def await_delivery(self, quiet: float, longest: float) -> int:
        """Until each node has the model, or none has fetched any of it for `quiet` seconds. How many have."""
        deadline, nodes = time.monotonic() + longest, len(self._members.nodes())
        while len(self._served) < nodes and self._fetching.wait(min(quiet, deadline - time.monotonic())):
            self._fetching.clear()
            if time.monotonic() > deadline:
                break
        return len(self._served)

    def _announce(self) -> None:
        if self._loop:
            self._loop.call_soon_threadsafe(self._news.set)
            self._loop.call_soon_threadsafe(self._news.clear)

    async def _app(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            result = await self._answer(Request(scope, receive))
        except (ValueError, ClientDisconnect):
            result = 400
        except (StorageError, OSError, sqlite3.Error) as error:
            self._folder.log("failed", reason=str(error))
            result = 503
        if not isinstance(result, Response):
            result = Response(status_code=result) if isinstance(result, int) else Response(result)
        await result(scope, receive, send)

    async def _answer(self, request: Request) -> Response | bytes | int:
        """A body or an HTTP status. A request's own body is read last."""
        path, prolong = request.scope["path"], request.scope["state"]["connection"].prolong
        if path == calls.HEALTH:
            prolong()
            return 204
        if wanted := _FILE.fullmatch(path):
            prolong()
            return self._file(wanted[1], int(wanted[2]))
        if wanted := _TERMS.fullmatch(path):
            prolong()
            head, start = self._folder.federation.head, int(wanted[2])
            terms = self._terms(head) if wanted[1] == "all" else self._updates(head, int(wanted[1]))
            return terms[start : start + PIECE_BYTES]
        if path == calls.JOIN:
            if not self._may_join(request.scope["client"][0]):
                return 429
            record = await _read(request, _SMALL_BYTES)
            return 413 if record is None else await asyncio.to_thread(self._join, record)
        if not (piece := _PIECE.fullmatch(path)) and path != calls.SYNC:
            return 404
        signed = calls.signer(request.headers.get("authorization", ""), self._folder.fingerprint, path)
        if signed is None or (node := self._members.node(signed[0])) is None:
            return 401
        prolong()
        if (body := await _read(request, PIECE_BYTES if piece else _SMALL_BYTES)) is None:
            return 413
        if hashlib.sha256(body).digest() != signed[1]:
            return 400
        if piece:
            client, size, start = map(int, piece.groups()[1:])
            return await asyncio.to_thread(self._put, node, piece[1], client, size, start, body)
        return (await self._sync(node, Contact.model_validate_json(body))).model_dump_json().encode()

    def _may_join(self, host: str) -> bool:
        """A private address may be a reverse proxy's, and stand for every device."""
        if (hour := int(time.monotonic() // 3600)) != self._hour:
            self._hour, self._joins = hour, Counter()
        self._joins[source := source_of(host)] += 1
        return not ipaddress.ip_address(host).is_global or self._joins[source] <= self._joins_an_hour

    def _join(self, record: bytes) -> Response | int:
        try:
            self._members.admit(record)
        except RefusedError as error:
            return Response(str(error), 403)
        self.counts["joins"] += 1
        return 204

    def _file(self, digest: str, start: int) -> bytes | int:
        for shelf, files in self._files.items():
            if digest in files:
                piece = files[digest][start : start + PIECE_BYTES]
                self.counts["sent_bytes"] += len(piece)
                if shelf == "model":
                    self._fetching.set()
                return piece
        # It may be the query of a round that a restarted server is about to take up.
        return 404 if "round" in self._files else 503

    def _put(self, node: Holder, key: str, client: int, size: int, start: int, piece: bytes) -> int:
        if self._members.get(client) != node.signing_key:
            return 401
        if (round_ := self.round) is None or round_.round.key != key:
            return 503 if self.database(key).exists() and not round_ else 409
        self.counts["received_bytes"] += len(piece)
        return 204 if round_.put(client, size, start, piece) else 409

    async def _sync(self, node: Holder, contact: Contact) -> Notice:
        """A device that waits is held until there is news for it, so that it neither sleeps nor spins."""
        self.counts["syncs"] += 1
        clients, notice = self._members.clients_of(node), Notice()
        if contact.declines and (round_ := self.round) and round_.round.key == contact.declines[0]:
            round_.decline(clients, contact.declines[1])
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(HOLD_SECONDS):
                while self._members.node(node.signing_key):
                    model, round_ = self._model, self.round
                    if model and model.digest == contact.model:
                        if node.signing_key not in self._served:
                            self._served.add(node.signing_key)
                            self._fetching.set()
                        model = None
                    offer = round_.offer(clients) if round_ else None
                    notice = Notice(version=self._folder.federation.version, offer=offer, model=model)
                    if notice.offer or model or not (contact.waits and self._loop):
                        break
                    await self._news.wait()
        return notice


async def _read(request: Request, limit: int) -> bytes | None:
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > limit:
            return None
    return bytes(body)
