"""What every model and trainer provides."""

import dataclasses
from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Self

import numpy as np
from scipy.sparse import csr_array

from veilrec.data.dataset import Catalogue, binary_matrix
from veilrec.jit import kernel
from veilrec.models.options import ModelOptions
from veilrec.privacy.fields import Head, reals
from veilrec.privacy.groups import Attributes
from veilrec.privacy.users import Users

if TYPE_CHECKING:
    from veilrec.privacy.private_sum import PrivateSum

_BATCH_SCORES, _LEAST_BATCH, _LONG_LIST = 1 << 20, 64, 32


@dataclass(frozen=True, eq=False)
class Model(ABC):
    """A published model. Subclass as a frozen dataclass of arrays, JSON values and dicts of those.

    It holds nothing per user, and scores with NumPy alone. `popularity` has a privately released value for
    each item that it knows. A subclass that has `head_scores` in place of `scores` is a `HeadModel`.
    """

    kind: ClassVar[str]

    popularity: Annotated[np.ndarray, reals("items")]

    def __init_subclass__(cls) -> None:
        if "head_scores" in vars(cls) and "scores" not in vars(cls):
            cls.__bases__ = tuple(HeadModel if base is Model else base for base in cls.__bases__)

    @abstractmethod
    def scores(self, users: Users) -> np.ndarray:
        """A new float32 array with a score for each user and each column of their histories.

        The columns may go on past the items that the model knows.
        """

    def on_catalogue(self, catalogue: Catalogue) -> "Model":
        """The model for a catalogue that may have newer items, which it can know by their attributes."""
        return self

    @cached_property
    def personal(self) -> np.ndarray:
        """The items whose scores follow the history."""
        return np.arange(len(self.popularity))

    @property
    def learned(self) -> np.ndarray:
        """The items whose tastes were learned from users."""
        return self.personal

    def influence(self, items: np.ndarray, among: np.ndarray | None = None) -> np.ndarray:
        """For each of `items`, what having it alone adds to the scores of `personal`, or of `among`."""
        places = slice(None) if among is None else self.personal_positions[among]
        alone = binary_matrix(items, np.append(0, np.ones(len(items), int)), len(self.popularity))
        batches = (Users.of(alone[at : at + _LEAST_BATCH]) for at in range(0, len(items) + 1, _LEAST_BATCH))
        scores = np.vstack([self.personal_scores(batch)[:, places] for batch in batches])
        return scores[1:] - scores[0]

    def credits(self, users: Users, items: np.ndarray) -> np.ndarray:
        """For each like, what it adds to the score of each of its user's `items`. Here, its influence."""
        likes, wanted = users.histories.indices, np.repeat(items, users.lengths, axis=0)
        causes, effects = np.intersect1d(likes, self.personal), np.intersect1d(items, self.personal)
        table = np.pad(self.influence(causes, effects), (0, 1))[
            causes.searchsorted(likes)[:, None], effects.searchsorted(wanted)
        ]
        return table * np.isin(likes, causes)[:, None] * np.isin(wanted, effects)

    def personal_scores(self, users: Users) -> np.ndarray:
        return self.scores(users)[:, self.personal]

    @cached_property
    def personal_positions(self) -> np.ndarray:
        """Each known item's place in `personal`, or -1."""
        positions = np.full(len(self.popularity), -1, np.int32)
        positions[self.personal] = np.arange(len(self.personal))
        return positions

    def tie_order(self, items: int) -> np.ndarray:
        """A catalogue of `items`, in the order that settles equal scores."""
        return np.arange(items)

    @property
    def attribute(self) -> str | None:
        """The user's own attribute that their scores depend on, if any. It is read on their device."""
        return None

    def groups_of(self, attributes: Attributes | None, users: int) -> np.ndarray:
        """Each user's argument for `for_group`. It is -1 where the history alone counts."""
        return np.full(users, -1)

    def for_group(self, group: int) -> Self:
        """The model as the members of a group use it."""
        return self

    def state(self) -> dict[str, Any]:
        """What `registry.restore` needs, so that a query can carry the model and a run can store it."""
        return {"kind": self.kind} | {
            entry.name: getattr(self, entry.name) for entry in dataclasses.fields(self)
        }

    def top(self, users: Users | csr_array, count: int = 10) -> tuple[np.ndarray, np.ndarray]:
        """Each user's best unseen items and their scores. The item is -1 once the catalogue runs out."""
        users = users if isinstance(users, Users) else Users.of(users)
        catalogue = users.histories.shape[1]
        if count < 1 or catalogue < len(self.popularity):
            raise ValueError(f"this model cannot list {count} items from a catalogue of {catalogue}")
        shape = len(users), min(count, catalogue)
        items, scores = np.full(shape, -1, np.int32), np.full(shape, -np.inf, np.float32)
        step = max(
            _LEAST_BATCH,
            _BATCH_SCORES // max(1, len(self.personal) if isinstance(self, HeadModel) else catalogue),
        )
        for start in range(0, len(users), step):
            rows = slice(start, start + step)
            batch = users if len(users) <= step else users[rows]
            (found, scored, rest), seen = self._candidates(batch), batch.seen
            # The compiled loop trusts these sizes.
            if len(scored) + len(rest) != catalogue:
                raise ValueError(f"this model does not fit a catalogue of {catalogue}")
            found = np.ascontiguousarray(found, np.float32).reshape(len(batch), len(scored))
            _select(
                found,
                _floors(found, scored, seen, count),
                seen.indptr.astype(np.int64),
                seen.indices.astype(np.int32, copy=False),
                scored.astype(np.int64, copy=False),
                rest,
                items[rows],
                scores[rows],
            )
        return items, scores

    def _candidates(self, users: Users) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Scores, the items that they are for, and the other items, in the order in which they follow."""
        return self.scores(users), np.arange(users.histories.shape[1]), np.arange(0)


@dataclass(frozen=True, eq=False)
class HeadModel(Model):
    """Items in `head` get personal scores. The others follow by popularity, and newer items come last."""

    head: Head

    @abstractmethod
    def head_scores(self, histories: csr_array) -> np.ndarray:
        """A score for each user and each item of `head`. `histories` has the known items as columns."""

    @cached_property
    def personal(self) -> np.ndarray:
        return self.head

    @cached_property
    def tail(self) -> np.ndarray:
        order = np.argsort(-self.popularity, kind="stable")
        return order[self.personal_positions[order] < 0]

    def personal_scores(self, users: Users) -> np.ndarray:
        """`head_scores`, with each user scored by the model for their group."""
        known = len(self.popularity)
        histories = users.histories if users.histories.shape[1] == known else users.histories[:, :known]
        if self.attribute is None:
            return self.head_scores(histories)
        groups = self.groups_of(users.attributes, len(users))
        scores = np.empty((len(users), len(self.head)), np.float32)
        for group in np.unique(groups):
            scores[groups == group] = self.for_group(group).head_scores(histories[groups == group])
        return scores

    def scores(self, users: Users) -> np.ndarray:
        found, head, rest = self._candidates(users)
        scores = np.empty(users.histories.shape, np.float32)
        lowest = found.min(1, keepdims=True) if found.size else 0.0
        scores[:, head], scores[:, rest] = found, lowest - np.arange(1, len(rest) + 1) / max(1, len(rest))
        return scores

    def tie_order(self, items: int) -> np.ndarray:
        return np.concatenate([self.head, self._rest(items)]).astype(np.int64)

    def _candidates(self, users: Users) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        return self.personal_scores(users), self.head, self._rest(users.histories.shape[1])

    def _rest(self, items: int) -> np.ndarray:
        newer = np.arange(len(self.popularity), items)
        return np.concatenate([self.tail, newer]) if len(newer) else self.tail


@dataclass(frozen=True)
class Task:
    """All that a trainer may know. It learns about users through `sums` alone, and spends all of it.

    `rng` is public, and the same when a run resumes. With `defend`, queries cap each item's share of a
    report and the trainer checks each noisy sum.
    """

    catalogue: Catalogue
    sums: "PrivateSum"
    rng: np.random.Generator
    options: ModelOptions = field(default_factory=ModelOptions)
    defend: bool = True
    evidence: dict[str, Any] | None = None
    """`Trained.evidence` of the job before, whose catalogue may have lacked the last items."""


@dataclass(frozen=True)
class Trained:
    model: Model
    choices: dict[str, Any] = field(default_factory=dict)
    """What the trainer chose by itself, such as rank and head size, as JSON values."""
    notes: tuple[str, ...] = ()
    """Sentences for the user, such as a fallback to popularity."""
    suspects: tuple[int, ...] = ()
    """Catalogue positions of items that look promoted."""
    rollbacks: tuple[int, ...] = ()
    """Indexes of rounds that were discarded."""
    evidence: dict[str, Any] | None = None
    """What the sums so far have shown, as arrays and JSON values, for a later job to add to."""


def floor_of(values: np.ndarray, count: int) -> np.ndarray:
    """A value that the `count` largest along the first axis reach, and few others. One pass finds it."""
    stripes = 4 * count + 256
    if layers := len(values) // stripes:
        values = values[: layers * stripes].reshape(layers, stripes, *values.shape[1:]).max(0)
    floor = np.partition(values, -count, axis=0)[-count] if len(values) >= count else -np.inf
    return np.maximum(floor, np.finfo(np.float32).min)


def _floors(scores: np.ndarray, scored: np.ndarray, seen: csr_array, count: int) -> np.ndarray:
    """For each user, a value below their `count` best unseen scores. A long list fills quicker from there."""
    if count < _LONG_LIST:
        return np.full(len(scores), -np.inf, np.float32)
    unseen = scores.copy()
    unseen[seen[:, scored].nonzero()] = -np.inf
    with np.errstate(over="ignore"):
        return np.nextafter(np.full(len(scores), floor_of(unseen.T, count), np.float32), np.float32(-np.inf))


@kernel
def _select(
    head_scores: np.ndarray,
    floors: np.ndarray,
    starts: np.ndarray,
    history: np.ndarray,
    head: np.ndarray,
    tail: np.ndarray,
    items: np.ndarray,
    scores: np.ndarray,
) -> None:
    seen = np.zeros(len(head) + len(tail), np.bool_)
    count = items.shape[1]
    for user in range(len(items)):
        own, row, best, best_scores = (
            history[starts[user] : starts[user + 1]],
            head_scores[user],
            items[user],
            scores[user],
        )
        seen[own] = True
        found, floor = 0, floors[user]
        for place in range(len(head)):
            if row[place] > floor and not seen[head[place]]:
                found = min(found + 1, count)
                at = found - 1
                while at and best_scores[at - 1] < row[place]:
                    best[at], best_scores[at] = best[at - 1], best_scores[at - 1]
                    at -= 1
                best[at], best_scores[at] = head[place], row[place]
                floor = max(floor, best_scores[count - 1])
        if found < count:
            lowest = best_scores[found - 1] if found else 0.0
            for place in range(len(tail)):
                if not seen[tail[place]]:
                    best[found], best_scores[found] = tail[place], lowest - (place + 1) / len(tail)
                    found += 1
                    if found == count:
                        break
        seen[own] = False


@dataclass(frozen=True, eq=False)
class Popularity(HeadModel):
    kind: ClassVar[str] = "popularity"

    @classmethod
    def of(cls, counts: np.ndarray) -> Self:
        return cls(popularity=np.asarray(counts, np.float32), head=np.zeros(0, np.int64))

    def head_scores(self, histories: csr_array) -> np.ndarray:
        return np.zeros((histories.shape[0], 0), np.float32)
