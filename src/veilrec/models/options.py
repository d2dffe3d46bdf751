"""Settings of the models and their trainers."""

from typing import Literal

from pydantic import BaseModel, ConfigDict, Field


class ModelOptions(BaseModel):
    """Model"""

    model_config = ConfigDict(frozen=True, extra="forbid")

    model: str = Field(default="mf", description="mf or mult-vae.")
    trainer: Literal["spectral", "dp-sgd"] | None = Field(
        default=None, description="Default: spectral for mf, dp-sgd for mult-vae."
    )
    rank: int | None = Field(
        default=None, ge=1, le=512, description="Latent factors. Default: chosen privately."
    )
    head: int | None = Field(
        default=None, ge=2, description="Items with learned factors. Default: chosen privately."
    )
    rounds: int | None = Field(
        default=None, ge=0, le=10_000, description="Training rounds. Default: chosen for you."
    )
