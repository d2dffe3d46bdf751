"""The server's port: the four calls of Flower's Fleet API that a node needs, and nothing else.

So there is no port on which to start a run or send code. Flower's own SuperLink reads a whole body before it
authenticates, delivers each message once at most, and does not tie a reply to the node that pushed it.
"""

import asyncio
import contextlib
import logging
import socket
import threading
import time
import weakref
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from pathlib import Path

import uvicorn
from flwr.proto import fleet_pb2 as fleet
from flwr.proto.heartbeat_pb2 import SendNodeHeartbeatRequest, SendNodeHeartbeatResponse
from google.protobuf.message import DecodeError
from google.protobuf.message import Message as Proto
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send
from uvicorn.protocols.http.h11_impl import H11Protocol

from veilrec.flower.grid import Mailbox
from veilrec.flower.wire import (
    FLEET,
    HEALTH,
    HEARTBEAT_SECONDS,
    HOLD_SECONDS,
    MEDIA_TYPE,
    from_wire,
    parse,
    signer,
    to_wire,
)

_REQUESTS = {
    f"{FLEET}activate-node": fleet.ActivateNodeRequest,
    f"{FLEET}send-node-heartbeat": SendNodeHeartbeatRequest,
    f"{FLEET}pull-messages": fleet.PullMessagesRequest,
    f"{FLEET}push-messages": fleet.PushMessagesRequest,
}
_SMALL_REQUEST_BYTES = 4096
_STRANGER_SECONDS = 10
# A node needs one for its messages and one for its heartbeats.
_CONNECTIONS_EACH = 4
# Flower keeps 0 and 1 for the server.
_FIRST_NODE = 2


class TimedConnection(H11Protocol):
    """It is cut unless a node soon signs a request on it. Uvicorn's default parser takes endless headers."""

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self.app_state = {"connection": self}
        self.dismissal = self.loop.call_later(_STRANGER_SECONDS, transport.abort)


class Link:
    """`enrolled` gives the public keys of the nodes that may connect, and is asked at each request."""

    def __init__(self, enrolled: Callable[[], Collection[bytes]], max_message_bytes: int) -> None:
        self._enrolled, self._max_message_bytes = enrolled, max_message_bytes
        self._ids: dict[bytes, int] = {}
        self._online_until: dict[bytes, float] = {}
        self._connections: dict[bytes, list[TimedConnection]] = defaultdict(list)
        self._registering = threading.Lock()
        self._loop, self._mail = asyncio.new_event_loop(), asyncio.Event()
        weakref.finalize(self, self._loop.close).atexit = False
        self._closing = False
        self.grid = Mailbox(self._online, lambda: self._loop.call_soon_threadsafe(self._wake))

    def node_id(self, public_key: bytes) -> int:
        with self._registering:
            return self._ids.setdefault(public_key, _FIRST_NODE + len(self._ids))

    @contextlib.contextmanager
    def serving(self, listener: socket.socket, tls_identity: Path) -> Iterator[Mailbox]:
        # Anyone can cause these libraries' complaints, and they quote what was sent.
        logging.getLogger("flwr").disabled = True
        config = uvicorn.Config(
            self._app,
            interface="asgi3",
            http=TimedConnection,
            ssl_certfile=tls_identity,
            lifespan="off",
            ws="none",
            log_level="critical",
            proxy_headers=False,
            server_header=False,
            # Longer than a node keeps an idle connection, or it could send on one that is being closed.
            timeout_keep_alive=HOLD_SECONDS,
            timeout_graceful_shutdown=1,
        )
        server = uvicorn.Server(config)
        config.load()

        async def serve() -> None:
            await server.serve([listener])
            # A node that connected during the shutdown would otherwise wait for an answer until it timed out.
            for connection in list(server.server_state.connections):
                connection.transport.abort()
            await asyncio.sleep(0)

        thread = threading.Thread(target=self._loop.run_until_complete, args=[serve()], daemon=True)
        thread.start()
        try:
            yield self.grid
        finally:
            self._closing = server.should_exit = True
            self._loop.call_soon_threadsafe(self._wake)
            thread.join()

    def _online(self) -> set[int]:
        enrolled, now, heard = self._enrolled(), time.monotonic(), self._online_until.copy()
        return {self._ids[key] for key, until in heard.items() if now < until and key in enrolled}

    def _wake(self) -> None:
        self._mail.set()
        self._mail.clear()

    async def _app(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            result = await self._answer(Request(scope, receive))
        except (ValueError, DecodeError, ClientDisconnect):
            result = 400
        if isinstance(result, int):
            await Response(status_code=result)(scope, receive, send)
        else:
            await Response(result.SerializeToString(), media_type=MEDIA_TYPE)(scope, receive, send)

    async def _answer(self, request: Request) -> Proto | int:
        """The call's answer, or an HTTP status. The body is read last."""
        if (kind := _REQUESTS.get(request.scope["path"])) is None:
            return 204 if request.scope["path"] == HEALTH else 404
        if (key := signer(request.headers, self._enrolled())) is None:
            return 401
        self._welcome(key, request.scope["state"]["connection"])
        if "transfer-encoding" in request.headers:
            return 411
        limit = self._max_message_bytes if kind is fleet.PushMessagesRequest else _SMALL_REQUEST_BYTES
        if int(request.headers.get("content-length", 0)) > limit:
            return 413
        call, node = await asyncio.to_thread(parse, kind, await request.body()), self.node_id(key)
        if call.public_key != key if kind is fleet.ActivateNodeRequest else call.node.node_id != node:
            return 401
        if kind is fleet.PullMessagesRequest:
            return await self._pull(key, node)
        if kind is fleet.PushMessagesRequest:
            for reply in call.messages_list[:1]:
                with contextlib.suppress(ValueError):
                    self.grid.answer(node, await asyncio.to_thread(from_wire, reply))
            return fleet.PushMessagesResponse()
        # A node may miss one heartbeat, and one that has crashed may come back at once.
        self._online_until[key] = time.monotonic() + 2 * HEARTBEAT_SECONDS
        if kind is fleet.ActivateNodeRequest:
            return fleet.ActivateNodeResponse(node_id=node)
        return SendNodeHeartbeatResponse(success=True)

    async def _pull(self, key: bytes, node: int) -> Proto:
        """Held open until there is a message, so that a node neither sleeps nor spins."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(HOLD_SECONDS):
                while not self._closing and key in self._enrolled():
                    if message := self.grid.next_for(node):
                        return fleet.PullMessagesResponse(messages_list=[to_wire(message)])
                    await self._mail.wait()
        return fleet.PullMessagesResponse()

    def _welcome(self, key: bytes, connection: TimedConnection) -> None:
        """Each connection can tie up a whole message, so a node keeps only those that it used last."""
        connection.dismissal.cancel()
        others = [own for own in self._connections[key] if own is not connection and own in own.connections]
        if len(others) == _CONNECTIONS_EACH:
            others.pop(0).transport.abort()
        self._connections[key] = [*others, connection]
