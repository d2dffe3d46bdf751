"""gRPC with mutual TLS between the server and one other party. Both ends pin each other's certificate."""

import contextlib
import functools
import threading
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc

from veilrec.aggregators.frames import Method, answering, request
from veilrec.aggregators.helper import HelperService
from veilrec.aggregators.key_holder import KeyHolderService
from veilrec.errors import BudgetError, RefusedError, ReportError, StorageError, UnreachableError
from veilrec.privacy.rounds import Round
from veilrec.protocol.folder import PartyFolder
from veilrec.protocol.keys import TLS_NAME, Card
from veilrec.protocol.options import MAX_CLIENTS, checked, listen
from veilrec.protocol.reports import ENVELOPE_ROOM

_SERVICE = "veilrec.v1.Aggregator"
# Only these answers are verdicts. Every other failure says nothing about the request.
_VERDICTS = {
    ReportError: grpc.StatusCode.INVALID_ARGUMENT,
    BudgetError: grpc.StatusCode.PERMISSION_DENIED,
    RefusedError: grpc.StatusCode.FAILED_PRECONDITION,
}
_CALL_SECONDS = 3600
# A voucher or a token, its client's id and where it ends.
_VOUCHER_BYTES = ENVELOPE_ROOM + 16
# gRPC sends a status in its headers, and may drop a call whose headers pass 8 KiB.
_REASON_CHARACTERS = 300


def _size_options(limit: int) -> list[tuple[str, Any]]:
    """Compression is off, so that a small message cannot stand for a large one."""
    return [("grpc.max_receive_message_length", limit), ("grpc.compression_enabled_algorithms_bitset", 1)]


@contextlib.contextmanager
def serving(home: PartyFolder, methods: Mapping[str, Method], address: str) -> Iterator[grpc.Server]:
    """Only the federation's server can connect, and this party itself for health checks."""
    one_at_a_time = threading.Lock()
    answers = {name: answering(method) for name, method in methods.items()}

    def handle(name: str, frame: bytes, context: grpc.ServicerContext) -> bytes:
        try:
            with one_at_a_time:
                return answers[name](frame)
        except (ReportError, RefusedError) as error:
            reason = str(error)[:_REASON_CHARACTERS]
            home.log("rejected" if isinstance(error, ReportError) else "refused", call=name, reason=reason)
            return context.abort(_VERDICTS[type(error)], reason)
        except (StorageError, OSError) as error:
            home.log("failed", call=name, reason=str(error))
            return context.abort(grpc.StatusCode.UNAVAILABLE, "its storage has failed")

    options = [("grpc.so_reuseport", 0), ("grpc.http2.min_ping_interval_without_data_ms", 5000)]
    # A release comes with a voucher for each of its reports.
    options += _size_options(home.federation.max_message_bytes + MAX_CLIENTS * _VOUCHER_BYTES)
    server = grpc.server(ThreadPoolExecutor(2), options=options)
    handlers = {
        name: grpc.unary_unary_rpc_method_handler(functools.partial(handle, name)) for name in methods
    }
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(_SERVICE, handlers)])
    health_pb2_grpc.add_HealthServicer_to_server(health.HealthServicer(), server)
    identity, trusted = home.tls.read_bytes(), home.federation.server.certificate + home.card.certificate
    credentials = grpc.ssl_server_credentials(
        [(identity, identity)], trusted.encode(), require_client_auth=True
    )
    # gRPC's own error does not say why a port cannot be had.
    listen(address).close()
    server.add_secure_port(address, credentials)
    server.start()
    try:
        yield server
    finally:
        server.stop(grace=1).wait()


class Channel:
    def __init__(self, home: PartyFolder, card: Card, address: str | None = None) -> None:
        self.address, identity = checked(address or card.address), home.tls.read_bytes()
        options = [
            ("grpc.ssl_target_name_override", TLS_NAME),
            ("grpc.enable_http_proxy", 0),
            ("grpc.service_config_disable_resolution", 1),
            ("grpc.initial_reconnect_backoff_ms", 200),
            ("grpc.max_reconnect_backoff_ms", 1000),
            ("grpc.dns_min_time_between_resolutions_ms", 1000),
            ("grpc.keepalive_time_ms", 10_000),
            ("grpc.http2.max_pings_without_data", 0),
        ]
        credentials = grpc.ssl_channel_credentials(card.certificate.encode(), identity, identity)
        options += _size_options(home.federation.max_message_bytes)
        self._channel = grpc.secure_channel(f"dns:///{self.address}", credentials, options)

    def call(self, method: str, round_: Round, **fields: Any) -> bytes:
        with self._translated():
            return self._channel.unary_unary(f"/{_SERVICE}/{method}")(request(round_, fields), _CALL_SECONDS)

    def check_health(self) -> None:
        with self._translated():
            health_pb2_grpc.HealthStub(self._channel).Check(health_pb2.HealthCheckRequest(), 5)

    @contextlib.contextmanager
    def _translated(self) -> Iterator[None]:
        try:
            yield
        except grpc.RpcError as error:
            for kind, code in _VERDICTS.items():
                if error.code() == code:
                    raise kind(f"{self.address} refuses: {error.details()}") from error
            raise UnreachableError(f"no usable answer from {self.address}: {_cause(error)}") from error


def _cause(error: grpc.RpcError) -> str:
    details = error.details() or error.code().name
    if "Connection refused" in details:
        return "nothing listens there; start the helper or key holder"
    if "CERTIFICATE_VERIFY_FAILED" in details:
        return "whatever listens there is not this federation's helper or key holder"
    if error.code() == grpc.StatusCode.UNIMPLEMENTED:
        return "it runs another version of veilrec"
    return details


SERVICES = {"helper": HelperService, "key-holder": KeyHolderService}


def run_service(home: PartyFolder, listen: str | None = None) -> None:
    address = listen or home.card.address
    with home.running(), serving(home, SERVICES[home.role](home).methods(), address) as server:
        nodes = len(home.enrolment().active)
        home.log("listening", address=address, federation=home.fingerprint, nodes=nodes)
        server.wait_for_termination()
