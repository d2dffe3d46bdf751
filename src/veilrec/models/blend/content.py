"""What public attributes say of items. None of it costs budget."""

import hashlib
import json
import math

import numpy as np
from scipy import sparse
from scipy.sparse import csr_array

from veilrec.data.dataset import Catalogue
from veilrec.data.labels import label_matrix
from veilrec.models.blend.signals import Part, Signal

# A label weighs its rarity to the first power. An item's row is divided by its norm to the second.
RARITY_POWER, NORM_POWER = 1.5, 0.6
# The commonest combinations of labels are damped towards the weakest of them, by this power of their ratio.
DAMPED, DAMPING_POWER = 64, 0.7
# These bound a model's size: the mean number of labels an item, and the numbers in the damped directions.
LABELS_PER_ITEM, MOST_DAMPED_NUMBERS = 48, 3_200_000
# Labels that few items share are trusted as if this many more items had them and said nothing.
_PEER_PRIOR = 9


def content_digest(catalogue: Catalogue) -> str:
    return hashlib.sha256(json.dumps(catalogue.attributes, sort_keys=True).encode()).hexdigest()


def shared_labels(catalogue: Catalogue) -> csr_array | None:
    """Items by the labels that set some of them apart from the rest. The rarest are kept."""
    items, columns = len(catalogue), sorted(catalogue.attributes.items())
    parts = [csr_array((items, 0)), *(label_matrix(name, column) for name, column in columns)]
    labels = csr_array(sparse.hstack(parts), dtype=np.float32)
    counts = labels.sum(0)
    kept = np.flatnonzero((counts > 1) & (counts < items))
    kept = kept[np.argsort(counts[kept], kind="stable")]
    kept = kept[np.cumsum(counts[kept], dtype=float) <= LABELS_PER_ITEM * items]
    return labels[:, kept] if len(kept) else None


def content_signal(catalogue: Catalogue, labels: csr_array | None = None) -> Signal | None:
    """Shared rare labels, less the part that the commonest combinations of labels explain."""
    if (labels := shared_labels(catalogue) if labels is None else labels) is None:
        return None
    items = labels.shape[0]
    rows = labels @ sparse.diags_array(np.log(items / labels.sum(0)) ** RARITY_POWER)
    rows = sparse.diags_array((rows.power(2).sum(1) + 1e-9) ** (-NORM_POWER / 2)) @ rows
    rows = csr_array(rows / math.sqrt(rows.power(2).sum() / items), dtype=np.float32)
    rank = min(DAMPED, 1 + min(rows.shape) // 4, 1 + MOST_DAMPED_NUMBERS // items)
    basis = np.random.default_rng(0).standard_normal((rows.shape[1], rank), np.float32)
    for _ in range(3):
        basis = np.linalg.qr(rows.T @ (rows @ basis))[0]
    common = rows @ basis
    values, turn = np.linalg.eigh(common.T @ common)
    values = np.maximum(values, 1e-6)
    damping = Part.of(common @ turn, gains=(values[0] / values) ** DAMPING_POWER - 1)
    return Signal.of("attributes", np.arange(items), 0.75, Part.of(rows), damping)


def among_peers(labels: csr_array, values: np.ndarray) -> np.ndarray:
    """For each item, the mean of the rows of `values` over the other items that share its labels."""
    shrink = (1 / (labels.sum(0) + _PEER_PRIOR)).astype(np.float32)
    others = labels @ ((labels.T @ values) * shrink[:, None]) - values * (labels @ shrink)[:, None]
    return others / np.sqrt(np.maximum(labels.sum(1), 1))[:, None]
