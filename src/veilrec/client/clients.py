"""A node's clients and their reports. A device, a silo and a simulator worker all run this."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from veilrec.crypto import sealing
from veilrec.crypto.randomness import Randomness
from veilrec.errors import RefusedError
from veilrec.privacy.clipping import Clipped, clip
from veilrec.privacy.query import Query, SiloTraining
from veilrec.privacy.rounds import ProtocolTerms, Round
from veilrec.privacy.users import Users
from veilrec.protocol.reports import Report, check_round_key, envelope_context, pack_factors, sign_envelope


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
        shape, clipped = self._round.shape, clipped.dense()
        if self._round.compact:
            yield from (self._shared(client, None, clipped.root(row)) for row, client in enumerate(clients))
            return
        buffer = np.zeros(shape.size, np.int64)
        for row, client in enumerate(clients):
            yield self.vector(
                client, clipped.vector(row, buffer), clipped.root(row) if shape.square else None
            )

    def vector(self, client: int, vector: np.ndarray, root: np.ndarray | None = None) -> Report:
        """`root` is the vector of which this is the square. Without it, a product fails verification."""
        if self._aggregation == "plain":
            return Report(client, vector.astype("<i8", copy=False).tobytes())
        if self._aggregation == "shares":
            return self._shared(client, vector, root)
        seed = self._randomness.child("shares", self._round.key, client).key()
        return self._sealed(client, self._round.ckks.encrypt(self._ckks_key, vector, seed), [seed])

    def _shared(self, client: int, vector: np.ndarray | None, root: np.ndarray | None) -> Report:
        randomness = self._randomness.child("shares", self._round.key, client)
        return self._sealed(client, *self._round.sharing.split(vector, randomness, root))

    def _sealed(self, client: int, body: bytes, seeds: Sequence[bytes]) -> Report:
        envelopes = []
        for party, (key, seed) in enumerate(zip(self._recipients, seeds, strict=True)):
            context = envelope_context(self._round, client, party)
            envelopes.append(sign_envelope(sealing.seal(key, seed, context), context, self._signing_key))
        return Report(client, body, b"".join(envelopes))


Update = tuple[Sequence[int], Clipped | np.ndarray]
"""Several devices and their factors, or one client and its flat vector."""

# Bounds the memory that one call of a query takes.
_USERS_AT_ONCE = 512


@dataclass
class Clients:
    """Client `ids[k]` holds the next `sizes[k]` rows of `users`. The ids ascend."""

    ids: np.ndarray
    sizes: np.ndarray
    users: Users
    protocol: ProtocolTerms
    randomness: Randomness
    signing_key: bytes | None = None

    def reports(self, round_: Round, query: Query, round_key: bytes, asked: Sequence[int]) -> list[Report]:
        self._check(round_, query)
        sealer = Sealer(round_, round_key, self.randomness, self.signing_key)
        reports: list[Report] = []
        for clients, update in self.updates(round_, query, asked):
            if isinstance(update, Clipped):
                reports += sealer.factors(clients, update)
            else:
                reports.append(sealer.vector(clients[0], update))
        return reports

    def updates(self, round_: Round, query: Query, asked: Sequence[int]) -> Iterator[Update]:
        """What the clients add to the sum, before it is shared or encrypted."""
        places = self.places(asked)
        if self.protocol.silos:
            for place in places:
                yield [int(self.ids[place])], self._silo_vector(round_, query, place)
            return
        for start in range(0, len(places), _USERS_AT_ONCE):
            rows = places[start : start + _USERS_AT_ONCE]
            clients, clipped = self.ids[rows].tolist(), self.clipped(round_, query, rows)
            if self.protocol.noise_at == "aggregators":
                yield clients, clipped
                continue
            clipped = clipped.dense()
            for row, client in enumerate(clients):
                vector = clipped.vector(row, np.zeros(round_.shape.size, np.int64))
                yield [client], self._noised(round_, client, vector)

    def places(self, asked: Sequence[int]) -> np.ndarray:
        places = np.searchsorted(self.ids, asked).clip(max=len(self.ids) - 1)
        if not np.array_equal(self.ids[places], asked) or (np.diff(places) <= 0).any():
            raise RefusedError("the round names a client twice, or one that is not here")
        return places

    def clipped(self, round_: Round, query: Query, rows: np.ndarray) -> Clipped:
        return query.clipped(self.users[rows].reseeded(round_.index), round_.bounds)

    def _check(self, round_: Round, query: Query) -> None:
        if not self.protocol.agrees(round_.protocol):
            raise RefusedError("the round's protocol or keys are not the ones agreed")
        if round_.shape != query.shape:
            raise RefusedError("the round's shape is not its query's")
        if isinstance(query, SiloTraining):
            sampling = round_.release.sampling_rate, round_.release.steps
            if self.protocol.noise_at != "silo" or sampling != (query.sampling_rate, query.steps):
                raise RefusedError("the round does not charge for the training that it asks for")
        elif round_.is_sampled:
            raise RefusedError("the round claims a sample that its query does not take")

    def _silo_vector(self, round_: Round, query: Query, place: int) -> np.ndarray:
        client, first = int(self.ids[place]), int(self.sizes[:place].sum())
        rows = np.arange(first, first + self.sizes[place])
        if isinstance(query, SiloTraining):
            randomness = self.randomness.child("silo", round_.key, client)
            users = query.visible(self.users[rows]).reseeded(round_.index)
            return clip(query.update(users, round_.release, randomness), round_.bounds).total()
        # Each user is rounded alone, so the silo's sum has exactly one user's sensitivity.
        vector = np.zeros(round_.shape.size, np.int64)
        for start in range(0, len(rows), _USERS_AT_ONCE):
            vector += self.clipped(round_, query, rows[start : start + _USERS_AT_ONCE]).total()
        return vector if self.protocol.noise_at == "aggregators" else self._noised(round_, client, vector)

    def _noised(self, round_: Round, client: int, vector: np.ndarray) -> np.ndarray:
        if self.protocol.mechanism == "laplace":
            length = max(int(np.abs(vector).sum()), round_.limit)
            vector = np.sign(vector) * (np.abs(vector) * round_.limit // length)
        return vector + round_.noise(self.randomness.child("noise", round_.key, client))
