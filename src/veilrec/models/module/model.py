"""A module's settings, and the published model that holds its weights."""

import copy
import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from types import SimpleNamespace
from typing import Any, ClassVar

import numpy as np
import torch
from pydantic import BaseModel, Field, create_model
from scipy.sparse import csr_array
from torch import nn

from veilrec.errors import SettingsError
from veilrec.models.base import HeadModel
from veilrec.models.module.batches import batches, likes_any
from veilrec.models.module.isolation import Isolated, seeded
from veilrec.privacy.fields import Allowed, Reals, Text, require
from veilrec.privacy.users import Users


class ModuleOptions(BaseModel):
    """A torch module"""

    learning_rate: float = Field(default=0.03, gt=0, le=10, description="Step size of the server's Adam.")
    longest: int = Field(default=200, ge=1, le=10_000, description="Latest likes that the module is given.")
    train_negatives: int = Field(default=4, ge=0, le=1000, description="Random other items for each like.")
    local_epochs: int = Field(
        default=1, ge=1, le=1000, description="Steps of SGD over its history that a device takes in a round."
    )
    local_rate: float = Field(default=1.0, gt=0, le=1e6, description="The size of those steps.")
    fit_steps: int = Field(default=2, ge=0, le=1000, description="Steps that fit the local parameters.")
    fit_rate: float = Field(
        default=0.6, gt=0, le=1000, description="How far the first of those moves a typical entry."
    )


def settings_class(own: type[BaseModel] | None, defaults: Mapping[str, Any]) -> type[BaseModel]:
    """A module's `own` settings, and those of every module with these `defaults`."""
    fields = {name: copy.copy(field) for name, field in ModuleOptions.model_fields.items()}
    for name, default in defaults.items():
        if name not in fields:
            raise SettingsError(f"torch_model takes no {name}; it takes {', '.join(fields)}")
        fields[name].default, fields[name].validate_default = default, True
    if own and (clash := fields.keys() & own.model_fields.keys()):
        raise SettingsError(f"every module has the option {min(clash)}; give torch_model its default instead")
    typed: dict[str, Any] = {name: (field.annotation, field) for name, field in fields.items()}
    settings = create_model("Settings", __base__=own, __doc__=ModuleOptions.__doc__, **typed)
    settings.also_takes = ("clip",)  # type: ignore[attr-defined]
    return settings


@dataclass(frozen=True, eq=False)
class ModuleModel(HeadModel):
    """`plugins.torch_model` makes a subclass for each module. Row `k` of an item table is `head[k - 1]`."""

    module: ClassVar[type[nn.Module]]
    options: ClassVar[type[BaseModel]]
    local: ClassVar[tuple[str, ...]]
    """Names of parameters or layers."""
    usual_rank: ClassVar[int]

    settings: dict[str, Any]
    weights: dict[str, Reals]
    """For a local parameter, the public value from which each device starts."""
    tables: list[Text]
    vectorized: bool

    @classmethod
    def settings_of(cls, run: Mapping[str, Any]) -> dict[str, Any]:
        return {name: run[name] for name in cls.options.model_fields} | {
            "rank": run["rank"] or cls.usual_rank
        }

    @classmethod
    def build(cls, head: int, settings: Mapping[str, Any], seed: int) -> nn.Module:
        with seeded(seed):
            return cls.module(head + 1, SimpleNamespace(**settings))

    def check_fields(self, allowed: Allowed) -> None:
        require(self.settings == self.settings_of(allowed.settings))
        shapes = _template(type(self), len(self.head), json.dumps(self.settings))[1]
        require({name: own.shape for name, own in self.weights.items()} == shapes)
        require(set(self.tables) <= set(self.embeddings))

    @cached_property
    def isolated(self) -> Isolated:
        template, _ = _template(type(self), len(self.head), json.dumps(self.settings))
        trained = [name for name, own in template.named_parameters() if own.requires_grad]
        local = [name for name in trained if any(f"{name}.".startswith(f"{own}.") for own in self.local)]
        return Isolated(
            template,
            {name: torch.tensor(own, dtype=torch.float32) for name, own in self.weights.items()},
            len(self.head) + 1,
            local,
            [name for name in trained if name not in local],
            self.settings,
            self.tables,
            self.vectorized,
        )

    @cached_property
    def item_axes(self) -> dict[str, int]:
        """The shared parameters that have a part for each item, and along which axis."""
        shapes, items = {name: self.weights[name].shape for name in self.isolated.shared}, len(self.head) + 1
        return {name: shape.index(items) for name, shape in shapes.items() if items in shape}

    @property
    def embeddings(self) -> list[str]:
        layers = self.isolated.template.named_modules()
        names = (f"{name}.weight" for name, layer in layers if isinstance(layer, nn.Embedding))
        return [name for name in names if self.item_axes.get(name) == 0]

    def head_scores(self, histories: csr_array) -> np.ndarray:
        return self.personal_scores(Users.of(histories))

    def personal_scores(self, users: Users) -> np.ndarray:
        """A user with no item of the head, or with a score that is not finite, gets the popular items."""
        scores = np.tile(-np.arange(len(self.head), dtype=np.float32), (len(users), 1))
        # With one seed for all, a history has one list.
        users = replace(users, seeds=np.zeros_like(users.seeds))
        is_real = likes_any(users, self.head)
        for who, batch in batches(
            users, self.head, self.settings["longest"], self.settings["train_negatives"]
        ):
            for places, found in self.isolated.scores(batch):
                own = found[:, 1:].float().numpy()
                sound = np.isfinite(own).all(1) & is_real[who[places]]
                scores[who[places[sound]]] = own[sound]
        return scores


@lru_cache(maxsize=4)
def _template(
    kind: type[ModuleModel], head: int, settings: str
) -> tuple[nn.Module, dict[str, tuple[int, ...]]]:
    """A module and its parameters' shapes. Its embeddings are emptied, since it is copied for every pass."""
    module = kind.build(head, json.loads(settings), 0)
    shapes = {name: tuple(own.shape) for name, own in module.named_parameters()}
    for layer in module.modules():
        if isinstance(layer, nn.Embedding):
            layer.weight.data = layer.weight.data[:0].clone()
    return module, shapes
