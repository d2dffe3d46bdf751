"""The figures of docs/results/baselines.md that no command of veilrec makes.

    python benchmarks/references.py recbole [REFERENCE ...]   MovieLens-1M, beside RecBole's published table
    python benchmarks/references.py untuned DATA ...          every reference, with its middle settings
    python benchmarks/references.py dpals                     private ALS on MovieLens-1M

RecBole keeps ratings of 3 or more and the 10-core, and splits each user's items 80/10/10 at random. A model
learns from the first part and takes its setting from the second. Both are left out of the tested lists.
"""

import math
import sys
import time

import numpy as np
from common import data_folder

import veilrec
from veilrec.data.dataset import binary_matrix, kept_lengths
from veilrec.data.load import load
from veilrec.data.options import DataOptions
from veilrec.data.split import Split, hold_out
from veilrec.errors import DataError
from veilrec.evaluation.accuracy import accuracy, accuracy_of, hits
from veilrec.evaluation.references import tune
from veilrec.models.references.methods import METHODS, method_named

PUBLISHED = {"item-knn": 0.2389, "bpr": 0.2407, "slim": 0.2782, "ease": 0.2865, "mult-vae": 0.2523}
SEED, MOST_TESTED = 0, 3000


def three_parts(dataset):
    """As RecBole rounds: a tenth each for validation and test, rounded down."""
    matrix, rng = dataset.matrix, np.random.default_rng(SEED)
    part = np.concatenate([rng.permutation(n) // (n // 10) for n in np.diff(matrix.indptr)])
    validation, test = (
        binary_matrix(matrix.indices[part == k], kept_lengths(matrix, part == k), matrix.shape[1])
        for k in (0, 1)
    )
    return Split(dataset.keep_interactions(part > 1), validation), test


def tested(model, validation, test):
    lists, _ = model.top(validation.train.matrix, 10 + np.diff(validation.test.indptr).max())
    order = np.argsort(hits(lists, validation.test), axis=1, kind="stable")
    return np.nanmean(accuracy(np.take_along_axis(lists, order, 1), test)["ndcg@10"])


def recbole(*names):
    dataset = load(data_folder() / "ml-1m", DataOptions(min_rating=3, k_core=10))
    print(dataset.description)
    validation, test = three_parts(dataset)
    for name in names or ["popularity", *PUBLISHED]:
        method, start = method_named(name), time.process_time()
        choices, model = tune(method, validation, SEED)
        ndcg = tested(model, validation, test)
        line = f"{name:11} NDCG@10 {ndcg:.4f}"
        if name in PUBLISHED:
            line += f", published {PUBLISHED[name]} ({ndcg / PUBLISHED[name] - 1:+.1%}); {choices}"
        print(f"{line}; {time.process_time() - start:.0f} CPU s", flush=True)


def untuned(*names):
    """Mult-VAE gets one epoch, which shows only that it runs."""
    cosine = {"item_damping": 0.5, "user_damping": 0, "neighbours": 500}
    rows = [(name, own, own.middle) for name, own in METHODS.items()] + [
        ("cosine", METHODS["item-knn"], cosine)
    ]
    for data in names:
        split = hold_out(load(data_folder() / data), DataOptions(), SEED)
        tested = np.flatnonzero(np.diff(split.test.indptr))
        tested = tested[:: math.ceil(len(tested) / MOST_TESTED)]
        some = split.train.keep_users(np.isin(np.arange(len(split.train.users)), tested))
        scored = Split(some, split.test[tested], split.is_later)
        print(f"{data}: {split.train.description}")
        for name, method, settings in rows:
            start = time.process_time()
            try:
                method.check(split.train)
                model = method.prepare(split.train, SEED)(
                    **({"epochs": 1} if name == "mult-vae" else settings)
                )
                found = f"NDCG@10 {accuracy_of(model, scored)['ndcg@10']:.4f}"
            except DataError as error:
                found = error
            print(f"  {name:12}{found}; {time.process_time() - start:.0f} CPU s", flush=True)


def dpals():
    own = {
        "trainer": "dpals",
        "aggregation": "plain",
        "defense": "none",
        "public_catalogue": True,
        "sums": "direct",
    }
    data = load(data_folder() / "ml-1m")
    for epsilon in 1, 4, 8:
        runs = [
            veilrec.train(data, epsilon=epsilon, seed=seed, workers=1, quiet=True, **own) for seed in range(3)
        ]
        found = [run.result["metrics"]["ndcg@10"] for run in runs]
        print(
            f"epsilon {epsilon}: {np.mean(found):.4f}",
            np.round(found, 4),
            runs[0].result["choices"],
            flush=True,
        )


if __name__ == "__main__":
    {"recbole": recbole, "untuned": untuned, "dpals": dpals}[sys.argv[1]](*sys.argv[2:])
