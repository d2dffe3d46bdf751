"""NDCG@10 with default settings and real shares, through the commands, as a mean over splits.

    python benchmarks/accuracy.py beauty --protocol next [--epsilon 1 4 8 inf] [--splits 3] [--references]
                                  [-- more options of veilrec train]

Every row is a positive. `split` holds out a random fifth of each user's items, rounded down, and drops the
times. `next` holds out each user's latest item, with ties broken at random. `future` holds out the latest
tenth of all rows, for the users who have earlier ones. Lists are ranked over the whole catalogue less the
user's training items, and are scored here, apart from veilrec's own metrics.
"""

import argparse
import math
import statistics
import sys
import tempfile
from pathlib import Path

import numpy as np
import polars as pl
from common import data_folder, run_command
from scipy import sparse

from veilrec.data.load import load
from veilrec.data.options import DataOptions
from veilrec.models.references.base import local_only, popularity

# No constant of a trainer was tuned on these splits.
FIRST_SPLIT = 100
NEIGHBOURS, DECAY = 100, 0.7


def split(data, protocol, seed):
    """The training and the test rows, each user's in time order."""
    users, items = data.matrix.nonzero()
    rows = pl.DataFrame({"user": np.array(data.users)[users], "item": np.array(data.catalogue.ids)[items]})
    if protocol != "split":
        rows = rows.with_columns(timestamp=data.times.astype(np.int64))
    rows = rows.sample(fraction=1, shuffle=True, seed=seed)
    rows = rows if protocol == "split" else rows.sort("timestamp", maintain_order=True)
    place, length = pl.int_range(pl.len()), pl.len()
    held = {
        "split": (place < length // 5).over("user"),
        "next": (place == length - 1).over("user"),
        "future": place >= length * 9 // 10,
    }[protocol]
    train = rows.filter(~held)
    return train, rows.filter(held).join(train, on="user", how="semi")


def ndcg(lists, test):
    """`lists` has the columns user, rank and item."""
    gains = [1 / math.log2(rank + 2) for rank in range(10)]
    hits = lists.join(test, on=["user", "item"]).join(test.group_by("user").len(), on="user")
    found = sum(gains[int(rank) - 1] / sum(gains[:wanted]) for rank, wanted in hits["rank", "len"].rows())
    return found / test["user"].n_unique()


def measure(train, test, table, options):
    with tempfile.TemporaryDirectory() as scratch:
        history, items, run, lists = (
            Path(scratch, name) for name in ("rows.csv", "items.csv", "run", "top.csv")
        )
        train.write_csv(history)
        if table is not None:
            table.write_csv(items)
            options = ["--items", items, *options]
        cost = run_command("train", history, "--test", "none", "--out", run, "--quiet", *options)
        run_command("recommend", run, "--history", history, "--out", lists, "--quiet")
        return ndcg(pl.read_csv(lists, infer_schema=False), test), cost


def central(data):
    """Scores of a non-private ItemKNN by cosine, on histories that are decayed if they have times."""
    likes = data.matrix
    columns = sparse.csr_array(likes @ sparse.diags_array(likes.sum(0).clip(min=1) ** -0.5), dtype=np.float32)
    by_item, kept, nearest = columns.T.tocsr(), min(NEIGHBOURS, likes.shape[1]), []
    for start in range(0, likes.shape[1], 500):
        alike = (by_item[start : start + 500] @ columns).tocoo()
        order = np.lexsort((-alike.data, alike.row))
        best = order[np.arange(alike.nnz) - np.searchsorted(alike.row[order], alike.row[order]) <= kept]
        nearest.append(sparse.csr_array((alike.data[best], (alike.row[best], alike.col[best])), alike.shape))
    nearest, histories = sparse.vstack(nearest), likes.copy()
    if data.times is not None:
        owners = likes.nonzero()[0]
        histories.data[np.lexsort((data.times, owners))] = DECAY ** (
            likes.indptr[owners + 1] - 1 - np.arange(likes.nnz)
        )
    return lambda rows: (histories[rows] @ nearest).toarray()


def references(data, test):
    """NDCG@10 of exact popularity, of attributes alone where items share any, and of the central ItemKNN."""
    counts, content = popularity(data, 0)(), local_only(data, 0)() if data.catalogue.attributes else None
    tested, found = np.flatnonzero(np.isin(data.users, test["user"])), {}
    scorers = {
        "popularity": lambda rows: np.tile(counts.popularity, (len(rows), 1)),
        "central": central(data),
    }
    if content:
        scorers["local-only"] = lambda rows: content.head_scores(data.matrix[rows])
    for name, scorer in scorers.items():
        lists = []
        for rows in np.array_split(tested, 1 + len(tested) // 200):
            scores = scorer(rows)
            scores[data.matrix[rows].nonzero()] = -1
            best = np.argpartition(-scores, 10)[:, :10]
            lists.append(np.take_along_axis(best, np.argsort(-np.take_along_axis(scores, best, 1)), 1))
        columns = {
            "user": np.array(data.users)[tested].repeat(10),
            "rank": np.tile(np.arange(1, 11), len(tested)),
        }
        found[name] = ndcg(
            pl.DataFrame(columns | {"item": np.array(data.catalogue.ids)[np.vstack(lists).ravel()]}), test
        )
    return found


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data")
    parser.add_argument("--protocol", choices=["split", "next", "future"], default="split")
    parser.add_argument("--epsilon", nargs="*", default=["4"])
    parser.add_argument("--splits", type=int, default=3)
    parser.add_argument("--no-items", action="store_true", help="Leave out the data set's item table.")
    parser.add_argument(
        "--references", action="store_true", help="Score three references on the first split."
    )
    end = sys.argv.index("--") if "--" in sys.argv else len(sys.argv)
    arguments, options = parser.parse_args(sys.argv[1:end]), sys.argv[end + 1 :]
    data = load(data_folder() / arguments.data)
    table = pl.DataFrame({"item": data.catalogue.ids, **data.catalogue.attributes})
    table = None if arguments.no_items or data.listed is None else table
    splits = [split(data, arguments.protocol, FIRST_SPLIT + seed) for seed in range(arguments.splits)]
    label = " ".join([arguments.data, arguments.protocol, *options])
    if arguments.references:
        train, test = splits[0]
        found = references(load(train, DataOptions(items=table)), test)
        print(f"{label}: {', '.join(f'{name} {value:.4f}' for name, value in found.items())}", flush=True)
    for epsilon in arguments.epsilon:
        runs = [measure(train, test, table, ["--epsilon", epsilon, *options]) for train, test in splits]
        scores, costs = zip(*runs, strict=True)
        print(
            f"{label} epsilon {epsilon}: NDCG@10 {statistics.mean(scores):.4f} "
            f"({' '.join(f'{score:.4f}' for score in scores)}); {min(costs)}",
            flush=True,
        )


if __name__ == "__main__":
    main()
