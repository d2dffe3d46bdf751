"""Models and trainers by name. Each is imported when asked for, so that help is quick and torch optional."""

from collections.abc import Mapping
from dataclasses import dataclass
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any

from pydantic import BaseModel

from veilrec.errors import SettingsError
from veilrec.models.gradient.options import GradientOptions

if TYPE_CHECKING:
    from veilrec.models.base import Model
    from veilrec.models.options import ModelOptions
    from veilrec.models.trainer import Trainer


@dataclass(frozen=True)
class Entry:
    trainer: "str | Trainer"
    """The declaration, or where it is."""
    options: type[BaseModel] | None = None
    """The settings that only this trainer has."""
    plugin: str | None = None
    """The digest of the file that added it."""


MODELS = {"popularity": "veilrec.models.base:Popularity"}
TRAINERS: dict[str, dict[str, Entry]] = {}
"""By model and then by name. A model's first trainer is its default."""


def register(name: str, models: Mapping[str, str], entry: Entry) -> None:
    MODELS.update(models)
    TRAINERS.update({kind: TRAINERS.get(kind, {}) | {name: entry} for kind in models})


_MF, _VAE = {"mf": "veilrec.models.factors:FactorModel"}, {"mult-vae": "veilrec.models.mult_vae:MultVae"}
MODELS["blend"] = "veilrec.models.blend.model:Blend"
register("blend", _MF, Entry("veilrec.models.blend.trainer:TRAINER"))
register("blend-sgd", _MF | _VAE, Entry("veilrec.models.blend.trainer:STEPS_TRAINER", GradientOptions))
register("spectral", _MF, Entry("veilrec.models.spectral.trainer:TRAINER"))
register("dp-sgd", _MF | _VAE, Entry("veilrec.models.gradient.plan:TRAINER", GradientOptions))
MODELS["als"] = "veilrec.models.dpals.model:AlsModel"
register("dpals", _MF, Entry("veilrec.models.dpals.trainer:TRAINER"))


def added_options() -> list[type[BaseModel]]:
    """The trainers' own settings classes, but for the one that `ModelOptions` inherits."""
    classes = (entry.options for trainers in TRAINERS.values() for entry in trainers.values())
    return [own for own in dict.fromkeys(classes) if own and own is not GradientOptions]


def model_class(kind: str) -> type["Model"]:
    if kind not in MODELS:
        raise SettingsError(f"there is no model {kind!r}; if it is a plugin's, name that file with --plugin")
    return resolve_name(MODELS[kind])


def restore(state: Mapping[str, Any]) -> "Model":
    """The inverse of `Model.state`."""
    fields = dict(state)
    return model_class(fields.pop("kind"))(**fields)


def trainer_name(options: "ModelOptions") -> str:
    """The trainer that `options` ask for. Options that it would ignore are refused."""
    if options.model not in TRAINERS:
        raise SettingsError(f"there is no model {options.model!r}; choose {' or '.join(TRAINERS)}")
    trainers = TRAINERS[options.model]
    name = options.trainer or next(iter(trainers))
    if name not in trainers:
        raise SettingsError(f"the {name} trainer cannot train {options.model}; use {' or '.join(trainers)}")
    options.check_used(name, options.model, trainers[name].options)
    return name


def entry_for(options: "ModelOptions") -> Entry:
    name = trainer_name(options)
    return TRAINERS[options.model][name]


def trainer_for(options: "ModelOptions") -> "Trainer":
    declared = entry_for(options).trainer
    return resolve_name(declared) if isinstance(declared, str) else declared
