"""For any trainer: the gate, which holds back a model that breaks a limit, and rebalancing of groups."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from veilrec.data.dataset import Catalogue
from veilrec.errors import SettingsError
from veilrec.evaluation.fairness import check_groups
from veilrec.evaluation.options import LimitOptions
from veilrec.evaluation.plan import AuditPlan
from veilrec.evaluation.private import private_audit
from veilrec.evaluation.summary import SMALLEST_GROUP, check_limits
from veilrec.models.base import Popularity, Trained
from veilrec.privacy.private_sum import PrivateSum
from veilrec.privacy.query import GroupSizes

# The noise does not shrink with the weights, so matching a tiny group would leave little but noise.
LEAST_WEIGHT = 0.2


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


def group_sizes(sums: PrivateSum, options: LimitOptions, share: float) -> np.ndarray:
    """Noisy sizes, with 0 for a group lost in the noise. A misspelt name shows here, before training."""
    names = options.named_groups
    check_groups(str(options.group), names)
    released = sums(GroupSizes(str(options.group), names), share)
    sizes = released.parts[0].round()
    sizes[sizes < max(SMALLEST_GROUP, 3 * released.noise_std)] = 0
    if np.count_nonzero(sizes) < 2:
        lost = ", ".join(name for name, size in zip(names, sizes, strict=True) if not size)
        raise SettingsError(
            f"too few users have {options.group} {lost} to tell at this budget; check --group, --group-names "
            "and --users, and start again with --overwrite"
        )
    return sizes


def rebalanced(
    sums: PrivateSum, options: LimitOptions, sizes: np.ndarray
) -> tuple[PrivateSum, dict[str, float]]:
    """The sums with each group weighted down to the smallest, and those weights."""
    weights = np.clip(sizes[sizes > 0].min() / sizes.clip(min=1), LEAST_WEIGHT, 1)
    named = dict(zip(options.named_groups, weights.tolist(), strict=True))
    return sums.weighted(str(options.group), named, float(np.average(weights, weights=sizes))), named
