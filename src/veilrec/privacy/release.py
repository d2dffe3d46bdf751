"""A mechanism as a plain value, apart from the accountant."""

from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field, PositiveInt

Mechanism = Literal["gaussian", "laplace"]


class Release(BaseModel):
    """`noise_multiplier` is what one honest party adds, over the sensitivity. At 0 there is no noise.

    For `gaussian` it is the standard deviation over the L2 bound; for `laplace`, the scale over the L1 bound.
    """

    model_config = ConfigDict(frozen=True, extra="forbid")

    name: Annotated[str, Field(max_length=80)]
    noise_multiplier: Annotated[float, Field(ge=0, le=1e8)]
    sampling_rate: Annotated[float, Field(gt=0, le=1)] = 1.0
    steps: Annotated[PositiveInt, Field(le=1_000_000)] = 1
    mechanism: Mechanism = "gaussian"
