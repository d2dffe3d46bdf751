"""Attackers as clients. Their reports take the same path as everyone's."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from veilrec.client.clients import Clients, Update
from veilrec.privacy.clipping import Clipped, clip
from veilrec.privacy.query import Query, SiloTraining
from veilrec.privacy.rounds import Round
from veilrec.privacy.users import Users
from veilrec.simulations.attacks.base import Attack
from veilrec.simulations.simulation import Simulation

_FORGED_AT_ONCE = 32


@dataclass
class Attackers(Clients):
    attack: Attack = field(kw_only=True)

    def updates(self, round_: Round, query: Query, asked: Sequence[int]) -> Iterator[Update]:
        if type(self.attack).forge is Attack.forge:
            yield from super().updates(round_, query, asked)
            return
        places = self.places(asked)
        if self.protocol.silos:
            for place in places:
                yield [int(self.ids[place])], self._forged_total(round_, query, place)
            return
        for rows in _batches(places):
            clients = self.ids[rows].tolist()
            forged = self._forge(round_, query, self.clipped(round_, query, rows), rows[0])
            if isinstance(forged, Clipped):
                yield clients, forged
            else:
                yield from (([client], vector) for client, vector in zip(clients, forged, strict=True))

    def _forged_total(self, round_: Round, query: Query, place: int) -> np.ndarray:
        rows = np.arange(self.sizes[place]) + self.sizes[:place].sum()
        if isinstance(query, SiloTraining):
            trained = query.update(
                self.users[rows], round_.release, self.randomness.child(round_.key, int(place))
            )
            parts = [self._forge(round_, query, clip(trained, round_.bounds), place)]
        else:
            parts = [
                self._forge(round_, query, self.clipped(round_, query, part), part[0])
                for part in _batches(rows)
            ]
        return np.sum([part.total() if isinstance(part, Clipped) else part.sum(0) for part in parts], axis=0)

    def _forge(self, round_: Round, query: Query, honest: Clipped, first: int) -> Clipped | np.ndarray:
        return self.attack.forge(round_, query, honest, np.random.default_rng([round_.index, first]))


def _batches(rows: np.ndarray) -> list[np.ndarray]:
    return np.split(rows, range(_FORGED_AT_ONCE, len(rows), _FORGED_AT_ONCE))


def infiltrate(simulation: Simulation, attack: Attack) -> int:
    """Add attackers, each as large as an average client, and return their number."""
    sizes = simulation.sizes
    count, size = max(1, round(attack.share * len(sizes))), round(sizes.mean())
    # They claim the attributes of real users, for trainers that ask.
    real = simulation.nodes[0].users
    claimed = real[np.arange(count * size) % len(real)].attributes
    profiles = attack.profiles(count * size, np.random.default_rng(0))
    users = Users(profiles, len(real) + np.arange(count * size, dtype=np.uint64), claimed)
    ids, randomness = len(sizes) + np.arange(count), simulation.randomness.child("attackers")
    simulation.nodes.append(
        Attackers(ids, np.full(count, size), users, simulation.protocol, randomness, attack=attack)
    )
    return count
