"""A device's own say over its list: filters, calibration, demotion, discovery and the cap on risk."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Self

import numpy as np
from scipy.sparse import csr_array

from veilrec.client.features import item_features, matching
from veilrec.client.options import ListOptions
from veilrec.data.dataset import Catalogue
from veilrec.errors import SettingsError
from veilrec.evaluation.exposure import floored
from veilrec.evaluation.health import risk_for
from veilrec.evaluation.plan import Top
from veilrec.evaluation.query import AuditQuery
from veilrec.models.base import Model, Popularity
from veilrec.models.registry import restore
from veilrec.privacy.users import Users

CALIBRATION, DEMOTION, DISCOVERY, RISK_CAP = "popularity calibration", "demotion", "discovery", "risk cap"
_BATCH_SCORES = 1 << 20
# An item's chance of discovery goes with this power of its match, so that alike users find different ones.
_DISCOVERY_POWER = 12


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

    @classmethod
    def of(cls, model: Model, catalogue: Catalogue, options: ListOptions) -> Self:
        limited = options.risk_cap is not None or options.max_item_risk is not None
        risk = risk_for(catalogue, options, needed=True) if limited or options.risk else None
        blocked = matching(catalogue, options.exclude) if options.exclude else None
        if risk and options.max_item_risk is not None:
            blocked = (risk.scores > options.max_item_risk) | (False if blocked is None else blocked)
        if blocked is not None and blocked.all():
            raise SettingsError("the filters leave no item to show")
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
        reranks = self.calibrate or self.discover or self.demoted is not None or self.risk_cap is not None
        if not (reranks or self.blocked is not None) or not len(users):
            return Lists(*self.model.top(users, count))
        step, count = max(1, _BATCH_SCORES // items), min(count, items)
        parts = [self._batch(users[at : at + step], count, trace) for at in range(0, len(users), step)]
        return Lists(
            np.vstack([part.items for part in parts]),
            np.vstack([part.scores for part in parts]),
            {name: np.vstack([part.ranks[name] for part in parts]) for name in parts[0].ranks},
        )

    def _batch(self, users: Users, count: int, trace: bool) -> Lists:
        histories, (order, scores) = users.histories, self._ranking(users)
        # A place keeps its worth when items move, so that each step builds on the one before.
        worth = np.take_along_axis(scores, order, axis=1)
        before = {}
        for name, moves in self._steps(histories, order, worth, count):
            if trace:
                before[name] = np.argsort(order, axis=1) + 1
            order[:] = np.take_along_axis(order, moves, axis=1)
        items = np.where(np.isfinite(worth[:, :count]), order[:, :count], -1).astype(np.int32)
        if self.risk is not None and self.risk_cap is not None:
            items = shortened(items, self.risk, self.risk_cap)
        return Lists(
            items,
            np.where(items >= 0, np.take_along_axis(scores, items, axis=1), -np.inf).astype(np.float32),
            {name: np.take_along_axis(ranks, items, axis=1) for name, ranks in before.items()},
        )

    def _ranking(self, users: Users) -> tuple[np.ndarray, np.ndarray]:
        """Each user's items in the order of `Model.top`, and scores by item: -inf if seen or blocked."""
        scores = self.model.scores(users)
        scores[users.seen.nonzero()] = -np.inf
        if self.blocked is not None:
            scores[:, self.blocked] = -np.inf
        columns = self.model.tie_order(scores.shape[1])
        return columns[np.argsort(-scores[:, columns], axis=1, kind="stable")], scores

    def _steps(
        self, histories: csr_array, order: np.ndarray, worth: np.ndarray, count: int
    ) -> Iterator[tuple[str, np.ndarray]]:
        """Each step's permutation of `order`, which the caller applies in place. The cap goes last."""
        usable, (users, items) = np.isfinite(worth), order.shape
        if self.calibrate:
            yield CALIBRATION, to_front(self._calibrated(histories, order, worth, count), items)
        if self.demoted is not None:
            yield DEMOTION, demoted(self.demoted[order], usable, self.demote_by)
        if self.features is not None:
            yield DISCOVERY, self._discovered(self.features, histories, order, usable, count)
        if self.risk is not None and self.risk_cap is not None:
            caps = np.full(users, self.risk_cap)
            chosen = under_cap(worth, self.risk[order], caps, count, use_slack=True)
            yield RISK_CAP, to_front(chosen, items)

    def _calibrated(
        self, histories: csr_array, order: np.ndarray, worth: np.ndarray, count: int
    ) -> np.ndarray:
        popularity = floored(self.model.popularity, order.shape[1])
        cost, lengths = popularity[order], np.diff(histories.indptr)
        shown = cost[:, :count].mean(1)
        gap = np.where(lengths > 0, shown - histories @ popularity / lengths.clip(min=1), 0)
        sign = np.sign(gap)
        chosen = under_cap(worth, cost * sign[:, None], (shown - self.calibrate * gap) * sign, count)
        # Where the gap is small, one swap can overshoot it by more than it was.
        closer = abs(np.take_along_axis(cost, chosen, axis=1).mean(1) - shown + gap) < abs(gap)
        return np.where(closer[:, None], chosen, np.arange(count))

    def _discovered(
        self, features: csr_array, histories: csr_array, order: np.ndarray, usable: np.ndarray, count: int
    ) -> np.ndarray:
        """The last places go to the items with no personal score whose features best match the history."""
        # Seeded by the history, so that a list stays the same until the history changes.
        seeds = histories.astype(np.uint64) @ np.arange(1, order.shape[1] + 1, dtype=np.uint64) ** 2
        draws = Users(histories, seeds).uniform(order.shape[1] + 1)
        # Measured against the average user's match, or items with many common features would win everywhere.
        usual = (features @ (features.T @ floored(self.model.popularity, order.shape[1]))).clip(min=1e-30)
        match = (features @ (histories @ features).toarray().T).T / usual
        match /= (1e-30 - np.log1p(-draws[:, 1:])) ** (1 / _DISCOVERY_POWER)
        match[:, self.model.personal] = 0
        match = np.take_along_axis(match, order, axis=1) * usable
        match[:, :count] = 0
        wanted = np.minimum(np.floor(self.discover * count + draws[:, 0]), (match > 0).sum(1))[:, None]
        best = np.argpartition(-match, count - 1, axis=1)[:, :count]
        best = np.take_along_axis(best, np.argsort(-np.take_along_axis(match, best, axis=1), axis=1), axis=1)
        places = np.arange(count)
        return to_front(np.where(places < wanted, best, places - wanted).astype(int), order.shape[1])


@dataclass(frozen=True, eq=False)
class RerankedAudit(AuditQuery):
    wire_name = "ranking.audit"

    ranker: dict[str, Any]

    @cached_property
    def top(self) -> Top:
        return Ranker.restore(restore(self.model), self.ranker).top


# Ways to choose a list from a ranking. Rows are users, and columns are places, best first.
_CANDIDATES = 200
_BISECTIONS = 20
_ROUNDING = 1e-12


def to_front(chosen: np.ndarray, places: int) -> np.ndarray:
    """The permutation that puts the `chosen` places first, and otherwise keeps the order."""
    behind = np.ones((len(chosen), places), bool)
    np.put_along_axis(behind, chosen, False, axis=1)
    return np.argsort(behind, axis=1, kind="stable")


def demoted(flagged: np.ndarray, usable: np.ndarray, positions: int) -> np.ndarray:
    """The permutation that moves each flagged place down by `positions` (Ferraro et al. 2021)."""
    keys = np.arange(flagged.shape[1]) + flagged * (positions + 0.5)
    return np.argsort(np.where(usable, keys, np.inf), axis=1, kind="stable")


def under_cap(
    worth: np.ndarray, cost: np.ndarray, cap: np.ndarray, count: int, *, use_slack: bool = False
) -> np.ndarray:
    """`count` places of high total worth whose mean cost is within `cap`, or else the cheapest.

    A list that is within its cap stays as it is. Any other gets the least penalty on cost that brings it
    within, and with `use_slack` then takes back what still fits. Places of worth -inf are unusable, and last.
    """
    chosen = np.tile(np.arange(count), (len(worth), 1))
    full = np.isfinite(worth[:, count - 1])
    over = np.flatnonzero(full & (cost[:, :count].mean(1) > cap + _ROUNDING))
    if not len(over):
        return chosen
    worth, cost, cap = worth[over], np.where(np.isfinite(worth[over]), cost[over], np.inf), cap[over]
    near = min(_CANDIDATES + count, worth.shape[1])
    # The cheapest of the rest join the best, so that a cap that can be met is met.
    cheapest = near + np.argsort(cost[:, near:], axis=1, kind="stable")[:, :count]
    window = np.hstack([np.tile(np.arange(near), (len(over), 1)), cheapest])
    worth, cost = (np.take_along_axis(own, window, axis=1).astype(float) for own in (worth, cost))
    loss = _losses(worth, count)
    best = _least_penalty(loss, cost, cap, count)
    if use_slack:
        best = _refilled(best, loss, cost, cap)
    chosen[over] = np.take_along_axis(window, best, axis=1)
    return chosen


def _losses(worth: np.ndarray, count: int) -> np.ndarray:
    """What a list gives up by showing each place instead of the first."""
    usable, places = np.isfinite(worth), np.arange(worth.shape[1])
    # Dropping an item moves all below it up a place, and users heed the first places most.
    discounts = 1 / np.log2(places.clip(1, count) + 1)
    loss = (np.diff(_unit_range(-worth, usable), prepend=0) * discounts).cumsum(1)
    return np.where(usable, loss + 1e-9 * places, np.inf)


def _least_penalty(loss: np.ndarray, cost: np.ndarray, cap: np.ndarray, count: int) -> np.ndarray:
    price = _unit_range(cost, np.isfinite(cost))
    best = np.argsort(cost, axis=1, kind="stable")[:, :count]
    low, high = np.full(len(loss), -16.0), np.full(len(loss), 16.0)
    for _ in range(_BISECTIONS):
        middle = (low + high) / 2
        tried = np.argpartition(loss + np.exp(middle)[:, None] * price, count - 1, axis=1)[:, :count]
        fits = np.take_along_axis(cost, tried, axis=1).mean(1) <= cap + _ROUNDING
        best[fits] = tried[fits]
        low, high = np.where(fits, low, middle), np.where(fits, middle, high)
    return best


def _refilled(chosen: np.ndarray, loss: np.ndarray, cost: np.ndarray, cap: np.ndarray) -> np.ndarray:
    """A penalty overshoots the cap. Each chosen place, worst first, gives way to the best that then fits."""
    chosen, users = np.sort(chosen, axis=1), np.arange(len(chosen))[:, None]
    for slot in reversed(range(chosen.shape[1])):
        spent = cost[users, chosen]
        fits = cost <= (cap * chosen.shape[1] - spent.sum(1) + spent[:, slot])[:, None]
        fits[users, chosen] = False
        fits[users, chosen[:, [slot]]] = True
        chosen[:, slot] = np.where(fits, loss, np.inf).argmin(1)
    return chosen


def _unit_range(values: np.ndarray, usable: np.ndarray) -> np.ndarray:
    low = values.min(1, where=usable, initial=np.inf, keepdims=True)
    shifted = np.where(usable, values - low, 0)
    return shifted / shifted.max(1, keepdims=True).clip(min=1e-30)


def shortened(items: np.ndarray, risk: np.ndarray, cap: float) -> np.ndarray:
    """Lists less their riskiest items, where no full list was within `cap`. Empty places are -1, and last."""
    risks = np.where(items >= 0, risk[items], np.inf)
    order = np.argsort(risks, axis=1, kind="stable")
    running = np.take_along_axis(risks, order, axis=1).cumsum(1) / np.arange(1, items.shape[1] + 1)
    dropped = np.empty(items.shape, bool)
    np.put_along_axis(dropped, order, running > cap + 100 * _ROUNDING, axis=1)
    return np.take_along_axis(
        np.where(dropped, -1, items), np.argsort(dropped, axis=1, kind="stable"), axis=1
    )
