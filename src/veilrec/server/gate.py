"""A private audit at the end of training, which holds back a model that breaks a limit."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from veilrec.data.dataset import Catalogue
from veilrec.evaluation.limits import check_limits
from veilrec.evaluation.options import LimitOptions
from veilrec.evaluation.plan import AuditPlan
from veilrec.evaluation.private import private_audit
from veilrec.models.base import Trained
from veilrec.models.popularity import Popularity
from veilrec.privacy.private_sum import PrivateSum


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
