"""Ways to draw up a shortlist and choose a list from it. Rows are users, and columns places, best first."""

import numpy as np

from veilrec.models.base import floor_of

CANDIDATES = 200
"""Re-ranking weighs this many items below a list's end, and those that each step most needs."""
_BISECTIONS = 20
_ROUNDING = 1e-12


def best_of(scores: np.ndarray, count: int, ties: np.ndarray | None = None) -> np.ndarray:
    """The places of the `count` best finite scores, best first. The lower of `ties` settles equal ones."""
    above = np.flatnonzero(scores >= floor_of(scores, count))
    return above[np.lexsort((above if ties is None else ties[above], -scores[above]))[:count]]


class Cheapest:
    """Finds a user's items of least cost, and among equals those that score best."""

    def __init__(self, cost: np.ndarray, allowed: np.ndarray) -> None:
        self._cost, self._items = cost, allowed[np.argsort(cost[allowed])]
        self._sorted = cost[self._items]

    def of(self, scores: np.ndarray, count: int, seen: int) -> np.ndarray:
        limit = self._sorted[: count + seen][-1]
        start, stop = self._sorted.searchsorted(limit), self._sorted.searchsorted(limit, "right")
        cheaper, level = self._items[:start], self._items[start:stop]
        pool = np.append(cheaper[np.isfinite(scores[cheaper])], level[best_of(scores[level], count)])
        return pool[np.lexsort((-scores[pool], self._cost[pool]))[:count]]


def ranks_of(wanted: np.ndarray, scores: np.ndarray) -> np.ndarray:
    """How many of `scores` are above each of `wanted`."""
    above = np.sort(scores[scores > wanted.min(initial=np.inf)])
    return len(above) - above.searchsorted(wanted, "right")


def to_front(chosen: np.ndarray, places: int) -> np.ndarray:
    """The permutation that puts the `chosen` places first, and otherwise keeps the order."""
    behind = np.ones((len(chosen), places), bool)
    np.put_along_axis(behind, chosen, False, axis=1)
    return np.argsort(behind, axis=1, kind="stable")


def demoted(ranks: np.ndarray, flagged: np.ndarray, usable: np.ndarray, positions: int) -> np.ndarray:
    """The permutation that moves each flagged place down by `positions` (Ferraro et al. 2021)."""
    keys = ranks + flagged * (positions + 0.5)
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
    near = min(CANDIDATES + count, worth.shape[1])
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


def shortened(chosen: np.ndarray, cost: np.ndarray, cap: float) -> np.ndarray:
    """The `chosen` places less the dearest, where no full list met `cap`. Empty ones are -1, and last."""
    costs = np.where(chosen >= 0, np.take_along_axis(cost, chosen, axis=1), np.inf)
    order = np.argsort(costs, axis=1, kind="stable")
    running = np.take_along_axis(costs, order, axis=1).cumsum(1) / np.arange(1, chosen.shape[1] + 1)
    dropped = np.empty(chosen.shape, bool)
    np.put_along_axis(dropped, order, running > cap + 100 * _ROUNDING, axis=1)
    return np.take_along_axis(
        np.where(dropped, -1, chosen), np.argsort(dropped, axis=1, kind="stable"), axis=1
    )
