"""An audit's figures, from statistics that are either exact or private."""

from typing import Any, Protocol

import numpy as np

from veilrec.evaluation.fairness import clearest_gap, recgap_figure
from veilrec.evaluation.figures import Figure
from veilrec.evaluation.health import Risk, cvar_from
from veilrec.evaluation.measures import RISK_EDGES, accuracy_names
from veilrec.evaluation.plan import AuditPlan
from veilrec.evaluation.popularity import STATISTICS

SMALLEST_GROUP = 10


class Statistics(Protocol):
    """`group` is a place in the plan's group names, or None for all users.

    Draws are an estimate followed by what it would be with the noise drawn again, or NaN if unknown.
    """

    def size(self, group: int | None) -> Figure: ...

    def too_small(self, group: int) -> bool: ...

    def mean(self, name: str, group: int | None = None) -> np.ndarray:
        """Draws."""

    def error(self, name: str, group: int) -> float:
        """The standard error of a mean, from the noise and from which users happen to be there."""

    def gain(self, name: str) -> Figure:
        """A mean less that of the popularity list for the same users, with an interval as `error`'s."""

    def median(self, name: str, group: int | None) -> Figure: ...

    def tail(self, alpha: float, group: int | None) -> tuple[Figure, np.ndarray]:
        """VaR, and draws of the mean excess over its value."""

    def risk_shares(self) -> np.ndarray:
        """The share of users in each bin of risk."""

    def spread(self) -> tuple[Figure, Figure]:
        """Coverage and Gini."""


def figures(plan: AuditPlan, stats: Statistics) -> dict[str, Any]:
    """A tree of `Figure`s. Sections that the plan has no inputs for are None or empty."""
    groups = {name: place for place, name in enumerate(plan.group_names) if not stats.too_small(place)}
    tree = {
        "users": stats.size(None),
        "accuracy": _accuracy(plan, stats, None),
        "fairness": {
            "attribute": plan.group,
            "recgap": {
                name: recgap_figure([stats.mean(name, place) for place in groups.values()])
                for name in accuracy_names(plan)
            },
            "groups": {
                name: {"users": stats.size(place)} | _accuracy(plan, stats, place)
                for name, place in groups.items()
            },
            "too_small": [name for name in plan.group_names if name not in groups],
        },
        "health": _health(plan, plan.risk, stats, groups) if plan.risk else _no_health(plan),
    }
    return tree if plan.brief else tree | _exposure(plan, stats, groups)


def _accuracy(plan: AuditPlan, stats: Statistics, group: int | None, prefix: str = "") -> dict[str, Figure]:
    return {name: Figure.of(stats.mean(prefix + name, group)) for name in accuracy_names(plan)}


def _exposure(plan: AuditPlan, stats: Statistics, groups: dict[str, int]) -> dict[str, Any]:
    def deltas(group: int | None) -> dict[str, Figure]:
        return {name: stats.median(f"delta {name}", group) for name in STATISTICS}

    coverage, gini = stats.spread()
    gain = stats.gain(plan.ndcg)
    means = {name: (stats.mean(plan.ndcg, at)[0], stats.error(plan.ndcg, at)) for name, at in groups.items()}
    return {
        "beyond_chance": {
            "gain": None if np.isnan(gain.value) else [float(gain.low), float(gain.high)],
            "gap": clearest_gap(means),
        },
        "popularity_baseline": _accuracy(plan, stats, None, "popular "),
        "catalogue": {
            "items": len(plan.popularity),
            "coverage": coverage,
            "gini": gini,
            "novelty": Figure.of(stats.mean("novelty")),
            "diversity": None if plan.genres is None else Figure.of(stats.mean("diversity")),
        },
        "popularity": {"deltas": deltas(None), "groups": {name: deltas(at) for name, at in groups.items()}},
        "providers": {
            "attribute": plan.provider,
            "groups": {
                name: {
                    "catalogue_share": float(plan.providers[:, place].mean()),
                    "list_share": Figure.of(stats.mean(f"share {place}")),
                    "first_position": Figure.of(stats.mean(f"first {place}")),
                }
                for place, name in enumerate(plan.provider_names)
            },
        },
    }


def _health(plan: AuditPlan, risk: Risk, stats: Statistics, groups: dict[str, int]) -> dict[str, Any]:
    def of(group: int | None) -> dict[str, Any]:
        tails = {alpha: stats.tail(alpha, group) for alpha in plan.alphas}
        return {
            "mean": Figure.of(stats.mean("risk", group)),
            "var": {str(alpha): var for alpha, (var, _) in tails.items()},
            "cvar": {str(alpha): _cvar(*tail, alpha) for alpha, tail in tails.items()},
        }

    return of(None) | {
        "groups": {name: of(place) for name, place in groups.items()},
        "histogram": {"edges": RISK_EDGES.round(6).tolist(), "shares": stats.risk_shares().tolist()},
        "unknown": {
            "rule": risk.rule,
            "counted_as": risk.unknown,
            "catalogue_share": float(1 - risk.scored.mean()),
            "list_share": Figure.of(stats.mean("unscored")),
        },
    }


def _no_health(plan: AuditPlan) -> dict[str, Any]:
    nothing = dict.fromkeys(map(str, plan.alphas))
    return {"mean": None, "var": nothing, "cvar": nothing, "groups": {}, "histogram": None, "unknown": None}


def _cvar(var: Figure, excesses: np.ndarray, alpha: float) -> Figure:
    """A wrong VaR can only raise the estimate, so its error widens the lower end alone."""
    excess = Figure.of(excesses)
    return Figure(
        cvar_from(var.value, excess.value, alpha),
        cvar_from(var.low, excess.low, alpha),
        cvar_from(var.value, excess.high, alpha),
    ).within(0, 1)
