"""What a device and the server say. Every call is small and safe to repeat, and none needs a clock."""

import hashlib
from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeInt

from veilrec.crypto import signing
from veilrec.errors import ReportError
from veilrec.protocol.keys import ClientId, Document
from veilrec.protocol.reports import Report

HEALTH, JOIN, SYNC, FILES, REPORTS = "/health", "/v2/join", "/v2/sync", "/v2/files", "/v2/reports"
TERMS = "/v2/terms"
PIECE_BYTES = 1 << 18
"""The longest body either way. Files and reports travel in pieces, so a cut connection costs one at most."""
HOLD_SECONDS = 15
"""How long the server holds the call of a device that wants to wait for news."""
MOST_OFFERED = 4096

Reason = Literal["failed", "refused", "over budget"]
"""Why a device sends no report. Nothing else about a failure leaves it."""


class File(Document):
    """Whoever knows its SHA-256 may fetch it."""

    digest: Annotated[str, Field(pattern="^[0-9a-f]{64}$")]
    size: NonNegativeInt

    @classmethod
    def of(cls, content: bytes) -> Self:
        return cls(digest=hashlib.sha256(content).hexdigest(), size=len(content))


class Contact(Document):
    model: str = ""
    """The digest of the last model that the device was given."""
    declines: tuple[str, Reason] | None = None
    """A round's key, and why."""
    waits: bool = False


class Offer(Document):
    round: str
    query: File
    round_key: File
    held: Annotated[dict[ClientId, NonNegativeInt], Field(max_length=MOST_OFFERED)]
    """The clients that have a place in the round, and how many bytes of each one's report have arrived."""


class Notice(Document):
    version: NonNegativeInt = 0
    """Of the federation's terms."""
    offer: Offer | None = None
    model: File | None = None


def pack_report(report: Report) -> bytes:
    return len(report.envelopes).to_bytes(4, "big") + report.envelopes + report.body


def unpack_report(client: int, packed: bytes) -> Report:
    end = 4 + int.from_bytes(packed[:4], "big")
    return Report(client, packed[end:], packed[4:end])


def authorization(signing_key: bytes, federation: str, path: str, body: bytes) -> str:
    digest = hashlib.sha256(body).digest()
    signature = signing.sign(signing_key, _signed(federation, path, digest))
    return f"Veilrec {(signing.public_key(signing_key) + digest + signature).hex()}"


def signer(header: str, federation: str, path: str) -> tuple[bytes, bytes] | None:
    """The key that has signed this call, and the SHA-256 that its body must have."""
    try:
        given = bytes.fromhex(header.removeprefix("Veilrec "))
        key, digest, signature = given[:32], given[32:64], given[64:]
        signing.verify(key, signature, _signed(federation, path, digest))
    except (ValueError, ReportError):
        return None
    return key, digest


def _signed(federation: str, path: str, digest: bytes) -> bytes:
    return b"veilrec call" + federation.encode() + digest + path.encode()
