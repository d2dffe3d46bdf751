"""Flower's messages as they travel between a node and the server, neither of which trusts the other."""

from flwr.common.serde import message_from_proto, message_to_proto
from flwr.proto.message_pb2 import Message as ProtoMessage
from google.protobuf.descriptor import Descriptor, FieldDescriptor

from veilrec.flower import Message

FLEET, HEALTH = "/v1/fleet/", "/health"
HOLD_SECONDS = 15
"""How long the server may hold a node's request for a message."""
MAX_VALUES = 1 << 19

_VARINT, _DELIMITED = 0, 2
_FIXED_BYTES = {1: 8, 5: 4}
_STRINGS = FieldDescriptor.TYPE_STRING, FieldDescriptor.TYPE_BYTES


def to_wire(message: Message) -> ProtoMessage:
    """Flower stamps a reply with the instant at which it was made, which would give away the work's time."""
    proto = message_to_proto(message)
    proto.metadata.ClearField("created_at")
    proto.metadata.ClearField("ttl")
    return proto


def from_wire(proto: ProtoMessage) -> Message:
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
