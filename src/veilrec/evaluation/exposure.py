"""Which items and item groups the lists show. An empty place in a list is -1."""

from collections import Counter
from collections.abc import Sequence

import numpy as np
from scipy.sparse import csr_array

from veilrec.data.dataset import binary_matrix
from veilrec.data.labels import labels_of


def list_mean(lists: np.ndarray, item_values: np.ndarray) -> np.ndarray:
    """The mean over each list's items, and 0 for an empty list."""
    shown = lists >= 0
    return (item_values[lists] * shown).sum(1) / shown.sum(1).clip(min=1)


def as_matrix(lists: np.ndarray, items: int) -> csr_array:
    ordered = np.sort(lists, axis=1)
    return binary_matrix(ordered[ordered >= 0], (lists >= 0).sum(1), items)


def item_groups(column: Sequence[str], most: int) -> tuple[list[str], np.ndarray]:
    """The `most` largest groups of an item attribute, and an items x groups mask. Case does not count."""
    spelt: dict[str, str] = {}
    labels = [{spelt.setdefault(label.casefold(), label) for label in labels_of(text)} for text in column]
    sizes = Counter(label for own in labels for label in own)
    names = sorted(sizes, key=lambda name: (-sizes[name], name))[:most]
    mask = np.array([[name in own for name in names] for own in labels], bool)
    return names, mask.reshape(len(labels), len(names))


def first_position(lists: np.ndarray, members: np.ndarray) -> np.ndarray:
    """The rank of each list's first item among `members` (Ferraro et al. 2021), and 0 if it has none."""
    found = members[lists] & (lists >= 0)
    return (found.argmax(1) + 1) * found.any(1)


def diversity(lists: np.ndarray, genres: np.ndarray) -> np.ndarray:
    """1 - the mean cosine between the genres of two items on a list, and 0 for a list with no pair."""
    matrix = as_matrix(lists, len(genres))
    sizes = genres.sum(1)
    total = matrix @ (genres / np.sqrt(sizes.clip(min=1))[:, None])
    alike = np.square(total).sum(1) - matrix @ (sizes > 0)
    lengths = np.diff(matrix.indptr)
    return np.where(lengths > 1, 1 - alike / (lengths * (lengths - 1)).clip(min=1), 0)


def gini(counts: np.ndarray) -> float:
    """0 if every item is shown as often, and near 1 if one item takes every place."""
    items, total = len(counts), counts.sum()
    return float((2 * np.arange(items) - items + 1) @ np.sort(counts) / (items * total)) if total else np.nan
