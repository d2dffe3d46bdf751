"""A weighted sum of popularity and of signals that follow the history (docs/reference/model.md)."""

from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import compress
from typing import Annotated, Any, ClassVar, Self

import numpy as np
from pydantic import Field
from scipy.sparse import csr_array

from veilrec.data.dataset import Catalogue
from veilrec.jit import kernel, lanes, summed
from veilrec.models.base import Model
from veilrec.models.blend.content import SIGNALS, content_digest
from veilrec.models.blend.signals import Part, Signal
from veilrec.privacy.fields import Allowed, Share, Text, reals, record, require
from veilrec.privacy.users import Users

_MOST_SIGNALS, _MOST_DECAYS = 8, 4
# Content may bring an item into the first places of this share of the lists, beyond what its count explains.
WATCHED_PLACES, UNCONFIRMED_SHARE, COUNT_RATIO = 20, 0.001, 1.0
# Users have confirmed an item for a history if it is this high without any content.
CONFIRMED_PLACES = 100
# An item is suspect if content would list it this many times as often as is allowed.
SUSPECT_RATIO = 5
# The imagined histories, and fewer where they would have more than so many scores.
_IMAGINED, _LEAST_IMAGINED, _MOST_SCORES = 1500, 300, 25_000_000
_SCORES_AT_ONCE, _LONGEST, _NEAREST = 1 << 20, 1000, 30


@dataclass(frozen=True, eq=False)
class Blend(Model):
    """A score is `weights[0] * bias`, plus each signal's score of each decayed history times its weight.

    The other weights go signal by signal, with one for each of `decays`. An item of the history counts
    `decay` times as much as the one after it.
    """

    kind: ClassVar[str] = "blend"

    bias: Annotated[np.ndarray, reals("items")]
    signals: Annotated[Sequence[Annotated[dict[str, Any], record(Signal)]], Field(max_length=_MOST_SIGNALS)]
    """The fields of each `Signal`."""
    decays: Annotated[Sequence[Share], Field(min_length=1, max_length=_MOST_DECAYS)]
    weights: Annotated[np.ndarray, reals("blend weights")]
    content: Text = ""
    """The digest of the attributes and vectors that its signals of those names were made from."""
    guarded_length: Annotated[float, Field(ge=0, le=_LONGEST)] = 0.0
    """The length of the histories for which it was `guarded`, or 0. New content is guarded likewise."""

    def check_fields(self, allowed: Allowed) -> None:
        _ = self._weighted

    @cached_property
    def _weighted(self) -> list[tuple[Signal, np.ndarray, np.ndarray]]:
        """Each signal, each item's row in it or -1, and its weights. Compiled loops trust these checks."""
        known, found = len(self.popularity), []
        require(self.bias.shape == (known,), "its bias does not fit its items")
        weights = self.weights[1:].astype(np.float32).reshape(len(self.signals), len(self.decays))
        for fields, own in zip(self.signals, weights, strict=True):
            signal = Signal(**fields)
            signal.check(known)
            rows = np.full(known + 1, -1, np.int32)
            rows[signal.items] = np.arange(len(signal.items))
            found.append((signal, rows, own))
        return found

    @cached_property
    def personal(self) -> np.ndarray:
        return _union([own["items"] for own in self.signals])

    @cached_property
    def head(self) -> np.ndarray:
        """The items whose tastes were learned from sums."""
        return _union([own["items"] for own in self.signals if own["name"] not in SIGNALS])

    @property
    def learned(self) -> np.ndarray:
        return self.head

    def credits(self, users: Users, items: np.ndarray) -> np.ndarray:
        """With the bias, they add up to the score, unless a signal has a network."""
        wanted = np.minimum(np.repeat(items, users.lengths, axis=0), len(self.bias))
        found = np.zeros(wanted.shape, np.float32)
        for (signal, rows, inputs, weights), (_, places, _) in zip(
            self._inputs(users), self._weighted, strict=True
        ):
            found += signal.credits(rows, inputs, weights, places[wanted])
        return found

    def named_weights(self) -> dict[str, list[float]]:
        named = {"popularity": self.weights[:1]} | {signal.name: own for signal, _, own in self._weighted}
        return {name: [round(float(weight), 3) for weight in own] for name, own in named.items()}

    def scores(self, users: Users) -> np.ndarray:
        known, scores = len(self.bias), np.empty(users.histories.shape, np.float32)
        require(known <= scores.shape[1], "the model has more items than the catalogue")
        scores[:, :known] = self._popular
        for signal, rows, inputs, weights in self._inputs(users):
            signal.add_scores(scores, users.histories.indptr, rows, inputs, weights)
        if known < scores.shape[1]:
            scores[:, known:] = scores[:, :known].min(1, keepdims=True) - 1
        return scores

    def features(self, users: Users, candidates: np.ndarray) -> np.ndarray:
        """Users by their `candidates` by weights. The candidates' scores are this times the weights."""
        found = [self.bias[candidates][..., None]]
        for (signal, rows, inputs, _), (_, places, _) in zip(
            self._inputs(users), self._weighted, strict=True
        ):
            found.append(signal.features(users.histories.indptr, rows, inputs, places[candidates]))
        return np.concatenate(found, axis=2, dtype=np.float32)

    def on_catalogue(self, catalogue: Catalogue) -> "Blend":
        """Newer items get the middle item's popularity, and all items the attributes that they have now."""
        last = vars(self).get("_last")
        if last is None or last[0] is not catalogue:
            last = vars(self)["_last"] = catalogue, self._remade(catalogue)
        return last[1]

    def _remade(self, catalogue: Catalogue) -> Self:
        if not self.content or (digest := content_digest(catalogue)) == self.content:
            return self
        made = [SIGNALS[own["name"]](catalogue) if own["name"] in SIGNALS else None for own in self.signals]
        if not any(made):
            return self
        newer = 0, len(catalogue) - len(self.bias)
        model = replace(
            self,
            popularity=np.pad(self.popularity, newer),
            bias=np.pad(self.bias, newer, "median"),
            signals=[new.state() if new else own for new, own in zip(made, self.signals, strict=True)],
            content=digest,
        )
        return model.guarded(self.guarded_length)[0] if self.guarded_length else model

    def without(self, names: Container[str]) -> Self:
        """The same blend less the signals of these names."""
        kept = [own["name"] not in names for own in self.signals]
        weights = self.weights[np.r_[True, np.repeat(kept, len(self.decays))].astype(bool)]
        return replace(self, signals=list(compress(self.signals, kept)), weights=weights)

    def tastes(self, users: Users, name: str) -> list[tuple[Part, np.ndarray, np.ndarray]]:
        """As `Signal.tastes` for the signal of that name, and with its weights."""
        return [
            (part, vectors, weights)
            for signal, rows, inputs, weights in self._inputs(users)
            if signal.name == name
            for part, vectors in signal.tastes(users.histories.indptr, rows, inputs)
        ]

    def sway(self, users: Users) -> np.ndarray:
        """Users by weights: what an item's features gain if its vector moves one unit the best way."""
        found = np.zeros((len(users), len(self.signals), len(self.decays)), np.float32)
        for part, tastes, weights in self.tastes(users, "vectors"):
            tastes = tastes / np.sqrt(np.abs(part.gains[:, None]) + 1e-20)
            best = tastes @ weights
            best /= np.linalg.norm(best, axis=1, keepdims=True) + 1e-20
            found[:, [own["name"] for own in self.signals].index("vectors")] = np.einsum(
                "uw,uwd->ud", best, tastes
            )
        return np.pad(found.reshape(len(users), -1), ((0, 0), (1, 0)))

    def guarded(self, length: float) -> tuple[Self, list[int]]:
        """With a lower bias for each item that content alone would list too often, and the suspects.

        The lists are those of imagined users with about `length` likes, so this costs no budget.
        """
        items, length = len(self.bias), float(np.clip(length, 1, _LONGEST))
        places = min(WATCHED_PLACES, items // 4)
        if not (self.content and places and self.weights[0] > 0):
            return self, []
        shares = np.maximum(self.popularity, 1e-9).astype(float)
        shares /= shares.sum()
        rng, count = np.random.default_rng(0), int(np.clip(_MOST_SCORES // items, _LEAST_IMAGINED, _IMAGINED))
        batches = np.array_split(
            rng.choice(items, count, p=shares), min(count, 1 + count * items // _SCORES_AT_ONCE)
        )
        found = [self._lifted(self._imagined(seeds, length, rng), places) for seeds in batches]
        lifted, leads = map(np.concatenate, zip(*found, strict=True))
        order = np.lexsort((-leads, lifted))
        lifted, leads = lifted[order], leads[order]
        allowed = np.ceil(count * (UNCONFIRMED_SHARE + COUNT_RATIO * places * shares))
        # Each item loses the lead that it has in the first list too many.
        is_over = np.arange(len(lifted)) - np.searchsorted(lifted, lifted) == allowed[lifted]
        bias = self.bias.copy()
        bias[lifted[is_over]] -= leads[is_over] / self.weights[0]
        suspects = np.flatnonzero(np.bincount(lifted, minlength=items) > SUSPECT_RATIO * allowed)
        return replace(self, bias=bias, guarded_length=length), suspects.tolist()

    def _imagined(self, seeds: np.ndarray, length: float, rng: np.random.Generator) -> Users:
        """Each has a seed and items that it leads to, as real tastes are narrow. Half have few items."""
        items, is_new = len(self.bias), self.popularity <= 0
        near = max(1, min(max(_NEAREST, int(3 * length)), items - int(is_new.sum()) - 1))
        scores = np.add(*self._apart(in_order(seeds[:, None], items)))
        scores[:, is_new] = -np.inf
        lengths = rng.geometric(1 / rng.choice([length, min(length, 2)], len(seeds))).clip(max=1 + near // 2)
        drawn = zip(np.argpartition(scores, -near)[:, -near:], lengths, seeds, strict=True)
        return in_order(
            [np.append(rng.choice(own, size - 1, False), seed) for own, size, seed in drawn], items
        )

    def _apart(self, users: Users) -> tuple[np.ndarray, np.ndarray]:
        """The scores without content, and what content adds. A device's loops are too slow for so many."""
        rest = np.tile(self._popular[:, None], len(users))
        rest[users.histories.nonzero()[::-1]] = np.finfo(np.float32).min
        content = np.zeros_like(rest)
        for signal, rows, inputs, weights in self._inputs(users):
            parts = signal.tastes(users.histories.indptr, rows, inputs)
            added = sum(part.right @ (vectors @ weights).T for part, vectors in parts)
            (content if signal.name in SIGNALS else rest)[signal.items] += added
        return rest.T.copy(), content.T

    def _lifted(self, users: Users, places: int) -> tuple[np.ndarray, np.ndarray]:
        """The unconfirmed items in the users' first `places`, and the lead that their content gives them."""
        rest, content = self._apart(users)
        scores, high = rest + content, min(CONFIRMED_PLACES, max(places, len(self.bias) // 20))
        bars, confirmed = (
            np.partition(scores, -places - 1)[:, -places - 1],
            np.partition(rest, -high)[:, -high],
        )
        user, item = np.nonzero((scores > bars[:, None]) & (rest < confirmed[:, None]) & (content > 1e-4))
        return item, np.minimum(scores[user, item] - bars[user], content[user, item])

    @cached_property
    def _popular(self) -> np.ndarray:
        return (self.weights[0] * self.bias).astype(np.float32)

    def _inputs(self, users: Users) -> Iterator[tuple[Signal, np.ndarray, np.ndarray, np.ndarray]]:
        """Each signal, with a row of it and an input for each decay for every like, and its weights."""
        starts, known = users.histories.indptr.astype(np.int64), len(self.bias)
        decayed = decayed_likes(starts, users.moments, np.array(self.decays, float))
        items = np.minimum(users.histories.indices, known)
        for signal, places, weights in self._weighted:
            rows = places[items]
            yield signal, np.maximum(rows, 0), _scaled(starts, rows, decayed, float(signal.power)), weights


def _union(items: Sequence[np.ndarray]) -> np.ndarray:
    return np.unique(np.concatenate([np.arange(0), *items]))


def in_order(items: Sequence[np.ndarray] | np.ndarray, catalogue: int) -> Users:
    """Made-up users, each with their items oldest first."""
    starts, order = np.cumsum([0, *map(len, items)]), [np.argsort(own) for own in items]
    columns, shape = np.concatenate([np.sort(own) for own in items]), (len(items), catalogue)
    histories = csr_array((np.ones(len(columns), np.float32), columns, starts), shape)
    times = csr_array((np.concatenate(order).astype(float), columns, starts), shape)
    return replace(Users.of(histories), times=times)


@kernel
def decayed_likes(starts: np.ndarray, moments: np.ndarray, decays: np.ndarray) -> np.ndarray:
    """Likes by decays. Those of one moment share their weight, and a history of one moment is not decayed."""
    decayed = np.ones((len(moments), len(decays)), np.float32)
    for user in range(len(starts) - 1):
        order = starts[user] + np.argsort(-moments[starts[user] : starts[user + 1]], kind="mergesort")
        if not len(order) or moments[order[0]] == moments[order[-1]]:
            continue
        for column in range(len(decays)):
            first, weight, total = 0, 1.0, 0.0
            for age in range(len(order)):
                total += weight
                weight = weight * decays[column] if weight > 1e-12 else 0.0
                if age + 1 == len(order) or moments[order[age + 1]] != moments[order[age]]:
                    for tied in range(first, age + 1):
                        decayed[order[tied], column] = total / (age + 1 - first)
                    first, total = age + 1, 0.0
    return decayed


@kernel
def _scaled(starts: np.ndarray, rows: np.ndarray, decayed: np.ndarray, power: float) -> np.ndarray:
    """Zero for the likes that have no row. The others are divided by a power of their sum plus a half."""
    scaled = np.zeros_like(decayed)
    for user in range(len(starts) - 1):
        for column in range(decayed.shape[1]):
            total = 0.5
            for at in lanes(starts[user], starts[user + 1]):
                total += summed(decayed[at, column] * (rows[at] >= 0))
            scale = total**-power
            for at in lanes(starts[user], starts[user + 1]):
                scaled[at, column] = decayed[at, column] * (rows[at] >= 0) * scale
    return scaled
