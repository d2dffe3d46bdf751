"""Settings of the lists made on a device."""

import os
from typing import Annotated

from pydantic import Field, PlainValidator

from veilrec.data.options import DataOptions
from veilrec.evaluation.options import RiskOptions

Candidates = Annotated[
    str | None,
    PlainValidator(lambda given: os.fspath(given) if isinstance(given, os.PathLike) else given),
]
"""A path, or in Python also a frame or a collection of ids, which stays as it is given."""


class ListOptions(RiskOptions):
    """Lists"""

    top: int = Field(default=10, ge=1, description="Items on each list.")
    exclude: list[str] | None = Field(
        default=None, description="Never show items with COLUMN=VALUE, such as genres=Horror or item=42."
    )
    max_item_risk: float | None = Field(default=None, ge=0, le=1, description="Never show a riskier item.")
    calibrate: float = Field(
        default=0.0, ge=0, le=1, description="Share of the popularity gap to the user's history to close."
    )
    demote: list[str] | None = Field(default=None, description="Move items with COLUMN=VALUE down.")
    demote_by: int = Field(default=5, ge=0, le=10**9, description="Positions that a demoted item moves.")
    discover: float = Field(
        default=0.0, ge=0, le=1, description="Share of places given to tail and new items, by their features."
    )
    risk_cap: float | None = Field(
        default=None, ge=0, le=1, description="Change only the lists whose mean risk is above this."
    )
    opt_out: bool = Field(default=False, description="Use no history: the same popular items for everyone.")


class RecommendOptions(ListOptions, DataOptions):
    """Candidates and explanations"""

    candidates: Candidates = Field(
        default=None, description="Rank only the items in this file, such as those in stock."
    )
    allow_seen: bool = Field(default=False, description="Also list items that the user already has.")
    explain: bool = Field(default=False, description="Add the history items behind each item, and any move.")
