"""NDCG@10 of gradient training for each start, loss and place of noise, as a Markdown table.

    python benchmarks/gradient.py ml-1m [--splits 3] [--only TEXT]

Sums are direct: they have the bounds and noise of shares with one helper, but nothing is shared.
"""

import argparse
import math
import statistics

from common import data_folder

import veilrec

VAE, MF = {"model": "mult-vae", "trainer": "dp-sgd"}, {"trainer": "dp-sgd"}
RANDOM = {"start": "random"}
TRAINERS = {
    "spectral trainer": {"trainer": "spectral"},
    "mult-vae": VAE,
    "mult-vae, random start": VAE | RANDOM,
    "mf, pointwise": MF,
    "mf, pointwise, random start": MF | RANDOM,
    "mf, bpr": MF | {"loss": "bpr"},
    "mf, bpr, random start": MF | {"loss": "bpr"} | RANDOM,
    "mult-vae, adam": VAE | {"optimizer": "adam"},
    "mult-vae, hidden 200": VAE | {"hidden": [200]},
}
PLACES = {
    "4 silos": {"noise_at": "silo", "silos": 4},
    "32 silos": {"noise_at": "silo", "silos": 32},
    "devices, gaussian": {"noise_at": "device"},
    "devices, laplace": {"noise_at": "device", "mechanism": "laplace"},
}


def rows():
    """Each row's name, settings and epsilons."""
    for name, settings in TRAINERS.items():
        yield name, settings, (4, math.inf)
    for place, noise in PLACES.items():
        for name in ("mult-vae", "mult-vae, random start"):
            yield f"{place}: {name}", TRAINERS[name] | noise, (4,)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data")
    parser.add_argument("--splits", type=int, default=3)
    parser.add_argument("--only", default="", help="Run the rows whose name has this text.")
    arguments = parser.parse_args()
    data, popularity = data_folder() / arguments.data, []

    def mean_ndcg(settings):
        runs = [
            veilrec.train(data, quiet=True, sums="direct", workers=1, seed=seed, **settings).result["metrics"]
            for seed in range(arguments.splits)
        ]
        popularity[:] = [run["popularity"]["ndcg@10"] for run in runs]
        return statistics.mean(run["ndcg@10"] for run in runs)

    print("| Training | Epsilon 4 | No privacy |\n|---|---|---|")
    for name, settings, epsilons in rows():
        if arguments.only in name:
            cells = [f"{mean_ndcg(settings | {'epsilon': epsilon}):.3f}" for epsilon in epsilons]
            print(f"| {name} | {' | '.join([*cells, ''][:2])} |", flush=True)
    if popularity:
        print(f"| exact popularity | | {statistics.mean(popularity):.3f} |")


if __name__ == "__main__":
    main()
