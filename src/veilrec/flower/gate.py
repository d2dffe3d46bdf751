"""Who may use the server's port, and for how much. Flower reads a whole body before it authenticates."""

import asyncio
from base64 import b64decode
from collections import defaultdict
from collections.abc import Callable, Collection
from datetime import UTC, datetime

from flwr.common.constant import SYSTEM_TIME_TOLERANCE, TIMESTAMP_HEADER, TIMESTAMP_TOLERANCE
from flwr.supercore.constant import FLEET_HTTP_PUBLIC_KEY_HEADER, FLEET_HTTP_SIGNATURE_HEADER
from flwr.supercore.primitives.asymmetric import bytes_to_public_key, verify_signature
from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send
from uvicorn.protocols.http.h11_impl import H11Protocol

from veilrec.flower.wire import FLEET, HEALTH

PUSH = f"{FLEET}push-messages"
_SMALL_REQUEST_BYTES = 4096
_STRANGER_SECONDS = 10
# A node needs one for its messages and one for its heartbeats.
_CONNECTIONS_EACH = 4


class TimedConnection(H11Protocol):
    """A connection. It is cut unless a node soon signs a request on it.

    Uvicorn's default parser, unlike h11, takes headers of any length.
    """

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self.app_state = {"visit": self}
        self.dismissal = self.loop.call_later(_STRANGER_SECONDS, transport.abort)


class NodeAuthenticator:
    """`enrolled` gives the public keys of the nodes that may connect, and is asked at each request."""

    def __init__(self, api: ASGIApp, enrolled: Callable[[], Collection[bytes]], max_push_bytes: int) -> None:
        self._api, self._enrolled, self._max_push_bytes = api, enrolled, max_push_bytes
        self._visits: dict[bytes, list[TimedConnection]] = defaultdict(list)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        status = self._verdict(scope["path"], Headers(scope=scope), scope["state"]["visit"])
        await (Response(status_code=status) if status else self._api)(scope, receive, send)

    def _verdict(self, path: str, headers: Headers, visit: TimedConnection) -> int | None:
        if not path.startswith(FLEET):
            return 204 if path == HEALTH else 404
        if (node := self._signer(headers)) is None:
            return 401
        self._welcome(node, visit)
        if "transfer-encoding" in headers:
            return 411
        limit = self._max_push_bytes if path == PUSH else _SMALL_REQUEST_BYTES
        return 413 if int(headers.get("content-length", 0)) > limit else None

    def _signer(self, headers: Headers) -> bytes | None:
        """The enrolled node that has signed lately, if any. Its public key alone is no secret."""
        try:
            key, stamp = b64decode(headers[FLEET_HTTP_PUBLIC_KEY_HEADER]), headers[TIMESTAMP_HEADER]
            signature = b64decode(headers[FLEET_HTTP_SIGNATURE_HEADER])
            age = (datetime.now(UTC) - datetime.fromisoformat(stamp)).total_seconds()
            is_signed = (
                key in self._enrolled()
                and -SYSTEM_TIME_TOLERANCE < age < TIMESTAMP_TOLERANCE + SYSTEM_TIME_TOLERANCE
                and verify_signature(bytes_to_public_key(key), stamp.encode(), signature)
            )
        except (KeyError, ValueError, TypeError):
            return None
        return key if is_signed else None

    def _welcome(self, node: bytes, visit: TimedConnection) -> None:
        """Each connection can tie up a whole message, so a node keeps only those that it used last."""
        visit.dismissal.cancel()
        others = [other for other in self._visits[node] if other is not visit and other in other.connections]
        if len(others) == _CONNECTIONS_EACH:
            others.pop(0).transport.abort()
        self._visits[node] = [*others, visit]
