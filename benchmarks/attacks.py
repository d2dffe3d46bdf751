"""The attack-by-defence tables on MovieLens-1M, as Markdown.

    python benchmarks/attacks.py secure|mult-vae|plain [--sums protocol] [--attacks NAME ...] [--targets 5]

A cell is ER@10 for an attack that pushes, and otherwise the share of the clean NDCG@10 that is kept. It is
a mean over random cold targets, each with its own noise.
"""

import argparse
import math
import statistics

from common import data_folder

import veilrec
from veilrec.data.load import load
from veilrec.data.split import hold_out
from veilrec.simulations.attacks.base import ATTACKS
from veilrec.simulations.attacks.options import AttackSettings
from veilrec.simulations.attacks.running import attacked, exposure
from veilrec.simulations.training import evaluate

SECURE = {
    "none, 5%": {"defense": "none"},
    "`shares`, 1%": {"attackers": 0.01},
    "`shares`, 5%": {},
    "`ckks`, 5%": {"aggregation": "ckks"},
}
PLAIN = {"aggregation": "plain", "epsilon": math.inf, "sums": "protocol", "head": 400}
TABLES = {
    "secure": SECURE,
    "mult-vae": {title: column | {"model": "mult-vae"} for title, column in list(SECURE.items())[:3]},
    "plain": {
        **{
            name: PLAIN | {"silos": 40, "defense": name}
            for name in ("none", "krum", "multi-krum", "median", "trimmed-mean")
        },
        "detector (devices)": PLAIN | {"defense": "detector"},
    },
}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("table", choices=TABLES)
    parser.add_argument("--sums", default="direct")
    parser.add_argument("--workers", type=int, default=1)
    parser.add_argument("--attacks", nargs="+", default=list(ATTACKS))
    parser.add_argument("--columns", nargs="+", type=int, help="Positions from 0. Default: all.")
    parser.add_argument("--targets", type=int, default=5)
    arguments = parser.parse_args()
    split = hold_out(load(data_folder() / "ml-1m"), AttackSettings(attack=""), 0)
    shared, seeds = {"sums": arguments.sums, "workers": arguments.workers}, range(arguments.targets)
    columns = list(TABLES[arguments.table].items())
    columns = {
        title: shared | column
        for title, column in (columns[k] for k in arguments.columns or range(len(columns)))
    }

    def clean_ndcg(column):
        settings = {name: value for name, value in column.items() if name != "attackers"}
        runs = (veilrec.train(split.train, test="none", seed=seed, quiet=True, **settings) for seed in seeds)
        return statistics.mean(evaluate(run.model, split)["ndcg@10"] for run in runs)

    def cell(attack, goal, column, clean):
        runs = [
            attacked(split, AttackSettings(attack=attack, goal=goal, seed=seed, **column)) for seed in seeds
        ]
        if goal == "push":
            found = [exposure(run.trained.model, split, plan.target) for run, plan, *_ in runs]
            return f"{statistics.mean(found):.3f}"
        found = [evaluate(run.trained.model, split)["ndcg@10"] for run, *_ in runs]
        return f"{statistics.mean(found) / clean:.1%}"

    cleans = [clean_ndcg(column) for column in columns.values()]
    print(f"| Attack | {' | '.join(columns)} |\n|{'---|' * (len(columns) + 1)}")
    print(f"| no attack: NDCG@10 | {' | '.join(f'{clean:.3f}' for clean in cleans)} |", flush=True)
    for goal in ("push", "degrade"):
        for attack in (name for name in arguments.attacks if goal in ATTACKS[name].goals):
            cells = (
                cell(attack, goal, column, clean)
                for column, clean in zip(columns.values(), cleans, strict=True)
            )
            print(
                f"| `{attack}`: {'ER@10' if goal == 'push' else 'kept'} | {' | '.join(cells)} |", flush=True
            )


if __name__ == "__main__":
    main()
