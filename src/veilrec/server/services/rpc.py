"""gRPC with mutual TLS between the server and one other party. Both ends pin each other's certificate."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc

from veilrec.errors import (
    BudgetError,
    RefusedError,
    ReportError,
    SettingsError,
    StorageError,
    UnreachableError,
)
from veilrec.federation.addresses import checked
from veilrec.federation.home import Home
from veilrec.federation.keys import TLS_NAME, Card
from veilrec.privacy.rounds import Round, read_round
from veilrec.storage import pack_arrays, unpack_arrays

Fields = dict[str, Any]
Method = Callable[..., Fields]
"""Takes the round and the request's other fields."""

_SERVICE = "veilrec.v1.Aggregator"
# Only these answers are verdicts. Every other failure says nothing about the request.
_VERDICTS = {
    ReportError: grpc.StatusCode.INVALID_ARGUMENT,
    BudgetError: grpc.StatusCode.PERMISSION_DENIED,
    RefusedError: grpc.StatusCode.FAILED_PRECONDITION,
}
_CALL_SECONDS = 3600


def _size_options(home: Home) -> list[tuple[str, Any]]:
    # A sum travels with a voucher for each of its reports.
    limit = min(2 * home.federation.max_message_bytes, 2**31 - 1)
    return [("grpc.max_receive_message_length", limit), ("grpc.max_send_message_length", limit)]


@contextlib.contextmanager
def serving(home: Home, methods: Mapping[str, Method], address: str) -> Iterator[grpc.Server]:
    """Only the federation's server can connect, and this party itself for health checks."""
    one_at_a_time = threading.Lock()

    def handle(name: str, request: bytes, context: grpc.ServicerContext) -> bytes:
        try:
            with one_at_a_time:
                return pack_arrays(_call(methods[name], request))
        except (ReportError, RefusedError) as error:
            home.log(
                "rejected" if isinstance(error, ReportError) else "refused", call=name, reason=str(error)
            )
            return context.abort(_VERDICTS[type(error)], str(error))
        except (StorageError, OSError) as error:
            home.log("failed", call=name, reason=str(error))
            return context.abort(grpc.StatusCode.UNAVAILABLE, "its storage has failed")

    options = [("grpc.so_reuseport", 0), ("grpc.http2.min_ping_interval_without_data_ms", 5000)]
    server = grpc.server(ThreadPoolExecutor(4), options=options + _size_options(home))
    handlers = {
        name: grpc.unary_unary_rpc_method_handler(functools.partial(handle, name)) for name in methods
    }
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(_SERVICE, handlers)])
    health_pb2_grpc.add_HealthServicer_to_server(health.HealthServicer(), server)
    identity, trusted = home.tls.read_bytes(), home.federation.server.certificate + home.card.certificate
    try:
        server.add_secure_port(
            checked(address),
            grpc.ssl_server_credentials([(identity, identity)], trusted.encode(), require_client_auth=True),
        )
    except RuntimeError as error:
        raise SettingsError(f"cannot listen on {address}; see --listen") from error
    server.start()
    try:
        yield server
    finally:
        server.stop(grace=1).wait()


def _call(method: Method, request: bytes) -> Fields:
    try:
        fields = unpack_arrays(request)
        return method(read_round(fields.pop("round")), **fields)
    except (ValueError, TypeError, KeyError, AttributeError, OverflowError, SettingsError) as error:
        raise RefusedError("the request is malformed") from error


class Channel:
    def __init__(self, home: Home, card: Card, address: str | None = None) -> None:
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
        self._channel = grpc.secure_channel(
            f"dns:///{self.address}", credentials, options + _size_options(home)
        )

    def call(self, method: str, round_: Round, **fields: Any) -> Fields:
        request = pack_arrays({"round": round_.model_dump_json(), **fields})
        with self._translated():
            return unpack_arrays(self._channel.unary_unary(f"/{_SERVICE}/{method}")(request, _CALL_SECONDS))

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
            raise UnreachableError(f"no usable answer from {self.address}: {error.details()}") from error
