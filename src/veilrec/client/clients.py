"""The clients that one node hosts. A device, a silo and a simulator worker all run this."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from veilrec.client.sealing import Sealer
from veilrec.crypto.randomness import Randomness
from veilrec.errors import RefusedError
from veilrec.privacy.clipping import Clipped, clip
from veilrec.privacy.query import Query, SiloTraining
from veilrec.privacy.reports import Report
from veilrec.privacy.rounds import Protocol, Round
from veilrec.privacy.users import Users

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
    protocol: Protocol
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
        if round_.protocol != self.protocol:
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
            return clip(query.train(users, round_.release, randomness), round_.bounds).total()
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
