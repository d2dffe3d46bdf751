"""A private check that an update has not wrecked the model."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated

import numpy as np

from veilrec.models.base import Model
from veilrec.models.registry import restore
from veilrec.models.trainer import Outline
from veilrec.privacy.contribution import Contribution, Shape, Term
from veilrec.privacy.fields import (
    ModelState,
    size,
)
from veilrec.privacy.private_sum import PrivateSum
from veilrec.privacy.query import Query
from veilrec.privacy.users import Users

_LIST_LENGTH = 20
# Twice what 5% of attackers can move the vote, so that they cannot force a rollback by voting alone.
_LOST_BY = 0.1


@dataclass(frozen=True, eq=False)
class Vote(Query):
    """Each user hides part of their history, and votes on whether `latest` beats each `earlier` model.

    A vote uses the whole bound, where a difference of scores would leave most of it to attackers.
    """

    name = "validation"
    wire_name = "validation.vote"

    earlier: Annotated[list[ModelState], size("fits")]
    latest: ModelState

    @property
    def weight(self) -> float:
        return len(self.earlier) ** -0.5

    @property
    def shape(self) -> Shape:
        return Shape.vector(len(self.earlier), self.weight if len(self.earlier) > 1 else None)

    @cached_property
    def _models(self) -> list[Model]:
        return [restore(state) for state in (*self.earlier, self.latest)]

    def contribute(self, users: Users) -> Contribution:
        shown = users.set_aside()
        found = np.column_stack([_found(model.top(shown, _LIST_LENGTH)[0], users) for model in self._models])
        return [Term(self.weight * np.sign(found[:, -1:] - found[:, :-1]))]


def _found(lists: np.ndarray, users: Users) -> np.ndarray:
    """The discounted hits. A list has no shown item, so any that is in the history was hidden."""
    owned = users.histories[np.arange(len(lists))[:, None], lists.clip(min=0)].toarray() * (lists >= 0)
    return owned @ (1 / np.log2(np.arange(lists.shape[1]) + 2))


def better_earlier(
    sums: PrivateSum, earlier: Sequence[Model], latest: Model, share: float, fraction: float = 1.0
) -> int | None:
    """The earlier model that users most prefer to `latest`, if they clearly prefer any. It costs `share`."""
    margins, doubt = preferences(sums, earlier, latest, share, fraction)
    return int(margins.argmin()) if margins.min() < -doubt else None


def preferences(
    sums: PrivateSum, earlier: Sequence[Model], latest: Model, share: float, fraction: float
) -> tuple[np.ndarray, float]:
    """By how many votes `latest` beats each earlier model, and the margin that is clear."""
    query = Vote([model.state() for model in earlier], latest.state())
    votes = sums(query, share, fraction=fraction)
    chance = np.hypot(votes.noise_std / query.weight, np.sqrt(votes.users * votes.scale))
    return votes.parts[0] / query.weight, _LOST_BY * votes.users + 2 * chance


def vote_outline(earlier: int, model_bytes: int) -> Outline:
    """For a schedule. `model_bytes` are those of all its models together."""
    return Outline(Vote.name, Vote([{}] * earlier, {}).shape, model_bytes)
