"""Finds fake profiles by the item that they share."""

import numpy as np
from scipy.ndimage import median_filter
from scipy.sparse import csr_array
from scipy.sparse.linalg import svds

_TASTES = 10
_PEERS = 101
# Robust deviations from its peers beyond which an item's holders are not an ordinary crowd.
_SUSPECT = 7.0
_LEAST_HOLDERS, _LARGEST_CROWD = 5, 0.2
_MOST_TARGETS = 10


def shilling_profiles(profiles: np.ndarray) -> np.ndarray:
    """A mask of the users, given one boolean row each, who hold an item with a strange crowd of holders.

    Fake profiles are made by one recipe, so they differ from real ones in the same way. One of them proves
    nothing, but their target's holders stand out among the holders of items about as popular.
    """
    fake = np.zeros(len(profiles), bool)
    # One item at a time: fakes also skew the crowds of their fillers, whose holders are mostly real.
    for _ in range(_MOST_TARGETS):
        item = _strangest_item(csr_array(profiles[~fake], dtype=float))
        if item is None:
            break
        fake |= profiles[:, item]
    return fake


def _strangest_item(rows: csr_array) -> int | None:
    holders = rows.sum(0)
    items = np.flatnonzero((holders >= _LEAST_HOLDERS) & (holders <= _LARGEST_CROWD * rows.shape[0]))
    if min(len(items), rows.shape[0]) <= 2 * _TASTES:
        return None
    items = items[np.argsort(holders[items], kind="stable")]
    crowds = (rows.T @ _traits(rows, holders))[items] / holders[items, None]
    gaps = crowds - _among_peers(crowds)
    spread = 1.4826 * _among_peers(np.abs(gaps)) + 1e-3 * crowds.std(0) + 1e-12
    strangeness = np.linalg.norm(gaps / spread, axis=1)
    return int(items[strangeness.argmax()]) if strangeness.max() > _SUSPECT else None


def _traits(rows: csr_array, holders: np.ndarray) -> np.ndarray:
    """Each profile's length, the popularity of its items, and how well common tastes explain it."""
    lengths = np.maximum(rows.sum(1), 1)
    unit = csr_array(rows / np.sqrt(lengths)[:, None])
    _, _, tastes = svds(unit, _TASTES, random_state=0)
    explained = np.square(unit @ tastes.T).sum(1)
    return np.column_stack([np.log(lengths), rows @ np.log1p(holders) / lengths, explained])


def _among_peers(values: np.ndarray) -> np.ndarray:
    return median_filter(values, (_PEERS, 1), mode="mirror")
