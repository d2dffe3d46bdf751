"""Models and trainers by name. Each is imported when asked for, as some need torch."""

from collections.abc import Callable, Mapping
from pkgutil import resolve_name
from typing import Any

from veilrec.errors import SettingsError
from veilrec.models.base import Model, Task, Trained
from veilrec.models.options import GradientOptions, ModelOptions

MODELS = {
    "mf": "veilrec.models.factors:FactorModel",
    "mult-vae": "veilrec.models.mult_vae:MultVae",
    "popularity": "veilrec.models.base:Popularity",
}

# A model's first trainer is its default.
TRAINERS = {
    "mf": {
        "spectral": "veilrec.models.spectral.trainer:train",
        "dp-sgd": "veilrec.models.gradient.trainer:train",
    },
    "mult-vae": {"dp-sgd": "veilrec.models.gradient.trainer:train"},
}

_OPTIONS_OF_ONE_MODEL = {"mf": ("loss", "apr"), "mult-vae": ("hidden", "beta", "adversary_column")}


def restore(state: Mapping[str, Any]) -> Model:
    """The inverse of `Model.state`."""
    fields = dict(state)
    if (kind := fields.pop("kind")) not in MODELS:
        raise SettingsError(f"there is no model {kind!r}; if it is a plugin's, name that file with --plugin")
    return resolve_name(MODELS[kind])(**fields)


def trainer_name(options: ModelOptions) -> str:
    """The trainer that `options` ask for. Options that it would ignore are refused."""
    if options.model not in TRAINERS:
        raise SettingsError(f"there is no model {options.model!r}; choose {' or '.join(TRAINERS)}")
    trainers = TRAINERS[options.model]
    default = next(iter(trainers))
    name = options.trainer or default
    if name not in trainers:
        raise SettingsError(f"the {name} trainer cannot train {options.model}; use {' or '.join(trainers)}")
    if name != "dp-sgd" and (unused := options.changed(GradientOptions.model_fields)):
        raise SettingsError(f"{unused[0]} needs --trainer dp-sgd: the {name} trainer takes no gradient steps")
    for model, own in _OPTIONS_OF_ONE_MODEL.items():
        if model != options.model and (unused := options.changed(own)):
            raise SettingsError(f"{unused[0]} needs --model {model}: it has no meaning for {options.model}")
    return name


def trainer_for(options: ModelOptions) -> Callable[[Task], Trained]:
    name = trainer_name(options)
    return resolve_name(TRAINERS[options.model][name])
