"""A SuperLink inside the server's process, with the Fleet API alone.

Flower's control and runtime APIs are never mounted, so there is no port on which to start a run or send
code. Its node registry and node authentication are used as they are. Messages wait in a `Mailbox`, since
Flower's own store delivers each once at most, and does not tie a pushed message to the node that pushed it.
"""

import asyncio
import contextlib
import logging
import socket
import threading
import weakref
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Annotated, cast

import uvicorn
from fastapi import APIRouter, FastAPI, Request, Response
from flwr.common.constant import HEARTBEAT_MIN_INTERVAL, NOOP_ACCOUNT_NAME, NOOP_FLWR_AID
from flwr.proto import fleet_pb2 as fleet
from flwr.server.superlink.linkstate import InMemoryLinkState
from flwr.supercore.constant import FLWR_IN_MEMORY_DB_NAME, NodeStatus
from flwr.supercore.error import http_error_translator
from flwr.supercore.protobuf.routing import ProtobufRoute
from flwr.supercore.protobuf.translation import PROTOBUF_REQUEST_DEPENDENCY, ProtobufTranslationMiddleware
from flwr.superlink.config_loader import get_federation_manager, get_objectstore_linkstate_factories
from flwr.superlink.routers.fleet.node_auth import NodeAuthMiddleware
from flwr.superlink.routers.fleet.router import fleet_send_node_heartbeat
from starlette.middleware import Middleware
from starlette.middleware.base import BaseHTTPMiddleware, RequestResponseEndpoint

from veilrec.flower.gate import PUSH, NodeAuthenticator, TimedConnection
from veilrec.flower.grid import Mailbox
from veilrec.flower.wire import HOLD_SECONDS, check_values, from_wire, to_wire


class Link:
    """`enrolled` gives the public keys of the nodes that may connect, and is asked at each request."""

    def __init__(self, enrolled: Callable[[], Collection[bytes]], max_message_bytes: int) -> None:
        self._enrolled = enrolled
        _, self._states = get_objectstore_linkstate_factories(
            FLWR_IN_MEMORY_DB_NAME, get_federation_manager(is_simulation=False)
        )
        self._state = cast(InMemoryLinkState, self._states.state())
        self._registering = threading.Lock()
        self._loop, self._mail = asyncio.new_event_loop(), asyncio.Event()
        weakref.finalize(self, self._loop.close).atexit = False
        self._closing = False
        self._app = NodeAuthenticator(self._fleet_api(), enrolled, max_message_bytes)
        self.grid = Mailbox(self._online, lambda: self._loop.call_soon_threadsafe(self._wake))

    def node_id(self, public_key: bytes) -> int:
        with self._registering:
            return self._state.get_node_id_by_public_key(public_key) or self._state.create_node(
                NOOP_FLWR_AID, NOOP_ACCOUNT_NAME, public_key, 0
            )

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
        enrolled = self._enrolled()
        nodes = self._state.get_node_info(statuses=[NodeStatus.ONLINE])
        return {node.node_id for node in nodes if node.public_key in enrolled}

    def _wake(self) -> None:
        self._mail.set()
        self._mail.clear()

    def _fleet_api(self) -> FastAPI:
        router = APIRouter(prefix="/v1/fleet", route_class=ProtobufRoute)
        router.post("/send-node-heartbeat")(fleet_send_node_heartbeat)

        @router.post("/activate-node")
        async def activate(
            request: Annotated[fleet.ActivateNodeRequest, PROTOBUF_REQUEST_DEPENDENCY],
        ) -> fleet.ActivateNodeResponse:
            """Unlike Flower's own, this lets a node that has crashed come back at once."""
            node = self.node_id(request.public_key)
            self._state.acknowledge_node_heartbeat(node, HEARTBEAT_MIN_INTERVAL)
            return fleet.ActivateNodeResponse(node_id=node)

        @router.post("/pull-messages")
        async def pull(
            request: Annotated[fleet.PullMessagesRequest, PROTOBUF_REQUEST_DEPENDENCY],
        ) -> fleet.PullMessagesResponse:
            """Held open until there is a message, so that a node neither sleeps nor spins."""
            node = self._state.nodes[request.node.node_id]
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(HOLD_SECONDS):
                    while not self._closing and node.public_key in self._enrolled():
                        if message := self.grid.next_for(node.node_id):
                            return fleet.PullMessagesResponse(messages_list=[to_wire(message)])
                        await self._mail.wait()
            return fleet.PullMessagesResponse()

        @router.post("/push-messages")
        def push(
            request: Annotated[fleet.PushMessagesRequest, PROTOBUF_REQUEST_DEPENDENCY],
        ) -> fleet.PushMessagesResponse:
            for reply in request.messages_list[:1]:
                with contextlib.suppress(ValueError):
                    self.grid.answer(request.node.node_id, from_wire(reply))
            return fleet.PushMessagesResponse()

        api = FastAPI(
            openapi_url=None,
            redirect_slashes=False,
            middleware=[
                Middleware(BaseHTTPMiddleware, dispatch=http_error_translator),
                Middleware(BaseHTTPMiddleware, dispatch=_count_values),
                Middleware(ProtobufTranslationMiddleware),
                Middleware(NodeAuthMiddleware),
            ],
        )
        api.state.linkstate_factory = self._states
        api.include_router(router)
        return api


async def _count_values(request: Request, call_next: RequestResponseEndpoint) -> Response:
    if request.scope["path"] == PUSH:
        try:
            await asyncio.to_thread(check_values, await request.body(), fleet.PushMessagesRequest.DESCRIPTOR)
        except ValueError:
            return Response(status_code=400)
    return await call_next(request)
