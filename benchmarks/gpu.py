"""Wall time and NDCG@10 of gradient training on the CPU and on a GPU, as a Markdown table.

    python benchmarks/gpu.py [ROW ...]

Both take the same seed, and so the same split and noise. One untimed round warms up each row.
"""

import math
import sys
import time

import torch
from common import data_folder

import veilrec
from veilrec.data.load import load

DEVICES = ("cpu", "cuda")
DIRECT, VAE = {"sums": "direct", "workers": 1}, {"model": "mult-vae", "trainer": "dp-sgd"}
ADVERSARY = {"adversary_column": "gender", "adversary_groups": ("F", "M")}
SILOS = {"silos": 4, "noise_at": "silo", "start": "random", "head": 3000, "hidden": (600,), "rank": 200}
SMALL = {"head": 418, "rank": 23, "rounds": 8}
MF, EXACT = {"trainer": "dp-sgd"}, {"epsilon": math.inf}
ROWS = {
    "mult-vae, shares, 8 workers": VAE | SMALL | {"workers": 8},
    "mult-vae": DIRECT | VAE | SMALL,
    "mf, bpr": DIRECT | MF | SMALL | {"loss": "bpr"},
    "mf, apr, no privacy": DIRECT | MF | EXACT | {"apr": 0.1},
    "mult-vae, adversary, no privacy": DIRECT | VAE | EXACT | ADVERSARY,
    "4 silos: mult-vae 3000-600-200": DIRECT | VAE | SILOS | {"rounds": 4},
}


def cell(data, **settings):
    start = time.perf_counter()
    run = veilrec.train(data, quiet=True, seed=0, **settings)
    return f"{time.perf_counter() - start:.1f} s | {run.result['metrics']['ndcg@10']:.4f}"


def main():
    data = load(data_folder() / "ml-1m")
    print(f"| Training | CPU | NDCG@10 | {torch.cuda.get_device_name()} | NDCG@10 |\n|---|---|---|---|---|")
    for name in sys.argv[1:] or ROWS:
        settings = ROWS[name]
        cell(data, device=DEVICES[-1], **settings | {"rounds": 1})
        cells = [cell(data, device=device, **settings) for device in DEVICES]
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
