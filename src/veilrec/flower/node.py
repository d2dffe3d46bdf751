"""A SuperNode's connection to the Fleet API, for a process that runs its own ClientApp.

It pulls messages and pushes replies. It never asks for a run or an app bundle, and listens on no port.
"""

import contextlib
import random
import ssl
import threading
from collections.abc import Callable, Iterator

import httpx
from flwr.proto import fleet_pb2 as fleet
from flwr.proto.heartbeat_pb2 import SendNodeHeartbeatRequest
from google.protobuf.message import DecodeError

from veilrec.errors import UnreachableError
from veilrec.flower import Message
from veilrec.flower.wire import (
    FLEET,
    HEARTBEAT_SECONDS,
    HOLD_SECONDS,
    MEDIA_TYPE,
    NodeKey,
    from_wire,
    parse,
    to_wire,
)

_STATUSES = {
    401: "the server does not accept this device: it is revoked or not enrolled, or its clock is wrong",
    413: "the server refuses a reply of this size",
}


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
    except (httpx.HTTPError, DecodeError, ValueError) as error:
        raise UnreachableError(f"no usable answer from the server: {error}") from error


class Connection:
    """`on_contact` is called whenever the server has confirmed that it counts this node as online.

    Flower's own client reads proxy settings, follows redirects and parses an answer of any size.
    """

    def __init__(self, client: httpx.Client, node_key: bytes, on_contact: Callable[[], object]) -> None:
        self._client, self._on_contact = client, on_contact
        self._key, self._node = NodeKey(node_key), fleet.PullMessagesRequest().node

    @contextlib.contextmanager
    def online(self) -> Iterator[None]:
        request = fleet.ActivateNodeRequest(public_key=self._key.public, heartbeat_interval=HEARTBEAT_SECONDS)
        with reaching():
            answer = self._post("activate-node", request.SerializeToString())
            self._node.node_id = fleet.ActivateNodeResponse.FromString(answer).node_id
        self._on_contact()
        stopped = threading.Event()
        threading.Thread(target=self._beat, args=[stopped], daemon=True).start()
        try:
            yield
        finally:
            stopped.set()

    def receive(self) -> Message | None:
        with reaching():
            body = self._post("pull-messages", fleet.PullMessagesRequest(node=self._node).SerializeToString())
            pulled = parse(fleet.PullMessagesResponse, body).messages_list
            return from_wire(pulled[0]) if pulled else None

    def send(self, reply: Message) -> None:
        request = fleet.PushMessagesRequest(node=self._node, messages_list=[to_wire(reply)])
        with reaching():
            self._post("push-messages", request.SerializeToString())

    def _beat(self, stopped: threading.Event) -> None:
        """At secret intervals, since work on a history can delay a heartbeat."""
        request = SendNodeHeartbeatRequest(node=self._node, heartbeat_interval=HEARTBEAT_SECONDS)
        while not stopped.wait(random.SystemRandom().uniform(0.4, 0.8) * HEARTBEAT_SECONDS):
            with contextlib.suppress(UnreachableError), reaching():
                self._post("send-node-heartbeat", request.SerializeToString())
                self._on_contact()

    def _post(self, call: str, body: bytes) -> bytes:
        headers = {"content-type": MEDIA_TYPE, **self._key.headers()}
        response = self._client.post(FLEET + call, content=body, headers=headers)
        return response.raise_for_status().content
