"""Settings of a plan."""

from pydantic import BaseModel, ConfigDict, Field

from veilrec.data.limits import MAX_ITEMS, MAX_USERS
from veilrec.privacy.options import PrivacyOptions

PLANNED = {*PrivacyOptions.model_fields, "model", "trainer", "rank", "head", "rounds", "start", "silos"}
"""The training settings that a plan takes into account."""


class Population(BaseModel):
    """Population"""

    model_config = ConfigDict(frozen=True, extra="forbid")

    users: int = Field(ge=1, le=MAX_USERS)
    items: int = Field(ge=2, le=MAX_ITEMS)
    history_length: float = Field(default=50, ge=1, le=MAX_ITEMS)
