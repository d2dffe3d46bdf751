"""The server's side of training a module: DP-SGD, or with local epochs DP-FedAvg, under Adam."""

import math
from dataclasses import replace
from functools import partial

import numpy as np
import torch

from veilrec.errors import SettingsError
from veilrec.models.base import Task, Trained
from veilrec.models.gradient.plan import CHECK_SHARE, random_sizes
from veilrec.models.gradient.steps import ITEM_CAP, ItemGuard
from veilrec.models.module.checks import tried
from veilrec.models.module.model import ModuleModel
from veilrec.models.module.queries import ModuleUpdate
from veilrec.models.options import ModelOptions
from veilrec.models.spectral import trainer as spectral
from veilrec.models.spectral.counts import ItemCounts
from veilrec.models.trainer import Limits, Trainer
from veilrec.models.validation import Vote, better_earlier
from veilrec.plugins import failure
from veilrec.privacy.contribution import BLOCKS, MAX_ENTRIES

_PRIVATE_ROUNDS, _OPEN_ROUNDS = 30, 150
# Without noise, small rounds learn more for their cost than full ones.
_OPEN_BATCH = 128
_MOST_HEAD = 5000
_COUNT_SHARE = 0.1
_BETAS = 0.8, 0.99


def declared(kind: type[ModuleModel]) -> Trainer:
    queries = [query.wire_name for query in (ItemCounts, ModuleUpdate, Vote)]
    return Trainer(partial(train, kind), lambda *_: queries, partial(_limits, kind), _rounds, extra="torch")


def _rounds(options: ModelOptions, is_private: bool) -> int:
    usual = _PRIVATE_ROUNDS if is_private else _OPEN_ROUNDS
    return usual if options.rounds is None else options.rounds


def _limits(kind: type[ModuleModel], options: ModelOptions, items: int) -> Limits:
    model, _ = first_model(kind, options, min(options.head or _MOST_HEAD, items), 0)
    # Rows are filled up to whole blocks, and so is each term.
    filling = sum(BLOCKS * model.weights[name].size // len(model.head) for name in model.item_axes)
    weights = sum(own.size + BLOCKS for own in model.weights.values())
    return Limits(len(model.head), model.settings["rank"], weights + filling + BLOCKS, weights)


def first_model(
    kind: type[ModuleModel], options: ModelOptions, head: int, seed: int
) -> tuple[ModuleModel, torch.nn.Module]:
    settings = kind.settings_of(options.model_dump(mode="json"))
    try:
        module = kind.build(head, settings, seed)
        weights = {name: own.detach().numpy().astype(np.float32) for name, own in module.named_parameters()}
    except Exception as error:
        raise SettingsError(f"cannot make {kind.kind}{failure(error, kind.module.__module__)}") from error
    return kind(np.zeros(head, np.float32), np.arange(head), settings, weights, [], False), module


def train(kind: type[ModuleModel], task: Task) -> Trained:
    options, sums = task.options, task.sums
    size = random_sizes(task)[0] if sums.is_private else min(options.head or _MOST_HEAD, len(task.catalogue))
    if (entries := _limits(kind, options, size).entries) > MAX_ENTRIES:
        raise SettingsError(
            f"{kind.kind} would report {entries:,} numbers, and a report holds {MAX_ENTRIES:,}; "
            "lower --head or --rank"
        )
    model = tried(*first_model(kind, options, size, int(task.rng.integers(1 << 32))))
    rounds = _rounds(options, sums.is_private)
    counting = replace(task, sums=sums.portion(_COUNT_SHARE if rounds else 1), options=ModelOptions(rounds=0))
    popularity = spectral.train(counting).model.popularity
    model = replace(model, popularity=popularity, head=np.argsort(-popularity, kind="stable")[:size])
    trained = _descend(task, model, rounds) if rounds else Trained(model)
    notes = (
        ()
        if model.vectorized
        else (f"torch.func.vmap cannot run {kind.kind}, so users took turns, which is slower.",)
    )
    choices = {"head": size, "rank": model.settings["rank"], "rounds": rounds, "sparse_tables": model.tables}
    return replace(trained, choices=choices, notes=(*notes, *trained.notes))


def _descend(task: Task, model: ModuleModel, rounds: int) -> Trained:
    """With the defence, users vote at the middle and at the end on whether the rounds since did harm."""
    sums, rate, axes = task.sums, model.settings["learning_rate"], model.item_axes
    checks = {math.ceil(rounds / 2), rounds} if task.defend else set()
    share = (1 - _COUNT_SHARE - CHECK_SHARE * len(checks)) / rounds
    fraction = 1.0 if sums.is_private or sums.protocol.silos else min(1.0, _OPEN_BATCH / sums.users)
    # Every short history has the padding, so it is held to what the most popular items get.
    guard = ItemGuard(list(axes), np.append(np.inf, model.popularity[model.head]))
    approved, adam = model, _Adam(model)
    unchecked: list[int] = []
    discarded: list[int] = []
    for done in range(1, rounds + 1):
        unchecked.append(len(sums.rounds))
        cap, seed = ITEM_CAP if task.defend else None, int(task.rng.integers(1 << 32))
        query = ModuleUpdate(model.state(), task.options.clip, cap, seed)
        released = sums(query, share, fraction=fraction)
        users = max(1, released.users)
        gradients = query.by_parameter([part / users for part in released.parts])
        if task.defend and axes:
            gradients = guard.checked(gradients, released.noise_std / users)
        gradients |= {name: np.moveaxis(gradients[name], 0, axis) for name, axis in axes.items()}
        # Steps shrink over the last half, so that the last rounds' noise does not set the model.
        model = adam.step(gradients, rate * min(1.0, 2 * (rounds - done + 1) / rounds))
        if done in checks:
            if better_earlier(sums, [approved], model, CHECK_SHARE, fraction) is not None:
                discarded += unchecked
                model, adam, rate = approved, _Adam(approved), rate / 2
                guard.restart()
            approved, unchecked = model, []
    undone = f"Users' votes undid {len(discarded)} of {rounds} rounds, whose budget stays spent."
    suspects = tuple(sorted(model.head[guard.suspects[1:]].tolist()))
    return Trained(model, notes=(undone,) if discarded else (), suspects=suspects, rollbacks=tuple(discarded))


class _Adam:
    def __init__(self, model: ModuleModel) -> None:
        self._model = model
        self._tensors = {name: torch.tensor(model.weights[name]) for name in model.isolated.shared}
        self._optimizer = torch.optim.Adam(self._tensors.values(), betas=_BETAS)

    def step(self, gradients: dict[str, np.ndarray], size: float) -> ModuleModel:
        self._optimizer.param_groups[0]["lr"] = size
        for name, tensor in self._tensors.items():
            tensor.grad = torch.tensor(gradients[name], dtype=torch.float32)
        self._optimizer.step()
        moved = {name: tensor.numpy().copy() for name, tensor in self._tensors.items()}
        return replace(self._model, weights=self._model.weights | moved)
