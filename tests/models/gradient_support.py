"""Small networks, users and tasks for the tests of gradient training."""

from dataclasses import replace
from functools import cache

import numpy as np
from memory_sums import direct_sums
from scipy.sparse import csr_array

from veilrec.crypto.randomness import Randomness
from veilrec.data.options import DataOptions
from veilrec.data.split import hold_out
from veilrec.data.synthetic import generate
from veilrec.evaluation.accuracy import summarize
from veilrec.models.base import Task
from veilrec.models.gradient.objective import Objective
from veilrec.models.gradient.queries import GradientStep, SiloSteps
from veilrec.models.gradient.trainer import first_weights, gains
from veilrec.models.options import ModelOptions
from veilrec.privacy.accounting import Release
from veilrec.privacy.users import Users

ITEMS = 90
VARIANTS = {
    "mult-vae": {"loss": "multinomial", "beta": 0.2},
    "hidden layers": {"loss": "multinomial", "beta": 0.2, "hidden": (12, 8)},
    "adversary": {
        "loss": "multinomial",
        "adversary_column": "g",
        "adversary_groups": ["a", "b"],
        "reversal": 3,
    },
    "pointwise": {"loss": "pointwise"},
    "bpr": {"loss": "bpr"},
    "apr": {"loss": "bpr", "apr": 0.2},
    "popularity penalty": {"loss": "pointwise", "popularity_penalty": 1.0},
}


def population(count=16):
    """The first user is heavy."""
    rows = np.random.default_rng(0).random((count, ITEMS)) < 0.25
    rows[0] = np.arange(ITEMS) % 9 > 0
    return Users.of(csr_array(rows, dtype=np.float32), {"g": tuple("abc"[user % 3] for user in range(count))})


def without_first(users):
    """The neighbouring data, in which the first user contributes nothing."""
    rows = users.histories.toarray()
    rows[0] = 0
    return replace(users, histories=csr_array(rows))


def network_parts(variant, device="cpu"):
    """An objective, weights with no zeros, and gains."""
    rng = np.random.default_rng(1)
    head = rng.permutation(ITEMS)[:70]
    objective = Objective(
        head=head,
        log_popularity=-np.log1p(np.arange(70.0)),
        rank=4,
        input_dropout=0.4,
        device=device,
        **VARIANTS[variant],
    )
    weights = {
        name: (array + rng.normal(0, 0.3, array.shape)).astype(np.float32)
        for name, array in first_weights(objective, None, rng).items()
    }
    return objective, weights, gains(objective, weights, 0.5)


def gradient_step(variant, clip=0.01, cap=None, device="cpu"):
    objective, weights, scales = network_parts(variant, device)
    return GradientStep(vars(objective), weights, scales, clip, cap)


def silo_steps(variant, device="cpu", **changes):
    objective, weights, scales = network_parts(variant, device)
    fields = {"objective": vars(objective), "parameters": weights, "gains": scales, "clip": 0.01}
    return SiloSteps(**fields | {"sampling_rate": 1.0, "steps": 1, "step_size": 0.1, "unit": 1.0} | changes)


def flat(parts):
    return np.concatenate([np.ravel(part) for part in parts])


def silo_update(query, users, randomness=None, **release):
    terms = query.train(
        users, Release(**{"name": "", "noise_multiplier": 0} | release), randomness or Randomness.seeded(0)
    )
    return flat(term.left for term in terms)


@cache
def split():
    return hold_out(generate(900, 120), DataOptions(), seed=0)


def task(epsilon=np.inf, defend=True, sums=None, **options):
    data = split().train
    sums = sums or direct_sums(Users.from_dataset(data), epsilon)
    settings = ModelOptions(**{"trainer": "dp-sgd"} | options)
    return Task(data.catalogue, sums, np.random.default_rng(0), settings, defend)


def ndcg(model):
    histories = split().train.matrix
    return summarize(model.top(histories)[0], split().test, histories.shape[1])["ndcg@10"]
