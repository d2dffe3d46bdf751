"""Settings of the dp-sgd trainer."""

from collections.abc import Iterable
from typing import Literal, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

from veilrec.errors import SettingsError

_WIDEST_LAYER = 4096
_OF_ONE_MODEL = {"mf": ("loss", "apr"), "mult-vae": ("hidden", "beta", "adversary_column")}


class GradientOptions(BaseModel):
    """Gradient training (--trainer dp-sgd)"""

    model_config = ConfigDict(frozen=True, extra="forbid")

    start: Literal["spectral", "random"] = Field(
        default="spectral", description="Where the weights start; spectral takes most of the budget."
    )
    loss: Literal["pointwise", "bpr"] = Field(default="pointwise", description="The loss of mf.")
    hidden: tuple[int, ...] = Field(
        default=(), max_length=4, description="Width of a hidden layer of mult-vae. Repeat it for more."
    )
    beta: float = Field(default=0.1, ge=0, le=100, description="The KL weight that mult-vae anneals to.")
    input_dropout: float | None = Field(
        default=None, gt=0, lt=1, description="Share of a history hidden and predicted. Default: 0.2 or 0.4."
    )
    optimizer: Literal["sgd", "adam"] = Field(
        default="sgd", description="The server's optimizer; sgd has momentum."
    )
    step_scale: float = Field(
        default=1.0, gt=0, le=1000, description="Multiplies the step size that is chosen for you."
    )
    clip: float | None = Field(
        default=None, ge=1e-6, le=1e6, description="Bound on a user's gradient. Default: adapts privately."
    )
    local_steps: int = Field(
        default=10, ge=1, le=10_000, description="Steps that a silo takes in a round, with --noise-at silo."
    )
    sampling_rate: float = Field(
        default=0.1, ge=1e-4, le=1, description="Chance that a user is in a step, with --noise-at silo."
    )
    apr: float = Field(
        default=0.0, ge=0, le=1, description="Train mf against perturbations of this share of each vector."
    )
    popularity_penalty: float = Field(
        default=0.0, ge=0, le=100, description="Weight of a loss term that favours less popular items."
    )
    adversary_column: str | None = Field(
        default=None, description="User attribute to keep out of mult-vae's latent vectors."
    )
    adversary_groups: tuple[str, ...] = Field(
        default=(), max_length=64, description="A public value of that attribute. Repeat it for each."
    )
    adversary_weight: float = Field(
        default=1.0, ge=0, le=1000, description="How hard the encoder works against the adversary."
    )
    device: Literal["cpu", "cuda"] = Field(default="cpu", description="Where gradients are computed.")

    def changed(self, names: Iterable[str]) -> list[str]:
        """The command options, among the fields `names`, that are not at their defaults."""
        fields = GradientOptions.model_fields
        return [
            f"--{name.replace('_', '-')}" for name in names if getattr(self, name) != fields[name].default
        ]

    def check_used(self, trainer: str, model: str, own: type[BaseModel] | None) -> None:
        """Refuse options that the trainer or the model would ignore. `own` may list some in `also_takes`."""
        others = [name for name in GradientOptions.model_fields if name not in getattr(own, "also_takes", ())]
        if own is not GradientOptions and (unused := self.changed(others)):
            raise SettingsError(
                f"{unused[0]} needs --trainer dp-sgd or blend-sgd: {trainer} has no use for it"
            )
        for other, names in _OF_ONE_MODEL.items():
            if other != model and (unused := self.changed(names)):
                raise SettingsError(f"{unused[0]} needs --model {other}: it has no meaning for {model}")

    @model_validator(mode="after")
    def _check_gradient_options(self) -> Self:
        if not all(1 <= width <= _WIDEST_LAYER for width in self.hidden):
            raise ValueError(f"a hidden layer has 1 to {_WIDEST_LAYER:,} units")
        groups = self.adversary_groups
        if self.adversary_column is None:
            if stray := self.changed(["adversary_groups", "adversary_weight"]):
                raise ValueError(f"{stray[0]} needs --adversary-column")
        elif len(groups) < 2 or len(set(groups)) < len(groups):
            raise ValueError(
                "--adversary-column needs two or more different --adversary-groups, "
                "since they must not be learned from users' data"
            )
        return self
