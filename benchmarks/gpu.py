"""Wall time and NDCG@10 of gradient training on the CPU and on a GPU, as a Markdown table.

    python benchmarks/gpu.py

Both take the same seed, and so the same split and noise. Reading the data and importing torch are not timed.
"""

import math
import time

import torch
from common import data_folder

import veilrec
from veilrec.data.load import load

DEVICES = ("cpu", "cuda")
DIRECT, VAE = {"sums": "direct", "workers": 1}, {"model": "mult-vae"}
ADVERSARY = {"adversary_column": "gender", "adversary_groups": ("F", "M")}
WIDE = {"start": "random", "head": 3000, "hidden": (600,), "rank": 200}
ROWS = {
    "mult-vae, shares, 8 workers": VAE | {"workers": 8},
    "mult-vae": DIRECT | VAE,
    "mf, bpr": DIRECT | {"trainer": "dp-sgd", "loss": "bpr"},
    "mf, apr, no privacy": DIRECT | {"trainer": "dp-sgd", "apr": 0.1, "epsilon": math.inf},
    "mult-vae, adversary, no privacy": DIRECT | VAE | ADVERSARY | {"epsilon": math.inf},
    "4 silos: mult-vae 3000-600-200, 4 rounds": DIRECT
    | VAE
    | WIDE
    | {"silos": 4, "noise_at": "silo", "rounds": 4},
}


def cell(data, **settings):
    start = time.perf_counter()
    run = veilrec.train(data, quiet=True, seed=0, **settings)
    return f"{time.perf_counter() - start:.1f} s | {run.result['metrics']['ndcg@10']:.4f}"


def main():
    data = load(data_folder() / "ml-1m")
    for device in DEVICES:
        cell("synthetic:users=200,items=60", device=device, workers=1, epsilon=50, **VAE)
    print(f"| Training | CPU | NDCG@10 | {torch.cuda.get_device_name()} | NDCG@10 |\n|---|---|---|---|---|")
    for name, settings in ROWS.items():
        cells = [cell(data, device=device, **settings) for device in DEVICES]
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
