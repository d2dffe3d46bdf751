"""Why an item is on a list, worked out on the device from the model and the user's own history."""

from collections.abc import Iterator

import numpy as np

from veilrec.client.ranking import DISCOVERY, RISK_CAP, Lists, Ranker
from veilrec.models.base import Model
from veilrec.privacy.users import Users

REASONS = 3
# A like is no reason if it adds less than this share of what the strongest does.
_LEAST_SHARE = 0.1
_USERS_AT_ONCE = 256


def reasons(ranker: Ranker, everyone: Users, lists: Lists) -> np.ndarray:
    """Users x places x `REASONS` history items, strongest first, and -1 once no more speak for the item.

    The model says what each like adds to a score. If together they add nothing, none is a reason. A discovery
    is explained by the features that it shares.
    """
    found = np.full((*lists.items.shape, REASONS), -1, np.int32)
    if ranker.opt_out:
        return found
    before, after = (lists.ranks.get(step, np.zeros_like(lists.items)) for step in (DISCOVERY, RISK_CAP))
    discovered = (before > lists.items.shape[1]) & (after <= lists.items.shape[1])
    for model, users in _batches(ranker.model, everyone):
        batch, items = everyone[users], lists.items[users]
        likes, starts = batch.histories.indices, batch.histories.indptr[1:-1]
        credits, owners = model.credits(batch, items), np.repeat(np.arange(len(users)), batch.lengths)
        if (features := ranker.features) is not None:
            rows, places = np.nonzero(discovered[users][owners])
            credits[rows, places] = (features[likes[rows]] * features[items[owners[rows], places]]).sum(1)
        for user, own, strength in zip(
            users, np.split(likes, starts), np.split(credits, starts), strict=True
        ):
            best = np.argsort(-strength, axis=0, kind="stable")[:REASONS]
            named = np.take_along_axis(strength, best, axis=0)
            speaks = (named > _LEAST_SHARE * named[:1]) & (strength.sum(0) > 0) & (lists.items[user] >= 0)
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
