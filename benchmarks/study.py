"""Runs the shipped studies from nothing, and times them.

python benchmarks/study.py                    the trade-off study, on two workers and on one
python benchmarks/study.py figures            every figure under docs/figures, or just those named after it
python benchmarks/study.py baselines FOLDER   the tables of baselines.toml, whose cells FOLDER keeps
"""

import shutil
import sys
import tempfile
from pathlib import Path

import polars as pl
from common import data_folder, run_command

import veilrec
from veilrec.options import read_toml
from veilrec.simulations.hosting.workers import ONE_THREAD

ROOT = Path(__file__).parents[1]
# Each study, the figure of it that the docs show, and whether it runs on MovieLens-1M.
FIGURES = {
    "tradeoff": ("ndcg", True),
    "trust": ("ndcg", True),
    "trainers": ("ndcg", True),
    "risk-cap": ("pareto", False),
}
# Each data set of the baselines, its split and seeds, and the rounds of the torch modules, which are slow.
BASELINES = {"ml-100k": ("random", 2, 30), "beauty": ("last", 1, 10)}


def run(name, out, *options):
    data = ("--data", data_folder() / "ml-1m") if FIGURES[name][1] else ()
    design = ROOT / "examples" / "studies" / f"{name}.toml"
    return run_command("study", design, "--out", out, "--quiet", *data, *options, environment=ONE_THREAD)


def figures(*names):
    for name in names or FIGURES:
        out = Path(tempfile.mkdtemp(prefix=f"veilrec-{name}-"))
        print(f"{name:<10}{run(name, out)}  {out}", flush=True)
        shutil.copy(out / "figures" / f"{FIGURES[name][0]}.svg", ROOT / "docs" / "figures" / f"{name}.svg")


def baselines(folder, *names):
    path = ROOT / "examples" / "studies" / "baselines.toml"
    for name in names or BASELINES:
        design, (split, seeds, rounds) = read_toml(path), BASELINES[name]
        design |= {
            "split": split,
            "seeds": seeds,
            "plugins": [str(path.parent / own) for own in design["plugins"]],
        }
        for own in design["series"].values():
            own |= {"rounds": rounds} if "model" in own else {}
        study = veilrec.study(design, Path(folder, name), data=data_folder() / name)
        table = study.cells.pivot("epsilon", index="series", values="ndcg@10", aggregate_function="mean")
        with pl.Config(float_precision=4, tbl_formatting="MARKDOWN"):
            print(name, table, *study.failures, sep="\n")


def timing():
    costs = {}
    for workers in (2, 1):
        with tempfile.TemporaryDirectory() as out:
            costs[workers] = run("tradeoff", out, "--workers", workers)
        print(f"6 epsilons x 5 seeds and 3 references, {workers} of 2 cores: {costs[workers]}", flush=True)
    print(f"two workers against one: {costs[1].seconds / costs[2].seconds:.2f}x")


if __name__ == "__main__":
    {"figures": figures, "baselines": baselines}[sys.argv[1]](*sys.argv[2:]) if sys.argv[1:] else timing()
