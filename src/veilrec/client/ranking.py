"""A device's own say over its list: filters, calibration, demotion, discovery and the cap on risk."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, Self

import numpy as np
from scipy.sparse import csr_array, diags_array

from veilrec.client import reranking
from veilrec.client.features import item_features, matching, offered
from veilrec.client.options import ListOptions, RecommendOptions
from veilrec.client.reranking import demoted, to_front, under_cap
from veilrec.data.dataset import Catalogue
from veilrec.errors import SettingsError
from veilrec.evaluation.exposure import floored
from veilrec.evaluation.health import risk_for
from veilrec.evaluation.plan import Top
from veilrec.evaluation.query import AuditQuery
from veilrec.models.base import Model, Popularity, floor_of
from veilrec.models.registry import restore
from veilrec.privacy.users import Users

CALIBRATION, DEMOTION, DISCOVERY, RISK_CAP = "popularity calibration", "demotion", "discovery", "risk cap"
_BATCH_SCORES = 1 << 20
# An item's chance of discovery goes with this power of its match, so that alike users find different ones.
_DISCOVERY_POWER, _DISCOVERY_POOL = 12, 500


@dataclass(frozen=True)
class Lists:
    """One row a user, with -1 for an empty place. `scores` are the model's, before any re-ranking."""

    items: np.ndarray
    scores: np.ndarray
    ranks: dict[str, np.ndarray] = field(default_factory=dict)
    """If traced: for each step, in order, the rank that each listed item had just before it."""


@dataclass(frozen=True, eq=False)
class Ranker:
    """Makes lists from a model. Every field is public, and masks have an entry for each item.

    The catalogue may go on past the model's, which decides where the new items go.
    """

    model: Model
    blocked: np.ndarray | None = None
    calibrate: float = 0.0
    demoted: np.ndarray | None = None
    demote_by: int = 0
    discover: float = 0.0
    features: csr_array | None = None
    risk: np.ndarray | None = None
    risk_cap: float | None = None
    opt_out: bool = False
    allow_seen: bool = False

    @classmethod
    def of(cls, model: Model, catalogue: Catalogue, options: ListOptions) -> Self:
        limited = options.risk_cap is not None or options.max_item_risk is not None
        risk = risk_for(catalogue, options, needed=True) if limited or options.risk else None
        blocked = matching(catalogue, options.exclude) if options.exclude else None
        if risk and options.max_item_risk is not None:
            blocked = (risk.scores > options.max_item_risk) | (False if blocked is None else blocked)
        if isinstance(options, RecommendOptions) and options.candidates is not None:
            blocked = ~offered(catalogue, options) | (False if blocked is None else blocked)
        if blocked is not None and blocked.all():
            raise SettingsError("the filters and candidates leave no item to show")
        if risk and options.risk_cap is not None:
            least = risk.scores.min(where=True if blocked is None else ~blocked, initial=1)
            if least > options.risk_cap:
                raise SettingsError(
                    f"no list can meet --risk-cap {options.risk_cap:g}: the least risk is {least:g}"
                )
        return cls(
            model=Popularity.of(model.popularity) if options.opt_out else model.on_catalogue(catalogue),
            blocked=blocked,
            calibrate=options.calibrate,
            demoted=matching(catalogue, options.demote) if options.demote else None,
            demote_by=options.demote_by,
            discover=options.discover,
            features=item_features(catalogue) if options.discover else None,
            risk=risk.scores if risk else None,
            risk_cap=options.risk_cap,
            opt_out=options.opt_out,
            allow_seen=isinstance(options, RecommendOptions) and options.allow_seen,
        )

    def state(self) -> dict[str, Any]:
        """All but the model, as arrays and JSON values."""
        state = {name: value for name, value in vars(self).items() if name != "model"}
        if (features := self.features) is not None:
            state["features"] = [features.data, features.indices, features.indptr]
        return state

    @classmethod
    def restore(cls, model: Model, state: Mapping[str, Any]) -> Self:
        features = state["features"] and csr_array(tuple(state["features"]))
        return cls(model, **dict(state, features=features))

    def top(self, users: Users | csr_array, count: int = 10) -> tuple[np.ndarray, np.ndarray]:
        """As `Model.top`."""
        lists = self.lists(users, count)
        return lists.items, lists.scores

    def lists(self, users: Users | csr_array, count: int = 10, *, trace: bool = False) -> Lists:
        users = users if isinstance(users, Users) else Users.of(users)
        items = users.histories.shape[1]
        if self.opt_out:
            users = Users.of(csr_array(users.histories.shape, dtype=np.float32))
        if not (self.reranks or self.allow_seen or self.blocked is not None) or not len(users):
            return Lists(*self.model.top(users, count))
        maker, step = _ListMaker(self, items, min(count, items), trace), max(64, _BATCH_SCORES // items)
        parts = [maker.lists(users[at : at + step]) for at in range(0, len(users), step)]
        return Lists(
            np.vstack([part.items for part in parts]),
            np.vstack([part.scores for part in parts]),
            {name: np.vstack([part.ranks[name] for part in parts]) for name in parts[0].ranks},
        )

    @property
    def reranks(self) -> bool:
        return bool(self.calibrate or self.discover or self.demoted is not None or self.risk_cap is not None)


class _ListMaker:
    """Takes a ranker's steps on a shortlist: a user's best items, and any other that a step could choose."""

    def __init__(self, ranker: Ranker, items: int, count: int, trace: bool) -> None:
        self.ranker, self.count, self.trace = ranker, count, trace
        self.near = count + (reranking.CANDIDATES if ranker.reranks else 0)
        self.ties, self.popularity = np.empty(items, int), floored(ranker.model.popularity, items)
        self.ties[ranker.model.tie_order(items)] = np.arange(items)
        self.allowed = np.ones(items, bool) if ranker.blocked is None else ~ranker.blocked
        # Adding these to scores is several times quicker than assigning through a mask.
        self._unblocked, self._unflagged = (
            np.float32(0) if mask is None else np.where(mask, -np.inf, 0).astype(np.float32)
            for mask in (ranker.blocked, ranker.demoted)
        )
        self.risk = None if ranker.risk_cap is None else ranker.risk
        costs = [self.popularity, -self.popularity] if ranker.calibrate else []
        costs += [] if self.risk is None else [self.risk]
        self.cheapest = [reranking.Cheapest(cost, np.flatnonzero(self.allowed)) for cost in costs]

    def lists(self, users: Users) -> Lists:
        ranker, count = self.ranker, self.count
        scores, seen = ranker.model.scores(users), users.seen
        if not ranker.allow_seen:
            scores[seen.nonzero()] = -np.inf
        if ranker.blocked is not None:
            scores += self._unblocked
        merit = None if ranker.features is None else self._discoveries(ranker.features, users.histories)
        listed, worth, depths = self._shortlists(scores, np.diff(seen.indptr), merit)
        # A place keeps its worth when items move, so that each step builds on the one before.
        usable, places = np.isfinite(worth), np.arange(listed.shape[1])
        slots, before = np.tile(places, (len(users), 1)), {}
        for name, step in self._steps(users.histories, worth, usable, merit):
            # The shortlist has gaps after the near places, where an item keeps the model's rank.
            ranks = np.where(places < self.near, places, np.maximum(places, _at(depths, slots)))
            if self.trace:
                before[name] = _at(ranks + 1, np.argsort(slots, axis=1))
            slots = _at(slots, step(_at(listed, slots), ranks))
        slots = np.where(usable[:, :count], slots[:, :count], -1)
        if self.risk is not None and ranker.risk_cap is not None:
            slots = reranking.shortened(slots, self.risk[listed], ranker.risk_cap)
        return Lists(
            np.where(slots >= 0, _at(listed, slots), -1),
            np.where(slots >= 0, _at(worth, slots), -np.inf),
            {name: _at(ranks, slots) for name, ranks in before.items()},
        )

    def _shortlists(
        self, scores: np.ndarray, seen: np.ndarray, merit: csr_array | None
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Items in the order of `Model.top`, their scores, and how many items score higher."""
        flagged, rows = self.ranker.demoted, []
        for user, own in enumerate(scores):
            items = reranking.best_of(own, self.near, self.ties)
            if self.ranker.reranks and len(items) == self.near:
                more = [cheapest.of(own, self.count, seen[user]) for cheapest in self.cheapest]
                if flagged is not None:
                    more.append(reranking.best_of(own + self._unflagged, self.near, self.ties))
                if merit is not None:
                    span = slice(*merit.indptr[user : user + 2])
                    found = merit.indices[span]
                    unseen = np.where(np.isfinite(own[found]), merit.data[span], -np.inf)
                    more.append(found[reranking.best_of(unseen, 2 * self.count)])
                items = np.unique(np.concatenate([items, *more]))
                items = items[np.lexsort((self.ties[items], -own[items]))]
            rows.append(items)
        shape = len(rows), max(self.count, *map(len, rows))
        listed, depths, worth = *np.zeros((2, *shape), np.int32), np.full(shape, -np.inf, np.float32)
        for user, (items, own) in enumerate(zip(rows, scores, strict=True)):
            listed[user, : len(items)], worth[user, : len(items)] = items, own[items]
            if self.trace or flagged is not None:
                depths[user, self.near : len(items)] = reranking.ranks_of(own[items[self.near :]], own)
        return listed, worth, depths

    def _steps(
        self, histories: csr_array, worth: np.ndarray, usable: np.ndarray, merit: csr_array | None
    ) -> Iterator[tuple[str, Callable[[np.ndarray, np.ndarray], np.ndarray]]]:
        """Each step takes the items in their present order and their ranks, and gives a permutation."""
        ranker, risk, flagged, width = self.ranker, self.risk, self.ranker.demoted, worth.shape[1]
        if ranker.calibrate:
            yield CALIBRATION, lambda items, _: to_front(self._calibrated(histories, items, worth), width)
        if flagged is not None:
            yield DEMOTION, lambda items, ranks: demoted(ranks, flagged[items], usable, ranker.demote_by)
        if merit is not None:
            yield (
                DISCOVERY,
                lambda items, _: to_front(self._discovered(histories, merit, items, usable), width),
            )
        if risk is not None:
            capped = partial(
                under_cap, cap=np.full(len(worth), ranker.risk_cap), count=self.count, use_slack=True
            )
            yield RISK_CAP, lambda items, _: to_front(capped(worth, risk[items]), width)

    def _calibrated(self, histories: csr_array, items: np.ndarray, worth: np.ndarray) -> np.ndarray:
        cost, lengths, count = self.popularity[items], np.diff(histories.indptr), self.count
        shown = cost[:, :count].mean(1)
        gap = np.where(lengths > 0, shown - histories @ self.popularity / lengths.clip(min=1), 0)
        sign = np.sign(gap)
        chosen = under_cap(worth, cost * sign[:, None], (shown - self.ranker.calibrate * gap) * sign, count)
        # Where the gap is small, one swap can overshoot it by more than it was.
        closer = abs(_at(cost, chosen).mean(1) - shown + gap) < abs(gap)
        return np.where(closer[:, None], chosen, np.arange(count))

    @cached_property
    def _undiscovered(self) -> csr_array:
        """The features of the items that the model has not learned, over the average user's match with each.

        Otherwise items with many common features would win everywhere.
        """
        features = csr_array(self.ranker.features)
        weights = self.allowed / (features @ (features.T @ self.popularity)).clip(min=1e-30)
        # Thousands of items can have the same features, and ties would bring them all into the pool.
        weights *= 1 + 1e-3 * np.random.default_rng(0).random(len(weights))
        weights[self.ranker.model.learned] = 0
        return csr_array(diags_array(weights) @ features, dtype=np.float32)

    def _discoveries(self, features: csr_array, histories: csr_array) -> csr_array:
        """For each user, a draw for each of the unlearned items whose features best match their history."""
        match = self._undiscovered @ (histories @ features).T.toarray("C")
        floor = np.maximum(floor_of(match, _DISCOVERY_POOL + 2 * self.count), np.float32(1e-30))
        items, users = np.divmod(np.flatnonzero(match >= floor), match.shape[1])
        pool = csr_array((match[items, users], (users, items)), histories.shape)
        draws = Users(pool, _seeds(histories)).uniform_per_item()
        pool.data = pool.data / (1e-30 - np.log1p(-draws)) ** (1 / _DISCOVERY_POWER)
        return pool

    def _discovered(
        self, histories: csr_array, merit: csr_array, items: np.ndarray, usable: np.ndarray
    ) -> np.ndarray:
        """The last places go to the best draws."""
        match, places = merit[np.arange(len(items))[:, None], items].toarray() * usable, np.arange(self.count)
        match[:, : self.count] = 0
        share = self.ranker.discover * self.count + Users(histories, _seeds(histories)).uniform(1)
        wanted = np.minimum(share.astype(int), (match > 0).sum(1, keepdims=True))
        return np.where(places < wanted, np.argsort(-match, axis=1)[:, : self.count], places - wanted)


def _at(rows: np.ndarray, places: np.ndarray) -> np.ndarray:
    return np.take_along_axis(rows, places, axis=1)


def _seeds(histories: csr_array) -> np.ndarray:
    """From the history, so that a list stays the same until the history changes."""
    return histories.astype(np.uint64) @ np.arange(1, histories.shape[1] + 1, dtype=np.uint64) ** 2


@dataclass(frozen=True, eq=False)
class RerankedAudit(AuditQuery):
    wire_name = "ranking.audit"

    ranker: dict[str, Any]

    @cached_property
    def top(self) -> Top:
        return Ranker.restore(restore(self.model), self.ranker).top
