"""Users' groups. The names are public, and who is in which stays on the devices."""

from collections.abc import Mapping, Sequence
from typing import TypeAlias

import numpy as np

from veilrec.privacy.users import Users

MAX_GROUPS = 256

Attributes: TypeAlias = Mapping[str, Sequence[str] | np.ndarray]
"""Columns by name, each with one value a user."""


def group_places(attributes: Attributes, users: int, column: str | None, names: Sequence[str]) -> np.ndarray:
    """Each user's place in `names`, in any letter case, or -1. A missing attribute is not an error."""
    labels = {name.lower(): own for name, own in attributes.items()}.get(column.lower()) if column else None
    if labels is None:
        return np.full(users, -1)
    places = {name.casefold(): place for place, name in enumerate(names)}
    return np.array([places.get(label.casefold(), -1) for label in labels], np.int64)


def group_of(users: Users, column: str | None, names: Sequence[str]) -> np.ndarray:
    return group_places(users.attributes, len(users), column, names)


def memberships(users: Users, column: str | None, names: Sequence[str]) -> np.ndarray:
    """A one-hot row for each user, or zeros for one in none of the groups."""
    return (group_of(users, column, names)[:, None] == np.arange(len(names))).astype(np.float32)
