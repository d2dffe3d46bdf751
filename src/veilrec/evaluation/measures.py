"""Every per-user value of an audit, computed from that user's own data, and the range it lies in."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy.sparse import csr_array

from veilrec.evaluation import exposure
from veilrec.evaluation.accuracy import accuracy
from veilrec.evaluation.health import user_risk
from veilrec.evaluation.plan import AuditPlan
from veilrec.models.base import Popularity
from veilrec.privacy.users import Users

Top = Callable[[Users, int], tuple[np.ndarray, np.ndarray]]
"""Makes lists and their scores for users, as `Model.top` does."""

RISK_EDGES = np.linspace(0, 1, 51)
# Even near zero and logarithmic beyond, out to 10,000%.
_DELTA_EDGES = 25 * np.sinh(np.linspace(-6.7, 6.7, 97))
_OTHER_ACCURACY = ("recall", "precision", "hit_rate")


@dataclass(frozen=True, eq=False)
class Measure:
    """A value from `low` to `high`, averaged over the users for whom the measure `per` is 1 and not 0.

    With `edges` it is counted in a histogram instead, unless it is NaN. `overall` and `by_group` weigh its
    claim on a private audit's budget.
    """

    overall: float
    by_group: float = 0.0
    low: float = 0.0
    high: float = 1.0
    per: str = "users"
    edges: np.ndarray | None = None


def accuracy_names(plan: AuditPlan) -> list[str]:
    return [plan.ndcg, *(f"{name}@{plan.top}" for name in _OTHER_ACCURACY if not plan.brief)]


def measures(plan: AuditPlan) -> dict[str, Measure]:
    """RecGap and CVaR get most of the budget, since limits rest on them."""
    # Every mean is centred, so it takes on the noise in the number of users. CVaR magnifies that.
    found = {"users": Measure(0.15 if plan.risk else 0.03, 0.06), "tested": Measure(0.01, 0.04)}
    for name in accuracy_names(plan):
        found[name] = (
            Measure(0.02, 0.16, per="tested") if name == plan.ndcg else Measure(0.005, 0.015, per="tested")
        )
    if plan.risk:
        found["risk histogram"] = Measure(0.08, 0.06, edges=RISK_EDGES)
        found |= {"risk": Measure(0.005, 0.01), "unscored": Measure(0.005)}
    if plan.brief:
        return found
    found |= {f"popular {name}": Measure(0.004, per="tested") for name in accuracy_names(plan)}
    found |= {f"delta {name}": Measure(0.008, 0.014, edges=_DELTA_EDGES) for name in exposure.STATISTICS}
    found["novelty"] = Measure(0.005, high=float(exposure.surprisal(plan.popularity).max()) + 1e-9)
    if plan.genres is not None:
        found["diversity"] = Measure(0.005)
    for place in range(len(plan.provider_names)):
        weight = 0.015 / len(plan.provider_names)
        found[f"share {place}"] = found[f"reach {place}"] = Measure(weight)
        found[f"first {place}"] = Measure(weight, high=plan.top, per=f"reach {place}")
    return found


def measure(plan: AuditPlan, top: Top, users: Users) -> tuple[dict[str, np.ndarray], csr_array]:
    """Each of `measures` for each user, and their lists as a users x items matrix.

    Users with no test items hide part of their history, for the accuracy measures alone.
    """
    lists = top(users, plan.top)[0]
    tested = users if users.held_out is not None else users.set_aside()
    found: dict[str, np.ndarray] = {"users": np.ones(len(users))}
    tried = lists if tested is users else top(tested, plan.top)[0]
    found |= _accuracy(tried, tested, plan.top)
    if plan.risk:
        found["risk"] = found["risk histogram"] = user_risk(lists, plan.risk.scores)
        found["unscored"] = exposure.list_mean(lists, ~plan.risk.scored)
    shown = exposure.as_matrix(lists, len(plan.popularity))
    if plan.brief:
        return found, shown
    popular = _accuracy(Popularity.of(plan.popularity).top(tested, plan.top)[0], tested, plan.top)
    found |= {f"popular {name}": popular[name] for name in accuracy_names(plan)}
    changes = exposure.deltas(shown, users.histories, plan.popularity)
    found |= {f"delta {name}": change for name, change in changes.items()}
    found["novelty"] = exposure.list_mean(lists, exposure.surprisal(plan.popularity))
    if plan.genres is not None:
        found["diversity"] = exposure.diversity(lists, plan.genres)
    for place, members in enumerate(plan.providers.T):
        found[f"share {place}"] = exposure.list_mean(lists, members)
        found[f"first {place}"] = exposure.first_position(lists, members)
        found[f"reach {place}"] = found[f"first {place}"] > 0
    return found, shown


def _accuracy(lists: np.ndarray, users: Users, cutoff: int) -> dict[str, np.ndarray]:
    scores = accuracy(lists, users.held_out, cutoff)
    tested = ~np.isnan(scores[f"ndcg@{cutoff}"])
    return {"tested": tested} | {name: np.nan_to_num(own) for name, own in scores.items()}
