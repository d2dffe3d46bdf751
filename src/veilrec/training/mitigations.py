"""For any trainer: the gate, which holds back a model that breaks a limit, and rebalancing of groups."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from veilrec.crypto.randomness import Randomness
from veilrec.data.dataset import Catalogue
from veilrec.errors import SettingsError
from veilrec.evaluation.fairness import check_groups
from veilrec.evaluation.limits import check_limits
from veilrec.evaluation.options import LimitOptions
from veilrec.evaluation.plan import AuditPlan
from veilrec.evaluation.private import private_audit
from veilrec.evaluation.summary import SMALLEST_GROUP
from veilrec.models.base import Popularity, Trained
from veilrec.privacy.accounting import Release
from veilrec.privacy.contribution import Contribution, Shape
from veilrec.privacy.groups import GroupSizes, group_of
from veilrec.privacy.private_sum import NoisySum, PrivateSum
from veilrec.privacy.query import Query, SiloTraining, decode_query
from veilrec.privacy.users import Users


@dataclass(frozen=True)
class Gate:
    plan: AuditPlan
    limits: LimitOptions

    @classmethod
    def of(cls, catalogue: Catalogue, limits: LimitOptions) -> Self:
        """Its budget goes only to the figures that have a limit."""
        if limits.max_recgap is None:
            limits = limits.model_copy(update={"group": None})
        full = AuditPlan.of(catalogue, np.ones(len(catalogue)), limits)
        plan = AuditPlan(
            popularity=full.popularity,
            group=full.group,
            group_names=full.group_names,
            risk=None if limits.max_cvar is None else full.risk,
            alphas=[limits.alpha],
            brief=True,
        )
        return cls(plan, limits)

    def judge(self, trained: Trained, sums: PrivateSum) -> Trained:
        """A model that fails is dropped. Its item counts, which are already paid for, take its place."""
        verdict = check_limits(private_audit(sums, trained.model, self.plan), self.plan, self.limits)
        model = trained.model if verdict["passed"] else Popularity.of(trained.model.popularity)
        return replace(trained, model=model, choices=trained.choices | {"gate": verdict})


# The noise does not shrink with the weights, so matching a tiny group would leave little but noise.
LEAST_WEIGHT = 0.2


def group_sizes(sums: PrivateSum, options: LimitOptions, share: float) -> np.ndarray:
    """Noisy sizes, with 0 for a group lost in the noise. A misspelt name shows here, before training."""
    names = options.named_groups
    check_groups(str(options.group), names)
    released = sums(GroupSizes(options.group, names), share)
    sizes = released.parts[0].round()
    sizes[sizes < max(SMALLEST_GROUP, 3 * released.noise_std)] = 0
    if np.count_nonzero(sizes) < 2:
        lost = ", ".join(name for name, size in zip(names, sizes, strict=True) if not size)
        raise SettingsError(
            f"too few users have {options.group} {lost} to tell at this budget; check --group, --group-names "
            "and --users, and start again with --overwrite"
        )
    return sizes


@dataclass(frozen=True, eq=False)
class Weighted(Query):
    """The encoded query `inner`, with a weight for each of `names` and last one for everyone else."""

    inner: np.ndarray
    group: str | None
    names: list[str]
    by_group: np.ndarray

    @cached_property
    def query(self) -> Any:
        # Past the cache, whose one place holds this query.
        return decode_query.__wrapped__(self.inner.tobytes())

    @property
    def name(self) -> str:  # type: ignore[override]
        return self.query.name

    @property
    def shape(self) -> Shape:
        return self.query.shape

    def contribute(self, users: Users) -> Contribution:
        return self.query.contribute(users)

    def weights(self, users: Users) -> np.ndarray:
        return self.by_group[group_of(users, self.group, self.names)] * self.query.weights(users)


@dataclass(frozen=True, eq=False)
class WeightedInSilo(Weighted, SiloTraining):
    """A silo clips inside its own training, so a weight is the chance that a user's history is used."""

    def train(self, users: Users, release: Release, randomness: Randomness) -> Contribution:
        used = randomness.child("rebalance").uniform(len(users)) < self.weights(users)
        thinned = users.keeping(np.repeat(used, np.diff(users.histories.indptr)))
        return self.query.train(thinned, release, randomness)


class Rebalanced(PrivateSum):
    """The same sums with every query weighted. Its counts of users are those that the weights add up to."""

    def __init__(self, sums: PrivateSum, options: LimitOptions, sizes: np.ndarray) -> None:
        vars(self).update(vars(sums))
        weights = np.clip(sizes[sizes > 0].min() / sizes.clip(min=1), LEAST_WEIGHT, 1)
        self._group, self._mean = options.group, float(np.average(weights, weights=sizes))
        self.weights = dict(zip(options.named_groups, weights.tolist(), strict=True))

    @property
    def users(self) -> int:
        return max(1, round(super().users * self._mean))

    def __call__(self, query: Query, share: float, *, fraction: float = 1.0, delta: float = 0.0) -> NoisySum:
        total = super().__call__(Weighted(**self._fields(query)), share, fraction=fraction, delta=delta)
        return replace(total, turnout=replace(total.turnout, users=max(1, round(total.users * self._mean))))

    def train_in_silos(self, query: SiloTraining, noise_multiplier: float) -> NoisySum:
        weighted = WeightedInSilo(sampling_rate=query.sampling_rate, steps=query.steps, **self._fields(query))
        return super().train_in_silos(weighted, noise_multiplier)

    def _fields(self, query: Query) -> dict[str, Any]:
        return {
            "inner": np.frombuffer(query.encode(), np.uint8),
            "group": self._group,
            "names": list(self.weights),
            "by_group": np.array([*self.weights.values(), self._mean]),
        }
