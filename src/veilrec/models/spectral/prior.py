"""Public item attributes as a prior: alike items tend to have alike audiences.

An attribute counts as much as a released sum of pairs shows it to matter, so a useless one is dropped.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Self

import numpy as np
import scipy
from scipy.sparse import diags_array

from veilrec.data.dataset import Catalogue
from veilrec.data.labels import label_matrix, magnitudes
from veilrec.models.spectral.evidence import Evidence

MOST_VIEWS = 48
# Weights are read from the pairs among this many items, the most popular ones.
_WEIGHED_ITEMS = 500
# Two items this far apart in a number's quantiles are 1 / e alike.
_QUANTILE_REACH = 0.3
# The prior variance that a unit of weight adds, over that of an item alone.
SHARED = 7.0
# What alike items share still pays this part of the ridge. Were it free, rows would grow to fit noise.
LEAST_PRECISION = 0.17
# With less weight than this, attributes say too little of an item that no sum covers.
LEAST_WEIGHT = 0.014
# Items always keep some taste of their own, however much their attributes explain.
MOST_WEIGHT = 0.14


@dataclass(frozen=True)
class View:
    """One attribute, read as labels or as a number."""

    name: str
    column: tuple[str, ...]
    is_ordered: bool

    def kernel(self, items: np.ndarray) -> np.ndarray:
        """How alike each two of `items` are, from 0 to 1."""
        values = [self.column[item] for item in items]
        if self.is_ordered:
            ranks = scipy.stats.rankdata(magnitudes(values), nan_policy="omit")
            quantiles = (ranks / max(1, np.isfinite(ranks).sum())).astype(np.float32)
            return np.nan_to_num(np.exp(-np.abs(quantiles[:, None] - quantiles) / _QUANTILE_REACH))
        labels = label_matrix(self.name, values)
        rows = labels @ diags_array(np.sqrt(np.log(len(items) / labels.sum(0))))
        rows = diags_array(rows.power(2).sum(1).clip(min=1e-12) ** -0.5) @ rows
        return (rows @ rows.T).astype(np.float32).toarray()


@dataclass(frozen=True)
class ItemPrior:
    views: tuple[tuple[View, float], ...] = ()
    """Each with its weight: the share of an item's variance that it explains."""
    pooled: float = 0.0
    """The part of all that weight which items can learn from each other."""

    @classmethod
    def learn(cls, catalogue: Catalogue, head: np.ndarray, energy: np.ndarray, first: Evidence) -> Self:
        """Regress the pairs on the views' kernels, and take a deviation off each weight."""
        size = min(len(first.pairs), _WEIGHED_ITEMS)
        views = list(islice(_views(catalogue, head[:size]), MOST_VIEWS))
        if not views:
            return cls()
        kernels, spread = [view.kernel(head[:size]) for view in views], np.sqrt(energy[:size])
        beyond_popularity = partial(_projected_off, np.linalg.qr(np.column_stack([spread, spread**2]))[0])
        design = np.array([beyond_popularity(kernel * spread * spread[:, None]) for kernel in kernels])
        # The ridge stands for a prior deviation of 1, and makes twin attributes share their weight.
        normal = (design @ design.T).astype(float) + 2 / first.gain**2 * np.eye(len(views))
        root = np.linalg.cholesky(normal + 1e-5 * np.diag(normal.diagonal()))
        target = design @ beyond_popularity(first.pairs[:size, :size]) / first.gain
        weights = scipy.optimize.nnls(root.T, scipy.linalg.solve(root, target))[0]
        weights = np.maximum(weights - np.sqrt(2 / normal.diagonal()) / first.gain, 0)
        pooled = float(weights @ [_pooling(kernel) for kernel in kernels])
        kept = tuple((view, float(weight)) for view, weight in zip(views, weights, strict=True) if weight)
        return cls(kept, min(pooled, MOST_WEIGHT)) if pooled >= LEAST_WEIGHT else cls()

    def weights(self) -> dict[str, float]:
        """By attribute, for a run's result."""
        names = dict.fromkeys(view.name for view, _ in self.views)
        return {name: round(sum(own for view, own in self.views if view.name == name), 3) for name in names}

    def kernel(self, items: np.ndarray) -> np.ndarray:
        return np.sum([weight * view.kernel(items) for view, weight in self.views], axis=0)

    def precision(self, head: np.ndarray, energy: np.ndarray) -> np.ndarray | None:
        """The inverse of the prior covariance of a column of loadings. None stands for the identity."""
        if not self.views:
            return None
        spread = np.sqrt(energy / energy.mean())
        covariance = np.eye(len(head)) + SHARED * self.kernel(head) * spread * spread[:, None]
        pooled = (1 - LEAST_PRECISION) * np.linalg.inv(covariance)
        return (pooled + LEAST_PRECISION * np.eye(len(head))).astype(np.float32)

    def extend(self, loadings: np.ndarray, items: np.ndarray, counts: np.ndarray) -> np.ndarray:
        """Add a row for each further one of `items`: its direction from alike items, its size from its count.

        Where the alike items disagree, their mean direction is short, and the row shrinks steeply.
        """
        known, sizes = len(loadings), np.linalg.norm(loadings, axis=1, keepdims=True) + 1e-12
        kernel = 1 + self.kernel(items)[:, :known] / sum(weight for _, weight in self.views)
        directions = kernel[known:] @ scipy.linalg.solve(kernel[:known] + np.eye(known), loadings / sizes)
        powers = np.column_stack([np.ones(len(items)), np.log(counts / counts[:known].mean())])
        expected = np.exp(powers[known:] @ np.linalg.lstsq(powers[:known], np.log(sizes))[0])
        agreement = np.linalg.norm(directions, axis=1, keepdims=True)
        return np.vstack([loadings, directions * agreement**3 * expected], dtype=np.float32)


def _views(catalogue: Catalogue, items: np.ndarray) -> Iterator[View]:
    for name, column in catalogue.attributes.items():
        yield View(name, column, is_ordered=False)
        if np.isfinite(magnitudes([column[item] for item in items])).mean() > 0.5:
            yield View(name, column, is_ordered=True)


def _projected_off(basis: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    """The entries of `matrix`, less its part along `basis` on either side, and without the diagonal."""
    rest = matrix - basis @ (basis.T @ matrix)
    rest -= rest @ basis @ basis.T
    np.fill_diagonal(rest, 0)
    return rest.ravel()


def _pooling(kernel: np.ndarray) -> float:
    """Near 0 for a view that sets few items apart, or whose labels are so rare that an item has no peers."""
    peers = max(1, np.median(np.sum(kernel**2, axis=1)))
    return float((kernel.diagonal().mean() - kernel.mean()) * (1 - 1 / peers))
