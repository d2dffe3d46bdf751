"""Users as simulated clients, hosted in batches on nodes."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from veilrec.client.clients import Clients, Update
from veilrec.crypto.randomness import Randomness
from veilrec.errors import SettingsError
from veilrec.evaluation.fairness import column_named
from veilrec.privacy.query import Query
from veilrec.privacy.rounds import ProtocolTerms, Round
from veilrec.privacy.users import Users
from veilrec.simulations.options import Settings

# Fixed, so that batches, and with them seeded results, do not depend on the number of workers.
_DEVICES_PER_NODE = 512
_SILO_SALT = int.from_bytes(b"silo")


@dataclass
class SimulatedClients(Clients):
    dropout: float = 0.0

    def updates(self, round_: Round, query: Query, asked: Sequence[int]) -> Iterator[Update]:
        if self.dropout:
            draws = self.randomness.child("dropout", round_.key, int(self.ids[0])).uniform(len(self.ids))
            asked = np.asarray(asked)[draws[self.places(asked)] >= self.dropout].tolist()
        return super().updates(round_, query, asked)


def populate(
    users: Users, settings: Settings, protocol: ProtocolTerms, randomness: Randomness
) -> list[Clients]:
    """Each node's clients: a batch of devices, or one silo."""

    def node(ids: np.ndarray, sizes: np.ndarray, hosted: Users) -> Clients:
        return SimulatedClients(ids, sizes, hosted, protocol, randomness, dropout=settings.dropout)

    if settings.has_silos:
        return [
            node(np.array([silo]), np.array([len(rows)]), users[rows])
            for silo, rows in enumerate(_silos(users, settings))
        ]
    batches = np.split(np.arange(len(users)), range(_DEVICES_PER_NODE, len(users), _DEVICES_PER_NODE))
    return [node(rows, np.ones(len(rows), int), users[rows[0] : rows[-1] + 1]) for rows in batches]


def _silos(users: Users, settings: Settings) -> list[np.ndarray]:
    """A user's silo follows from their own row, so nobody's presence moves another. None is empty."""
    if column := settings.silo_column:
        labels = users.attributes[column_named(column, users.attributes, "users")].astype(str)
    else:
        count = settings.silos or 1
        if count > len(users):
            raise SettingsError(f"{len(users):,} users cannot fill {count:,} silos")
        ends = np.cumsum(np.arange(1.0, count + 1) ** -settings.silo_skew)
        labels = np.searchsorted(ends / ends[-1], users.reseeded(_SILO_SALT).uniform(1)[:, 0])
    _, silo_of, sizes = np.unique(labels, return_inverse=True, return_counts=True)
    return np.split(np.argsort(silo_of, kind="stable"), sizes.cumsum()[:-1])
