"""The figures of docs/results/audit.md: the default trainer on MovieLens-1M at epsilon 4.

VEILREC_DATA=FOLDER python benchmarks/audit.py [lists] [private] [training] [explain] [speed] [feedback]

FOLDER holds ml-1m/ and ml-1m-violence.csv. The noise is seeded, and is that of a server and one helper.
"""

import os
import resource
import subprocess
import sys
import tempfile
import time
import timeit
from functools import cache
from pathlib import Path
from unittest import mock

import numpy as np
import polars as pl
from memory_sums import MemoryCollector, direct_sums

import veilrec
from veilrec.api.measuring import feedback as feedback_loop
from veilrec.client.explanation import reasons
from veilrec.client.ranking import Ranker
from veilrec.crypto.randomness import Randomness
from veilrec.data.load import load
from veilrec.data.options import DataOptions
from veilrec.data.split import Split, hold_out
from veilrec.evaluation import query
from veilrec.evaluation.exact import exact_audit
from veilrec.evaluation.exposure import as_matrix
from veilrec.evaluation.figures import intervals, values
from veilrec.evaluation.plan import measure
from veilrec.evaluation.private import private_audit
from veilrec.privacy.accounting import Budget
from veilrec.privacy.ledger import Ledger
from veilrec.privacy.users import Users
from veilrec.report.comparisons import feedback_text
from veilrec.simulations.audit import exact_figures, prepare
from veilrec.simulations.options import ComparisonOptions
from veilrec.training.job import Training
from veilrec.training.options import TrainingSettings

DATA = Path(os.environ["VEILREC_DATA"])
MOVIES, RISK = DATA / "ml-1m", str(DATA / "ml-1m-violence.csv")
SEEDS, TRIALS = (0, 1, 2), 200
PLAIN = {"aggregation": "plain", "workers": 1, "quiet": True}
GENDER = {"group": "gender", "group_names": "F,M"}


@cache
def split():
    return hold_out(load(MOVIES), DataOptions(), 0)


@cache
def trained(seed, **settings):
    data = split().train
    users = Users.of(data.matrix, data.user_attributes, split().test if "max_recgap" in settings else None)
    protocol, ledger = direct_sums(users, 4).protocol, Ledger(Budget(4, 1e-5))
    job = Training(data.catalogue, TrainingSettings(**settings), protocol, ledger, f"{seed:x}")
    return job.run(MemoryCollector(users, Randomness.seeded(seed))).trained


def row(name, models, **options):
    audits = [exact_figures(model, split(), risk=RISK, **options) for model in models]
    figures = pl.DataFrame(
        {
            "ndcg": own["accuracy"]["ndcg@10"],
            **{group: own["fairness"]["groups"][group]["ndcg@10"] for group in "FM"},
            "recgap": own["fairness"]["recgap"]["ndcg@10"],
            "cvar": own["health"]["cvar"]["0.95"],
            "delta": own["popularity"]["deltas"]["mean"],
            "coverage": own["catalogue"]["coverage"],
        }
        for own in audits
    )
    print(f"{name:<26}", *(f"{key} {mean:.4f}" for key, mean in figures.mean().row(0, named=True).items()))


def lists():
    models = [trained(seed).model for seed in SEEDS]
    row("none", models)
    for name, levels in (
        ("risk_cap", (0.6, 0.54, 0.515)),
        ("max_item_risk", (0.8,)),
        ("calibrate", (0.2, 0.47)),
        ("discover", (0.07,)),
        ("demote", (["genres=Action"],)),
    ):
        for level in levels:
            row(f"{name} {level}", models, **{name: level})
    row("opt_out", models, opt_out=True)


def training():
    row("none", [trained(seed).model for seed in SEEDS])
    row("rebalance", [trained(seed, rebalance=True, **GENDER).model for seed in SEEDS])
    gated = [trained(seed, risk=RISK, max_cvar=1, max_recgap=1, **GENDER) for seed in SEEDS]
    row("gate", [own.model for own in gated])
    print(*(check["sentence"] for check in gated[0].choices["gate"]["checks"]), sep="\n")
    whole = exact_figures(gated[0].model, Split(load(MOVIES), None))
    print(f"RecGap as the gate finds it with no test items: {whole['fairness']['recgap']['ndcg@10']:.3f}")


def flat(tree, prefix=""):
    if not isinstance(tree, dict):
        return {prefix: tree}
    return {path: leaf for key, own in tree.items() for path, leaf in flat(own, f"{prefix}/{key}").items()}


def private():
    model = trained(0).model
    ranker, plan, users = prepare(model, split(), ComparisonOptions(risk=RISK))
    exact, measured = flat(values(exact_audit(users, ranker.top, plan))), {}

    def remembered(plan, top, batch):
        """The users' own values are the same in every trial. Only the noise differs."""
        key = batch.histories.indptr.tobytes()
        return measured.get(key) or measured.setdefault(key, measure(plan, top, batch))

    rows = []
    with mock.patch.object(query, "measure", remembered):
        for trial in range(TRIALS):
            tree = private_audit(direct_sums(users, 1, seed=trial), model, plan)
            found = flat(values(tree))
            rows += [
                (path, abs(found[path] - exact[path]), high - low, low <= exact[path] <= high)
                for path, (low, high) in flat(intervals(tree)).items()
            ]
    table = pl.DataFrame(rows, ["figure", "error", "width", "covered"], orient="row").group_by("figure")
    table = table.agg(
        pl.mean("error", "width", "covered"), p95=pl.quantile("error", 0.95), told=pl.len() / TRIALS
    )
    for path, *numbers in table.sort("figure").rows():
        print(f"{path:<42} exact {exact[path]:.4f}", *map("{} {:.4f}".format, table.columns[1:], numbers))
    print(
        f"{len(table)} figures; covered {table['covered'].mean():.3f}, at least {table['covered'].min():.3f}"
    )


def explain():
    for kind in "mf", "mult-vae":
        named, random = score_falls(trained(0, model=kind).model, split().train.matrix[:500])
        print(
            f"{kind}: the score falls {named.mean() / random.mean():.1f} times as much without the named "
            f"items as without random learned ones, and more in {(named > random).mean():.1%} of cases"
        )


def score_falls(model, histories):
    ranker, rng, falls = Ranker(model), np.random.default_rng(0), []
    made = ranker.lists(histories)
    for own, items, named in zip(
        histories.tolil().rows, made.items, reasons(ranker, Users.of(histories), made), strict=True
    ):
        learned = np.intersect1d(own, model.learned)
        for item, causes in zip(items, named, strict=True):
            removed = [[], causes, rng.choice(learned, (causes >= 0).sum(), replace=False)]
            kept = np.array([np.where(np.isin(own, gone), -1, own) for gone in removed])
            scores = model.scores(Users.of(as_matrix(kept, histories.shape[1])))[:, item]
            falls.append(scores[0] - scores[1:])
    return np.transpose(falls)


def speed():
    data = split().train
    with tempfile.TemporaryDirectory() as folder:
        for name, matrix in (("train", data.matrix), ("test", split().test[:, : len(data.catalogue)])):
            rows, columns = matrix.nonzero()
            frame = {"user": np.array(data.users)[rows], "item": np.array(data.catalogue.ids)[columns]}
            pl.DataFrame(frame).write_csv(f"{folder}/{name}.csv")
        run = veilrec.train(data, f"{folder}/run", test="none", **PLAIN)
        tables = ["--users", MOVIES / "users.dat", "--risk", RISK]
        command = [
            sys.executable,
            "-m",
            "veilrec",
            "audit",
            "run",
            "--history",
            "train.csv",
            "--test",
            "test.csv",
        ]
        before, started = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]), time.perf_counter()
        subprocess.run([*command, *tables], cwd=folder, check=True, capture_output=True)
        used = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before
        print(
            f"exact audit with report: {time.perf_counter() - started:.1f} s, {used:.1f} s of processor time"
        )
    ids = [data.catalogue.ids[item] for item in data.matrix[:1].indices]
    seconds = timeit.timeit(lambda: veilrec.recommend(run, ids), number=1000, timer=time.process_time)
    print(f"one user's top 10: {seconds:.2f} ms")


def feedback():
    settings = PLAIN | {"risk": RISK, "seed": 0}
    for options in ({}, {"risk_cap": 0.6, "discover": 0.07}):
        print(options, feedback_text(feedback_loop(MOVIES, **settings, **options)), sep="\n")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (lists, private, training, explain, speed, feedback)}
    for name in sys.argv[1:] or parts:
        print(f"== {name}")
        parts[name]()
