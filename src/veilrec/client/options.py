"""Settings of the lists made on a device."""

from pydantic import BaseModel, ConfigDict, Field

from veilrec.data.options import DataOptions


class ListOptions(BaseModel):
    """Lists"""

    model_config = ConfigDict(frozen=True, extra="forbid")

    top: int = Field(default=10, ge=1, description="Items on each list.")


class RecommendOptions(ListOptions, DataOptions):
    pass
