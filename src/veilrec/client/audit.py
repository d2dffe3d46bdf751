"""The private audit of lists as a device re-ranks them."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from veilrec.client.ranking import Ranker
from veilrec.evaluation.measures import Top
from veilrec.evaluation.query import AuditQuery
from veilrec.models.registry import restore


@dataclass(frozen=True, eq=False)
class RerankedAudit(AuditQuery):
    ranker: dict[str, Any]

    @cached_property
    def top(self) -> Top:
        return Ranker.restore(restore(self.model), self.ranker).top
