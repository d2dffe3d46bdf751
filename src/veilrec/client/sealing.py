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
        self._recipients = round_.protocol.helper_keys
        if self._aggregation == "ckks":
            keys = check_round_key(round_key, round_)
            self._recipients, self._ckks_key = (keys[: sealing.KEY_BYTES],), keys[sealing.KEY_BYTES :]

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
        randomness = self._randomness.child("shares", round_.key, client)
        if self._aggregation == "ckks":
            seeds = [randomness.key()]
            body = round_.ckks.encrypt(self._ckks_key, vector, seeds[0])
        else:
            body, seeds = round_.sharing.split(vector, randomness, root)
        envelopes = []
        for party, (key, seed) in enumerate(zip(self._recipients, seeds, strict=True)):
            context = envelope_context(round_, client, party)
            envelopes.append(sign_envelope(sealing.seal(key, seed, context), context, self._signing_key))
        return Report(client, body, b"".join(envelopes))
