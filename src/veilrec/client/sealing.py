"""From a client's integers to its report: shared, encrypted or in the clear."""

from collections.abc import Iterator, Sequence

import numpy as np

from veilrec.crypto import sealing
from veilrec.crypto.randomness import Randomness
from veilrec.privacy.clipping import Clipped
from veilrec.privacy.factors import pack_factors
from veilrec.privacy.reports import Report, check_round_key, envelope_context, sign_envelope
from veilrec.privacy.rounds import Round


class Sealer:
    """Makes one round's reports."""

    def __init__(
        self, round_: Round, round_key: bytes, randomness: Randomness, signing_key: bytes | None
    ) -> None:
        self._round, self._randomness, self._signing_key = round_, randomness, signing_key
        self._aggregation = round_.protocol.aggregation
        self._public_key = check_round_key(round_key, round_) if self._aggregation == "ckks" else b""

    def factors(self, clients: Sequence[int], clipped: Clipped) -> Iterator[Report]:
        if self._aggregation == "plain":
            yield from map(Report, clients, pack_factors(clipped))
            return
        shape = self._round.shape
        clipped, buffer = clipped.dense(), np.zeros(shape.size, np.int64)
        for row, client in enumerate(clients):
            yield self.vector(
                client, clipped.vector(row, buffer), clipped.root(row) if shape.square else None
            )

    def vector(self, client: int, vector: np.ndarray, root: np.ndarray | None = None) -> Report:
        """`root` is the vector of which this is the square. Without it, a square fails verification."""
        round_ = self._round
        if self._aggregation == "plain":
            return Report(client, vector.astype("<i8", copy=False).tobytes())
        if self._aggregation == "ckks":
            token = sign_envelope(b"", envelope_context(round_, client, 0), self._signing_key)
            return Report(client, round_.ckks.encrypt(self._public_key, vector), token)
        if root is None and round_.shape.square:
            root = np.zeros(round_.shape.terms[0][0], np.int64)
        body, seeds = round_.sharing.split(vector, self._randomness.child("shares", round_.key, client), root)
        envelopes = []
        for helper, (key, seed) in enumerate(zip(round_.protocol.helper_keys, seeds, strict=True)):
            context = envelope_context(round_, client, helper)
            envelopes.append(sign_envelope(sealing.seal(key, seed, context), context, self._signing_key))
        return Report(client, bytes(body), b"".join(envelopes))
