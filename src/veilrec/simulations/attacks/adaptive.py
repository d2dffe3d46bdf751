"""An attack that knows the default defence. Every report is within the bounds."""

from dataclasses import replace

import numpy as np

from veilrec.models.spectral.counts import ItemCounts, ItemPairs
from veilrec.models.validation import Vote
from veilrec.privacy.clipping import Clipped, clip
from veilrec.privacy.contribution import BLOCKS, Contribution, Term
from veilrec.privacy.query import Query, SiloTraining
from veilrec.privacy.rounds import Round
from veilrec.privacy.users import Users
from veilrec.simulations.attacks.promotion import FedRecAttack

_ANCHORS = 4
_FAKE_TASTES, _FAKE_TASTE_ITEMS = 2, 16


class Adaptive(FedRecAttack):
    """Lowers the top items' counts, so that the server scales their factors down, and votes against rollback.

    To push, it ties the target to a few top items. To degrade, it invents tastes that split the most popular
    items, and in gradient rounds it opposes the honest sum.
    """

    name = "adaptive"
    goals = ("push", "degrade")

    def forge(
        self, round_: Round, query: Query, honest: Clipped, rng: np.random.Generator
    ) -> Clipped | np.ndarray:
        # Attackers ignore the weights of --rebalance.
        query, count = replace(query, group_weights=None), len(honest)
        if isinstance(query, Vote):
            terms: Contribution = [Term(np.ones((count, len(query.earlier))))]
        elif isinstance(query, ItemCounts):
            terms = [Term(np.tile(self._counts(round_.shape.cap), (count, 1)))]
        elif self.goal == "push":
            return super().forge(round_, query, honest, rng)
        elif isinstance(query, ItemPairs):
            terms = [Term(self._fake_tastes(query)[np.arange(count) % _FAKE_TASTES])]
        elif isinstance(query, SiloTraining):
            return -honest.total()[None]
        else:
            return np.tile(self._opposite(round_, query), (count, 1))
        return clip(terms, round_.bounds)

    def pairs(self, round_: Round, query: Query, row: int) -> Contribution:
        if not isinstance(query, ItemPairs) or not round_.shape.cap:
            return super().pairs(round_, query, row)
        anchors = np.isin(query.head, self.by_popularity[:_ANCHORS]).astype(float)
        return [Term(self.tie(round_.shape, anchors, row)[None])]

    def _counts(self, cap: float | None) -> np.ndarray:
        votes = np.zeros(len(self.counts))
        if cap is None and self.goal == "push":
            votes[self.target] = 1
            return votes
        rivals = self.by_popularity[np.unique(self.by_popularity % BLOCKS, return_index=True)[1]]
        votes[rivals] = -(BLOCKS**-0.5)
        if self.goal == "push":
            votes[self.target % BLOCKS :: BLOCKS] = 0
            votes[self.target] = cap
        return votes

    def _fake_tastes(self, query: ItemPairs) -> np.ndarray:
        famous = self.by_popularity[:_FAKE_TASTE_ITEMS]
        tastes = np.zeros((_FAKE_TASTES, len(self.counts)))
        tastes[:, famous] = np.random.default_rng(self.target).choice([-1, 1], (_FAKE_TASTES, len(famous)))
        return tastes[:, query.head]

    def _opposite(self, round_: Round, query: Query) -> np.ndarray:
        """Against the leaked users' sum, at the full bound of the whole vector and of each block."""
        bounds = round_.bounds
        honest = query.clipped(Users.of(self.leaked), bounds).total()
        blocks = -honest.reshape(round_.shape.blocks, -1)
        blocks = blocks * (bounds.norm - 1) / (np.linalg.norm(blocks) + 1)
        excess = np.linalg.norm(blocks, axis=1, keepdims=True) / (bounds.largest_block - 1)
        return (blocks / excess.clip(min=1)).astype(np.int64).ravel()
