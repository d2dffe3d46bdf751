"""Settings of the lists made on a device."""

from pydantic import Field

from veilrec.data.options import DataOptions
from veilrec.evaluation.options import RiskOptions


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
    """Explanations"""

    explain: bool = Field(default=False, description="Add the history items behind each item, and any move.")
