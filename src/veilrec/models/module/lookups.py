"""A module's embedding lookups: their bounds, and gradients for only the rows that a user looks up."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from veilrec.jit import kernel, lanes


class Slopes(NamedTuple):
    """For each user and lookup, the place of its item among the user's rows, and the vector's gradient."""

    places: Tensor
    values: Tensor


class Table:
    """An embedding for several users, each of whom may look up only their own `rows`."""

    def __init__(self, weight: Tensor, rows: Tensor) -> None:
        self._weight, self._rows = weight, rows
        self._moved: Tensor | None = None
        self._firsts = torch.arange(0, rows.numel(), rows.shape[1])[:, None]
        self.is_watched = False
        self.looked_up: list[Slopes] = []
        """With the vectors themselves as values, while it is watched."""

    def __len__(self) -> int:
        return len(self._weight)

    def look_up(self, ids: Tensor) -> Tensor:
        """The first axis of `ids` is the user."""
        flat = ids.reshape(len(self._rows), -1).long().contiguous()
        places = torch.from_numpy(_places(self._rows.numpy(), flat.numpy(), len(self._weight)))
        table, at = (self._weight, flat) if self._moved is None else (self._moved, self._firsts + places)
        vectors = nn.functional.embedding(at, table)
        if self.is_watched and torch.is_grad_enabled():
            self.looked_up.append(Slopes(places, vectors.requires_grad_()))
        return vectors.view(*ids.shape, table.shape[1])

    def descend(self, slopes: Slopes, rate: float) -> None:
        """From here on, each user has their own copy of their rows."""
        if self._moved is None:
            self._moved = self._weight.index_select(0, self._rows.clamp(max=len(self._weight) - 1).flatten())
        places, values = (self._firsts + slopes.places).flatten(), slopes.values.flatten(0, 1)
        add_rows(self._moved.numpy(), places.numpy(), values.contiguous().numpy(), np.float32(-rate))

    def joined(self, parts: list[Slopes]) -> Slopes:
        none = Slopes(self._rows[:, :0], torch.empty(len(self._rows), 0, self._weight.shape[1]))
        return (
            parts[0]
            if len(parts) == 1
            else Slopes(*(torch.cat(own, 1) for own in zip(none, *parts, strict=True)))
        )


class _AllAtOnce(torch.autograd.Function):
    """Under vmap, hands the table every user's ids. `rows` makes sure that vmap sees a batch."""

    @staticmethod
    def setup_context(*_: Any) -> None: ...

    @staticmethod
    def vmap(
        info: Any, axes: tuple[int | None, ...], table: Table, ids: Tensor, rows: Tensor
    ) -> tuple[Tensor, int]:
        ids = ids.expand(info.batch_size, *ids.shape) if axes[1] is None else ids.movedim(axes[1], 0)
        return table.look_up(ids), 0


class Lookups(TorchFunctionMode):
    """Sends lookups to `tables`, which are known by the id of the empty weight that the module sees.

    vmap stacks the users' weights into one. An index past the end would then read the next user's, and
    `padding_idx` would hold for the first user alone, so both are dealt with here. Under vmap, `rows` is any
    tensor with a batch axis.
    """

    def __init__(self, tables: Mapping[int, Table], rows: Tensor | None) -> None:
        super().__init__()
        self._tables, self._rows = tables, rows
        self.has_failed = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is nn.functional.embedding:
            func = self._vectors
        elif getattr(func, "__name__", "").partition(".")[0] == "embedding":
            func = self._raw_vectors
        try:
            return func(*args, **kwargs or {})
        except Exception:
            self.has_failed = True
            raise

    def _raw_vectors(
        self,
        weight: Tensor,
        indices: Tensor,
        padding_idx: int = -1,
        scale_grad_by_freq: bool = False,
        *_: Any,
        **__: Any,
    ) -> Tensor:
        padding = None if padding_idx < 0 else padding_idx
        return self._vectors(indices, weight, padding, scale_grad_by_freq=scale_grad_by_freq)

    def _vectors(self, ids: Tensor, weight: Tensor, padding_idx: int | None, **options: Any) -> Tensor:
        table = self._tables.get(id(weight))
        if table is None or options.get("max_norm") or options["scale_grad_by_freq"]:
            vectors = nn.functional.embedding(
                torch.arange(len(weight))[ids], weight, **options | {"sparse": False}
            )
        elif self._rows is None:
            vectors = table.look_up(ids[None])[0]
        else:
            vectors = _AllAtOnce.apply(table, ids, self._rows)
        if padding_idx is None:
            return vectors
        padding_idx += len(table or weight) * (padding_idx < 0)
        return vectors.where(ids[..., None] != padding_idx, vectors.detach())


@kernel
def _places(rows: np.ndarray, ids: np.ndarray, items: int) -> np.ndarray:
    place_of, places = np.zeros(items + 1, np.int64), np.empty_like(ids)
    for user in range(len(rows)):
        own = rows[user]
        for place in range(len(own)):
            place_of[own[place]] = place
        for at, item in enumerate(ids[user]):
            if not 0 <= item < items or own[place_of[item]] != item:
                raise IndexError("an item is looked up that is not in the batch")
            places[user, at] = place_of[item]
    return places


@kernel
def add_rows(table: np.ndarray, places: np.ndarray, rows: np.ndarray, factor: float) -> None:
    """Torch takes several times as long for short rows."""
    for at in range(len(places)):
        target, row = table[places[at]], rows[at]
        for column in lanes(len(row)):
            target[column] += factor * row[column]
