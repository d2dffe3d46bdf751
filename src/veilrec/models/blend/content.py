"""What public attributes and vectors say of items. None of it costs budget."""

import hashlib
import json
import math
from collections.abc import Callable

import numpy as np
from scipy import sparse
from scipy.sparse import csr_array

from veilrec.data.dataset import Catalogue
from veilrec.data.labels import label_matrix
from veilrec.data.vectors import VECTORS, decode
from veilrec.models.blend.signals import Part, Signal

# A label weighs its rarity to the first power. An item's row is divided by its norm to the second.
RARITY_POWER, NORM_POWER = 1.5, 0.6
# The commonest combinations of labels are damped towards the weakest of them, by this power of their ratio.
DAMPED, DAMPING_POWER = 64, 0.7
# These bound a model's size: the mean number of labels an item, and the numbers in the damped directions.
LABELS_PER_ITEM, MOST_DAMPED_NUMBERS = 48, 3_200_000
# Vectors keep at most so many directions, and so many bytes in all.
VECTOR_RANK, MOST_VECTOR_BYTES = 256, 12_800_000
# Labels that few items share are trusted as if this many more items had them and said nothing.
_PEER_PRIOR = 9


def content_digest(catalogue: Catalogue) -> str:
    return hashlib.sha256(json.dumps(catalogue.attributes, sort_keys=True).encode()).hexdigest()


def named_labels(catalogue: Catalogue) -> tuple[csr_array, list[tuple[str, str]]]:
    """Items by the rarest labels that set some apart from the rest, and each label's column and text."""
    items, parts = len(catalogue), [csr_array((len(catalogue), 0))]
    names: list[tuple[str, str]] = []
    for name in sorted(catalogue.attributes.keys() - {VECTORS}):
        places: dict[str, int] = {}
        parts.append(label_matrix(name, catalogue.attributes[name], places))
        names += [(name, label) for label in places]
    labels = csr_array(sparse.hstack(parts), dtype=np.float32)
    counts = labels.sum(0)
    kept = np.flatnonzero((counts > 1) & (counts < items))
    kept = kept[np.argsort(counts[kept], kind="stable")]
    kept = kept[np.cumsum(counts[kept], dtype=float) <= LABELS_PER_ITEM * items]
    return labels[:, kept], [names[at] for at in kept]


def shared_labels(catalogue: Catalogue) -> csr_array | None:
    labels, names = named_labels(catalogue)
    return labels if names else None


def rarities(labels: csr_array) -> np.ndarray:
    return np.log(labels.shape[0] / labels.sum(0)) ** RARITY_POWER


def content_signal(catalogue: Catalogue, labels: csr_array | None = None) -> Signal | None:
    """Shared rare labels, less the part that the commonest combinations of labels explain."""
    if (labels := shared_labels(catalogue) if labels is None else labels) is None:
        return None
    items = labels.shape[0]
    rows = labels @ sparse.diags_array(rarities(labels))
    rows = sparse.diags_array((rows.power(2).sum(1) + 1e-9) ** (-NORM_POWER / 2)) @ rows
    rows = csr_array(rows / math.sqrt(rows.power(2).sum() / items), dtype=np.float32)
    rank = min(DAMPED, 1 + min(rows.shape) // 4, 1 + MOST_DAMPED_NUMBERS // items)
    basis = np.random.default_rng(0).standard_normal((rows.shape[1], rank), np.float32)
    for _ in range(3):
        basis = np.linalg.qr(rows.T @ (rows @ basis))[0]
    common = rows @ basis
    values, turn = np.linalg.eigh(common.T @ common)
    values = np.maximum(values, 1e-6)
    damping = _in_bytes(common @ turn, (values[0] / values) ** DAMPING_POWER - 1)
    return Signal.of("attributes", np.arange(items), 0.75, Part.of(rows), damping)


def vector_map(vectors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The mean of the rows that are not zero, and a matrix that evens out their main directions."""
    known = vectors[vectors.any(1)]
    mean = known.mean(0)
    values, directions = np.linalg.eigh((known - mean).T @ (known - mean))
    rank = min(VECTOR_RANK, 2 + len(known) // 4, 1 + MOST_VECTOR_BYTES // len(vectors))
    return mean, (directions / np.sqrt(values + values.mean()))[:, -rank:]


def vector_signal(catalogue: Catalogue) -> Signal | None:
    """The cosine of two items' vectors under `vector_map`, from one byte for each direction."""
    codes = catalogue.attributes.get(VECTORS, ())
    vectors = decode(codes)
    if not vectors.any() or np.ptp(vectors[vectors.any(1)], axis=0).max() < 1e-3:
        return None
    mean, directions = vector_map(vectors)
    rows = (vectors - mean) @ directions * vectors.any(1, keepdims=True)
    rows /= np.linalg.norm(rows, axis=1, keepdims=True).clip(min=1e-12)
    return Signal.of("vectors", np.arange(len(codes)), 0.75, _in_bytes(rows))


def _in_bytes(rows: np.ndarray, gains: np.ndarray | float = 1.0) -> Part:
    """Every vote downloads the model, and these rows are most of it."""
    steps = np.abs(rows).max(0).clip(min=1e-6) / 127
    return Part.of(np.rint(rows / steps).astype(np.int8), gains=gains * steps**2)


SIGNALS: dict[str, Callable[[Catalogue], Signal | None]] = {
    "attributes": content_signal,
    "vectors": vector_signal,
}
"""The signals that need the catalogue alone."""


def among_peers(labels: csr_array, values: np.ndarray) -> np.ndarray:
    """For each item, the mean of the rows of `values` over the other items that share its labels."""
    shrink = (1 / (labels.sum(0) + _PEER_PRIOR)).astype(np.float32)
    others = labels @ ((labels.T @ values) * shrink[:, None]) - values * (labels @ shrink)[:, None]
    return others / np.sqrt(np.maximum(labels.sum(1), 1))[:, None]
