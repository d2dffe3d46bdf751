"""A call to a helper or a key holder as bytes: the round, and fields that the method's signature checks."""

from collections.abc import Callable, Mapping
from itertools import pairwise
from typing import Annotated, Any

import numpy as np
from pydantic import BeforeValidator, ConfigDict, ValidationError, validate_call

from veilrec.errors import RefusedError, SettingsError
from veilrec.privacy.journal import as_array
from veilrec.privacy.rounds import Round, read_round
from veilrec.protocol.federation import unpack_untrusted
from veilrec.protocol.options import MAX_CLIENTS
from veilrec.storage import pack_arrays

Fields = dict[str, Any]
Method = Callable[..., bytes]
"""Takes the round and the request's other fields."""


def request(round_: Round, fields: Fields) -> bytes:
    return pack_arrays({"round": round_.model_dump_json(), **fields})


def answering(method: Method) -> Callable[[bytes], bytes]:
    checked = validate_call(config=ConfigDict(strict=True))(method)

    def answer(frame: bytes) -> bytes:
        fields = unpack_untrusted(frame)
        if not isinstance(round_json := fields.pop("round", None), str):
            raise RefusedError("the request is malformed: it has no round")
        try:
            return checked(read_round(round_json), **fields)
        except (ValidationError, SettingsError) as error:
            raise RefusedError("the request is malformed") from error

    return answer


def by_client(contents: Mapping[int, bytes]) -> list[np.ndarray]:
    """How a `ByClient` field is sent and stored. As JSON, a large cohort's would take gigabytes to parse."""
    ends = np.cumsum([len(content) for content in contents.values()], dtype=np.int64)
    return [np.array(list(contents), np.int64), ends, as_array(b"".join(contents.values()))]


def _vector(value: object, dtype: type) -> np.ndarray:
    if not isinstance(value, np.ndarray) or (value.ndim, value.dtype) != (1, dtype):
        raise ValueError("not a vector of the right type")
    return value


def _bytes(value: object) -> bytes:
    return _vector(value, np.uint8).tobytes()


def _contents(value: object) -> dict[int, bytes]:
    if not isinstance(value, list):
        raise ValueError("not a list")
    clients, ends, joined = value
    if not len(_vector(clients, np.int64)) == len(_vector(ends, np.int64)) <= MAX_CLIENTS:
        raise ValueError("too many clients, or not one end for each")
    if (clients < 0).any() or (ends < np.append(0, ends[:-1])).any():
        raise ValueError("a negative client, or ends that do not ascend")
    whole = _bytes(joined)
    parts = (whole[start:end] for start, end in pairwise([0, *ends.tolist()]))
    return dict(zip(clients.tolist(), parts, strict=True))


Bytes = Annotated[bytes, BeforeValidator(_bytes)]
"""Sent `as_array`."""
ByClient = Annotated[dict[int, bytes], BeforeValidator(_contents)]
