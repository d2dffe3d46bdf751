"""A client's one message in a round, and the parts of it that both ends must agree on."""

from collections.abc import Mapping
from dataclasses import dataclass

from veilrec.crypto import signing
from veilrec.errors import ReportError
from veilrec.privacy.factors import factor_bytes
from veilrec.privacy.rounds import Round

Enrolment = Mapping[int, bytes]
"""Each enrolled client's signing key."""

ENVELOPE_ROOM = 192

_ROUND_KEY = b"veilrec round key"


@dataclass(frozen=True)
class Report:
    """`body` is for the server. `envelopes` holds a sealed seed for each other party, end to end.

    Both have lengths that depend on the round alone.
    """

    client: int
    body: bytes
    envelopes: bytes = b""

    def envelope(self, party: int, parties: int) -> bytes:
        length = len(self.envelopes) // parties
        return self.envelopes[party * length : (party + 1) * length]


def report_bytes(round_: Round) -> int:
    """The length of a report, with room for its envelopes and framing."""
    protocol = round_.protocol
    if protocol.aggregation == "ckks":
        body = round_.ckks.report_bytes
    elif protocol.aggregation == "shares":
        body = round_.sharing.leader_bytes
    elif protocol.noise_at == "aggregators" and not protocol.silos:
        body = factor_bytes(round_.shape)
    else:
        body = 8 * round_.shape.size
    return body + ENVELOPE_ROOM * max(1, len(protocol.helper_keys))


def envelope_context(round_: Round, client: int, party: int) -> bytes:
    return round_.context(client) + bytes([party])


def sign_envelope(content: bytes, context: bytes, signing_key: bytes | None) -> bytes:
    return content + signing.sign(signing_key, context + content) if signing_key else content


def check_envelope(envelope: bytes, context: bytes, client: int, enrolment: Enrolment | None) -> bytes:
    """The envelope's content. A simulation has no enrolment, and its envelopes no signature."""
    if enrolment is None:
        return envelope
    if client not in enrolment:
        raise ReportError("the client is not enrolled")
    content, signature = envelope[: -signing.SIGNATURE_BYTES], envelope[-signing.SIGNATURE_BYTES :]
    signing.verify(enrolment[client], signature, context + content)
    return content


def sign_round_key(public_keys: bytes, round_: Round, signing_key: bytes) -> bytes:
    return sign_envelope(public_keys, _ROUND_KEY + round_.digest, signing_key)


def check_round_key(signed: bytes, round_: Round) -> bytes:
    """A sealing key and then a CKKS key, if the pinned key holder made them for this very round."""
    return check_envelope(signed, _ROUND_KEY + round_.digest, 0, {0: round_.protocol.key_holder})
