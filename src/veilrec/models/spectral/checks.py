"""What the server can tell of poisoning from noisy sums alone."""

import math

import numpy as np
import scipy

from veilrec.privacy.private_sum import NoisySum

# In deviations above the size that an item's count predicts for its loadings.
ALLOWED, SUSPECT = 1.0, 3.5
# Without noise the spread is so narrow that an honest niche item would stand out.
LEAST_SUSPECT_RATIO = 2.5
_FITTED_ITEMS = 500


def is_possible(released: NoisySum, cap: float) -> bool:
    """Whether squares of vectors within the bounds, plus noise, could add up to these pairs.

    With its diagonal, such a sum is positive semidefinite, and has a trace of at most one a user. Verified
    reports always pass; this catches forgeries where reports cannot be verified.
    """
    values = scipy.linalg.eigvalsh(released.parts[0])
    noise = released.noise_std * (2 * math.sqrt(len(values)) + 8) + 1e-3 * released.users
    return bool(
        values[0] >= -noise - cap**2 * released.users
        and np.maximum(values - noise, 0).sum() <= released.users
    )


def limit_rows(loadings: np.ndarray, counts: np.ndarray, noise: float) -> tuple[np.ndarray, np.ndarray]:
    """Loadings with no row larger than its item's count explains, and a mask of those that were far larger.

    A client can add little to a count, so an item cannot be given the reach of a much more popular one.
    """
    sizes, log_counts = np.log(np.linalg.norm(loadings, axis=1) + 1e-12), np.log(counts)
    sample = slice(None, None, math.ceil(len(counts) / _FITTED_ITEMS))
    slope = (
        scipy.stats.siegelslopes(sizes[sample], log_counts[sample]).slope
        if np.ptp(log_counts[sample])
        else 0.0
    )
    excess = sizes - slope * log_counts
    excess -= np.median(excess)
    spread = np.maximum(max(scipy.stats.median_abs_deviation(excess, scale="normal"), 0.05), noise / counts)
    scale = np.exp(-np.maximum(excess - ALLOWED * spread, 0)).astype(np.float32)
    return loadings * scale[:, None], excess > np.maximum(SUSPECT * spread, math.log(LEAST_SUSPECT_RATIO))
