"""Runs a user's module so that nothing of one user can reach another's result, whatever the module computes.

Each user is a batch of one, for a fresh copy of the module and of its weights. `torch.func.vmap` runs many
such batches in one pass. Opacus's hooks would instead show the module a whole batch, and trust it not to mix.
"""

import copy
import logging
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode

from veilrec.models.module.batches import Batch, rows_used

Tensors = dict[str, Tensor]

# The numbers that one pass works on. More would leave the cache.
_NUMBERS_AT_ONCE = 1 << 20
_TINY = 1e-30


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        yield


@cache
def _warn_once(cause: str) -> None:
    logging.getLogger(__name__).warning("Users on whom the module fails with a %s are left out", cause)


class _Lookups(TorchFunctionMode):
    """Finds an item in `tables`, which hold only a user's `rows`, and checks every other lookup's bounds.

    vmap stacks the users' tables with no such check, so an index past the end would read the next user's.
    """

    def __init__(self, tables: Collection[Tensor], rows: Tensor | None) -> None:
        super().__init__()
        self._tables, self._rows = tables, rows

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is nn.functional.embedding:
            return func(self._places(args[1], args[0]), *args[1:], **kwargs)
        if getattr(func, "__name__", "").partition(".")[0] == "embedding":
            return func(args[0], self._places(args[0], args[1]), *args[2:], **kwargs)
        return func(*args, **kwargs)

    def _places(self, table: Tensor, ids: Tensor) -> Tensor:
        if self._rows is not None and any(table is own for own in self._tables):
            places = torch.searchsorted(self._rows, ids.flatten().contiguous())
            ids = torch.where(self._rows.gather(0, places) == ids.flatten(), places, len(table)).view(
                ids.shape
            )
        return torch.arange(len(table))[ids]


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

    def updates(self, batch: Batch, seed: int) -> Iterator[tuple[np.ndarray, Tensors]]:
        """Some users' places in `batch`, and each one's gradients, added up over their local steps.

        A gradient of `tables` has the rows that `rows_used` names, and those come under the name "".
        """
        dense = sum(self.weights[name].numel() for name in self.shared if name not in self.tables)
        return self._each(self._update, batch, seed, dense)

    def scores(self, batch: Batch) -> Iterator[tuple[np.ndarray, Tensors]]:
        return self._each(self._scores, batch, 0, self.items * self.settings["rank"] // 4)

    def _each(
        self, work: Callable[..., Tensors], batch: Batch, seed: int, numbers: int
    ) -> Iterator[tuple[np.ndarray, Tensors]]:
        """Users who fail together are tried alone, so one who fails is left out and changes nobody else."""
        numbers += (batch.items[0].numel() + batch.negatives[0].numel()) * self.settings["rank"]
        count, step = len(batch.items), max(1, _NUMBERS_AT_ONCE // numbers) if self.vectorized else 1
        waiting = [slice(first, first + step) for first in range(0, count, step)]
        while waiting:
            users = np.arange(count)[part := waiting.pop()]
            try:
                found = self._run(work, batch.take(part), seed)
            except Exception as error:
                if self.strict:
                    raise
                if len(users) > 1:
                    waiting += [slice(user, user + 1) for user in users]
                else:
                    _warn_once(type(error).__name__)
            else:
                yield users, found

    def _run(self, work: Callable[..., Tensors], batch: Batch, seed: int) -> Tensors:
        rows = rows_used(batch, self.items)
        places = rows.clamp(max=self.items - 1)
        tables = {name: nn.functional.embedding(places, self.weights[name]) for name in self.tables}
        others = {name: own.clone() for name, own in self.weights.items() if name not in tables}
        alone = partial(work, _Methods(copy.deepcopy(self.template)), others)
        # All draw the same random numbers, since separate draws would depend on a user's place in the batch.
        with seeded(seed), sdpa_kernel(SDPBackend.MATH), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "There is a performance drop")
            if self.vectorized:
                singles = Batch(*(field[:, None] for field in batch))
                return torch.vmap(alone, randomness="same")(tables, rows, singles) | {"": rows}
            found = alone({name: own[0] for name, own in tables.items()}, rows[0], batch)
            return {name: own.detach()[None] for name, own in found.items()} | {"": rows}

    def _update(
        self, module: nn.Module, others: Tensors, tables: Tensors, rows: Tensor, user: Batch
    ) -> Tensors:
        weights = self._fitted(module.train(), others | tables, rows, user)
        step = total = self._gradients(module, weights, [*self.shared, *self.local], rows, user)
        for _ in range(1, self.settings["local_epochs"]):
            weights |= {
                name: weights[name].sub(step[name], alpha=self.settings["local_rate"]) for name in step
            }
            step = self._gradients(module, weights, step, rows, user)
            total = {name: total[name] + step[name] for name in self.shared}
        return {name: total[name] for name in self.shared}

    def _scores(
        self, module: nn.Module, others: Tensors, tables: Tensors, rows: Tensor, user: Batch
    ) -> Tensors:
        weights = self._fitted(module.eval(), others | tables, rows, user)
        weights |= {name: self.weights[name].clone() for name in tables}
        with torch.no_grad():
            return {"scores": self._call(module, "scores", weights, None, user).reshape(self.items)}

    def _fitted(self, module: nn.Module, weights: Tensors, rows: Tensor, user: Batch) -> Tensors:
        """With the local parameters fitted to the history. Steps of a set length suit a loss of any scale."""
        steps = self.settings["fit_steps"] if self.local else 0
        for left in range(steps, 0, -1):
            length = self.settings["fit_rate"] * left / steps
            for name, slope in self._gradients(module, weights, self.local, rows, user).items():
                weights[name] = weights[name] - length * slope / (slope.square().mean() + _TINY).sqrt()
        return weights

    def _gradients(
        self, module: nn.Module, weights: Tensors, names: Collection[str], rows: Tensor, user: Batch
    ) -> Tensors:
        def loss(moving: Tensors) -> Tensor:
            return self._call(module, "loss", weights | moving, rows, user).sum()

        if self.vectorized:
            return torch.func.grad(loss)({name: weights[name] for name in names})
        moving = {name: weights[name].detach().requires_grad_() for name in names}
        with torch.enable_grad():
            found = torch.autograd.grad(loss(moving), list(moving.values()), materialize_grads=True)
        return {name: slope.to_dense() for name, slope in zip(moving, found, strict=True)}

    def _call(
        self, module: nn.Module, method: str, weights: Tensors, rows: Tensor | None, user: Batch
    ) -> Tensor:
        named = {f"own.{name}": own for name, own in weights.items()}
        with _Lookups([weights[name] for name in self.tables], rows):
            return torch.func.functional_call(module, named, (method, user))
