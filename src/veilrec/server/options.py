"""Settings of the server's defences."""

from typing import Literal

from pydantic import BaseModel, ConfigDict, Field


class DefenceOptions(BaseModel):
    """Poisoning defence"""

    model_config = ConfigDict(frozen=True, extra="forbid")

    defense: Literal["default", "none"] = Field(
        default="default", description="default verifies bounds and checks each sum; none turns that off."
    )
