"""Where users should spend their norm, and what the released sum of pairs then says of their Gram matrix."""

import math
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import scipy

from veilrec.privacy.private_sum import NoisySum

# The energy along known directions, over that of the rest of a history.
KNOWN_ENERGY = 1.3
# At 0.5 every known direction would get the same energy.
WHITENING_POWER = 0.7


@dataclass(frozen=True)
class Stretch:
    """The map `I + directions @ diag(boosts) @ directions.T`, with orthonormal `directions`."""

    directions: np.ndarray
    boosts: np.ndarray
    energy: float
    """The predicted squared norm of all stretched histories. Users rescale theirs, which divides it out."""

    @cached_property
    def boosted(self) -> np.ndarray:
        return self.directions * self.boosts

    def __call__(self, columns: np.ndarray) -> np.ndarray:
        """Rows past those of `directions` are dropped."""
        covered = columns[: len(self.directions)]
        return covered + self.boosted @ (self.directions.T @ covered)

    def both_sides(self, symmetric: np.ndarray, scale: float) -> np.ndarray:
        """`scale * T @ symmetric @ T`, where `T` is this map."""
        half = symmetric @ self.directions
        half += self.boosted @ (self.directions.T @ half) / 2
        stretched = np.hstack([half, self.boosted]) @ np.hstack([self.boosted, half]).T
        stretched += symmetric
        stretched *= scale
        return stretched

    def undo(self, columns: np.ndarray) -> np.ndarray:
        return columns - self.boosted / (1 + self.boosts) @ (self.directions.T @ columns)


def centring(energy: np.ndarray, density: float, damping: float) -> Stretch:
    """Damp popularity, the one direction that the counts reveal.

    Were items independent, the Gram matrix would be `density * outer(energy, energy)`.
    """
    total = float(energy.sum())
    variance = min(0.8 * density * float(energy @ energy), 0.6 * total)
    direction = energy[:, None] / np.linalg.norm(energy)
    return Stretch(
        direction, np.array([-damping], np.float32), float(total - variance * (1 - (1 - damping) ** 2))
    )


def whitening(loadings: np.ndarray, energy: np.ndarray) -> Stretch:
    """Give about half of the norm to the directions found so far, and most of that to the weak ones.

    Their product with the rest of a history is what corrects them, and an even split makes it largest.
    """
    directions, singular, _ = np.linalg.svd(loadings, full_matrices=False)
    unexplained = np.maximum(energy - np.sum(loadings**2, axis=1), energy / 100)
    variances = singular**2 + unexplained @ directions**2
    rest = max(energy.sum() - variances.sum(), energy.sum() / 10)
    scales = variances**-WHITENING_POWER
    scales *= math.sqrt(KNOWN_ENERGY * rest / (scales**2 @ variances))
    return Stretch(directions, scales - 1, float(rest * (1 + KNOWN_ENERGY)))


@dataclass(frozen=True)
class Evidence:
    """A released sum over its noise: `gain * T @ Gram @ T` off the diagonal, where `T` is the stretch.

    It covers the first items of the head, or the `places` in it if it is from an earlier job.
    """

    pairs: np.ndarray
    stretch: Stretch
    gain: float
    places: np.ndarray | None = None

    @classmethod
    def of(cls, released: NoisySum, stretch: Stretch, active_share: float) -> Self:
        pairs, active = released.parts[0], active_share * max(1, released.users)
        # Even an exact sum is only a sample of users.
        noise = math.hypot(released.noise_std, 0.6 * math.sqrt(active * released.scale) / len(pairs))
        return cls((pairs / noise).astype(np.float32), stretch, active / stretch.energy / noise)

    def kept(self, head: np.ndarray, energy: np.ndarray) -> dict[str, Any]:
        """For a later job, with another head and more users. All items' `energy` is the common measure."""
        fields = {"items": head[self.rows], "pairs": self.pairs, "stretch": asdict(self.stretch)}
        return fields | {"gain": self.gain * float(energy[head[self.rows]].sum())}

    @classmethod
    def carried(cls, kept: dict[str, Any], head: np.ndarray, energy: np.ndarray) -> Self | None:
        """On the items that are still in the head, if most are. Those that left it weighed least."""
        _, places, own = np.intersect1d(head, kept["items"], return_indices=True)
        if 2 * len(own) < min(len(head), len(kept["items"])):
            return None
        own, places, stretch = own[np.argsort(places)], np.sort(places), Stretch(**kept["stretch"])
        stretch = replace(stretch, directions=stretch.directions[own])
        gain = kept["gain"] / float(energy[kept["items"]].sum())
        return cls(kept["pairs"][np.ix_(own, own)], stretch, gain, places)

    @property
    def rows(self) -> slice | np.ndarray:
        return slice(len(self.pairs)) if self.places is None else self.places

    @property
    def block(self) -> tuple[Any, ...]:
        return (self.rows, self.rows) if self.places is None else np.ix_(self.places, self.places)

    @property
    def threshold(self) -> float:
        """The weakest eigenvalue of the Gram matrix that stands out of this sum's noise."""
        return math.sqrt(len(self.pairs)) / self.gain

    def misfit(self, gram: np.ndarray) -> tuple[float, np.ndarray]:
        """A quarter of the squared error of `gram`, and twice its gradient on the items covered."""
        error = self.stretch.both_sides(gram[self.block], self.gain)
        error -= self.pairs
        np.fill_diagonal(error, 0)
        loss = np.einsum("ij,ij->i", error, error).sum(dtype=float) / 4
        return loss, self.stretch.both_sides(error, self.gain)

    def first_loadings(self, energy: np.ndarray, rank: int) -> np.ndarray:
        """A starting point for a fit, from the eigenvectors of this sum alone."""
        size, noise = len(self.pairs), self.threshold
        gram = self.pairs / self.gain + np.diag(energy[self.rows] / 4)
        values, vectors = scipy.linalg.eigh(gram, subset_by_index=(size - rank, size - 1))
        loadings = np.zeros((len(energy), rank), np.float32)
        sizes = np.sqrt(np.maximum(values - noise, noise / 20))
        loadings[self.rows] = self.stretch.undo(vectors * sizes)[:, ::-1]
        return loadings
