"""A client's one message in a round, and the parts of it that both ends must agree on."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from scipy.sparse import csr_array

from veilrec.crypto import signing
from veilrec.crypto.randomness import SEED_BYTES
from veilrec.crypto.sealing import KEY_BYTES, SEALED_OVERHEAD
from veilrec.crypto.signing import SIGNATURE_BYTES
from veilrec.errors import ReportError
from veilrec.jit import kernel
from veilrec.privacy.clipping import Bounds, Clipped
from veilrec.privacy.contribution import Rows, Shape
from veilrec.privacy.rounds import Round

# Below this share of nonzero entries, a sparse product beats a dense one.
_SPARSE_BELOW = 0.1


def factor_bytes(shape: Shape) -> int:
    """The length of such a report. It is never a multiple of 8, as that of a flat vector is."""
    return 4 * (sum(rows + columns for rows, columns in shape.terms) | 1)


def pack_factors(clipped: Clipped) -> list[bytes]:
    table = np.zeros((len(clipped), factor_bytes(clipped.bounds.shape) // 4), "<i4")
    for factor, strip in zip(
        [*clipped.lefts, *clipped.rights], _strips(table, clipped.bounds.shape), strict=True
    ):
        if isinstance(factor, np.ndarray):
            strip[:] = factor
        else:
            strip[np.repeat(np.arange(len(table)), np.diff(factor.indptr)), factor.indices] = factor.data
    return [row.tobytes() for row in table]


def unpack_factors(bodies: Sequence[bytes], bounds: Bounds) -> Clipped:
    """Each body must be `factor_bytes` long."""
    terms = len(bounds.shape.terms)
    strips = _strips(np.frombuffer(b"".join(bodies), "<i4").reshape(len(bodies), -1), bounds.shape)
    # A square has no second factor, so a sender must not be able to shrink its norm with one.
    rights = [np.ones((len(bodies), 1))] if bounds.shape.square else [s.astype(float) for s in strips[terms:]]
    return Clipped(bounds, [_compact(strip) for strip in strips[:terms]], rights)


def _strips(table: np.ndarray, shape: Shape) -> list[np.ndarray]:
    """Views of each left factor, and then of each right one."""
    widths = [rows for rows, _ in shape.terms] + [columns for _, columns in shape.terms]
    return np.split(table, np.cumsum(widths), axis=1)[:-1]


def _compact(strip: np.ndarray) -> Rows:
    room = int(_SPARSE_BELOW * strip.size)
    values, columns, starts = (
        np.empty(room + 1),
        np.empty(room + 1, np.int32),
        np.zeros(len(strip) + 1, np.int32),
    )
    if not _gather_nonzero(strip, values, columns, starts):
        return strip.astype(float)
    return csr_array((values[: starts[-1]], columns[: starts[-1]], starts), strip.shape)


@kernel
def _gather_nonzero(strip: np.ndarray, values: np.ndarray, columns: np.ndarray, starts: np.ndarray) -> bool:
    """Fill the three arrays of a CSR matrix, unless they are too short."""
    count = 0
    for user in range(len(strip)):
        row = strip[user]
        if count + len(row) >= len(columns):
            return False
        for column in range(len(row)):
            columns[np.uint64(count)] = column
            count += row[column] != 0
        for at in range(starts[user], count):
            values[at] = row[columns[at]]
        starts[user + 1] = count
    return True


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


def upload_bytes(round_: Round) -> int:
    """What one honest client sends in a simulation, where envelopes are not signed."""
    seeds = 1 if round_.protocol.aggregation == "ckks" else len(round_.protocol.helper_keys)
    return report_bytes(round_) - ENVELOPE_ROOM * max(1, seeds) + seeds * (SEED_BYTES + SEALED_OVERHEAD)


def download_bytes(round_: Round, broadcast: bytes) -> int:
    """Under ckks a client also gets the round's two public keys, signed."""
    size = len(broadcast) + len(round_.model_dump_json())
    if round_.protocol.aggregation == "ckks":
        size += KEY_BYTES + round_.ckks.key_bytes + SIGNATURE_BYTES
    return size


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
