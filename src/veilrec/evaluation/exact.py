"""The audit with every user's value in view. Only a simulation can run it, outside the guarantee."""

from dataclasses import replace
from typing import Any

import numpy as np

from veilrec.evaluation import health
from veilrec.evaluation.exposure import gini
from veilrec.evaluation.figures import UNKNOWN, Figure
from veilrec.evaluation.measures import RISK_EDGES, Top, measure, measures
from veilrec.evaluation.plan import AuditPlan
from veilrec.evaluation.summary import SMALLEST_GROUP, figures
from veilrec.privacy.groups import group_of
from veilrec.privacy.users import Users


def exact_audit(users: Users, top: Top, plan: AuditPlan) -> dict[str, Any]:
    """A tree of figures; `figures.values` makes it plain numbers. `top` is `Model.top` or `Ranker.top`."""
    return figures(plan, _Exact(users[users.has_data], top, plan))


def with_exact_popularity(plan: AuditPlan, users: Users) -> AuditPlan:
    """The plan with true counts in place of released ones. It must never be broadcast."""
    return replace(plan, popularity=np.bincount(users.histories.indices, minlength=len(plan.popularity)))


class _Exact:
    def __init__(self, users: Users, top: Top, plan: AuditPlan) -> None:
        self._measures = measures(plan)
        self._values, self._shown = measure(plan, top, users)
        self._groups = group_of(users, plan.group, plan.group_names)

    def size(self, group: int | None) -> Figure:
        return Figure.exactly(len(self._of("users", group)))

    def too_small(self, group: int) -> bool:
        return self.size(group).value < SMALLEST_GROUP

    def mean(self, name: str, group: int | None = None) -> np.ndarray:
        counted = self._of(self._measures[name].per, group).sum()
        return np.array([self._of(name, group).sum() / counted if counted else np.nan])

    def median(self, name: str, group: int | None) -> Figure:
        own = self._of(name, group)
        return UNKNOWN if np.isnan(own).all() else Figure.exactly(np.nanmedian(own))

    def tail(self, alpha: float, group: int | None) -> tuple[Figure, np.ndarray]:
        risks = self._of("risk", group)
        var = health.value_at_risk(risks, alpha)
        return Figure.exactly(var), health.excess(risks, var).mean(keepdims=True)

    def risk_shares(self) -> np.ndarray:
        return np.histogram(self._values["risk"].clip(0, 1), RISK_EDGES)[0] / len(self._groups)

    def spread(self) -> tuple[Figure, Figure]:
        counts = np.bincount(self._shown.indices, minlength=self._shown.shape[1])
        return Figure.exactly(float(np.mean(counts > 0))), Figure.exactly(gini(counts))

    def _of(self, name: str, group: int | None) -> np.ndarray:
        return self._values[name] if group is None else self._values[name][self._groups == group]
