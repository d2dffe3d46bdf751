"""Flower's messages as they travel between a node and the server, neither of which trusts the other."""

from base64 import b64decode, b64encode
from collections.abc import Collection, Mapping
from datetime import UTC, datetime
from typing import Any

from flwr.common.serde import message_from_proto, message_to_proto
from flwr.supercore.primitives import asymmetric
from google.protobuf.descriptor import Descriptor, FieldDescriptor

from veilrec.flower import Message

FLEET, HEALTH, MEDIA_TYPE = "/v1/fleet/", "/health", "application/protobuf"
HOLD_SECONDS = 15
"""How long the server may hold a node's request for a message."""
HEARTBEAT_SECONDS = 10
MAX_VALUES = 1 << 19

_KEY, _TIME, _SIGNATURE = "flwr-public-key", "flwr-timestamp", "flwr-signature"
# A signature is good for five minutes, and a clock may be five seconds off.
_YOUNGEST, _OLDEST = -5, 305
_VARINT, _DELIMITED = 0, 2
_FIXED_BYTES = {1: 8, 5: 4}
_STRINGS = FieldDescriptor.TYPE_STRING, FieldDescriptor.TYPE_BYTES


def new_node_key() -> tuple[bytes, bytes]:
    """(private, public), as Flower's node authentication wants them."""
    private, public = asymmetric.generate_key_pairs()
    return asymmetric.private_key_to_bytes(private), asymmetric.public_key_to_bytes(public)


class NodeKey:
    def __init__(self, private: bytes) -> None:
        self._private = asymmetric.bytes_to_private_key(private)
        self.public = asymmetric.public_key_to_bytes(self._private.public_key())

    def headers(self) -> dict[str, str]:
        stamp = datetime.now(UTC).isoformat()
        signature = b64encode(asymmetric.sign_message(self._private, stamp.encode())).decode()
        return {_KEY: b64encode(self.public).decode(), _TIME: stamp, _SIGNATURE: signature}


def signer(headers: Mapping[str, str], enrolled: Collection[bytes]) -> bytes | None:
    """The enrolled node that has signed lately, if any. Its public key alone is no secret."""
    try:
        key, stamp, signature = b64decode(headers[_KEY]), headers[_TIME], b64decode(headers[_SIGNATURE])
        is_signed = (
            key in enrolled
            and _YOUNGEST < (datetime.now(UTC) - datetime.fromisoformat(stamp)).total_seconds() < _OLDEST
            and asymmetric.verify_signature(asymmetric.bytes_to_public_key(key), stamp.encode(), signature)
        )
    except (KeyError, ValueError, TypeError):
        return None
    return key if is_signed else None


def parse(kind: Any, body: bytes) -> Any:
    check_values(body, kind.DESCRIPTOR)
    return kind.FromString(body)


def to_wire(message: Message) -> Any:
    """Flower stamps a reply with the instant at which it was made, which would give away the work's time."""
    proto = message_to_proto(message)
    proto.metadata.ClearField("created_at")
    proto.metadata.ClearField("ttl")
    return proto


def from_wire(proto: Any) -> Message:
    """Raises ValueError for one that Flower cannot read."""
    try:
        return message_from_proto(proto)
    except (TypeError, AttributeError) as error:
        raise ValueError("the message is malformed") from error


def check_values(body: bytes, kind: Descriptor) -> None:
    """Raises ValueError past `MAX_VALUES`. Protobuf has no such limit, and gives two bytes a whole object."""
    values, unread = 0, [(0, len(body), kind)]
    while unread:
        at, end, kind = unread.pop()
        while at < end:
            tag, at = _varint(body, at)
            field, form = kind.fields_by_number.get(tag >> 3), tag & 7
            if field is None or form not in (_VARINT, _DELIMITED, *_FIXED_BYTES):
                raise ValueError("the message has an unknown field")
            if form == _VARINT:
                _, at = _varint(body, at)
            elif form == _DELIMITED:
                length, at = _varint(body, at)
                if field.message_type:
                    unread.append((at, min(at + length, end), field.message_type))
                elif field.type not in _STRINGS:
                    values += length
                at += length
            else:
                at += _FIXED_BYTES[form]
            if (values := values + 1) > MAX_VALUES:
                raise ValueError(f"the message has more than {MAX_VALUES:,} values")


def _varint(body: bytes, start: int) -> tuple[int, int]:
    """The number at `start`, and where it ends."""
    value = 0
    for place, byte in enumerate(body[start : start + 10]):
        value |= (byte & 0x7F) << 7 * place
        if byte < 0x80:
            return value, start + place + 1
    raise ValueError("the message is cut short")
