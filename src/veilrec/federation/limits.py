"""The sizes that a federation's pinned settings allow, and a reader that holds a peer to a size."""

import json
from dataclasses import dataclass
from typing import Any, Self

from veilrec.errors import RefusedError
from veilrec.models.options import ModelOptions
from veilrec.models.registry import trainer_name
from veilrec.models.spectral.plan import LARGEST_RANK, ONE_ROUND_HEAD, ROUNDS
from veilrec.storage import unpack_arrays

FRAMING_BYTES = 1 << 20
"""Room in a message for its framing, and for a round's public key."""
MAX_TEXT_BYTES = 1 << 18
"""Of JSON in one message. Parsed, it can take thirty times its length."""
MAX_ITEM_GROUPS = 64
"""Genres, or providers, in an audit."""


@dataclass(frozen=True)
class ModelLimits:
    head: int
    rank: int
    fits: int
    """The earlier models that one vote can hold."""

    @classmethod
    def of(cls, options: ModelOptions, items: int) -> Self:
        head, rank = min(options.head or ONE_ROUND_HEAD, items), options.rank or LARGEST_RANK
        return cls(head, rank, ROUNDS if trainer_name(options) == "dp-sgd" else options.rounds or ROUNDS)


def unpack_untrusted(blob: bytes) -> dict[str, Any]:
    """`unpack_arrays`, within `MAX_TEXT_BYTES`. A safetensors blob starts with the length of its index."""
    index_bytes = int.from_bytes(blob[:8], "little")
    try:
        if index_bytes <= MAX_TEXT_BYTES:
            start, end = json.loads(blob[8 : 8 + index_bytes])["json"]["data_offsets"]
            if end - start <= MAX_TEXT_BYTES:
                return unpack_arrays(blob)
    except (ValueError, KeyError, TypeError, OverflowError, RecursionError) as error:
        raise RefusedError("the message is malformed") from error
    raise RefusedError(f"the message is malformed, or has over {MAX_TEXT_BYTES:,} bytes of text")
