"""The central references on MovieLens-1M under RecBole's protocol, beside RecBole's published table.

Ratings of 3 or more, 10-core, and a random 80/10/10 split of each user's items. A model learns from the first
part and takes its setting from the second. Items of both are left out of the lists that the third part tests.

Usage: VEILREC_DATA=FOLDER python benchmarks/references.py [NAME ...]
"""

import sys
import time

import numpy as np
from common import data_folder

from veilrec.data.dataset import binary_matrix, kept_lengths
from veilrec.data.load import load
from veilrec.data.options import DataOptions
from veilrec.data.split import Split
from veilrec.evaluation.accuracy import accuracy, hits
from veilrec.evaluation.references import tune
from veilrec.models.references.methods import method_named

PUBLISHED = {"item-knn": 0.2389, "bpr": 0.2407, "slim": 0.2782, "ease": 0.2865, "mult-vae": 0.2523}
SEED = 0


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


def main():
    dataset = load(data_folder() / "ml-1m", DataOptions(min_rating=3, k_core=10))
    print(dataset.description)
    validation, test = three_parts(dataset)
    for name in sys.argv[1:] or ["popularity", *PUBLISHED]:
        method, start = method_named(name), time.process_time()
        choices, model = tune(method, validation, SEED)
        ndcg = tested(model, validation, test)
        line = f"{name:11} NDCG@10 {ndcg:.4f}"
        if name in PUBLISHED:
            line += f", published {PUBLISHED[name]} ({ndcg / PUBLISHED[name] - 1:+.1%}); {choices}"
        print(f"{line}; {time.process_time() - start:.0f} CPU s", flush=True)


if __name__ == "__main__":
    main()
