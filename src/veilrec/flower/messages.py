"""What travels between the server and a node, as Flower records."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

from veilrec.errors import ReportError
from veilrec.flower import ConfigRecord, Error, Message, RecordDict
from veilrec.protocol.reports import Report

ROSTER = "query.roster"
SUM = "train.sum"

_MOST_CLIENTS = 1 << 16
"""In one message. An empty report takes a few bytes to send, and far more to hold."""
_MOST_USERS = 1 << 31

REASONS = {100: "failed", 101: "refused", 102: "over budget"}
"""Why a node sent no report, by error code. Nothing else about a failure leaves a device."""


@dataclass(frozen=True)
class Request:
    """Asks a node for the reports of `clients`. `round_key` is the signed public keys under `ckks`."""

    round_json: str
    query: bytes
    round_key: bytes
    clients: list[int]

    def record(self) -> RecordDict:
        return _record(**vars(self))

    @classmethod
    def read(cls, content: RecordDict) -> Self:
        return cls(
            _value(content, "round_json", str),
            _value(content, "query", bytes),
            _value(content, "round_key", bytes),
            _clients(content),
        )


def refusal(reason: str) -> Error:
    return next(Error(code, text) for code, text in REASONS.items() if text == reason)


def reason_of(reply: Message) -> str | None:
    """A node's own text is never read, so it reaches no log."""
    return REASONS.get(reply.error.code, "failed") if reply.has_error() else None


def roster_record(clients: list[int], sizes: list[int]) -> RecordDict:
    return _record(clients=clients, sizes=sizes)


def read_roster(content: RecordDict) -> dict[int, int]:
    """The clients that a node hosts, and how many users each holds."""
    clients, sizes = _clients(content), _values(content, "sizes", int)
    if len(clients) != len(sizes) or not all(1 <= size <= _MOST_USERS for size in sizes):
        raise ReportError("the roster does not give each client a size")
    return dict(zip(clients, sizes, strict=True))


def reports_record(reports: Sequence[Report]) -> RecordDict:
    return _record(
        clients=[report.client for report in reports],
        bodies=[report.body for report in reports],
        envelopes=[report.envelopes for report in reports],
    )


def read_reports(content: RecordDict) -> list[Report]:
    columns = _clients(content), _values(content, "bodies", bytes), _values(content, "envelopes", bytes)
    if len(set(map(len, columns))) != 1:
        raise ReportError("the reply's lists differ in length")
    return [Report(*fields) for fields in zip(*columns, strict=True)]


def _record(**fields: Any) -> RecordDict:
    return RecordDict({"veilrec": ConfigRecord(fields)})


def _value(content: RecordDict, name: str, kind: type) -> Any:
    record = content.get("veilrec")
    value = record.get(name) if isinstance(record, ConfigRecord) else None
    if not isinstance(value, kind):
        raise ReportError(f"the message has no {name}")
    return value


def _clients(content: RecordDict) -> list[int]:
    clients = _values(content, "clients", int)
    if not all(0 <= client < 1 << 63 for client in clients):
        raise ReportError("the message names a client that cannot exist")
    return clients


def _values(content: RecordDict, name: str, kind: type) -> list[Any]:
    values = _value(content, name, list)
    if len(values) > _MOST_CLIENTS:
        raise ReportError(f"the message has more than {_MOST_CLIENTS:,} {name}")
    # Flower has already checked that a list holds a single type.
    if values and type(values[0]) is not kind:
        raise ReportError(f"the message's {name} have the wrong type")
    return values
