"""The CVaR agent against the average-health agent at equal reward, with default settings, over three seeds.

Usage: [VEILREC_DATA=FOLDER] python benchmarks/health.py

MovieLens-1M is included if FOLDER holds ml-1m/ and ml-1m-violence.csv.
"""

import os
import time

import numpy as np

import veilrec

SEEDS = (0, 1, 2)


def main():
    cases = {"synthetic": ("synthetic", None)}
    if folder := os.environ.get("VEILREC_DATA"):
        cases["ml-1m"] = f"{folder}/ml-1m", f"{folder}/ml-1m-violence.csv"
    for name, (data, risk) in cases.items():
        reductions = []
        for seed in SEEDS:
            start = time.process_time()
            found = veilrec.frontier(data, risk=risk, seed=seed, quiet=True)["at_equal_reward"]
            rewards, lower = found["rewards"], np.less(found["cvar"]["cvar"], found["cvar"]["average"])
            reductions.append(found["mean_reduction"])
            print(
                f"{name}, seed {seed}: CVaR {reductions[-1]:.1%} lower from reward {rewards[0]:.2f} to "
                f"{rewards[-1]:.2f}, and lower at {lower.sum()} of {len(lower)} levels; "
                f"{time.process_time() - start:.0f} CPU s",
                flush=True,
            )
        print(f"{name}, mean: {np.mean(reductions):.1%} lower")


if __name__ == "__main__":
    main()
