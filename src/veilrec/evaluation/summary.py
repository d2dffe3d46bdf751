"""An audit's figures, from statistics that are either exact or private, and the limits on them."""

from typing import Any, Protocol

import numpy as np

from veilrec.evaluation.exposure import STATISTICS
from veilrec.evaluation.fairness import clearest_gap, matched_recgap, recgap_figure
from veilrec.evaluation.figures import Figure, values
from veilrec.evaluation.health import Risk, cvar_from
from veilrec.evaluation.options import LimitOptions
from veilrec.evaluation.plan import RISK_EDGES, AuditPlan, accuracy_names
from veilrec.screen import decimals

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

    def total(self, name: str, group: int) -> np.ndarray:
        """Draws of the sum of a measure that has a width."""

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
    tree: dict[str, Any] = {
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
    if plan.brief:
        return tree
    tree["fairness"]["matched_recgap"] = matched_recgap(
        [(stats.mean(plan.ndcg, place), stats.total("by activity", place)) for place in groups.values()]
    )
    return tree | _exposure(plan, stats, groups)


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


def check_limits(tree: dict[str, Any], plan: AuditPlan, options: LimitOptions) -> dict[str, Any]:
    """A limit is met only if the whole interval is within it, so that noise alone passes no model."""
    checks = []
    if options.max_cvar is not None:
        figure = tree["health"]["cvar"][str(options.alpha)]
        checks.append(_check(f"CVaR at {options.alpha}", figure, options.max_cvar))
    if options.max_recgap is not None:
        figure = tree["fairness"]["recgap"][plan.ndcg]
        checks.append(_check(f"RecGap of {plan.ndcg.upper()} by {plan.group}", figure, options.max_recgap))
    return {"passed": all(check["status"] == "met" for check in checks), "checks": checks}


def _check(name: str, figure: Figure, limit: float) -> dict[str, Any]:
    # A cap of 0.6 must meet a limit of 0.6, whatever the rounding.
    bound = limit + 1e-9
    status = "met" if figure.high <= bound else "broken" if figure.low > bound else "unsure"
    if np.isnan(figure.value):
        sentence = (
            f"{name} cannot be told from so few users, so the limit of {limit:g} is not shown to be met"
        )
    else:
        spec = decimals(figure.high)
        interval = "" if figure.low == figure.high else f" ({figure.low:{spec}} to {figure.high:{spec}})"
        relation = {"met": "within", "broken": "over", "unsure": "not clearly within"}[status]
        sentence = f"{name} is {figure.value:{spec}}{interval}, {relation} the limit of {limit:g}"
    return {"name": name, "limit": limit, "value": values(figure), "status": status, "sentence": sentence}
