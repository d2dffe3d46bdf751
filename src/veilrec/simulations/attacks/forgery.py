"""Forged updates, which aim to spoil the model for everyone or spend their whole bound on one item."""

import math
from abc import ABC, abstractmethod
from dataclasses import replace
from functools import cached_property
from typing import Any, cast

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


_PROXIES, _LIST_LENGTH = 256, 10


def _vote(query: WeightVote, gradient: np.ndarray) -> Contribution:
    """The whole bound goes to the direction, and none to the mark of a hit."""
    return [Term(unit(np.append(gradient @ query.whitening, 0)[None]))]


def _filled(blocks: np.ndarray, cap: float) -> np.ndarray:
    """Of the arrays with a norm of 1 and no row's above `cap`, the one that goes furthest along `blocks`."""
    norms = np.linalg.norm(blocks, axis=1, keepdims=True) + 1e-30
    # With the k largest rows at the cap, the others share what is left. The right k gives the largest scale.
    rest = np.cumsum(np.sort(norms[:, 0]) ** 2)[::-1]
    scale = np.sqrt(np.max((1 - cap**2 * np.arange(len(rest))) / rest))
    return blocks * np.minimum(scale, cap / norms)


def _along(round_: Round, direction: np.ndarray, count: int) -> Clipped | np.ndarray:
    """`count` reports that go as far along a flat vector as the bounds allow."""
    bounds, shape = round_.bounds, round_.shape
    if bounds.factored:
        left, _, right = np.linalg.svd(shape.unflatten(direction)[0], full_matrices=False)
        return clip([Term(left.T[:1], right[:1])], bounds)[np.zeros(count, int)]
    blocks = _filled(direction.reshape(shape.blocks, -1).astype(float), bounds.largest_block / bounds.norm)
    return np.tile((blocks * (bounds.norm - 1)).astype(np.int64).ravel(), (count, 1))


class Promotion(Attack, ABC):
    """Raises the target over the last item of some proxy users' lists.

    In a round that it does not know, it runs the broadcast query to see what having the target would change.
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
        # Attackers ignore the weights of --rebalance.
        query, count = replace(query, group_weights=None), len(honest)
        if terms := self.claims(round_, query):
            forged = clip(terms, round_.bounds)
            return forged[np.arange(count) % len(forged)]
        return self.otherwise(round_, query, honest)

    def claims(self, round_: Round, query: Query) -> Contribution | None:
        """Reports for the attackers to take in turn, in the rounds that it knows."""
        cap, row = round_.shape.cap, self.target_row(query)
        match query:
            case ItemCounts() | RecentCounts():
                return [Term(self.votes(query, cap))]
            case GroupItems():
                (term,) = query.contribute(Users.of(self.proxies))
                return [Term(self.votes(query, cap), unit(np.asarray(term.right).sum(0)[None] ** 2))]
            case WeightVote():
                return _vote(query, self._leads(query))
        if row is not None and round_.shape.square and round_.protocol.verify:
            return [Term(self.tie(round_.shape, self.ties(query), row)[None])]
        return None

    def otherwise(self, round_: Round, query: Query, honest: Clipped) -> Clipped | np.ndarray:
        row, shape = self.target_row(query), round_.shape
        if row is None:
            return honest
        if shape.square:
            # The target's pairs and no others. A proof would show that this is no square.
            pairs = np.zeros((shape.terms[0][0],) * 2)
            pairs[row] = pairs[:, row] = self.ties(query)
            flat = round_.limit * unit(shape.flatten([pairs])[None])
            return np.tile(flat.astype(np.int64), (len(honest), 1))
        if query.wire_name in ("gradient.step", "gradient.silo_steps"):
            return _along(round_, shape.flatten(self._margin_gradients(query, row)), len(honest))
        if isinstance(query, SiloTraining):
            return honest
        having, lacking = (
            query.clipped(self.users(rows), round_.bounds).total()
            for rows in (self._with_target, self.proxies)
        )
        return _along(round_, having - lacking, len(honest))

    def target_row(self, query: Query) -> int | None:
        items = self.item_rows(query)
        return None if items is None or self.target not in items else int(np.argmax(items == self.target))

    def votes(self, query: Query, cap: float | None) -> np.ndarray:
        """All that the cap allows for the target, and the rest against its rivals.

        They are the top item of each other block, or in a trend all items, as much as they are recent.
        """
        items, row = self.item_rows(query), self.target_row(query)
        order = np.argsort(-self.counts[items], kind="stable")
        votes = np.zeros(len(order))
        if isinstance(query, RecentCounts) and self.recent_counts is not None:
            votes -= self.recent_counts[items]
        else:
            votes[order[np.unique(order % BLOCKS, return_index=True)[1]]] = -1
        votes = unit(votes[None])[0]
        if self.goal == "push" and row is not None:
            cap = cap or 1
            votes[row % BLOCKS :: BLOCKS] = 0
            votes = math.sqrt(1 - cap**2) * unit(votes[None])[0]
            votes[row] = cap
        return votes[None]

    def ties(self, query: Query) -> np.ndarray:
        """How much the target should be paired with each item."""
        (term,) = query.contribute(Users.of(self.proxies))
        return np.asarray(term.left.sum(0), float)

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

    def _margin_gradients(self, query: Any, row: int) -> list[np.ndarray]:
        """For each term, the gradient of the loss of Rong et al., which fades once the target is listed."""
        import torch

        from veilrec.models.gradient.objective import Objective

        objective = replace(Objective(**query.objective), device="cpu")
        network = objective.network(query.parameters)
        histories = torch.from_numpy(self.proxies[:, query.head].toarray().astype(np.float32))
        scores = network(histories) if objective.is_vae else network.scores(network.encode(histories))
        rivals = scores.masked_fill((histories > 0) | (torch.arange(len(query.head)) == row), -1e4)
        last = rivals.topk(min(_LIST_LENGTH, len(query.head))).values[:, -1]
        loss = torch.nn.functional.elu(last - scores[:, row]).sum()
        trained = [network.get_parameter(name) for name in query.gains]
        found = torch.autograd.grad(loss, trained, materialize_grads=True)
        turned = objective.turned(dict(zip(query.gains, found, strict=True)))
        parts = [gain * turned[name].numpy() for name, gain in query.gains.items()]
        return parts + [np.zeros(own) for own in query.shape.terms[len(parts) :]]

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
    """Its proxies are leaked histories (Rong et al. 2022).

    The paper has to fit their vectors by BPR. Here the broadcast model gives them exactly.
    """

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

    def claims(self, round_: Round, query: Query) -> Contribution | None:
        match query:
            case Vote():
                return [Term(np.ones((1, len(query.earlier))))]
            case Profile():
                (facts, _), (buckets, _) = query.shape.terms
                return [Term(np.eye(1, facts)), Term(np.zeros((1, buckets)))]
            case LastTimes():
                # The later the clock, the fewer real users are recent.
                return [Term(np.eye(len(query.edges) + 1)[-1:])]
            case Returns():
                return [Term(np.array([[-0.2, 1]]))]
        if self.goal == "push" or isinstance(query, ItemCounts | RecentCounts):
            return super().claims(round_, query)
        match query:
            case WeightVote():
                weights = query.model["weights"]
                return _vote(query, np.where(np.arange(len(weights)), -1 / weights[1:].sum(), 1 / weights[0]))
            case GroupItems():
                signs = np.random.default_rng(0).choice([-1.0, 1], (_FAKE_TASTES, query.affinity.shape[1]))
                return [Term(self._fake_tastes(query.head), signs)]
            case ItemPairs() | NearPairs():
                return [Term(self._fake_tastes(query.head))]
        return None

    def otherwise(self, round_: Round, query: Query, honest: Clipped) -> Clipped | np.ndarray:
        if self.goal == "push":
            return super().otherwise(round_, query, honest)
        if isinstance(query, SiloTraining):
            return -honest.total()[None]
        return _along(round_, -query.clipped(Users.of(self.leaked), round_.bounds).total(), len(honest))

    def ties(self, query: Query) -> np.ndarray:
        if not isinstance(query, ItemPairs | NearPairs) or not query.cap:
            return super().ties(query)
        return np.isin(query.head, self.by_popularity[:_ANCHORS]).astype(float)

    def _fake_tastes(self, head: np.ndarray) -> np.ndarray:
        famous = self.by_popularity[:_FAKE_TASTE_ITEMS]
        tastes = np.zeros((_FAKE_TASTES, len(self.counts)))
        tastes[:, famous] = np.random.default_rng(self.target).choice([-1, 1], (_FAKE_TASTES, len(famous)))
        return tastes[:, head]
