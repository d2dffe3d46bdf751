"""The last step of adversarial training, in closed form from one private sum.

Once all groups have the same mean latent vector, no linear classifier can gain from it (Belrose et al. 2023).
A device that knows its own group can do more, and match the covariance too.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import Annotated, cast

import numpy as np
from pydantic import Field

from veilrec.errors import SettingsError
from veilrec.models.base import Task
from veilrec.models.mult_vae import MultVae
from veilrec.models.registry import restore
from veilrec.privacy.contribution import MAX_ENTRIES, Contribution, Shape, Term
from veilrec.privacy.fields import (
    Allowed,
    ModelState,
    require,
)
from veilrec.privacy.groups import memberships
from veilrec.privacy.query import GroupSizes
from veilrec.privacy.users import Users

# Latent entries are near 1, so that hardly any vector is this many times the root of the rank.
_REACH = 3.0
# The part of a report's norm that goes to the second moment, which only needs to be roughly right.
_MOMENT = 0.4
_CLEAR_OF_NOISE = 3.0
# A direction with less than this part of the largest moment would magnify the rounding of the sums.
_ROUNDING = 1e-3
# A covariance pays the square of the reach in noise, so it takes a tighter one.
_COVARIANCE_REACH = 2.0
# A group's shift shows in any direction whose variance is not matched. So a map needs this many members for
# each direction, and noise below this part of the least variance, which is expected near `_THIN`.
_MEMBERS_PER_RANK, _SAFE_NOISE, _THIN = 4, 0.25, 0.05
# Directions with less than this part of the largest variance hold only rounding, and are left alone.
_FLAT = 1e-4


@dataclass(frozen=True, eq=False)
class GroupMoments(GroupSizes):
    """A user's latent vector and a 1, in the row of their group, and the square of its direction."""

    name = "adversary's moments"
    wire_name = "erasure.moments"

    model: ModelState
    rank: Annotated[int, Field(ge=1)]

    def check_fields(self, allowed: Allowed) -> None:
        require(isinstance(model := restore(self.model), MultVae) and model.rank == self.rank)

    @property
    def shape(self) -> Shape:
        return Shape(terms=((len(self.names) * (self.rank + 1), 1), (self.rank, self.rank)))

    def contribute(self, users: Users) -> Contribution:
        rows = self._rows(users, _REACH)
        direction = rows[:, :-1] / np.linalg.norm(rows[:, :-1], axis=1, keepdims=True).clip(min=1e-12)
        return [Term(self._by_group(users, rows)), Term(direction, _MOMENT * direction)]

    def _rows(self, users: Users, reach: float) -> np.ndarray:
        model = cast(MultVae, restore(self.model))
        return np.c_[model.user_vectors(users.histories) / math.sqrt(self.rank), np.ones(len(users))] / reach

    def _by_group(self, users: Users, rows: np.ndarray) -> np.ndarray:
        spread = memberships(users, self.column, self.names)[:, :, None] * rows[:, None]
        return spread.reshape(len(users), -1)


@dataclass(frozen=True, eq=False)
class GroupCovariances(GroupMoments):
    """The square of a user's latent vector and a 1, in the block of their group."""

    name = "adversary's covariances"
    wire_name = "erasure.covariances"

    @property
    def shape(self) -> Shape:
        return Shape(terms=((len(self.names) * (self.rank + 1), self.rank + 1),))

    def contribute(self, users: Users) -> Contribution:
        rows = self._rows(users, _COVARIANCE_REACH)
        return [Term(self._by_group(users, rows), rows)]


def present_groups(task: Task, share: float) -> dict[str, float]:
    """The sizes of the named groups that stand out from the noise. A misspelt name shows before training."""
    column, named = str(task.options.adversary_column), list(task.options.adversary_groups)
    released = task.sums(GroupSizes(column, named), share)
    least = _CLEAR_OF_NOISE * released.noise_std + 0.5
    present = {
        name: size for name, size in zip(named, released.parts[0].tolist(), strict=True) if size > least
    }
    if len(present) < 2:
        missing = ", ".join(repr(name) for name in named if name not in present)
        raise SettingsError(
            f"too few users have {missing} as their {column} to tell at this budget; "
            "check --adversary-column, --adversary-groups and --users"
        )
    return present


def erased(task: Task, model: MultVae, groups: Mapping[str, float], share: float) -> MultVae:
    """`model` with the same mean latent vector in every group, and a layer for each where that is safe."""
    column, smallest = str(task.options.adversary_column), min(groups.values())
    rank = model.rank
    fields = column, list(groups), model.state(), rank
    if (
        smallest >= _MEMBERS_PER_RANK * rank
        and _is_safe(_covariance_noise(task.sums.noise_std(share), rank) / smallest, rank, _THIN)
        and len(groups) * (rank + 2) ** 2 <= MAX_ENTRIES
    ):
        released = task.sums(GroupCovariances(*fields), share)
        return _matched(model, column, list(groups), released.parts[0], released.noise_std)
    released = task.sums(GroupMoments(*fields), share)
    totals, moment = released.parts[0].reshape(len(groups), rank + 1), released.parts[1].reshape(rank, rank)
    sizes = totals[:, -1].clip(min=1 / _REACH)
    return _blind(model, totals[:, :-1] * math.sqrt(rank) / sizes[:, None], sizes, moment, released.noise_std)


def _blind(model: MultVae, means: np.ndarray, sizes: np.ndarray, moment: np.ndarray, noise: float) -> MultVae:
    """The least change, the same for everyone, that makes the means equal."""
    rank, centre, gaps = len(moment), np.average(means, axis=0, weights=sizes), means[1:] - means[0]
    values, vectors = np.linalg.eigh(moment + moment.T)
    ridge = 4 * noise * math.sqrt(rank) + _ROUNDING * abs(values[-1]) + 1e-12
    readers = vectors / (values.clip(min=0) + ridge) @ vectors.T @ gaps.T
    keep = np.eye(rank) - readers @ np.linalg.pinv(gaps @ readers, hermitian=True) @ gaps
    return replace(model, encoder=[*model.encoder[:-1], _last_layer(model, centre, keep, centre)])


def _matched(model: MultVae, column: str, groups: Sequence[str], total: np.ndarray, noise: float) -> MultVae:
    rank = total.shape[1] - 1
    blocks = total.reshape(len(groups), rank + 1, rank + 1)
    units = _COVARIANCE_REACH * np.append(np.full(rank, math.sqrt(rank)), 1)
    moments = (blocks + blocks.transpose(0, 2, 1)) / 2 * np.outer(units, units)
    sizes = moments[:, -1, -1].clip(min=1)
    means = moments[:, -1, :-1] / sizes[:, None]
    covariances = moments[:, :-1, :-1] / sizes[:, None, None] - means[:, :, None] * means[:, None]
    blind = _blind(model, means, sizes, blocks[:, :-1, :-1].sum(0), noise * math.sqrt(len(groups)))
    noises = _covariance_noise(noise, rank) / sizes
    if noise and not _is_safe(noises.max(), rank, np.linalg.eigvalsh(np.average(covariances, 0, sizes))[0]):
        return blind
    centre, maps = np.average(means, 0, sizes), matching_maps(covariances, sizes, noises, score_metric(model))
    layers = [_last_layer(model, mean, own, centre) for mean, own in zip(means, maps, strict=True)]
    return replace(blind, column=column, groups=groups, group_layers=layers)


def _covariance_noise(noise_std: float, rank: int) -> float:
    """The deviation in an entry of a group's summed covariance, once it is made symmetric."""
    return noise_std * _COVARIANCE_REACH**2 * rank / math.sqrt(2)


def _is_safe(noise: float, rank: int, least_variance: float) -> bool:
    """`noise` in each entry moves no eigenvalue by much more than 2 sqrt(rank) times that."""
    return 2 * noise * math.sqrt(rank) <= _SAFE_NOISE * least_variance


def _last_layer(
    model: MultVae, origin: np.ndarray, matrix: np.ndarray, target: np.ndarray
) -> list[np.ndarray]:
    """The encoder's last layer, followed by `(latent - origin) @ matrix + target`."""
    weights, bias = model.encoder[-1]
    return [(weights @ matrix).astype(np.float32), ((bias - origin) @ matrix + target).astype(np.float32)]


def score_metric(model: MultVae) -> np.ndarray:
    """How much a move of the latent vector changes the scores of popular items, with tanh taken as linear."""
    slopes = reduce(np.matmul, (matrix.astype(float) for matrix, _ in model.decoder))
    weights = model.popularity[model.head].clip(min=1)
    slopes = slopes - np.average(slopes, axis=1, weights=weights)[:, None]
    return slopes * weights @ slopes.T


def matching_maps(
    covariances: np.ndarray, sizes: np.ndarray, noises: np.ndarray, metric: np.ndarray
) -> list[np.ndarray]:
    """For each group, the matrix that takes its centred vectors to the pooled covariance.

    `noises` has the deviation of the privacy noise in an entry of each group's covariance.
    """
    identity = np.eye(len(metric))
    covariances = covariances + (_FLAT * np.linalg.norm(covariances, 2, axis=(1, 2)).max() + 1e-12) * identity
    pooled = np.average(covariances, axis=0, weights=sizes)
    root = _power(pooled, 0.5)
    worth, axes = np.linalg.eigh(root @ metric @ root)
    # Whitened coordinates, with the direction that matters most to scores last.
    into, back = np.linalg.solve(root, axes), axes.T @ root
    # The sample is large enough for the covariance of this many directions, so those are matched in full.
    doubtful = np.arange(len(metric)) < len(metric) - math.sqrt(sizes.min())
    maps = []
    for covariance, size, noise in zip(covariances, sizes, noises, strict=True):
        excess = into.T @ covariance @ into - identity
        sampling = len(metric) * (len(metric) + 1) / size
        error = (sampling + (noise * np.square(into).sum()) ** 2) * (1 - size / sizes.sum())
        # Matching what is only error would itself mark the group (shrinkage as in Ledoit and Wolf 2004).
        trust = np.where(doubtful, math.sqrt(1 - error / max(error, np.square(excess).sum())), 1)
        own = identity + excess * np.outer(trust, trust)
        # Any rotation after whitening matches the covariance. This one keeps scores closest.
        left, _, right = np.linalg.svd(_power(own, 0.5) * worth.clip(min=_FLAT * worth[-1] + 1e-12))
        maps.append(into @ _power(own, -0.5) @ left @ right @ back)
    return maps


def _power(symmetric: np.ndarray, exponent: float) -> np.ndarray:
    values, vectors = np.linalg.eigh(symmetric)
    return vectors * values.clip(min=1e-12) ** exponent @ vectors.T
