"""Settings of the audit, shared by the command, the gate in training and the lists on a device."""

import csv
from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field

from veilrec.data.options import DataOptions, TableSource


class RiskOptions(BaseModel):
    """Health risk"""

    model_config = ConfigDict(frozen=True, extra="forbid")

    risk: TableSource = Field(
        default=None, description="Table of item,risk rows, from 0 to 1. Default: the items' risk column."
    )
    unknown_risk: float | None = Field(
        default=None, ge=0, le=1, description="Risk of an unscored item. Default: the mean of the scored."
    )


class LimitOptions(RiskOptions):
    """Groups and limits"""

    group: str | None = Field(default=None, description="User attribute whose groups are compared.")
    group_names: str | None = Field(
        default=None, description="The groups, as a public list with commas, such as F,M."
    )
    alpha: float = Field(
        default=0.95, ge=0, lt=1, description="CVaR is the mean risk of the worst 1 - alpha."
    )
    max_cvar: float | None = Field(default=None, ge=0, le=1, description="Limit on CVaR at alpha.")
    max_recgap: float | None = Field(default=None, ge=0, le=1, description="Limit on the RecGap of NDCG.")

    @property
    def has_limits(self) -> bool:
        return self.max_cvar is not None or self.max_recgap is not None

    @property
    def named_groups(self) -> list[str]:
        names = next(csv.reader([" ".join((self.group_names or "").splitlines())], skipinitialspace=True))
        return list(dict.fromkeys(filter(None, map(str.strip, names))))


class MetricOptions(BaseModel):
    """Accuracy measures"""

    model_config = ConfigDict(frozen=True, extra="forbid")

    cutoff: tuple[Annotated[int, Field(ge=1, le=1000)], ...] = Field(
        default=(),
        max_length=16,
        description="Measure lists of this length too, beside 10. Repeat it for more.",
    )
    negatives: int | None = Field(
        default=None,
        ge=1,
        le=10_000,
        description="Also rank each test item among this many sampled items, as some papers do.",
    )

    @property
    def cutoffs(self) -> list[int]:
        return sorted({10, *self.cutoff})


class CompareOptions(DataOptions, MetricOptions):
    """How the test rows are split off, and what is measured on them."""
