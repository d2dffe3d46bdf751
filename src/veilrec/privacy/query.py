"""A question put to every user. Clipping, noise and transport are not the query's business."""

import contextlib
import dataclasses
import functools
import importlib
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Annotated, Any, ClassVar, final

import numpy as np
from pydantic import Field

from veilrec.crypto.randomness import Randomness
from veilrec.errors import RefusedError
from veilrec.privacy.accounting import Release
from veilrec.privacy.clipping import Bounds, Clipped, clip
from veilrec.privacy.contribution import Contribution, Shape, Term
from veilrec.privacy.fields import (
    Allowed,
    Number,
    Text,
    pinned,
    reals,
    record,
    require,
    size,
)
from veilrec.privacy.groups import MAX_GROUPS, group_of, memberships
from veilrec.privacy.users import Users
from veilrec.storage import pack_arrays, unpack_arrays

_CLASSES: dict[str, type["Query"]] = {}
# Where the queries are whose wire names start with each word. Any other word is a folder under models/.
_MODULES = {
    "audit": "evaluation.query",
    "erasure": "models.gradient.erasure",
    "ranking": "client.ranking",
    "selection": "training.selection",
    "spectral": "models.spectral.counts",
    "validation": "models.validation",
}
# Format 1 named a query by its module and class.
_FORMAT_1 = {
    "AuditQuery": "audit.measures",
    "GradientStep": "gradient.step",
    "GroupCovariances": "erasure.covariances",
    "GroupMoments": "erasure.moments",
    "GroupSizes": "groups.sizes",
    "ItemCounts": "spectral.counts",
    "ItemPairs": "spectral.pairs",
    "SiloSteps": "gradient.silo_steps",
    "Vote": "validation.vote",
}

GroupNames = Annotated[list[Text], Field(max_length=MAX_GROUPS), size("groups")]


@dataclasses.dataclass(frozen=True, eq=False)
class GroupWeights:
    """A weight for each of `names` in the attribute `group`, and last one for everyone else."""

    group: Text
    names: Annotated[list[Text], Field(max_length=MAX_GROUPS)]
    by_group: Annotated[np.ndarray, reals("weights")]

    def check_fields(self, allowed: Allowed) -> None:
        require(len(self.by_group) == len(self.names) + 1)


@dataclasses.dataclass(frozen=True, eq=False)
class Query(ABC):
    """Subclass as a frozen dataclass. Its fields are the broadcast, so they are public.

    A field is an array, a JSON value, or a dict of those. A client decodes a query once a round, so
    `functools.cached_property` is the place for work that every batch shares. A deployed device checks each
    field against its annotation, for which `privacy.fields` has types.
    """

    name: ClassVar[str]
    """What the ledger calls this release."""
    wire_name: ClassVar[str]
    """What a broadcast calls it, wherever its code lies. A plugin's query needs none."""
    coarse: ClassVar[bool] = False
    """Whether to use the coarsest integers, so that rounding does not depend on the shape."""

    scope: np.ndarray | None = dataclasses.field(default=None, kw_only=True)
    """In a simulation whose catalogue is a part of the data's items, the places of those items."""
    group_weights: Annotated[dict[str, Any] | None, record(GroupWeights, optional=True)] = dataclasses.field(
        default=None, kw_only=True
    )
    """The fields of `GroupWeights`, if groups are rebalanced."""

    def __init_subclass__(cls) -> None:
        cls.wire_name = vars(cls).get("wire_name", f"{cls.__module__}:{cls.__qualname__}")
        _CLASSES[cls.wire_name] = cls

    @property
    @abstractmethod
    def shape(self) -> Shape: ...

    @abstractmethod
    def contribute(self, users: Users) -> Contribution:
        """Each user's terms. Whatever exceeds the shape's bounds is clipped afterwards."""

    def weights(self, users: Users) -> np.ndarray:
        """How much of each user's clipped contribution counts, in 0..1. By default, all of it."""
        return np.ones(len(users))

    def expected(self, chances: np.ndarray, length: float) -> np.ndarray | None:
        """For a plan, the mean flat report of users with `length` items, who have each with these chances.

        By default the plan finds it by asking made-up users.
        """
        return None

    @final
    def all_weights(self, users: Users) -> np.ndarray:
        if (own := self.group_weights) is None:
            return self.weights(users)
        return own["by_group"][group_of(users, own["group"], own["names"])] * self.weights(users)

    @final
    def visible(self, users: Users) -> Users:
        return users if self.scope is None else users.on_items(self.scope)

    @final
    def clipped(self, users: Users, bounds: Bounds) -> Clipped:
        """What each user adds. It is exactly zero for one with no data, whatever `contribute` returns."""
        users = self.visible(users)
        return clip(self.contribute(users), bounds, self.all_weights(users) * users.has_data)

    def encode(self) -> bytes:
        fields = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        unset = [name for name in ("scope", "group_weights") if fields[name] is None]
        fields = {name: value for name, value in fields.items() if name not in unset}
        return pack_arrays({"kind": self.wire_name, "fields": fields})


@dataclasses.dataclass(frozen=True, eq=False)
class SiloTraining(Query):
    """DP-SGD inside a silo: `steps` Poisson batches, noised by the silo, summed up as one update."""

    sampling_rate: Annotated[Number, pinned("sampling_rate")]
    steps: Annotated[int, pinned("local_steps")]

    def contribute(self, users: Users) -> Contribution:
        raise RefusedError("training inside a silo needs the noise to be added there")

    @abstractmethod
    def train(self, users: Users, release: Release, randomness: Randomness) -> Contribution:
        """The silo's update, as one row. It must obey `release`, and draw from `randomness` alone."""

    @final
    def update(self, users: Users, release: Release, randomness: Randomness) -> Contribution:
        """A silo clips inside its own training, so a weight is the chance that a user's history is used."""
        if self.group_weights:
            used = randomness.child("rebalance").uniform(len(users)) < self.all_weights(users)
            users = users.keeping(np.repeat(used, np.diff(users.histories.indptr)))
        return self.train(users, release, randomness)


@dataclasses.dataclass(frozen=True, eq=False)
class GroupSizes(Query):
    name = "group sizes"
    wire_name = "groups.sizes"

    column: Text
    names: GroupNames

    @property
    def shape(self) -> Shape:
        return Shape.vector(len(self.names))

    def contribute(self, users: Users) -> Contribution:
        return [Term(memberships(users, self.column, self.names))]


def read_query(
    blob: bytes, unpack: Callable[[bytes], dict[str, Any]] = unpack_arrays
) -> tuple[str, dict[str, Any]]:
    """A broadcast's wire name and fields, also from an open round that format 1 stored."""
    try:
        values, weights = unpack(blob), {}
        if _class_name(values["kind"]) in ("Weighted", "WeightedInSilo"):
            outer = values["fields"]
            weights["group_weights"] = {name: outer[name] for name in ("group", "names", "by_group")}
            values = unpack(outer["inner"].tobytes())
        return _FORMAT_1.get(_class_name(values["kind"]), values["kind"]), {**values["fields"], **weights}
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise RefusedError("the query is malformed") from error


def _class_name(name: str) -> str:
    return name.partition(":")[2] if name.startswith("veilrec.") else ""


def query_class(name: str) -> type[Query]:
    """Only a class that is installed here can be named: a broadcast carries no code."""
    if name not in _CLASSES:
        word = name.partition(".")[0]
        # A query that only simulations send may still go by its path.
        built_in = f"veilrec.{_MODULES.get(word, f'models.{word}.queries')}"
        with contextlib.suppress(ModuleNotFoundError):
            importlib.import_module(name.partition(":")[0] if word == "veilrec" else built_in)
    if name not in _CLASSES:
        raise RefusedError(f"unknown query {name!r}")
    return _CLASSES[name]


@functools.lru_cache(maxsize=1)
def decode_query(blob: bytes) -> Query:
    """With no check of the fields, for a simulation. A deployed device has `client.screening`."""
    name, fields = read_query(blob)
    try:
        return query_class(name)(**fields)
    except TypeError as error:
        raise RefusedError("the query is malformed") from error
