"""Models and trainers by name. Each is imported when asked for, as some need torch."""

from collections.abc import Callable, Mapping
from pkgutil import resolve_name
from typing import Any

from veilrec.errors import SettingsError
from veilrec.models.base import Model, Task, Trained
from veilrec.models.options import ModelOptions

MODELS = {
    "mf": "veilrec.models.factors:FactorModel",
    "popularity": "veilrec.models.popularity:Popularity",
}

# A model's first trainer is its default.
TRAINERS = {
    "mf": {"spectral": "veilrec.models.spectral:train"},
}


def restore(state: Mapping[str, Any]) -> Model:
    """The inverse of `Model.state`."""
    fields = dict(state)
    if (kind := fields.pop("kind")) not in MODELS:
        raise SettingsError(f"there is no model {kind!r}")
    return resolve_name(MODELS[kind])(**fields)


def trainer_name(options: ModelOptions) -> str:
    if options.model not in TRAINERS:
        raise SettingsError(f"there is no model {options.model!r}; choose {' or '.join(TRAINERS)}")
    trainers = TRAINERS[options.model]
    name = options.trainer or next(iter(trainers))
    if name not in trainers:
        raise SettingsError(f"the {name} trainer cannot train {options.model}; use {' or '.join(trainers)}")
    return name


def trainer_for(options: ModelOptions) -> Callable[[Task], Trained]:
    name = trainer_name(options)
    return resolve_name(TRAINERS[options.model][name])
