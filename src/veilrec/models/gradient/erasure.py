"""The last step of adversarial training: the best linear adversary, defeated in closed form.

Once all groups have the same mean latent vector, no linear classifier can gain from it (Belrose et al. 2023).
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from veilrec.errors import SettingsError
from veilrec.models.base import Task
from veilrec.models.mult_vae import MultVae
from veilrec.models.registry import restore
from veilrec.privacy.contribution import Contribution, Shape, Term
from veilrec.privacy.query import Query
from veilrec.privacy.users import Users

# Latent entries are near 1, so that hardly any vector is this many times the root of the rank.
_REACH = 3.0
# The part of a report's norm that goes to the second moment, which only needs to be roughly right.
_MOMENT = 0.4
_CLEAR_OF_NOISE = 3.0


def memberships(users: Users, column: str, groups: Sequence[str]) -> np.ndarray:
    """A one-hot row for each user, or zeros for one in none of the groups, or without the attribute."""
    columns = {name.lower(): values for name, values in users.attributes.items()}
    labels = columns.get(column.lower(), np.full(len(users), None))
    return (labels[:, None] == np.array(groups, object)).astype(np.float32)


@dataclass(frozen=True, eq=False)
class Members(Query):
    name = "adversary's groups"

    column: str
    groups: list[str]

    @property
    def shape(self) -> Shape:
        return Shape.vector(len(self.groups))

    def contribute(self, users: Users) -> Contribution:
        return [Term(memberships(users, self.column, self.groups))]


@dataclass(frozen=True, eq=False)
class GroupMoments(Members):
    """A user's latent vector and a 1, in the row of their group, and the square of its direction."""

    name = "adversary's moments"

    model: dict[str, Any]
    rank: int

    @property
    def shape(self) -> Shape:
        return Shape(terms=((len(self.groups) * (self.rank + 1), 1), (self.rank, self.rank)))

    def contribute(self, users: Users) -> Contribution:
        model = restore(self.model)
        if not isinstance(model, MultVae):
            raise SettingsError("only mult-vae has an adversary")
        latent = model.user_vectors(users.histories) / (_REACH * math.sqrt(self.rank))
        rows = np.c_[latent, np.full(len(users), 1 / _REACH)]
        by_group = memberships(users, self.column, self.groups)[:, :, None] * rows[:, None]
        direction = latent / np.linalg.norm(latent, axis=1, keepdims=True).clip(min=1e-12)
        return [Term(by_group.reshape(len(users), -1)), Term(direction, _MOMENT * direction)]


def present_groups(task: Task, share: float) -> list[str]:
    """The named groups that stand out from the noise. A misspelt name shows here, before any training."""
    column, named = str(task.options.adversary_column), list(task.options.adversary_groups)
    sizes = task.sums(Members(column, named), share)
    present = sizes.parts[0] > _CLEAR_OF_NOISE * sizes.noise_std + 0.5
    if present.sum() < 2:
        missing = ", ".join(repr(name) for name in np.array(named, object)[~present])
        raise SettingsError(
            f"too few users have {missing} as their {column} to tell at this budget; "
            "check --adversary-column, --adversary-groups and --users"
        )
    return np.array(named, object)[present].tolist()


def erased(task: Task, model: MultVae, groups: list[str], share: float) -> MultVae:
    """`model` with the least change of its latent vectors that gives every group the same mean."""
    *earlier, (matrix, bias) = model.encoder
    rank = len(bias)
    released = task.sums(GroupMoments(str(task.options.adversary_column), groups, model.state(), rank), share)
    totals = released.parts[0].reshape(len(groups), rank + 1)
    sizes = totals[:, -1].clip(min=1 / _REACH)
    means = totals[:, :-1] * math.sqrt(rank) / sizes[:, None]
    centre, gaps = np.average(means, axis=0, weights=sizes), means[1:] - means[0]

    moment = released.parts[1].reshape(rank, rank)
    values, vectors = np.linalg.eigh(moment + moment.T)
    ridge = 4 * released.noise_std * math.sqrt(rank) + 1e-6 * abs(values[-1]) + 1e-12
    readers = vectors / (values.clip(min=0) + ridge) @ vectors.T @ gaps.T
    keep = np.eye(rank) - readers @ np.linalg.pinv(gaps @ readers, hermitian=True) @ gaps
    layer = [(matrix @ keep).astype(np.float32), ((bias - centre) @ keep + centre).astype(np.float32)]
    return replace(model, encoder=[*earlier, layer])
