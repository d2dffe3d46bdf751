"""A question put to every user. Clipping, noise and transport are not the query's business."""

import dataclasses
import functools
import importlib
from abc import ABC, abstractmethod
from typing import ClassVar, final

import numpy as np

from veilrec.crypto.randomness import Randomness
from veilrec.errors import RefusedError
from veilrec.privacy.accounting import Release
from veilrec.privacy.clipping import Bounds, Clipped, clip
from veilrec.privacy.contribution import Contribution, Shape
from veilrec.privacy.users import Users
from veilrec.storage import pack_arrays, unpack_arrays

_KINDS: dict[str, type["Query"]] = {}


@dataclasses.dataclass(frozen=True, eq=False)
class Query(ABC):
    """Subclass as a frozen dataclass. Its fields are the broadcast, so they are public.

    A field is an array, a JSON value, or a dict of those. A client decodes a query once a round, so
    `functools.cached_property` is the place for work that every batch shares.
    """

    name: ClassVar[str]
    """What the ledger calls this release."""
    coarse: ClassVar[bool] = False
    """Whether to use the coarsest integers, so that rounding does not depend on the shape."""

    scope: np.ndarray | None = dataclasses.field(default=None, kw_only=True)
    """In a simulation whose catalogue is a part of the data's items, the places of those items."""

    def __init_subclass__(cls) -> None:
        _KINDS[cls._kind()] = cls

    @property
    @abstractmethod
    def shape(self) -> Shape: ...

    @abstractmethod
    def contribute(self, users: Users) -> Contribution:
        """Each user's terms. Whatever exceeds the shape's bounds is clipped afterwards."""

    def weights(self, users: Users) -> np.ndarray:
        """How much of each user's clipped contribution counts, in 0..1. By default, all of it."""
        return np.ones(len(users))

    @final
    def visible(self, users: Users) -> Users:
        return users if self.scope is None else users.on_items(self.scope)

    @final
    def clipped(self, users: Users, bounds: Bounds) -> Clipped:
        """What each user adds. It is exactly zero for one with no data, whatever `contribute` returns."""
        users = self.visible(users)
        return clip(self.contribute(users), bounds, self.weights(users) * users.has_data)

    def encode(self) -> bytes:
        fields = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        if self.scope is None:
            del fields["scope"]
        return pack_arrays({"kind": self._kind(), "fields": fields})

    @classmethod
    def _kind(cls) -> str:
        return f"{cls.__module__}:{cls.__qualname__}"


@dataclasses.dataclass(frozen=True, eq=False)
class SiloTraining(Query):
    """DP-SGD inside a silo: `steps` Poisson batches, noised by the silo, summed up as one update."""

    sampling_rate: float
    steps: int

    def contribute(self, users: Users) -> Contribution:
        raise RefusedError("training inside a silo needs the noise to be added there")

    @abstractmethod
    def train(self, users: Users, release: Release, randomness: Randomness) -> Contribution:
        """The silo's update, as one row. It must obey `release`, and draw from `randomness` alone."""


@functools.lru_cache(maxsize=1)
def decode_query(blob: bytes) -> Query:
    """Only a query class that is installed here can be named: a broadcast carries no code."""
    try:
        values = unpack_arrays(blob)
        kind = str(values["kind"])
        if kind not in _KINDS and kind.startswith("veilrec."):
            importlib.import_module(kind.partition(":")[0])
        if kind not in _KINDS:
            raise RefusedError(f"unknown query {kind!r}")
        return _KINDS[kind](**values["fields"])
    except (ValueError, KeyError, TypeError, ImportError) as error:
        raise RefusedError("the query is malformed") from error
