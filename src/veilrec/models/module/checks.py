"""Tries a module on made-up users, before any budget is spent.

No guarantee rests on this. A module that mixes users would get one user at a time all the same, and so would
not be the model that its author meant.
"""

import copy
from dataclasses import replace
from typing import NoReturn

import numpy as np
import torch
from torch import Tensor, nn

from veilrec.errors import SettingsError, VeilrecError
from veilrec.models.module.batches import LENGTHS, Batch, rows_used
from veilrec.models.module.isolation import Isolated, Tensors, seeded
from veilrec.models.module.model import ModuleModel
from veilrec.plugins import failure

_LENGTH = 16
_USUAL, _OTHER = (3, 5, 2), (9, 5, 16)
"""Three users' numbers of likes. The second user is the one who is watched."""


def tried(model: ModuleModel, module: nn.Module) -> ModuleModel:
    """`model` with the fastest way to run it. `module` has its weights, and is used up."""
    isolated = replace(model.isolated, strict=True)
    batch, longest = _made_up(model, _USUAL, 0), model.settings["longest"]
    try:
        _check_parameters(model, module)
        _check_users_apart(model, module, batch)
        plain = _results(isolated, batch)
        _results(isolated, _made_up(model, (longest,), 0, longest))
        _results(isolated, _made_up(model, (1,), 0, LENGTHS[0]))
    except VeilrecError:
        raise
    except Exception as error:
        _refuse(model, f"it fails on made-up users{failure(error, model.module.__module__)}")
    vectorized = replace(isolated, vectorized=True)
    if together := _tried(vectorized, batch):
        isolated, plain = vectorized, together
    if not all(own.isfinite().all() for own in plain.values()):
        _refuse(model, "its gradients or scores are not finite on made-up users")
    tables = [
        name
        for name in model.embeddings
        if (found := _tried(replace(isolated, tables=[name]), batch))
        and all(_same(found[n], plain[n]) for n in plain)
    ]
    return replace(model, tables=tables, vectorized=isolated.vectorized)


def _refuse(model: ModuleModel, reason: str) -> NoReturn:
    raise SettingsError(f"cannot train {model.kind}: {reason}")


def _check_parameters(model: ModuleModel, module: nn.Module) -> None:
    for name, layer in module.named_modules():
        if isinstance(layer, nn.modules.batchnorm._BatchNorm) or getattr(layer, "track_running_stats", False):
            _refuse(model, f"its layer {name} keeps statistics over users; use LayerNorm or GroupNorm")
    for own in model.local:
        if not any(f"{name}.".startswith(f"{own}.") for name in model.isolated.local):
            _refuse(model, f"it has no trained parameter {own!r} to keep local")
    if not model.isolated.shared:
        _refuse(model, "it has no shared parameter to train")


def _check_users_apart(model: ModuleModel, module: nn.Module, batch: Batch) -> None:
    def answer(own: nn.Module, method: str, users: Batch) -> Tensor:
        with seeded(0), torch.no_grad():
            return getattr(own, method)(users)

    for method, shape in (("loss", (3,)), ("scores", (3, len(model.head) + 1))):
        # In training, others' lengths would move the watched user's dropout, so they are kept.
        for training, lengths in [(True, _USUAL)] * (method == "loss") + [(False, _OTHER)]:
            others = _made_up(model, lengths, 1)
            for field, own in zip(others, batch, strict=True):
                field[1] = own[1]
            used = copy.deepcopy(module).train(training)
            first = answer(used, method, batch)
            if first.shape != shape:
                wanted = "one loss for each user" if method == "loss" else "a score for each user and item"
                _refuse(
                    model, f"its {method}() must give {wanted}, of shape {shape}, not {tuple(first.shape)}"
                )
            beside_others = answer(copy.deepcopy(module).train(training), method, others)
            if not _same(first, answer(used, method, batch)):
                _refuse(model, f"its {method}() keeps state from one call to the next, and so between users")
            if not _same(first[1], beside_others[1]):
                _refuse(model, f"its {method}() mixes users: one user's changed with the others in the batch")


def _made_up(model: ModuleModel, lengths: tuple[int, ...], seed: int, width: int = _LENGTH) -> Batch:
    rng, width = np.random.default_rng(seed), min(width, model.settings["longest"])
    mask = np.arange(width, 0, -1) <= np.array(lengths)[:, None]
    items = (
        rng.integers(1, len(model.head) + 1, (*mask.shape, 1 + model.settings["train_negatives"]))
        * mask[..., None]
    )
    times = (1e9 + rng.uniform(0, 1e5, mask.shape).cumsum(1)) * mask
    ratings = (rng.integers(1, 6, mask.shape) * mask).astype(np.float32)
    return Batch(*map(torch.tensor, (items[..., 0], mask, times, ratings, items[..., 1:])))


def _results(isolated: Isolated, batch: Batch) -> Tensors:
    """The users' scores and whole gradients, added up."""
    totals = {name: torch.zeros_like(isolated.weights[name]) for name in isolated.shared}
    rows = rows_used(batch, isolated.items)
    for users, found in isolated.updates(batch, rows, 0):
        for name, own in found.dense.items():
            totals[name] += own.sum(0)
        for name, (places, values) in found.tables.items():
            totals[name].index_add_(0, rows[users].gather(1, places).flatten(), values.flatten(0, 1))
    return totals | {"": torch.cat([found[:, 1:] for _, found in isolated.scores(batch)]).sum(0)}


def _tried(isolated: Isolated, batch: Batch) -> Tensors | None:
    try:
        return _results(isolated, batch)
    except Exception:
        return None


def _same(first: Tensor, second: Tensor) -> bool:
    room = 1e-4 * float(first.nan_to_num(0, 0, 0).abs().max()) + 1e-7
    return torch.allclose(first, second, rtol=0, atol=room, equal_nan=True)
