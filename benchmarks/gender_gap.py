"""MovieLens-1M's gap between women's and men's NDCG@10 at epsilon 4, and what remedies gain for women.

    python benchmarks/gender_gap.py [SEED ...]

Each remedy gets its best setting on the women's own test rows, and the last three spend none of the budget.
So a gain is an upper bound.
"""

import sys
from dataclasses import replace
from unittest import mock

import numpy as np
from common import data_folder

import veilrec
from veilrec.data.load import load
from veilrec.data.options import DataOptions
from veilrec.data.split import hold_out
from veilrec.evaluation.accuracy import summarize
from veilrec.privacy.users import Users
from veilrec.simulations.audit import exact_figures

COMMON = {
    "epsilon": 4,
    "test": "none",
    "sums": "direct",
    "workers": 1,
    "public_catalogue": True,
    "quiet": True,
}
REBALANCED = {"rebalance": True, "group": "gender", "group_names": "F,M"}


def remedies(data, is_woman, model, users, seed):
    """Each remedy's name, and the women's scores at each of its settings."""

    def trained(own, **settings):
        return veilrec.train(own, seed=seed, **COMMON, **settings).model

    def men_at(weight):
        with mock.patch("veilrec.training.job.LEAST_WEIGHT", weight):
            return trained(data, **REBALANCED).scores(users)

    yield "men count less in the sums", map(men_at, (0.4, 0.7))
    scores, apart = model.scores(users), trained(data.keep_users(is_woman)).scores(users)
    yield "a second model, of women alone", (scores + share * apart for share in (0.1, 0.25, 0.5, 1))
    theirs, overall = (
        (own.sum(0) + 10 * own.shape[0] / len(is_woman)) / own.shape[0]
        for own in (data.matrix[is_woman], data.matrix)
    )
    yield (
        "a prior from women's counts",
        (scores + size * np.log(theirs / overall) for size in (0.1, 0.3, 1, 3)),
    )
    factors = [1 + change * one for one in np.eye(len(model.weights)) for change in (-0.5, -0.2, 0.25, 1)]
    yield (
        "one blend weight changed",
        (replace(model, weights=model.weights * own).scores(users) for own in factors),
    )


def main(*seeds):
    whole = load(data_folder() / "ml-1m")
    for seed in map(int, seeds or (0, 1)):
        split = hold_out(whole, DataOptions(), seed)
        data, is_woman = replace(split.train, times=None), np.array(whole.user_attributes["gender"]) == "F"
        model = veilrec.train(data, seed=seed, **COMMON).model
        fairness = exact_figures(model, replace(split, train=data))["fairness"]
        women, men = (fairness["groups"][group]["ndcg@10"] for group in "FM")
        print(f"seed {seed}: women {women:.4f}, men {men:.4f}, matched gap {fairness['matched_recgap']:.4f}")
        users, test = Users.from_dataset(data.keep_users(is_woman)), split.test[is_woman]
        for name, candidates in remedies(data, is_woman, model, users, seed):
            found = [ndcg(scores, users, test) for scores in candidates]
            print(
                f"  {name:32}{max(found):.4f} ({max(found) / women - 1:+.1%})",
                np.round(found[:4], 4),
                flush=True,
            )


def ndcg(scores, users, test):
    scores[users.seen.nonzero()] = -np.inf
    lists = np.argpartition(-scores, range(10), axis=1)[:, :10]
    return summarize(lists, test, scores.shape[1])["ndcg@10"]


if __name__ == "__main__":
    main(*sys.argv[1:])
