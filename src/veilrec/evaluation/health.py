"""The risk that a list exposes its user to, and the tail of that risk over users (Singh et al. 2020).

A user's risk, H, is the mean risk of the items shown.
"""

from dataclasses import dataclass
from typing import Annotated, Self

import numpy as np

from veilrec.data.attributes import read_risk
from veilrec.data.dataset import Catalogue
from veilrec.data.options import table_reading
from veilrec.errors import DataError
from veilrec.evaluation.options import RiskOptions
from veilrec.privacy.fields import Share, Text, mask, reals


@dataclass(frozen=True, eq=False)
class Risk:
    """Each item's risk, in which the items that are not `scored` count as `unknown`."""

    scores: Annotated[np.ndarray, reals("items")]
    scored: Annotated[np.ndarray, mask("items")]
    unknown: Share
    rule: Text

    @classmethod
    def of(cls, scores: np.ndarray, unknown: float | None = None) -> Self:
        """`scores` has NaN where unknown."""
        scored = ~np.isnan(scores)
        if not scored.any():
            raise DataError("no item of the catalogue has a risk score; give some with --risk")
        source = "the mean of the scored items" if unknown is None else "as set with --unknown-risk"
        unknown = float(scores[scored].mean()) if unknown is None else unknown
        rule = f"an item with no score counts as {unknown:.3g}, {source}"
        return cls(np.where(scored, scores, unknown), scored, unknown, rule)


def risk_for(catalogue: Catalogue, options: RiskOptions, *, needed: bool = False) -> Risk | None:
    """From the file in `options` or else the catalogue. With neither it is None, or an error if `needed`."""
    if not (needed or options.risk or any(catalogue.attributes.get("risk", ()))):
        return None
    return Risk.of(read_risk(options.risk, catalogue, table_reading(options)), options.unknown_risk)


def value_at_risk(risks: np.ndarray, alpha: float) -> float:
    """The least risk that a share `alpha` of users do not exceed."""
    return float(np.quantile(risks, alpha, method="inverted_cdf"))


def excess(risks: np.ndarray, var: np.ndarray | float) -> np.ndarray:
    return np.maximum(risks - var, 0)


def cvar_from(var: float, mean_excess: float, alpha: float) -> float:
    """VaR + E[max(H - VaR, 0)] / (1 - alpha), which is right even when users tie. A wrong VaR gives more."""
    return var + mean_excess / (1 - alpha)


def cvar(risks: np.ndarray, alpha: float) -> float:
    """The mean risk of the worst 1 - `alpha` of users, by `cvar_from` (Rockafellar and Uryasev 2000)."""
    var = value_at_risk(risks, alpha)
    return cvar_from(var, float(excess(risks, var).mean()), alpha)
