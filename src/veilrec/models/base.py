"""What every model and trainer provides."""

import dataclasses
from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, ClassVar, Self

import numpy as np
from scipy.sparse import csr_array

from veilrec.data.dataset import Catalogue
from veilrec.jit import kernel
from veilrec.models.options import ModelOptions
from veilrec.privacy.groups import Attributes
from veilrec.privacy.private_sum import PrivateSum
from veilrec.privacy.users import Users

_BATCH_SCORES = 1 << 20


@dataclass(frozen=True, eq=False)
class Model(ABC):
    """A published model. Subclass as a frozen dataclass of arrays, JSON values and dicts of those.

    It holds nothing per user, and scores with NumPy alone. Items in `head` get personal scores. All others
    follow them, in order of `popularity`, which has a privately released value for each catalogue item.
    """

    kind: ClassVar[str]

    popularity: np.ndarray
    head: np.ndarray

    @abstractmethod
    def head_scores(self, histories: csr_array) -> np.ndarray:
        """A score for each user and each item of `head`. `histories` has the catalogue as columns."""

    @property
    def attribute(self) -> str | None:
        """The user's own attribute that their scores depend on, if any. It is read on their device."""
        return None

    def groups_of(self, attributes: Attributes | None, users: int) -> np.ndarray:
        """Each user's argument for `for_group`. It is -1 where the history alone counts."""
        return np.full(users, -1)

    def for_group(self, group: int) -> "Model":
        """The model as the members of a group use it."""
        return self

    def own_scores(self, users: Users) -> np.ndarray:
        """`head_scores`, with each user scored by the model for their group."""
        if self.attribute is None:
            return self.head_scores(users.histories)
        groups = self.groups_of(users.attributes, len(users))
        scores = np.empty((len(users), len(self.head)), np.float32)
        for group in np.unique(groups):
            scores[groups == group] = self.for_group(group).head_scores(users.histories[groups == group])
        return scores

    def state(self) -> dict[str, Any]:
        """What `registry.restore` needs, so that a query can carry the model and a run can store it."""
        return {"kind": self.kind} | {
            entry.name: getattr(self, entry.name) for entry in dataclasses.fields(self)
        }

    @cached_property
    def head_positions(self) -> np.ndarray:
        """Each catalogue item's place in `head`, or -1."""
        positions = np.full(len(self.popularity), -1, np.int32)
        positions[self.head] = np.arange(len(self.head))
        return positions

    @cached_property
    def tail(self) -> np.ndarray:
        order = np.argsort(-self.popularity, kind="stable")
        return order[self.head_positions[order] < 0]

    def top(self, users: Users | csr_array, count: int = 10) -> tuple[np.ndarray, np.ndarray]:
        """Each user's best unseen items and their scores. The item is -1 once the catalogue runs out."""
        users = users if isinstance(users, Users) else Users.of(users)
        catalogue = users.histories.shape[1]
        # The compiled loop trusts these sizes.
        if count < 1 or not catalogue == len(self.popularity) == len(self.head) + len(self.tail):
            raise ValueError(f"this model cannot list {count} items from a catalogue of {catalogue}")
        shape = len(users), min(count, catalogue)
        items, scores = np.full(shape, -1, np.int32), np.full(shape, -np.inf, np.float32)
        step = max(64, _BATCH_SCORES // max(1, len(self.head)))
        for start in range(0, len(users), step):
            rows = slice(start, start + step)
            batch = users if len(users) <= step else users[rows]
            head_scores, seen = np.ascontiguousarray(self.own_scores(batch), np.float32), batch.seen
            _select(
                head_scores.reshape(len(batch), len(self.head)),
                seen.indptr.astype(np.int64),
                seen.indices.astype(np.int32, copy=False),
                self.head.astype(np.int64, copy=False),
                self.tail,
                items[rows],
                scores[rows],
            )
        return items, scores


@dataclass(frozen=True)
class Task:
    """All that a trainer may know. It learns about users through `sums` alone, and spends all of it.

    `rng` is public, and the same when a run resumes. With `defend`, queries cap each item's share of a
    report and the trainer checks each noisy sum.
    """

    catalogue: Catalogue
    sums: PrivateSum
    rng: np.random.Generator
    options: ModelOptions = field(default_factory=ModelOptions)
    defend: bool = True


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


@kernel
def _select(
    head_scores: np.ndarray,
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
        found, floor = 0, -np.inf
        for place in range(len(head)):
            if row[place] > floor and not seen[head[place]]:
                found = min(found + 1, count)
                at = found - 1
                while at and best_scores[at - 1] < row[place]:
                    best[at], best_scores[at] = best[at - 1], best_scores[at - 1]
                    at -= 1
                best[at], best_scores[at] = head[place], row[place]
                floor = best_scores[count - 1]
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
class Popularity(Model):
    kind: ClassVar[str] = "popularity"

    @classmethod
    def of(cls, counts: np.ndarray) -> Self:
        return cls(popularity=np.asarray(counts, np.float32), head=np.zeros(0, np.int64))

    def head_scores(self, histories: csr_array) -> np.ndarray:
        return np.zeros((histories.shape[0], 0), np.float32)
