"""A SuperNode's connection to the Fleet API, for a process that runs its own ClientApp.

It pulls messages and pushes replies. It never asks for a run or an app bundle, and listens on no port.
"""

import contextlib
import ssl
import threading
from collections.abc import Callable, Iterator

import httpx
from flwr.common.constant import HEARTBEAT_MIN_INTERVAL
from flwr.common.serde import message_from_proto, message_to_proto
from flwr.proto import fleet_pb2 as fleet
from flwr.proto.heartbeat_pb2 import SendNodeHeartbeatRequest
from flwr.proto.node_pb2 import Node
from flwr.supercore.primitives import asymmetric
from flwr.supernode.fleet_http_client import FleetHttpClient
from flwr.supernode.node_auth_http_interceptor import NodeAuthHttpInterceptor

from veilrec.errors import UnreachableError
from veilrec.flower import Message

HEALTH = "/health"
HOLD_SECONDS = 15
"""How long the server may hold a node's request for a message."""

_STATUSES = {
    401: "the server does not accept this device: it is revoked or not enrolled, or its clock is wrong",
    413: "the server refuses a reply of this size",
}


def new_node_key() -> tuple[bytes, bytes]:
    """(private, public), as Flower's node authentication wants them."""
    private, public = asymmetric.generate_key_pairs()
    return asymmetric.private_key_to_bytes(private), asymmetric.public_key_to_bytes(public)


def https_client(address: str, certificate: str, max_message_bytes: int = 0) -> httpx.Client:
    """Reaches the holder of `certificate` at `address`, and follows no proxy setting or redirect."""

    def check_size(response: httpx.Response) -> None:
        headers = response.headers
        unbounded = "content-encoding" in headers or "transfer-encoding" in headers
        length = headers.get("content-length", "0" if response.status_code == 204 else "")
        if unbounded or not length or int(length) > max_message_bytes:
            raise UnreachableError("the server sent a message past the federation's size limit")

    # The one trusted certificate is the server's own, so its name adds nothing.
    trust = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    trust.check_hostname, trust.minimum_version = False, ssl.TLSVersion.TLSv1_3
    trust.load_verify_locations(cadata=certificate)
    return httpx.Client(
        base_url=f"https://{address}",
        verify=trust,
        trust_env=False,
        timeout=httpx.Timeout(2 * HOLD_SECONDS, connect=5),
        event_hooks={"response": [check_size]},
    )


@contextlib.contextmanager
def reaching() -> Iterator[None]:
    """Turns every failure of a request into an UnreachableError."""
    try:
        yield
    except httpx.HTTPStatusError as error:
        status = error.response.status_code
        raise UnreachableError(_STATUSES.get(status, f"the server answered with status {status}")) from error
    except (httpx.HTTPError, ValueError, TypeError) as error:
        raise UnreachableError(f"no usable answer from the server: {error}") from error


class Connection:
    """`on_contact` is called whenever the server has confirmed that it counts this node as online."""

    def __init__(self, client: httpx.Client, node_key: bytes, on_contact: Callable[[], object]) -> None:
        private = asymmetric.bytes_to_private_key(node_key)
        self._public_key, self._on_contact = asymmetric.public_key_to_bytes(private.public_key()), on_contact
        self._fleet = FleetHttpClient(
            str(client.base_url),
            interceptors=[NodeAuthHttpInterceptor(private, private.public_key())],
            verify=ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT),
        )
        self._fleet.close()
        self._fleet._client = client
        self._node = Node()

    @contextlib.contextmanager
    def online(self) -> Iterator[None]:
        with reaching():
            request = fleet.ActivateNodeRequest(
                public_key=self._public_key, heartbeat_interval=HEARTBEAT_MIN_INTERVAL
            )
            self._node = Node(node_id=self._fleet.ActivateNode(request).node_id)
        self._on_contact()
        stopped = threading.Event()
        threading.Thread(target=self._beat, args=[stopped], daemon=True).start()
        try:
            yield
        finally:
            stopped.set()

    def receive(self) -> Message | None:
        with reaching():
            pulled = self._fleet.PullMessages(fleet.PullMessagesRequest(node=self._node)).messages_list
            return message_from_proto(pulled[0]) if pulled else None

    def send(self, reply: Message) -> None:
        request = fleet.PushMessagesRequest(node=self._node, messages_list=[message_to_proto(reply)])
        with reaching():
            self._fleet.PushMessages(request)

    def _beat(self, stopped: threading.Event) -> None:
        request = SendNodeHeartbeatRequest(node=self._node, heartbeat_interval=HEARTBEAT_MIN_INTERVAL)
        while not stopped.wait(0.8 * HEARTBEAT_MIN_INTERVAL):
            with contextlib.suppress(UnreachableError), reaching():
                self._fleet.SendNodeHeartbeat(request)
                self._on_contact()
