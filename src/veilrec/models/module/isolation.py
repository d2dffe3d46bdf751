"""Runs a user's module so that nothing of one user can reach another's result, whatever the module computes.

Each user is a batch of one, for a fresh copy of the module and of its weights. `torch.func.vmap` runs many
such batches in one pass. Opacus's hooks would instead show the module a whole batch, and trust it not to mix.
"""

import copy
import logging
import warnings
from collections import OrderedDict
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, reduce
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from veilrec.models.module.batches import Batch, rows_used
from veilrec.models.module.lookups import Lookups, Slopes, Table

Tensors = dict[str, Tensor]
Result = TypeVar("Result")

# The numbers that one pass works on. More would leave the cache.
_NUMBERS_AT_ONCE = 1 << 21
_TINY = 1e-30


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        yield


@cache
def _warn_once(cause: str) -> None:
    logging.getLogger(__name__).warning("Users on whom the module fails with a %s are left out", cause)


class Update(NamedTuple):
    """Each user's gradients, added up over their local steps."""

    dense: Tensors
    tables: dict[str, Slopes]


class _Methods(nn.Module):
    """`functional_call` calls only `forward`."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.own = module

    def forward(self, method: str, batch: Batch) -> Tensor:
        return getattr(self.own, method)(batch)


@dataclass(frozen=True)
class Isolated:
    template: nn.Module
    """It is copied, and never called."""
    weights: Tensors
    items: int
    local: Collection[str]
    shared: Collection[str]
    """The parameters that are trained and reported."""
    settings: Mapping[str, Any]
    tables: Collection[str] = ()
    """Embeddings of which a user needs only the rows of their own items and negatives."""
    vectorized: bool = False
    strict: bool = False
    """Whether a user's failure is raised. Only made-up users' may be."""

    def updates(self, batch: Batch, rows: Tensor, seed: int) -> Iterator[tuple[np.ndarray, Update]]:
        """Some users' places in `batch`, and their gradients. `rows` are those of `rows_used`."""
        dense = sum(self.weights[name].numel() for name in self.shared if name not in self.tables)
        return self._each(_Pass.update, batch, rows, seed, dense)

    def scores(self, batch: Batch) -> Iterator[tuple[np.ndarray, Tensor]]:
        rows = rows_used(batch, self.items)
        return self._each(_Pass.scores, batch, rows, 0, self.items * self.settings["rank"] // 4)

    def _each(
        self, work: Callable[["_Pass"], Result], batch: Batch, rows: Tensor, seed: int, numbers: int
    ) -> Iterator[tuple[np.ndarray, Result]]:
        """Users who fail together are tried alone, so one who fails is left out and changes nobody else."""
        numbers += (batch.items[0].numel() + batch.negatives[0].numel()) * self.settings["rank"]
        count, step = len(batch.items), max(1, _NUMBERS_AT_ONCE // numbers) if self.vectorized else 1
        waiting = [slice(first, first + step) for first in range(0, count, step)]
        while waiting:
            users = np.arange(count)[part := waiting.pop()]
            try:
                with seeded(seed), sdpa_kernel(SDPBackend.MATH), warnings.catch_warnings():
                    warnings.filterwarnings("ignore", "There is a performance drop")
                    found = work(_Pass(self, batch.take(part), rows[part]))
            except Exception as error:
                if self.strict:
                    raise
                if len(users) > 1:
                    waiting += [slice(user, user + 1) for user in users]
                else:
                    _warn_once(type(error).__name__)
            else:
                yield users, found


class _Pass:
    """Some users at work. Each has their own copy of the weights that move."""

    def __init__(self, isolated: Isolated, batch: Batch, rows: Tensor) -> None:
        self._isolated, self._rows, self._settings = isolated, rows, isolated.settings
        # The module may write to its batch, and another user's failure would have it run on that again.
        self._batch = Batch(*(field.clone() for field in batch))
        self._module = _Methods(_copied(isolated.template))
        self._tables = {name: Table(isolated.weights[name], rows) for name in isolated.tables}
        self._common = {
            name: (own[:0] if name in self._tables else own).clone() for name, own in isolated.weights.items()
        }
        self._own: Tensors = {}

    def update(self) -> Update:
        self._module.train()
        self._fit()
        self._hand_out(shared := [name for name in self._isolated.shared if name not in self._tables])
        steps, rate = [self._gradients(self._own, self._tables)], self._settings["local_rate"]
        for _ in range(1, self._settings["local_epochs"]):
            self._own = {name: own.sub(steps[-1].dense[name], alpha=rate) for name, own in self._own.items()}
            for name, table in self._tables.items():
                table.descend(steps[-1].tables[name], rate)
            steps.append(self._gradients(self._own, self._tables))
        return Update(
            {name: reduce(torch.add, (step.dense[name] for step in steps)) for name in shared},
            {name: own.joined([step.tables[name] for step in steps]) for name, own in self._tables.items()},
        )

    def scores(self) -> Tensor:
        self._module.eval()
        self._fit()
        self._common |= {name: self._isolated.weights[name].clone() for name in self._tables}
        self._tables = {}
        with torch.no_grad():
            return self._call("scores", self._own).reshape(len(self._rows), self._isolated.items)

    def _hand_out(self, names: Collection[str]) -> None:
        users = len(self._rows)
        self._own |= {name: self._common[name][None].repeat_interleave(users, 0) for name in names}

    def _fit(self) -> None:
        """Fit the local parameters to the history. Steps of a set length suit a loss of any scale."""
        self._hand_out(self._isolated.local)
        steps = self._settings["fit_steps"] if self._own else 0
        for left in range(steps, 0, -1):
            for name, slope in self._gradients(self._own, {}).dense.items():
                sizes = (slope.reshape(len(slope), -1).square().mean(1) + _TINY).sqrt()
                step = (slope.movedim(0, -1) / sizes).movedim(-1, 0)
                self._own[name] = self._own[name].sub(step, alpha=self._settings["fit_rate"] * left / steps)

    def _gradients(self, weights: Tensors, tables: Mapping[str, Table]) -> Update:
        """A user's loss depends on their own copies alone, so the gradient of the sum is every user's."""
        moving = {name: own.detach().requires_grad_() for name, own in weights.items()}
        for table in tables.values():
            table.is_watched, table.looked_up = True, []
        with torch.enable_grad():
            loss = self._call("loss", moving).sum()
        vectors = [own.values for table in tables.values() for own in table.looked_up]
        found = iter(torch.autograd.grad(loss, [*moving.values(), *vectors], materialize_grads=True))
        return Update(
            {name: next(found) for name in moving},
            {
                name: table.joined([own._replace(values=next(found)) for own in table.looked_up])
                for name, table in tables.items()
            },
        )

    def _call(self, method: str, weights: Tensors) -> Tensor:
        tables = {id(self._common[name]): table for name, table in self._tables.items()}

        def alone(own: Tensors, rows: Tensor | None, *fields: Tensor) -> Tensor:
            named = {f"own.{name}": value for name, value in (self._common | own).items()}
            with Lookups(tables, rows) as calls:
                found = torch.func.functional_call(self._module, named, (method, Batch(*fields)))
            if calls.has_failed and len(self._rows) > 1:
                raise RuntimeError(
                    "the module caught an error, so one user may have changed its course for all"
                )
            return found

        if not self._isolated.vectorized:
            return alone({name: own[0] for name, own in weights.items()}, None, *self._batch)
        # All draw the same random numbers, since separate draws would depend on a user's place in the batch.
        singles = (field[:, None] for field in self._batch)
        return torch.vmap(alone, randomness="same")(weights, self._rows, *singles)


def _copied(module: nn.Module) -> nn.Module:
    """Most of a plain deep copy's time goes to the layers' empty collections of hooks."""
    fields = (own for layer in module.modules() for own in vars(layer).values())
    return copy.deepcopy(
        module, {id(own): type(own)() for own in fields if type(own) in (OrderedDict, set) and not own}
    )
