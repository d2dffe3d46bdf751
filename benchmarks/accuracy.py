"""NDCG@10 with default settings and real shares, through the commands, as a mean over splits.

    python benchmarks/accuracy.py ml-1m --epsilon 1 4 8 inf [--splits 3] [-- more options of veilrec train]

Every row is a positive. A random fifth of each user's items, rounded down, is held out. Lists are ranked over
the whole catalogue less the user's training items, and are scored here, apart from veilrec's own metrics.
"""

import argparse
import csv
import math
import random
import statistics
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

from common import data_folder, run_command

from veilrec.data.load import load

# No constant of a trainer was tuned on these splits.
FIRST_SPLIT = 100


def split(data, folder, seed):
    rng, train, test = random.Random(seed), [], {}
    for user, items in zip(data.users, data.matrix.tolil().rows, strict=True):
        own = sorted(data.catalogue.ids[item] for item in items)
        rng.shuffle(own)
        test[user] = set(own[: len(own) // 5])
        train += [(user, item) for item in own[len(own) // 5 :]]
    with (folder / "train.csv").open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([("user", "item"), *train])
    return {user: items for user, items in test.items() if items}


def ndcg(lists, test):
    gains, found = [1 / math.log2(rank + 2) for rank in range(10)], defaultdict(float)
    with lists.open(newline="", encoding="utf-8") as file:
        for row in csv.DictReader(file):
            found[row["user"]] += gains[int(row["rank"]) - 1] * (row["item"] in test.get(row["user"], ()))
    return statistics.mean(found[user] / sum(gains[: len(items)]) for user, items in test.items())


def measure(data, seed, options):
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        test, history, run = split(data, folder, seed), folder / "train.csv", folder / "run"
        cost = run_command("train", history, "--test", "none", "--out", run, "--quiet", *options)
        run_command("recommend", run, "--history", history, "--out", folder / "lists.csv", "--quiet")
        return ndcg(folder / "lists.csv", test), cost


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data")
    parser.add_argument("--epsilon", nargs="+", default=["4"])
    parser.add_argument("--splits", type=int, default=3)
    end = sys.argv.index("--") if "--" in sys.argv else len(sys.argv)
    arguments, options = parser.parse_args(sys.argv[1:end]), sys.argv[end + 1 :]
    data = load(data_folder() / arguments.data)
    seeds = range(FIRST_SPLIT, FIRST_SPLIT + arguments.splits)
    for epsilon in arguments.epsilon:
        runs = [measure(data, seed, ["--epsilon", epsilon, *options]) for seed in seeds]
        scores, costs = zip(*runs, strict=True)
        print(
            f"{arguments.data} {' '.join(options)} epsilon {epsilon}: NDCG@10 {statistics.mean(scores):.4f} "
            f"({' '.join(f'{score:.4f}' for score in scores)}); {min(costs)}",
            flush=True,
        )


if __name__ == "__main__":
    main()
