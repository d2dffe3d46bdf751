"""An audit's measures as one vector of norm at most 1, and the way back from a sum of those."""

from dataclasses import dataclass
from functools import cache, cached_property
from typing import Annotated, Any

import numpy as np
import scipy
from scipy.sparse import csr_array, hstack

from veilrec.evaluation.health import excess
from veilrec.evaluation.plan import AuditPlan, Measure, Top, measure, measures
from veilrec.models.registry import restore
from veilrec.privacy.contribution import Contribution, Shape, Term
from veilrec.privacy.fields import Allowed, ModelState, Reals, record, require
from veilrec.privacy.groups import group_of
from veilrec.privacy.query import Query
from veilrec.privacy.users import Users

_TAIL_OVERALL, _TAIL_BY_GROUP, _EXPOSURE = 0.2, 0.08, 0.06
_MOST_WATCHED = 2048


@dataclass(frozen=True)
class Block:
    """Where a measure lies in the vector: `width` entries for all users, or that many for each group."""

    start: int
    width: int
    scale: float


@dataclass(frozen=True, eq=False)
class AuditQuery(Query):
    """With no `thresholds`, the histogram of risk alone. With them, every other measure.

    `thresholds` has a row for each alpha: each group's VaR as released, and last that of all users.
    """

    name = "audit"
    wire_name = "audit.measures"

    model: ModelState
    plan: Annotated[dict[str, Any], record(AuditPlan)]
    thresholds: Reals | None

    def check_fields(self, allowed: Allowed) -> None:
        plan, shape = self.audited, None if self.thresholds is None else self.thresholds.shape
        require(shape == (len(plan.alphas), len(plan.group_names) + 1) or (shape is None and plan.risk))

    @cached_property
    def audited(self) -> AuditPlan:
        return AuditPlan.restore(self.plan)

    @cached_property
    def top(self) -> Top:
        return restore(self.model).top

    @cached_property
    def measures(self) -> dict[str, Measure]:
        found = measures(self.audited)
        if self.thresholds is None:
            return {"risk histogram": found["risk histogram"]}
        if found.pop("risk histogram", None):
            alphas = self.audited.alphas
            tail = Measure(_TAIL_OVERALL / len(alphas), _TAIL_BY_GROUP / len(alphas))
            found |= {f"excess {alpha}": tail for alpha in alphas}
        return found if self.audited.brief else found | {"shown": Measure(_EXPOSURE, width=len(self.watched))}

    @cached_property
    def watched(self) -> np.ndarray:
        """The items whose exposure is counted."""
        return np.argsort(-self.audited.popularity, kind="stable")[:_MOST_WATCHED]

    @cached_property
    def claims(self) -> dict[tuple[str, bool], float]:
        """The weight of each measure, for all users (False) and by group (True)."""
        claims = {(name, False): own.overall for name, own in self.measures.items()}
        if self.audited.group_names:
            claims |= {(name, True): own.by_group for name, own in self.measures.items()}
        return {key: weight for key, weight in claims.items() if weight}

    @cached_property
    def blocks(self) -> dict[tuple[str, bool], Block]:
        """Each block has a norm of at most `scale`, and the squares of those add up to 1."""
        blocks, start, total = {}, 0, sum(self.claims.values())
        for (name, grouped), weight in self.claims.items():
            own = self.measures[name]
            width = own.width or (1 if own.edges is None else len(own.edges) - 1)
            blocks[name, grouped] = Block(start, width, np.sqrt(weight / total))
            start += width * (len(self.audited.group_names) if grouped else 1)
        return blocks

    @property
    def shape(self) -> Shape:
        groups = len(self.audited.group_names)
        return Shape.vector(sum(own.width * (groups if by else 1) for (_, by), own in self.blocks.items()))

    def contribute(self, users: Users) -> Contribution:
        plan = self.audited
        found, shown = measure(plan, self.top, users)
        groups = group_of(users, plan.group, plan.group_names)
        parts = []
        for (name, grouped), block in self.blocks.items():
            if name == "shown":
                parts.append(shown[:, self.watched] * (block.scale / np.sqrt(plan.top)))
                continue
            own = found.get(name)
            if own is None:
                own = self._excess(name, found["risk"], groups if grouped else -1)
            entries = block.scale * _encoded(own, self.measures[name])
            parts.append(_by_group(entries, groups, len(plan.group_names)) if grouped else csr_array(entries))
        return [Term(hstack(parts, format="csr"))]

    def tail_range(self, alpha: float, group: np.ndarray | int) -> tuple[np.ndarray, np.ndarray]:
        """The threshold for a group, or for all users at -1, and the most by which a list can exceed it."""
        plan = self.audited
        if self.thresholds is None or plan.risk is None:
            raise ValueError("this round has no thresholds")
        threshold = self.thresholds[list(plan.alphas).index(alpha), group]
        return threshold, np.maximum(plan.risk.scores.max() - threshold, 1e-9)

    def _excess(self, name: str, risks: np.ndarray, groups: np.ndarray | int) -> np.ndarray:
        threshold, room = self.tail_range(float(name.removeprefix("excess ")), groups)
        return excess(risks, threshold) / room


@cache
def half_cumulative(bins: int) -> tuple[np.ndarray, float]:
    """The square root of the matrix that sums each bin with those above it, and its largest column norm.

    Users apply it once and the server again. Noise in a tail count then grows with the logarithm of the
    number of bins, where adding up noisy bins would make it grow with the square root.
    """
    steps = np.arange(1, bins)
    row = np.concatenate(([1.0], np.cumprod(1 - 0.5 / steps)))
    return np.triu(scipy.linalg.toeplitz(row)), float(np.linalg.norm(row))


def _encoded(values: np.ndarray, measure: Measure) -> np.ndarray:
    """Rows of norm at most 1. A mean is centred, which halves its noise."""
    if measure.width:
        return values
    if measure.edges is None:
        return (2 * (values[:, None] - measure.low) / (measure.high - measure.low) - 1).clip(-1, 1)
    root, norm = half_cumulative(len(measure.edges) - 1)
    bins = np.searchsorted(measure.edges[1:-1], values, side="right")
    return root.T[bins] / norm * ~np.isnan(values)[:, None]


def _by_group(entries: np.ndarray, groups: np.ndarray, count: int) -> csr_array:
    width, member = entries.shape[1], groups >= 0
    columns = groups[member, None] * width + np.arange(width)
    starts = np.concatenate(([0], np.cumsum(member * width)))
    return csr_array((entries[member].ravel(), columns.ravel(), starts), (len(groups), count * width))
