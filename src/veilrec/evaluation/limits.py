"""Whether an audit's figures are within the operator's limits."""

from typing import Any

import numpy as np

from veilrec.evaluation.figures import Figure, values
from veilrec.evaluation.options import LimitOptions
from veilrec.evaluation.plan import AuditPlan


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
        interval = "" if figure.low == figure.high else f" ({figure.low:.3f} to {figure.high:.3f})"
        relation = {"met": "within", "broken": "over", "unsure": "not clearly within"}[status]
        sentence = f"{name} is {figure.value:.3f}{interval}, {relation} the limit of {limit:g}"
    return {"name": name, "limit": limit, "value": values(figure), "status": status, "sentence": sentence}
