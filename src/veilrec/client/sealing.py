"""From a client's integers to its report: shared, encrypted or in the clear."""

from collections.abc import Iterator, Sequence

import numpy as np

from veilrec.crypto import sealing
from veilrec.crypto.randomness import Randomness
from veilrec.privacy.clipping import Clipped
from veilrec.privacy.reports import Report, envelope_context, pack_factors, sign_envelope
from veilrec.privacy.rounds import Round


def seal_factors(
    round_: Round,
    clients: Sequence[int],
    clipped: Clipped,
    public_key: bytes,
    randomness: Randomness,
    signing_key: bytes | None,
) -> Iterator[Report]:
    if round_.protocol.aggregation == "plain":
        yield from map(Report, clients, pack_factors(clipped))
        return
    clipped, buffer = clipped.dense(), np.zeros(round_.shape.size, np.int64)
    for row, client in enumerate(clients):
        root = clipped.root(row) if round_.shape.square else None
        yield seal_vector(
            round_, client, clipped.vector(row, buffer), root, public_key, randomness, signing_key
        )


def seal_vector(
    round_: Round,
    client: int,
    vector: np.ndarray,
    root: np.ndarray | None,
    public_key: bytes,
    randomness: Randomness,
    signing_key: bytes | None,
) -> Report:
    protocol = round_.protocol
    if protocol.aggregation == "plain":
        return Report(client, vector.astype("<i8", copy=False).tobytes())
    if protocol.aggregation == "ckks":
        token = sign_envelope(b"", envelope_context(round_, client, 0), signing_key)
        return Report(client, round_.ckks.encrypt(public_key, vector), token)
    if root is None and round_.shape.square:
        root = np.zeros(round_.shape.terms[0][0], np.int64)
    body, seeds = round_.sharing.split(vector, randomness.child("shares", round_.key, client), root)
    envelopes = []
    for helper, (key, seed) in enumerate(zip(protocol.helper_keys, seeds, strict=True)):
        context = envelope_context(round_, client, helper)
        envelopes.append(sign_envelope(sealing.seal(key, seed, context), context, signing_key))
    return Report(client, bytes(body), b"".join(envelopes))
