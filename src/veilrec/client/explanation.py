"""Why an item is on a list, worked out on the device from the model and the user's own history."""

from collections.abc import Iterator

import numpy as np

from veilrec.client.ranking import DISCOVERY, RISK_CAP, Lists, Ranker
from veilrec.models.base import Model
from veilrec.privacy.users import Users

REASONS = 3
_USERS_AT_ONCE = 1024


def reasons(ranker: Ranker, everyone: Users, lists: Lists) -> np.ndarray:
    """Users x places x `REASONS` history items, strongest first, and -1 once no more speak for the item.

    An item with a personal score is explained by the model, and a discovery by the features that it shares.
    """
    found = np.full((*lists.items.shape, REASONS), -1, np.int32)
    if ranker.opt_out:
        return found
    histories = everyone.histories
    positions = np.pad(ranker.model.personal_positions, (0, histories.shape[1]), constant_values=-1)
    before, after = (lists.ranks.get(step, np.zeros_like(lists.items)) for step in (DISCOVERY, RISK_CAP))
    discovered = (before > lists.items.shape[1]) & (after <= lists.items.shape[1])
    for model, users in _batches(ranker.model, everyone):
        batch = histories[users]
        learned = np.intersect1d(batch.indices, model.personal)
        table = model.influence(learned)
        for user, own in zip(users, np.split(batch.indices, batch.indptr[1:-1]), strict=True):
            items = lists.items[user]
            strength = np.zeros((len(own), len(items)))
            rows, places = positions[own] >= 0, positions[items] >= 0
            strength[np.ix_(rows, places)] = table[
                np.ix_(learned.searchsorted(own[rows]), positions[items[places]])
            ]
            if ranker.features is not None and (places := discovered[user] & ~places).any():
                strength[:, places] = (ranker.features[own] @ ranker.features[items[places]].T).toarray()
            best = np.argsort(-strength, axis=0, kind="stable")[:REASONS]
            speaks = (np.take_along_axis(strength, best, axis=0) > 0) & (items >= 0)
            found[user, :, : len(best)] = np.where(speaks, own[best], -1).T
    return found


def _batches(model: Model, users: Users) -> Iterator[tuple[Model, np.ndarray]]:
    """Users who are scored by the same model, a few at a time."""
    groups = model.groups_of(users.attributes, len(users))
    for group in np.unique(groups):
        members = np.flatnonzero(groups == group)
        for start in range(0, len(members), _USERS_AT_ONCE):
            yield model.for_group(group), members[start : start + _USERS_AT_ONCE]


def moves(lists: Lists) -> list[str]:
    """For each listed item in turn, the steps that moved it, as in "risk cap: 14 to 9"."""
    users, places = np.nonzero(lists.items >= 0)
    ranks = np.array([*(before[users, places] for before in lists.ranks.values()), places + 1])
    return [
        "; ".join(
            f"{step}: {before} to {after}"
            for step, before, after in zip(lists.ranks, path, path[1:], strict=False)
            if before != after
        )
        for path in ranks.T.tolist()
    ]
