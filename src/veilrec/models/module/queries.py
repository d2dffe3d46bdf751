"""A user's update to a module, as terms of a private sum."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, cast

import numpy as np
import torch
from pydantic import Field
from scipy.sparse import csr_array

from veilrec.jit import kernel, lanes, summed
from veilrec.models.module.batches import batches, likes_any, rows_used
from veilrec.models.module.lookups import add_rows
from veilrec.models.module.model import ModuleModel
from veilrec.models.registry import restore
from veilrec.privacy.contribution import BLOCKS, Contribution, Rows, Shape, Term
from veilrec.privacy.fields import Allowed, Cap, ModelState, Number, pinned, require
from veilrec.privacy.query import Query
from veilrec.privacy.users import Users

_LEAST_NORM = 1e-20


@dataclass(frozen=True, eq=False)
class ModuleUpdate(Query):
    """One term for each item parameter, and one for all the rest.

    An item parameter is laid out column after column, each as long as `head`, so that all of an item's
    entries are in one block and `cap` bounds them together.
    """

    name = "module update"
    wire_name = "module.update"

    state: ModelState
    clip: Annotated[Number | None, pinned("clip")]
    """With none, every update is scaled to the bound (Bu et al. 2023, "Automatic clipping")."""
    cap: Cap | None
    seed: Annotated[int, Field(ge=0, lt=1 << 32)]

    def check_fields(self, allowed: Allowed) -> None:
        require(self.state["kind"] == allowed.settings["model"])

    @cached_property
    def model(self) -> ModuleModel:
        return cast(ModuleModel, restore(self.state))

    @cached_property
    def head(self) -> np.ndarray:
        """The catalogue position of each row, with -1 for the padding and the rows that fill the blocks."""
        return np.pad(self.model.head, (1, -self._items % BLOCKS), constant_values=-1)

    @property
    def _items(self) -> int:
        return len(self.model.head) + 1

    @cached_property
    def _others(self) -> list[str]:
        return [name for name in self.model.isolated.shared if name not in self.model.item_axes]

    @cached_property
    def shape(self) -> Shape:
        weights = self.model.weights
        sizes = [weights[name].size // self._items * len(self.head) for name in self.model.item_axes]
        sizes.append(sum(weights[name].size for name in self._others))
        return Shape(terms=tuple((size, 1) for size in sizes if size), cap=self.cap)

    def expected(self, chances: np.ndarray, length: float) -> np.ndarray:
        return np.zeros(self.shape.size)

    def contribute(self, users: Users) -> Contribution:
        model, count, height, settings = self.model, len(users), len(self.head), self.model.settings
        groups = [
            (who, batch, rows_used(batch, self._items))
            for who, batch in batches(users, model.head, settings["longest"], settings["train_negatives"])
        ]
        # The energy of a user on whom the module fails stays NaN.
        used, energy = np.zeros(count, np.int32), np.full(count, np.nan)
        for who, _, rows in groups:
            used[who] = (rows.numpy() < self._items).sum(1)
        terms: dict[str, Rows] = {
            name: _room(used * (size // height), size)
            if name in model.tables
            else np.zeros((count, size), "f")
            for name, (size, _) in zip([*model.item_axes, ""], self.shape.terms, strict=False)
        }
        for group, batch, rows in groups:
            for places, found in model.isolated.updates(batch, rows, self.seed):
                who, own = group[places], rows.numpy()[places]
                energy[who] = 0
                for name, term in terms.items():
                    if isinstance(term, np.ndarray):
                        term[who] = flat = self._flat(name, found.dense, len(who)).numpy()
                        energy[who] += np.einsum("ij,ij->i", flat, flat, dtype=float)
                    else:
                        slopes = (part.contiguous().numpy() for part in found.tables[name])
                        room = term.indptr[who], term.data, term.indices
                        energy[who] += _spread(*slopes, own, used[who], height, *room)
        for user in np.flatnonzero(np.isnan(energy) & (used > 0)):
            for term in (cast(csr_array, terms[name]) for name in model.tables):
                unwritten = slice(*term.indptr[user : user + 2])
                term.data[unwritten] = term.indices[unwritten] = 0
        scales = likes_any(users, model.head) / np.sqrt(energy).clip(min=self.clip or _LEAST_NORM)
        return [Term(term, scales[:, None]) for term in terms.values()]

    def _flat(self, name: str, found: dict[str, torch.Tensor], users: int) -> torch.Tensor:
        if not name:
            return torch.cat([found[own].reshape(users, -1) for own in self._others], 1)
        by_column = found[name].movedim(1 + self.model.item_axes[name], -1)
        return torch.nn.functional.pad(by_column, (0, len(self.head) - self._items)).flatten(1)

    def by_parameter(self, parts: list[np.ndarray]) -> dict[str, np.ndarray]:
        """A sum of these reports, with an item parameter's items along its first axis."""
        weights, found = self.model.weights, {}
        for (name, axis), part in zip(self.model.item_axes.items(), parts, strict=False):
            by_item = part.reshape(-1, len(self.head)).T[: self._items]
            found[name] = by_item.reshape(np.moveaxis(weights[name], axis, 0).shape)
        ends = np.cumsum([math.prod(weights[name].shape) for name in self._others], dtype=int)
        others = zip(self._others, np.split(parts[-1], ends), strict=False)
        return found | {name: part.reshape(weights[name].shape) for name, part in others}


def _room(lengths: np.ndarray, size: int) -> csr_array:
    """Rows with room for so many entries each, which are still to be written."""
    starts = np.append(0, np.cumsum(lengths)).astype(np.int32)
    values, columns = np.empty(starts[-1], np.float32), np.empty(starts[-1], np.int32)
    return csr_array((values, columns, starts), (len(lengths), size))


@kernel(fastmath={"reassoc"})
def _spread(
    places: np.ndarray,
    slopes: np.ndarray,
    rows: np.ndarray,
    used: np.ndarray,
    height: int,
    starts: np.ndarray,
    values: np.ndarray,
    columns: np.ndarray,
) -> np.ndarray:
    """Add up each user's slopes by row, into their row of a CSR matrix. Gives their squared norms."""
    # With an odd width, a column's entries do not crowd each other out of the cache.
    table, energy = np.empty((rows.shape[1], slopes.shape[2] | 1), np.float32), np.zeros(len(rows))
    for user in range(len(rows)):
        count, own = used[user], rows[user].astype(np.int32)
        table[:count] = 0
        add_rows(table, places[user], slopes[user], np.float32(1))
        flat, total = table[:count].ravel(), 0.0
        for entry in lanes(len(flat)):
            total += summed(np.float64(flat[entry]) ** 2)
        energy[user] = total
        for column in range(slopes.shape[2]):
            first, offset = starts[user] + column * count, np.int32(column * height)
            out, at = values[first : first + count], columns[first : first + count]
            for row in lanes(count):
                out[row] = table[row, column]
            for row in lanes(count):
                at[row] = offset + own[row]
    return energy
