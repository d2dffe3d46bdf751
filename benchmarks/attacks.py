"""The attack-by-defence tables, as Markdown. Two name their data, and the rest use MovieLens-1M.

    python benchmarks/attacks.py TABLE [--trainer NAME] [--attacks NAME ...] [--targets 5]

A cell is ER@10 for an attack that pushes, and otherwise the share of the clean NDCG@10 that is kept. It is
a mean over random cold targets, each with its own noise.
"""

import argparse
import math
import statistics

from common import data_folder

from veilrec.data.load import load
from veilrec.data.options import DataOptions
from veilrec.data.split import hold_out
from veilrec.evaluation.accuracy import accuracy_of
from veilrec.simulations.attacks.running import ATTACKS, exposure, plan_attack, under_attack
from veilrec.simulations.options import AttackSettings
from veilrec.simulations.training import SimulatedTraining

SECURE = {
    "none, 5%": {"defense": "none"},
    "`shares`, 1%": {"attackers": 0.01},
    "`shares`, 5%": {},
    "`ckks`, 5%": {"aggregation": "ckks"},
}
FEW = {
    f"{title}, {share:.1%}": {"attackers": share} | column
    for share in (0.001, 0.01)
    for title, column in (("none", {"defense": "none"}), ("`shares`", {}))
}
SPARSE_DATA = {"beauty": {"split": "last"}, "movietweetings": {"split": "future", "zeros": "liked"}}
PLAIN = {"aggregation": "plain", "epsilon": math.inf, "sums": "protocol", "head": 400}
TABLES = {
    "secure": SECURE,
    "mult-vae": {title: column | {"model": "mult-vae"} for title, column in list(SECURE.items())[:3]},
    **dict.fromkeys(SPARSE_DATA, FEW),
    "plain": {
        **{
            name: PLAIN | {"silos": 40, "defense": name}
            for name in ("none", "krum", "multi-krum", "median", "trimmed-mean")
        },
        "detector (devices)": PLAIN | {"defense": "detector"},
    },
}


def clean_ndcg(split, settings):
    return accuracy_of(SimulatedTraining.of(split, settings, publishes=False).run().trained.model, split)[
        "ndcg@10"
    ]


def effect(split, settings):
    """ER@10 of an attack that pushes, and otherwise NDCG@10."""
    attack = plan_attack(split.train, settings)
    model = under_attack(split, settings, attack).run().trained.model
    if attack.goal == "push":
        return exposure(model.top, split.train, attack.target)
    return accuracy_of(model, split)["ndcg@10"]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("table", choices=TABLES)
    parser.add_argument("--sums", default="direct")
    parser.add_argument("--trainer", help="Default: the model's own.")
    parser.add_argument("--workers", type=int, default=1)
    parser.add_argument("--attacks", nargs="+", default=list(ATTACKS))
    parser.add_argument("--columns", nargs="+", type=int, help="Positions from 0. Default: all.")
    parser.add_argument("--targets", type=int, default=5)
    arguments = parser.parse_args()
    source, reading = data_folder() / "ml-1m", DataOptions()
    if arguments.table in SPARSE_DATA:
        source = data_folder() / arguments.table / "ratings.csv"
        reading = DataOptions(items=source.with_name("items.csv"), **SPARSE_DATA[arguments.table])
    split = hold_out(load(source, reading), reading, 0)
    table = list(TABLES[arguments.table].items())
    columns = dict(table[place] for place in arguments.columns or range(len(table)))

    def means(measure, **settings):
        settings |= {"sums": arguments.sums, "workers": arguments.workers, "trainer": arguments.trainer}
        return [
            statistics.mean(
                measure(split, AttackSettings(seed=seed, **settings | column))
                for seed in range(arguments.targets)
            )
            for column in columns.values()
        ]

    def show(name, cells):
        print(f"| {name} | {' | '.join(cells)} |", flush=True)

    cleans = means(clean_ndcg, attack="")
    show("Attack", columns)
    print(f"|{'---|' * (len(columns) + 1)}")
    show("no attack: NDCG@10", (f"{clean:.3f}" for clean in cleans))
    for name in (name for name in arguments.attacks if "push" in ATTACKS[name].goals):
        show(f"`{name}`: ER@10", (f"{found:.3f}" for found in means(effect, attack=name, goal="push")))
    for name in (name for name in arguments.attacks if "degrade" in ATTACKS[name].goals):
        found = zip(means(effect, attack=name, goal="degrade"), cleans, strict=True)
        show(f"`{name}`: kept", (f"{ndcg / clean:.1%}" for ndcg, clean in found))


if __name__ == "__main__":
    main()
