"""A user's update to a module, as terms of a private sum."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, cast

import numpy as np
import torch
from pydantic import Field
from scipy.sparse import csr_array

from veilrec.jit import kernel
from veilrec.models.module.batches import batches, likes_any
from veilrec.models.module.model import ModuleModel
from veilrec.models.registry import restore
from veilrec.privacy.contribution import BLOCKS, Contribution, Shape, Term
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
        model, count = self.model, len(users)
        sizes = dict(zip([*model.item_axes, ""], (rows for rows, _ in self.shape.terms), strict=False))
        dense = {
            name: np.zeros((count, size), np.float32)
            for name, size in sizes.items()
            if name not in model.tables
        }
        scales, used, pieces = np.zeros(count), np.zeros(count, np.int64), []
        is_real = likes_any(users, model.head)
        for group, batch in batches(
            users, model.head, model.settings["longest"], model.settings["train_negatives"]
        ):
            for places, found in model.isolated.updates(batch, self.seed):
                who, rows = group[places], found.pop("").numpy()
                norms = torch.stack([own.reshape(len(who), -1).norm(dim=1) for own in found.values()]).norm(
                    dim=0
                )
                scales[who] = is_real[who] / norms.numpy().clip(min=self.clip or _LEAST_NORM)
                used[who] = (rows < self._items).sum(1)
                pieces.append((who, rows, {name: found[name].contiguous().numpy() for name in model.tables}))
                for name, term in dense.items():
                    term[who] = self._flat(name, found, len(who)).numpy() * scales[who, None]
        terms = []
        for name, size in sizes.items():
            if name in dense:
                terms.append(Term(dense[name]))
                continue
            starts = np.append(0, np.cumsum(used)) * (size // len(self.head))
            values, columns = np.empty(starts[-1], np.float32), np.empty(starts[-1], np.int32)
            for who, rows, tables in pieces:
                _spread(
                    tables[name], rows, used[who], scales[who], starts[who], len(self.head), values, columns
                )
            terms.append(Term(csr_array((values, columns, starts.astype(np.int32)), (count, size))))
        return terms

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


@kernel
def _spread(
    tables: np.ndarray,
    rows: np.ndarray,
    used: np.ndarray,
    scales: np.ndarray,
    starts: np.ndarray,
    height: int,
    values: np.ndarray,
    columns: np.ndarray,
) -> None:
    """Write each user's first `used` rows of a table into their row of a CSR matrix."""
    for user in range(len(rows)):
        count, table, own, scale = used[user], tables[user], rows[user], scales[user]
        for column in range(table.shape[1]):
            first = starts[user] + column * count
            out, places = values[first : first + count], columns[first : first + count]
            for row in range(count):
                out[row], places[row] = table[row, column] * scale, column * height + own[row]
