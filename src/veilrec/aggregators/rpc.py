"""The services of aggregators.proto, over mutual TLS. Both ends pin each other's certificate."""

import contextlib
import functools
import math
import sqlite3
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from importlib.resources import files
from typing import Any

import grpc
import numpy as np
from google.protobuf.descriptor import Descriptor, MethodDescriptor
from google.protobuf.descriptor_pb2 import FileDescriptorSet
from google.protobuf.descriptor_pool import DescriptorPool
from google.protobuf.message import DecodeError
from google.protobuf.message_factory import GetMessageClass
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from pydantic.alias_generators import to_snake

from veilrec.aggregators.base import ByClient, Verdicts, pack, unpack
from veilrec.aggregators.helper import Helper
from veilrec.aggregators.key_holder import KeyHolder
from veilrec.aggregators.members import Members
from veilrec.aggregators.monitoring import monitored
from veilrec.errors import BudgetError, RefusedError, ReportError, StorageError, UnreachableError
from veilrec.privacy.journal import as_array
from veilrec.privacy.rounds import Round, read_round
from veilrec.protocol.federation import MAX_TEXT_BYTES
from veilrec.protocol.folder import PartyFolder
from veilrec.protocol.keys import TLS_NAME, Card
from veilrec.protocol.options import MAX_CLIENTS, checked, listen
from veilrec.protocol.reports import ENVELOPE_ROOM

(_FILE,) = FileDescriptorSet.FromString(files(__package__).joinpath("aggregators.binpb").read_bytes()).file
SERVICES = DescriptorPool().AddSerializedFile(_FILE.SerializeToString()).services_by_name
# Only these answers are verdicts. Every other failure says nothing about the request.
_VERDICTS = {
    ReportError: grpc.StatusCode.INVALID_ARGUMENT,
    BudgetError: grpc.StatusCode.PERMISSION_DENIED,
    RefusedError: grpc.StatusCode.FAILED_PRECONDITION,
}
_CALL_SECONDS, _RETRY_SECONDS = 3600, 0.5
# Of one Verify call, and so of its answer. It is well within the smallest limit on a message.
_BATCH_BYTES = 4 << 20
# A voucher, its client's id and where it ends.
_VOUCHER_BYTES = ENVELOPE_ROOM + 16
# gRPC sends a status in its headers, and may drop a call whose headers pass 8 KiB.
_REASON_CHARACTERS = 300


def _size_options(limit: int) -> list[tuple[str, Any]]:
    """Compression is off, so that a small message cannot stand for a large one."""
    return [("grpc.max_receive_message_length", limit), ("grpc.compression_enabled_algorithms_bitset", 1)]


def encode(kind: Descriptor, *values: Any) -> bytes:
    """`values` are the message's fields, in order."""
    return GetMessageClass(kind)(
        **dict(zip(kind.fields_by_name, map(_sent, values), strict=True))
    ).SerializeToString()


def _sent(value: Any) -> Any:
    if isinstance(value, dict):
        clients, ends, joined = pack(value)
        return {"clients": clients.tolist(), "ends": ends.tolist(), "joined": joined.tobytes()}
    if isinstance(value, np.ndarray):
        return value.astype("<i8").tobytes()
    return value.model_dump_json() if isinstance(value, Round) else value


def decode(kind: Descriptor, content: bytes) -> list[Any]:
    try:
        message = GetMessageClass(kind).FromString(content)
    except DecodeError as error:
        raise RefusedError("the message is malformed") from error
    return [_received(getattr(message, field.name)) for field in kind.fields]


def _received(value: Any) -> Any:
    if isinstance(value, bytes):
        return value
    if isinstance(value, str):
        if len(value) > MAX_TEXT_BYTES:
            raise RefusedError(f"the round has over {MAX_TEXT_BYTES:,} bytes of text")
        return read_round(value)
    clients, ends = (np.array(own[: MAX_CLIENTS + 1], np.int64) for own in (value.clients, value.ends))
    return unpack(clients, ends, as_array(value.joined))


def aggregator_in(folder: PartyFolder) -> Helper | KeyHolder:
    return Helper.of(folder) if folder.role == "helper" else KeyHolder.of(folder)


def answer(aggregator: Helper | KeyHolder, method: MethodDescriptor, request: bytes) -> bytes:
    arguments = decode(method.input_type, request)
    if method.name == "Verify" and aggregator.enrolment is not None:
        aggregator.enrolment.admit(*dict.fromkeys(arguments.pop().values()), skipping=True)
    result = getattr(aggregator, to_snake(method.name))(*arguments)
    values = result if isinstance(result, tuple) else () if result is None else (result,)
    return encode(method.output_type, *values)


@contextlib.contextmanager
def serving(folder: PartyFolder, address: str, metrics: str | None = None) -> Iterator[grpc.Server]:
    """Only the federation's server can connect, and this party itself for health checks."""
    aggregator, one_at_a_time = aggregator_in(folder), threading.Lock()
    service = SERVICES[type(aggregator).__name__]

    def handle(method: MethodDescriptor, request: bytes, context: grpc.ServicerContext) -> bytes:
        name = method.name
        try:
            with one_at_a_time:
                return answer(aggregator, method, request)
        except (ReportError, RefusedError) as error:
            reason = str(error)[:_REASON_CHARACTERS]
            folder.log("rejected" if isinstance(error, ReportError) else "refused", call=name, reason=reason)
            return context.abort(_VERDICTS[type(error)], reason)
        except (StorageError, OSError, sqlite3.Error) as error:
            folder.log("failed", call=name, reason=str(error))
            return context.abort(grpc.StatusCode.UNAVAILABLE, "its storage has failed")

    options = [("grpc.so_reuseport", 0), ("grpc.http2.min_ping_interval_without_data_ms", 5000)]
    # A release comes with a voucher for each of its reports.
    options += _size_options(folder.federation.max_message_bytes + MAX_CLIENTS * _VOUCHER_BYTES)
    server = grpc.server(ThreadPoolExecutor(2), options=options)
    handlers = {
        method.name: grpc.unary_unary_rpc_method_handler(functools.partial(handle, method))
        for method in service.methods
    }
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(service.full_name, handlers)])
    health_pb2_grpc.add_HealthServicer_to_server(health.HealthServicer(), server)
    identity, trusted = (
        folder.tls.read_bytes(),
        folder.federation.server.certificate + folder.card.certificate,
    )
    credentials = grpc.ssl_server_credentials(
        [(identity, identity)], trusted.encode(), require_client_auth=True
    )
    # gRPC's own error does not say why a port cannot be had.
    listen(address).close()
    server.add_secure_port(address, credentials)
    server.start()
    try:
        with monitored(folder, metrics, lambda: {"clients": len(aggregator.enrolment or ())}):
            yield server
    finally:
        server.stop(grace=1).wait()


class Remote:
    """A helper or a key holder elsewhere. A call without a verdict is repeated for `patience` seconds."""

    def __init__(
        self,
        folder: PartyFolder,
        card: Card,
        address: str | None = None,
        patience: float = 0,
        members: Members | None = None,
    ) -> None:
        self.address, identity = checked(address or card.address), folder.tls.read_bytes()
        self._service = SERVICES[
            "KeyHolder" if folder.federation.protocol.aggregation == "ckks" else "Helper"
        ]
        self._log, self._patience, self._members = folder.log, patience, members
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
        options += _size_options(folder.federation.max_message_bytes)
        self._channel = grpc.secure_channel(f"dns:///{self.address}", credentials, options)

    def update(self, terms: bytes) -> None:
        self._call("Update", terms)

    def check(self, round_: Round) -> None:
        self._call("Check", round_)

    def round_key(self, round_: Round) -> bytes:
        return self._call("RoundKey", round_)[0]

    def verify(self, round_: Round, envelopes: ByClient, answers: ByClient) -> Verdicts:
        verdicts, clients = Verdicts({}, {}), list(envelopes)
        records = {} if self._members is None else self._members.records(clients)
        longest = (max(map(len, own.values()), default=0) for own in (answers, records))
        step = max(1, _BATCH_BYTES // (_VOUCHER_BYTES + sum(longest)))
        for start in range(0, len(clients), step):
            chosen = clients[start : start + step]
            part = ({c: own[c] for c in chosen if c in own} for own in (envelopes, answers, records))
            for kept, given in zip(verdicts, self._call("Verify", round_, *part), strict=True):
                kept.update(given)
        return verdicts

    def release(self, round_: Round, vouchers: ByClient, *ciphertext: bytes) -> np.ndarray:
        (total,) = self._call("Release", round_, vouchers, *ciphertext)
        if len(total) != 8 * round_.shape.size:
            raise RefusedError(f"{self.address} released something that is not the round's sum")
        return np.frombuffer(total, "<i8")

    def check_health(self) -> None:
        with self._translated():
            health_pb2_grpc.HealthStub(self._channel).Check(health_pb2.HealthCheckRequest(), 5)

    def _call(self, name: str, *values: Any) -> list[Any]:
        method, deadline, complaint = self._service.methods_by_name[name], math.inf, ""
        request = encode(method.input_type, *values)
        send = self._channel.unary_unary(f"/{self._service.full_name}/{name}")
        while True:
            try:
                with self._translated():
                    return decode(method.output_type, send(request, _CALL_SECONDS))
            except UnreachableError as error:
                deadline = min(deadline, time.monotonic() + self._patience)
                if str(error) != complaint:
                    complaint = str(error)
                    self._log("waiting", call=name, reason=complaint)
                if time.monotonic() >= deadline:
                    raise UnreachableError(f"{error}; repeat the command to resume") from error
                time.sleep(_RETRY_SECONDS)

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


def run_service(folder: PartyFolder, listen: str | None = None, metrics: str | None = None) -> None:
    address = listen or folder.card.address
    with folder.running(), serving(folder, address, metrics):
        folder.log("listening", address=address, federation=folder.fingerprint)
        # A signal that reaches another thread is handled only once this one wakes.
        while True:
            time.sleep(1)
