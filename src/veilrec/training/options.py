"""Everything that decides how a federation trains, whether it is simulated, planned or deployed."""

from typing import TYPE_CHECKING, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

from veilrec.data.limits import MAX_ITEMS, MAX_USERS
from veilrec.errors import SettingsError
from veilrec.evaluation.options import LimitOptions
from veilrec.models.options import ModelOptions
from veilrec.models.registry import TRAINERS, entry_for, trainer_name
from veilrec.options import parse
from veilrec.privacy.options import PrivacyOptions

if TYPE_CHECKING:
    from veilrec.protocol.federation import Federation

_MIN_DEVICES, _MIN_SILOS = 10, 2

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


class MitigationOptions(LimitOptions):
    """Mitigations in training"""

    rebalance: bool = Field(
        default=False, description="Weight larger groups of --group down to the smallest."
    )
    gate_share: float = Field(
        default=0.1, gt=0, le=0.9, description="Share of the budget that checks --max-cvar and --max-recgap."
    )


class TrainingSettings(PrivacyOptions, ModelOptions, DefenceOptions, MitigationOptions):
    @property
    def counts_groups(self) -> bool:
        return self.rebalance or self.max_recgap is not None

    def least_cohort(self, *, silos: bool) -> int:
        return self.min_cohort or (_MIN_SILOS if silos else _MIN_DEVICES)

    def pinned(self) -> dict[str, Any]:
        """For a federation file, which has its own budget. A plugin's model comes with that file's digest."""
        stored = self.model_dump(include=TrainingSettings.model_fields.keys() - {"epsilon", "delta"})
        plugin = entry_for(self).plugin
        return stored | {"trainer": trainer_name(self)} | ({"plugin": plugin} if plugin else {})

    @classmethod
    def pinned_by(cls, federation: "Federation", **budget: Any) -> Self:
        """A plugin's model needs the very file that was pinned, named by this party's owner."""
        stored = dict(federation.training)
        plugin, model = stored.pop("plugin", None), str(stored.get("model"))
        if plugin and [entry.plugin for entry in TRAINERS.get(model, {}).values()] != [plugin]:
            raise SettingsError(
                f"this federation trains {model} with the plugin whose SHA-256 is {plugin}; "
                "name that very file, as in veilrec --plugin FILE deploy ..."
            )
        settings = parse(cls, stored | budget)
        if entry_for(settings).plugin != plugin:
            raise SettingsError(f"the federation file pins no plugin for {model}")
        return settings

    @model_validator(mode="after")
    def _check_noise(self) -> Self:
        if self.mechanism == "laplace" and self.noise_at != "device":
            raise ValueError("laplace noise is for local privacy only, so it needs --noise-at device")
        if self.helpers != 1 and self.aggregation != "shares":
            raise ValueError(f"{self.aggregation} has no helpers; they belong to --aggregation shares")
        if self.mechanism == "laplace" and (self.has_limits or self.rebalance):
            raise ValueError("limits and --rebalance need gaussian noise; leave out --mechanism")
        if self.counts_groups and not (self.group and len(self.named_groups) > 1):
            raise ValueError(
                "--rebalance and --max-recgap need public groups, as in --group gender --group-names F,M"
            )
        return self


PLANNED = {*PrivacyOptions.model_fields, "model", "trainer", "rank", "head", "rounds", "start", "silos"}
"""The training settings that a plan takes into account."""


class Population(BaseModel):
    """Population"""

    model_config = ConfigDict(frozen=True, extra="forbid")

    users: int = Field(ge=1, le=MAX_USERS)
    items: int = Field(ge=2, le=MAX_ITEMS)
    history_length: float = Field(default=50, ge=1, le=MAX_ITEMS)
