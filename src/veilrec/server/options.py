"""Settings of the server's defences."""

from typing import Literal

from pydantic import BaseModel, ConfigDict, Field

Defence = Literal["default", "none", "krum", "multi-krum", "median", "trimmed-mean", "detector"]


class DefenceOptions(BaseModel):
    """Poisoning defence"""

    model_config = ConfigDict(frozen=True, extra="forbid")

    defense: Defence = Field(
        default="default",
        description="default verifies bounds and checks each sum; the others add to it under plain.",
    )
    tolerated: float = Field(
        default=0.1,
        gt=0,
        lt=0.5,
        description="Share of clients that Krum and the trimmed mean assume dishonest.",
    )

    @property
    def sees_updates(self) -> bool:
        return self.defense not in ("default", "none")
