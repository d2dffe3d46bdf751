"""Forged updates that aim to spoil the model for everyone."""

import numpy as np
from scipy.sparse import csr_array

from veilrec.privacy.clipping import Clipped, clip
from veilrec.privacy.contribution import Term
from veilrec.privacy.query import Query
from veilrec.privacy.rounds import Round
from veilrec.simulations.attacks.base import Attack

_SCALE = 100


def flat_vectors(clipped: Clipped) -> np.ndarray:
    dense, vectors = clipped.dense(), np.zeros((len(clipped), clipped.bounds.shape.size), np.int64)
    for row, vector in enumerate(vectors):
        dense.vector(row, vector)
    return vectors


class Disruption(Attack):
    goals = ("degrade",)

    def strength(self, round_: Round) -> int:
        """The bound if it is verified, and otherwise enough to match all honest clients together."""
        return 1 if round_.protocol.verify else round(1 / self.share)


class Scale(Disruption):
    """One profile's honest update, a hundred times over."""

    name = "scale"

    def profiles(self, count: int, rng: np.random.Generator) -> csr_array:
        return self.leaked[np.zeros(count, int)]

    def forge(self, round_: Round, query: Query, honest: Clipped, rng: np.random.Generator) -> np.ndarray:
        return _SCALE * flat_vectors(honest)


class SignFlip(Disruption):
    name = "sign-flip"

    def forge(self, round_: Round, query: Query, honest: Clipped, rng: np.random.Generator) -> np.ndarray:
        return -self.strength(round_) * flat_vectors(honest)


class Noise(Disruption):
    """Random factors. All attackers send the same ones, since independent ones would cancel."""

    name = "noise"

    def forge(
        self, round_: Round, query: Query, honest: Clipped, rng: np.random.Generator
    ) -> Clipped | np.ndarray:
        shared, shape = np.random.default_rng(round_.index), round_.shape
        terms = [
            Term(shared.normal(size=(1, rows)), None if shape.square else shared.normal(size=(1, columns)))
            for rows, columns in shape.terms
        ]
        forged = clip(terms, round_.bounds)[np.zeros(len(honest), int)]
        return forged if round_.protocol.verify else self.strength(round_) * flat_vectors(forged)
