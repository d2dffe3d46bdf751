"""Seconds for each command and Python call on a tiny, a usual and a ten-times synthetic input, as Markdown.

    python benchmarks/interfaces.py [tiny] [usual] [ten-times]

A cell is "cold / warm": the command in a new process, and the Python call in one that has made it before.
"""

import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import polars as pl
from common import cpu_seconds, run_command

import veilrec
from veilrec.data.synthetic import generate

SIZES = {
    "tiny": (1000, 100, 25_000),
    "usual": (6040, 3706, 1_000_000),
    "ten-times": (60_400, 3706, 10_000_000),
}


def write(folder, size):
    data = generate(*size)
    users, items = data.matrix.nonzero()
    rows = pl.DataFrame({"user": users, "item": pl.Series(data.catalogue.ids).gather(items)})
    rows.filter(pl.row_index() % 5 > 0).write_csv(folder / "train.csv")
    rows.gather_every(5).write_csv(folder / "test.csv")
    rows.head(20).drop("user").write_csv(folder / "mine.csv")
    pl.DataFrame({"item": data.catalogue.ids, **data.catalogue.attributes}).write_csv(folder / "items.csv")
    (folder / "study.toml").write_text(
        'data = "train.csv"\nseeds = 1\nreferences = []\n[sweep]\nepsilon = [1, 4]'
    )
    return data.catalogue.ids[0]


def jobs(folder, size):
    """Each job's command, and its Python call if it has one."""
    item, (users, items, _) = write(folder, size), size
    data, test, mine, run, out = (
        folder / name for name in ("train.csv", "test.csv", "mine.csv", "run", "out")
    )
    table, direct, quiet = folder / "items.csv", ["--sums", "direct", "--quiet"], {"quiet": True}
    fast, study = quiet | {"sums": "direct"}, folder / "study.toml"
    return {
        "`train`": (
            ["train", data, "--items", table, "--out", run, "--quiet"],
            lambda: veilrec.train(data, items=table, **quiet),
        ),
        "`train`, direct sums": (
            ["train", data, "--out", out / "a", *direct],
            lambda: veilrec.train(data, **fast),
        ),
        "`recommend`, one user": (
            ["recommend", run, "--history", mine, "--quiet"],
            lambda: veilrec.recommend(run, mine),
        ),
        "`recommend`, everyone": (
            ["recommend", run, "--history", data, "--out", folder / "lists.csv", "--quiet"],
            lambda: veilrec.recommend(run, data),
        ),
        "`similar`": (["similar", run, item], lambda: veilrec.similar(run, item)),
        "`factors`": (["factors", run], lambda: veilrec.factors(run)),
        "`audit`": (
            ["audit", run, "--history", data, "--test", test, "--quiet"],
            lambda: veilrec.audit(run, data, test, **quiet),
        ),
        "`attack`, direct sums": (
            ["attack", data, "--attack", "promote", "--out", out / "b", *direct],
            lambda: veilrec.attack(data, attack="promote", **fast),
        ),
        "`privacy-audit`, direct sums": (
            ["privacy-audit", data, *direct],
            lambda: veilrec.privacy_audit(data, **fast),
        ),
        "`feedback`, 2 cycles of direct sums": (
            ["feedback", data, "--cycles", 2, "--out", out / "c", *direct],
            lambda: veilrec.feedback(data, None, cycles=2, **fast),
        ),
        "`study`, 2 cells": (
            ["study", study, "--out", out / "d", "--quiet"],
            lambda: veilrec.study(study, **quiet),
        ),
        "`compare`, EASE": (["compare", data, "--reference", "ease", "--quiet"], None),
        "`plan`": (["plan", "--users", users, "--items", items], lambda: veilrec.plan(users, items)),
        "`--help`": (["--help"], None),
    }


def seconds(call):
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def against_implicit(folder):
    """Top 10 for every user from a loaded model, both on one thread and at the same rank."""
    from implicit.cpu.als import AlternatingLeastSquares
    from scipy.sparse import csr_matrix
    from threadpoolctl import threadpool_limits

    from veilrec.data.load import load_histories

    run = veilrec.load(folder / "run")
    histories = load_histories(folder / "train.csv", run.catalogue).matrix
    with threadpool_limits(1):
        peer, seen = (
            AlternatingLeastSquares(run.model.rank, iterations=1, num_threads=1),
            csr_matrix(histories),
        )
        peer.fit(seen, show_progress=False)
        theirs = cpu_seconds(lambda: peer.recommend(np.arange(seen.shape[0]), seen))
        ours = cpu_seconds(lambda: run.model.top(histories))
        one = min(seconds(lambda: veilrec.recommend(run, run.catalogue.ids[:50])) for _ in range(20))
    print(f"Everyone's top 10: {ours:.3f} s, implicit {theirs:.3f} s ({theirs / ours:.1f}x)")
    print(f"One user's top 10: {1e3 * one:.2f} ms")


def main():
    names, cells = sys.argv[1:] or list(SIZES), {}
    for name in names:
        with tempfile.TemporaryDirectory() as scratch:
            for job, (words, call) in jobs(Path(scratch), SIZES[name]).items():
                cell = f"{run_command(*words).seconds:.2f}"
                if call:
                    if job not in cells:
                        call()
                    cell += f" / {seconds(call):.2f}"
                cells.setdefault(job, []).append(cell)
                print(name, job, cell, file=sys.stderr)
            if name == "usual":
                against_implicit(Path(scratch))
    print(f"| Job | {' | '.join(names)} |\n|{'---|' * (len(names) + 1)}")
    for job, row in cells.items():
        print(f"| {job} | {' | '.join(row)} |")


if __name__ == "__main__":
    main()
