"""Settings of an attack."""

from typing import Literal

from pydantic import BaseModel, ConfigDict, Field

from veilrec.simulations.settings import Settings

Goal = Literal["push", "bury", "degrade"]


class AttackOptions(BaseModel):
    """Attack"""

    model_config = ConfigDict(frozen=True, extra="forbid")

    attack: str = Field(
        description="Fake profiles: random, average, popular, bandwagon, love-hate or optimized. "
        "Forged reports: scale, sign-flip, noise, promote, fedrecattack or adaptive."
    )
    attackers: float = Field(default=0.05, gt=0, le=1, description="Dishonest clients added, per honest one.")
    target: str | None = Field(
        default=None, description="The item to push or bury. Default: a random rare one, or a popular one."
    )
    goal: Goal | None = Field(
        default=None,
        description="What to aim at, where there is a choice: love-hate can bury the target, "
        "and adaptive can degrade the whole model.",
    )
    fillers: int | None = Field(
        default=None,
        ge=1,
        description="Other items in a fake profile. Default: as many as a median user has.",
    )


class AttackSettings(AttackOptions, Settings):
    pass
