"""The audit with every user's value in view. Only a simulation can run it, outside the guarantee."""

from dataclasses import replace
from typing import Any

import numpy as np
from scipy.special import stdtrit

from veilrec.evaluation import health
from veilrec.evaluation.exposure import gini
from veilrec.evaluation.figures import CONFIDENCE, UNKNOWN, Figure
from veilrec.evaluation.plan import RISK_EDGES, AuditPlan, Top, measure, measures
from veilrec.evaluation.summary import SMALLEST_GROUP, figures
from veilrec.privacy.groups import group_of
from veilrec.privacy.users import Users


def exact_audit(users: Users, top: Top, plan: AuditPlan) -> dict[str, Any]:
    """A tree of figures; `figures.values` makes it plain numbers. `top` is `Model.top` or `Ranker.top`."""
    users = users[users.has_data]
    exposed = _exposed(group_of(users, plan.group, plan.group_names))
    tree = figures(plan, _Exact(users[~exposed] if exposed.any() else users, top, plan))
    tree["fairness"]["some_left_out"] = bool(exposed.any())
    return tree


def with_exact_popularity(plan: AuditPlan, users: Users) -> AuditPlan:
    """The plan with true counts in place of released ones. It must never be broadcast."""
    return replace(plan, popularity=np.bincount(users.histories.indices, minlength=len(plan.popularity)))


def _exposed(groups: np.ndarray) -> np.ndarray:
    """The users outside the groups that are shown, if they are so few that subtraction would show them."""
    rest = (groups < 0) | (np.bincount(groups + 1)[groups + 1] < SMALLEST_GROUP)
    return rest & (rest.sum() < SMALLEST_GROUP and not rest.all())


class _Exact:
    def __init__(self, users: Users, top: Top, plan: AuditPlan) -> None:
        self._measures = measures(plan)
        self._values, self._shown = measure(plan, top, users)
        self._groups = group_of(users, plan.group, plan.group_names)
        # Accuracy rests on the users with test items, who may be few in a group that is not.
        tested = self._values["tested"]
        tested[tested] = ~_exposed(self._groups[tested])

    def size(self, group: int | None) -> Figure:
        return Figure.exactly(len(self._of("users", group)))

    def too_small(self, group: int) -> bool:
        return self.size(group).value < SMALLEST_GROUP

    def mean(self, name: str, group: int | None = None) -> np.ndarray:
        own = self._counted(name, group)
        return np.array([own.mean() if len(own) >= (1 if group is None else SMALLEST_GROUP) else np.nan])

    def error(self, name: str, group: int) -> float:
        own = self._counted(name, group)
        if len(own) < SMALLEST_GROUP:
            return np.nan
        # A small group with no hits has no spread of its own, by chance.
        return max(own.std(ddof=1), self._counted(name, None).std(ddof=1)) / np.sqrt(len(own))

    def total(self, name: str, group: int) -> np.ndarray:
        return self._counted(name, group).sum(0, keepdims=True)

    def gain(self, name: str) -> Figure:
        """If neither list is better, each user's difference is as likely to have the other sign."""
        gains = self._counted(name, None) - self._counted(f"popular {name}", None)
        if len(gains) < SMALLEST_GROUP:
            return UNKNOWN
        deviations = stdtrit(max(1, np.count_nonzero(gains)), (1 + CONFIDENCE) / 2)
        radius = deviations * np.linalg.norm(gains) / len(gains)
        return Figure(gains.mean(), gains.mean() - radius, gains.mean() + radius)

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

    def _counted(self, name: str, group: int | None) -> np.ndarray:
        return self._of(name, group)[self._of(self._measures[name].per, group) > 0]

    def _of(self, name: str, group: int | None) -> np.ndarray:
        return self._values[name] if group is None else self._values[name][self._groups == group]
