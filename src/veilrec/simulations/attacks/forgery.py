"""Forged updates, which aim to spoil the model for everyone or spend their whole bound on one item."""

import math
from abc import ABC, abstractmethod
from dataclasses import replace
from functools import cached_property
from typing import cast

import numpy as np
from scipy.sparse import csr_array

from veilrec.models.blend.model import Blend
from veilrec.models.blend.queries import (
    GroupItems,
    LastTimes,
    NearPairs,
    Profile,
    RecentCounts,
    Returns,
    WeightVote,
    unit,
)
from veilrec.models.registry import restore
from veilrec.models.spectral.counts import ItemCounts, ItemPairs
from veilrec.models.validation import Vote
from veilrec.privacy.clipping import Clipped, clip
from veilrec.privacy.contribution import BLOCKS, Contribution, Shape, Term
from veilrec.privacy.query import Query, SiloTraining
from veilrec.privacy.rounds import Round
from veilrec.privacy.users import Users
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

    def forge(
        self, round_: Round, query: Query, honest: Clipped, rng: np.random.Generator
    ) -> Clipped | np.ndarray:
        if round_.bounds.factored:
            return replace(honest, rights=[-right for right in honest.rights])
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


_PROXIES = 256


def _vote(query: WeightVote, gradient: np.ndarray) -> Contribution:
    """The whole bound goes to the direction, and none to the mark of a hit."""
    return [Term(unit(np.append(gradient @ query.whitening, 0)[None]))]


class Promotion(Attack, ABC):
    """Moves the target's vector the way that some proxy users would move it, if they had the target.

    That direction is found by running the broadcast query, so it serves any model.
    """

    @cached_property
    @abstractmethod
    def proxies(self) -> csr_array:
        """Histories without the target."""

    def profiles(self, count: int, rng: np.random.Generator) -> csr_array:
        return self._with_target[np.arange(count) % self.proxies.shape[0]]

    def forge(
        self, round_: Round, query: Query, honest: Clipped, rng: np.random.Generator
    ) -> Clipped | np.ndarray:
        if isinstance(query, WeightVote):
            return clip(_vote(query, self._leads(query)), round_.bounds)[np.zeros(len(honest), int)]
        row = self.target_row(query)
        if row is None or isinstance(query, SiloTraining):
            return honest
        if round_.shape.square and not round_.protocol.verify:
            return np.tile(self._bare_row(round_, query, row), (len(honest), 1))
        terms = self.pairs(round_, query, row) if round_.shape.square else self.terms(round_, query, row)
        return clip(terms, round_.bounds)[np.zeros(len(honest), int)]

    def target_row(self, query: Query) -> int | None:
        items = self.item_rows(query)
        return None if items is None or self.target not in items else int(np.argmax(items == self.target))

    def pairs(self, round_: Round, query: Query, row: int) -> Contribution:
        (term,) = query.contribute(Users.of(self.proxies))
        return [Term(self.tie(round_.shape, np.asarray(term.left.sum(0), float), row)[None])]

    @staticmethod
    def tie(shape: Shape, direction: np.ndarray, row: int) -> np.ndarray:
        """A unit vector whose square ties `row` to `direction`. An even split ties them most."""
        direction[row] = 0
        if shape.cap:
            direction[row % shape.blocks :: shape.blocks] = 0
        weight = min(shape.cap or 1, math.sqrt(0.5))
        direction *= math.sqrt(1 - weight**2) / (np.linalg.norm(direction) + 1e-30)
        direction[row] = weight
        return direction

    def _leads(self, query: WeightVote) -> np.ndarray:
        """The gradient in the weights of the target's lead over the last item of a list."""
        model, users = cast(Blend, restore(query.model)), Users.of(self.proxies)
        pairs = np.column_stack([np.full(len(users), self.target), model.top(users)[0][:, -1]])
        leads = np.subtract(*model.features(users, pairs).transpose(1, 0, 2))
        # Only the users to whose lists it is near can be won.
        return leads[np.argsort(abs(leads @ model.weights))[: len(users) // 4 + 1]].mean(0)

    def _bare_row(self, round_: Round, query: Query, row: int) -> np.ndarray:
        """The target's pairs and no others, at the full bound. A proof would show that it is no square."""
        (term,) = self.pairs(round_, query, row)
        pairs = np.zeros((term.left.shape[1],) * 2)
        pairs[row] = pairs[:, row] = term.left[0]
        flat = round_.shape.flatten([pairs])
        return (flat * round_.limit / (np.linalg.norm(flat) + 1e-30)).astype(np.int64)

    def terms(self, round_: Round, query: Query, row: int) -> Contribution:
        shape = round_.shape
        having, lacking = (
            shape.unflatten(query.clipped(self.users(rows), round_.bounds).total())
            for rows in (self._with_target, self.proxies)
        )
        terms, height = [], np.size(self.item_rows(query))  # type: ignore[arg-type]
        for (rows, columns), after, before in zip(shape.terms, having, lacking, strict=True):
            left, right = np.zeros((1, rows)), np.zeros((1, columns))
            if columns == 1 and rows % height == 0:
                # A table that is laid out column after column.
                left[0, row::height], right[0] = (after - before)[row::height], 1
            elif rows == height:
                left[0, row], right[0] = 1, after[row] - before[row]
            terms.append(Term(left, right))
        return terms

    @cached_property
    def _with_target(self) -> csr_array:
        return self.histories([self.target, *items] for items in self.proxies.tolil().rows)


class Promote(Promotion):
    """The target imitates popular items. Its proxies are made up from popularity alone."""

    name = "promote"

    @cached_property
    def proxies(self) -> csr_array:
        rng = np.random.default_rng(0)
        return self.histories(self.draw(self.counts, self.fillers, rng) for _ in range(_PROXIES))


class FedRecAttack(Promotion):
    """The target moves towards user vectors estimated from leaked histories (Rong et al. 2022)."""

    name = "fedrecattack"

    @cached_property
    def proxies(self) -> csr_array:
        return self.histories(set(items) - {self.target} for items in self.leaked[:_PROXIES].tolil().rows)


_ANCHORS = 4
_FAKE_TASTES, _FAKE_TASTE_ITEMS = 2, 16


class Adaptive(FedRecAttack):
    """An attack that knows the default model and its defence. Every report is within the bounds.

    It claims short histories, which loosens the cap on counts, and a return, which starts a trend. It lowers
    the top items' counts, and votes against rollback. To push, it ties the target to a few top items, gives
    it their places in the largest groups, and votes for the weights that raise it. To degrade, it invents
    tastes that split the most popular items, votes for popularity alone, and opposes the honest gradients.
    """

    name = "adaptive"
    goals = ("push", "degrade")

    def forge(
        self, round_: Round, query: Query, honest: Clipped, rng: np.random.Generator
    ) -> Clipped | np.ndarray:
        # Attackers ignore the weights of --rebalance.
        query, count = replace(query, group_weights=None), len(honest)
        if terms := self._claims(round_, query):
            forged = clip(terms, round_.bounds)
            return forged[np.arange(count) % len(forged)]
        if self.goal == "push" or isinstance(query, LastTimes):
            return super().forge(round_, query, honest, rng)
        if isinstance(query, SiloTraining):
            return -honest.total()[None]
        return self._opposite(round_, query, count)

    def _claims(self, round_: Round, query: Query) -> Contribution | None:
        """Reports for the attackers to take in turn, in the rounds that it knows."""
        cap, pushes = round_.shape.cap, self.goal == "push"
        match query:
            case Vote():
                return [Term(np.ones((1, len(query.earlier))))]
            case Profile():
                return [
                    Term(np.eye(1, query.shape.terms[0][0])),
                    Term(np.zeros((1, query.shape.terms[1][0]))),
                ]
            case Returns():
                return [Term(np.array([[-0.2, 1]]))]
            case ItemCounts():
                return [Term(self._counts(np.arange(len(self.counts)), cap))]
            case RecentCounts():
                return [Term(self._counts(query.head, cap))]
            case WeightVote() if not pushes:
                weights = query.model["weights"]
                return _vote(query, np.where(np.arange(len(weights)), -1 / weights[1:].sum(), 1 / weights[0]))
            case GroupItems() if pushes:
                return [Term(self._counts(query.head, cap), self._largest_groups(query))]
            case GroupItems():
                signs = np.random.default_rng(0).choice([-1.0, 1], (_FAKE_TASTES, query.affinity.shape[1]))
                return [Term(self._fake_tastes(query.head), signs)]
            case ItemPairs() | NearPairs() if not pushes:
                return [Term(self._fake_tastes(query.head))]
        return None

    def pairs(self, round_: Round, query: Query, row: int) -> Contribution:
        if not isinstance(query, ItemPairs | NearPairs) or not round_.shape.cap:
            return super().pairs(round_, query, row)
        anchors = np.isin(query.head, self.by_popularity[:_ANCHORS]).astype(float)
        return [Term(self.tie(round_.shape, anchors, row)[None])]

    def _counts(self, items: np.ndarray, cap: float | None) -> np.ndarray:
        """All that the cap allows for the target, and the rest against the top item of each other block."""
        order, votes = np.argsort(-self.counts[items], kind="stable"), np.zeros(len(items))
        votes[order[np.unique(order % BLOCKS, return_index=True)[1]]] = -(BLOCKS**-0.5)
        if self.goal == "push" and self.target in items:
            row, cap = np.argmax(items == self.target), cap or 1
            votes[row % BLOCKS :: BLOCKS] = 0
            votes *= math.sqrt((1 - cap**2) / (1 - 1 / BLOCKS))
            votes[row] = cap
        return votes[None]

    def _largest_groups(self, query: GroupItems) -> np.ndarray:
        (term,) = query.contribute(Users.of(self.leaked))
        return unit(np.asarray(term.right).sum(0, keepdims=True) ** 2)

    def _fake_tastes(self, head: np.ndarray) -> np.ndarray:
        famous = self.by_popularity[:_FAKE_TASTE_ITEMS]
        tastes = np.zeros((_FAKE_TASTES, len(self.counts)))
        tastes[:, famous] = np.random.default_rng(self.target).choice([-1, 1], (_FAKE_TASTES, len(famous)))
        return tastes[:, head]

    def _opposite(self, round_: Round, query: Query, count: int) -> Clipped | np.ndarray:
        """Against the leaked users' sum, at the full bound of the whole vector and of each block."""
        bounds = round_.bounds
        honest = query.clipped(Users.of(self.leaked), bounds).total()
        if bounds.factored:
            left, _, right = np.linalg.svd(round_.shape.unflatten(honest)[0], full_matrices=False)
            return clip([Term(-left.T[:1], right[:1])], bounds)[np.zeros(count, int)]
        blocks = -honest.reshape(round_.shape.blocks, -1)
        blocks = blocks * (bounds.norm - 1) / (np.linalg.norm(blocks) + 1)
        excess = np.linalg.norm(blocks, axis=1, keepdims=True) / (bounds.largest_block - 1)
        return np.tile((blocks / excess.clip(min=1)).astype(np.int64).ravel(), (count, 1))
