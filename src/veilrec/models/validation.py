"""A private check that an update has not wrecked the model."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from veilrec.models.base import Model
from veilrec.models.registry import restore
from veilrec.privacy.contribution import Contribution, Shape, Term
from veilrec.privacy.private_sum import PrivateSum
from veilrec.privacy.query import Query
from veilrec.privacy.users import Users

_LIST_LENGTH = 20
# Twice what 5% of attackers can move the vote, so that they cannot force a rollback by voting alone.
_LOST_BY = 0.1


@dataclass(frozen=True, eq=False)
class Vote(Query):
    """Each user hides part of their history, and votes +1 or -1 on whether `after` finds it better.

    A vote uses the whole bound, where a difference of scores would leave most of it to attackers.
    """

    name = "validation"
    before: dict[str, Any]
    after: dict[str, Any]

    @property
    def shape(self) -> Shape:
        return Shape.vector(1)

    @cached_property
    def _models(self) -> tuple[Model, Model]:
        return restore(self.before), restore(self.after)

    def contribute(self, users: Users) -> Contribution:
        shown = users.set_aside().histories
        before, after = (_found(model.top(shown, _LIST_LENGTH)[0], users) for model in self._models)
        return [Term(np.sign(after - before)[:, None])]


def _found(lists: np.ndarray, users: Users) -> np.ndarray:
    """The discounted hits. A list has no shown item, so any that is in the history was hidden."""
    owned = users.histories[np.arange(len(lists))[:, None], lists.clip(min=0)].toarray() * (lists >= 0)
    return owned @ (1 / np.log2(np.arange(lists.shape[1]) + 2))


def collapsed(sums: PrivateSum, before: Model, after: Model, share: float, fraction: float = 1.0) -> bool:
    """Whether users clearly prefer `before`. It costs `share` of the budget either way."""
    votes = sums(Vote(before.state(), after.state()), share, fraction=fraction)
    doubt = np.hypot(votes.noise_std, np.sqrt(votes.users))
    return bool(votes.parts[0][0] < -(_LOST_BY * votes.users + 2 * doubt))
