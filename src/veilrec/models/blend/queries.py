"""What the blend trainer asks of a user. With no times, or only unknown ones, all likes are of one moment."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Annotated, cast

import numpy as np
import scipy
from pydantic import Field
from scipy.sparse import csr_array

from veilrec.models.blend.model import Blend
from veilrec.models.factors import unit_rows
from veilrec.models.registry import restore
from veilrec.privacy.contribution import Contribution, Shape, Term
from veilrec.privacy.fields import (
    Allowed,
    Cap,
    ModelState,
    Number,
    Share,
    distinct_items,
    reals,
    require,
)
from veilrec.privacy.query import Query
from veilrec.privacy.users import Users

# Times of any unit fall into these buckets, each 4% wider than the last.
FIRST_EDGES = 2 ** np.arange(0, 64, 1 / 16)
# How a profile's norm is divided.
LENGTH_SCALE, ORDER_SCALE, ACTIVE_SCALE, CLOCK_SCALE = 0.62, 0.33, 0.5, 0.5
# How a vote on the weights is divided between its direction and the mark that there is one.
GRADIENT_SCALE, HIT_SCALE = 0.95, 0.3
MOST_CANDIDATES = 200
_USERS_AT_ONCE = 256

Items = Annotated[np.ndarray, distinct_items("wide head")]


@dataclass(frozen=True, eq=False)
class Profile(Query):
    """One over the root of a history's length, whether it has an order or any like, and its last time."""

    name = "history profile"
    wire_name = "blend.profile"

    @property
    def shape(self) -> Shape:
        return Shape(terms=((3, 1), (len(FIRST_EDGES) + 1, 1)))

    def contribute(self, users: Users) -> Contribution:
        last = _last_two(users)[0]
        is_ordered = _reduced(np.minimum, users.moments, users, np.inf) < last
        vote = np.maximum(users.lengths, 1) ** -0.5 * (users.lengths > 0)
        facts = np.column_stack(
            [LENGTH_SCALE * vote, ORDER_SCALE * is_ordered, ACTIVE_SCALE * (users.lengths > 0)]
        )
        return [Term(facts), Term(CLOCK_SCALE * _buckets(users, last, FIRST_EDGES))]


@dataclass(frozen=True, eq=False)
class LastTimes(Query):
    """The bucket of the last time. The first and last buckets are open."""

    name = "last times"
    wire_name = "blend.times"

    edges: Annotated[np.ndarray, reals("edges")]

    @property
    def shape(self) -> Shape:
        return Shape.vector(len(self.edges) + 1)

    def contribute(self, users: Users) -> Contribution:
        return [Term(_buckets(users, _last_two(users)[0], np.sort(self.edges)))]


@dataclass(frozen=True, eq=False)
class Returns(Query):
    """Whether a user's last like came within `span` of the one before it, or later.

    All users answer. Among the latest alone, a few fake ones would be enough to start a trend.
    """

    name = "returning users"
    wire_name = "blend.returns"

    span: Number

    @property
    def shape(self) -> Shape:
        return Shape.vector(2)

    def contribute(self, users: Users) -> Contribution:
        last, before = _last_two(users)
        was_away = before < last - self.span
        return [Term(np.column_stack([~was_away, was_away]) * np.isfinite(before)[:, None] * 1.0)]


@dataclass(frozen=True, eq=False)
class RecentCounts(Query):
    """The history on `head`. A like since `now` counts 1, and older ones fall by e in each `span`."""

    name = "recent counts"
    wire_name = "blend.recent"

    head: Items
    now: Number
    span: Annotated[Number, Field(gt=0)]
    cap: Cap | None

    @property
    def shape(self) -> Shape:
        return Shape.vector(len(self.head), self.cap)

    def contribute(self, users: Users) -> Contribution:
        likes, weights = users.histories, np.exp(np.minimum((users.moments - self.now) / self.span, 0))
        return [Term(csr_array((weights, likes.indices, likes.indptr), likes.shape)[:, self.head])]


@dataclass(frozen=True, eq=False)
class NearPairs(Query):
    """The square of the history on `head`, at a norm of 1. A share of users, `hiding`, leave out one like."""

    name = "item pairs"
    wire_name = "blend.pairs"

    head: Items
    cap: Cap | None
    hiding: Share

    @property
    def shape(self) -> Shape:
        return Shape.square_of(len(self.head), self.cap)

    def contribute(self, users: Users) -> Contribution:
        return [Term(unit_rows(_shown(users, self.hiding)[:, self.head]))]


@dataclass(frozen=True, eq=False)
class GroupItems(Query):
    """The history on `head`, times the user's groups: those that `affinity` gives their `known` items."""

    name = "taste groups"
    wire_name = "blend.groups"

    head: Items
    known: Annotated[np.ndarray, distinct_items("known")]
    affinity: Annotated[np.ndarray, reals("known", "rank")]
    sharpness: Annotated[Number, Field(ge=1, le=8)]
    """The power of a user's match with each group. At 3, most users are in nearly one group."""
    cap: Cap | None
    hiding: Share

    @property
    def shape(self) -> Shape:
        return Shape(terms=((len(self.head), self.affinity.shape[1]),), cap=self.cap)

    def contribute(self, users: Users) -> Contribution:
        likes = _shown(users, self.hiding)
        groups = unit(unit(np.maximum(likes[:, self.known] @ self.affinity, 0)) ** self.sharpness)
        return [Term(unit_rows(likes[:, self.head]), groups)]


@dataclass(frozen=True, eq=False)
class WeightVote(Query):
    """A user hides their last like. If the model lists it, they send the change of weights that raises it.

    With `hiding`, only those vote who left that like out of the sums. With `since`, it must be that recent.
    With `amr`, half of a vote is for the case that each item's vector has moved that far the worst way.
    """

    name = "blend weights"
    wire_name = "blend.weights"

    model: ModelState
    whitening: Annotated[np.ndarray, reals("blend weights", "blend weights")]
    candidates: Annotated[int, Field(ge=1, le=MOST_CANDIDATES)]
    since: Number | None
    hiding: Share
    amr: Share = 0.0

    def check_fields(self, allowed: Allowed) -> None:
        require(self.model["kind"] == Blend.kind and len(self.model["weights"]) == len(self.whitening))

    @property
    def shape(self) -> Shape:
        return Shape.vector(len(self.whitening) + 1)

    @cached_property
    def _model(self) -> Blend:
        return cast(Blend, restore(self.model))

    def contribute(self, users: Users) -> Contribution:
        votes = np.zeros((len(users), len(self.whitening) + 1))
        hidden = _hidden(users, self.hiding) if self.hiding else _last(users)
        if self.since is not None:
            hidden &= users.moments >= self.since
        targets = _reduced(np.maximum, np.where(hidden, users.histories.indices, -1.0), users, -1)
        # A device's time must not show whether it votes, so a user who is alone does all the work.
        voters = np.flatnonzero((targets >= 0) | (len(users) == 1))
        shown = users.keeping(~hidden)[voters]
        lists = self._model.top(shown, self.candidates)[0]
        is_target = (lists == targets[voters, None]) & (lists >= 0)
        hits = np.flatnonzero(is_target.any(1) | (len(users) == 1))
        for start in range(0, len(hits), _USERS_AT_ONCE):
            rows = hits[start : start + _USERS_AT_ONCE]
            votes[voters[rows]] = self._votes(shown[rows], lists[rows], is_target[rows])
        return [Term(votes)]

    def _votes(self, users: Users, lists: np.ndarray, is_target: np.ndarray) -> np.ndarray:
        features = self._model.features(users, lists)
        cases = [features]
        if self.amr:
            moves = np.where(is_target, -self.amr, self.amr)
            cases.append(features + moves[..., None] * self._model.sway(users)[:, None])
        played = (contests(own, lists, self._model.weights, is_target.argmax(1)) for own in cases)
        gradients = sum(np.einsum("uc,ucw->uw", stakes * losing, gaps) for gaps, stakes, losing in played)
        gradients = gradients @ self.whitening / len(cases)
        gradients /= np.maximum(np.linalg.norm(gradients, axis=1, keepdims=True), 1)
        marked = np.column_stack([GRADIENT_SCALE * gradients, np.full(len(users), HIT_SCALE)])
        return marked * is_target.any(1, keepdims=True)


def contests(
    features: np.ndarray, lists: np.ndarray, weights: np.ndarray, ranks: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """LambdaRank (Burges, 2010), for the listed item at `ranks` against each other one.

    It gives the gap in their features, what a swap would change in NDCG, and the chance of losing.
    """
    gaps = features[np.arange(len(ranks)), ranks, None] - features
    gains = 1 / np.log2(2 + np.arange(features.shape[1], dtype=np.float32))
    return gaps, np.abs(gains[ranks, None] - gains) * (lists >= 0), scipy.special.expit(-gaps @ weights)


def unit(rows: np.ndarray) -> np.ndarray:
    return rows / (np.linalg.norm(rows, axis=1, keepdims=True) + 1e-20)


def _reduced(operation: np.ufunc, values: np.ndarray, users: Users, empty: float) -> np.ndarray:
    """For each user, `operation` over the `values` of their likes."""
    found, has_likes = np.full(len(users), empty, float), users.lengths > 0
    found[has_likes] = operation.reduceat(values, users.histories.indptr[:-1][has_likes])
    return found


def _last(users: Users) -> np.ndarray:
    """A mask of each user's last like, with ties drawn by lot."""
    moments, lengths = users.moments, users.lengths
    is_late = moments == np.repeat(_reduced(np.maximum, moments, users, -np.inf), lengths)
    lots = np.where(is_late, users.uniform_per_item(), -1)
    return lots == np.repeat(_reduced(np.maximum, lots, users, -1), lengths)


def _last_two(users: Users) -> tuple[np.ndarray, np.ndarray]:
    moments = users.moments
    earlier = np.where(_last(users), -np.inf, moments)
    return _reduced(np.maximum, moments, users, -np.inf), _reduced(np.maximum, earlier, users, -np.inf)


def _buckets(users: Users, last: np.ndarray, edges: np.ndarray) -> csr_array:
    """Times that only number a user's own likes are no clock, and add nothing."""
    is_clock, starts = last > 2 * users.lengths + 2, np.arange(len(users) + 1)
    return csr_array((is_clock * 1.0, np.searchsorted(edges, last), starts), (len(users), len(edges) + 1))


def _hidden(users: Users, share: float) -> np.ndarray:
    """The last like of `share` of the users. The lots come from the history, so each round draws the same."""
    likes = users.histories
    steady = replace(
        users, seeds=likes.astype(np.uint64) @ np.arange(1, likes.shape[1] + 1, dtype=np.uint64) ** 3
    )
    return _last(steady) & np.repeat(steady.uniform(1)[:, 0] < share, users.lengths)


def _shown(users: Users, hiding: float) -> csr_array:
    return users.keeping(~_hidden(users, hiding)).histories if hiding else users.histories
