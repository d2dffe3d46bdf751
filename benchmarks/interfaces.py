"""Seconds for every command and public Python call, on four sizes of input, cold and warm.

python benchmarks/interfaces.py                                  everything, into benchmarks/interfaces.md
python benchmarks/interfaces.py --sizes tiny --jobs train deploy  a part, on the screen only
"""

import argparse
import contextlib
import io
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
import polars as pl
import psutil
from cluster import found_federation
from common import cpu_seconds, run_command
from deployment import VEILREC, running
from scipy.sparse import csr_matrix
from threadpoolctl import threadpool_limits

import veilrec
from veilrec.cli import app
from veilrec.data.load import load, load_histories
from veilrec.data.synthetic import generate

# Users, items and rows.
SIZES = {
    "tiny": (400, 100, 10_000),
    "usual": (1000, 1700, 100_000),
    "ten-times": (10_000, 1700, 1_000_000),
    "wide": (2000, 100_000, 40_000),
}
LIST_OPTIONS = {
    "no option": {},
    "`--exclude`": {"exclude": ["genres=Drama"]},
    "`--candidates`": {"candidates": range(0, 100_000, 20)},
    "`--allow-seen`": {"allow_seen": True},
    "`--max-item-risk`": {"max_item_risk": 0.5},
    "`--calibrate`": {"calibrate": 0.5},
    "`--demote`": {"demote": ["genres=Drama"]},
    "`--discover`": {"discover": 0.1},
    "`--risk-cap`": {"risk_cap": 0.2},
    "`--explain`": {"explain": True},
}
# Start-up is lost in a job that takes longer than this, so it is not run again warm.
LONGEST_REPEATED = 10
DESCRIBED = "\n".join("- {}: {:,} users, {:,} items, {:,} rows".format(name, *SIZES[name]) for name in SIZES)
INTRODUCTION = f"""# Every interface

Written by `python benchmarks/interfaces.py`, on synthetic data:

{DESCRIBED}

A cell is seconds of wall time, as cold / warm. Cold is the command in a new process. Warm is the Python call
of the same name, or else the command, in a process that has made it before. A job of over
{LONGEST_REPEATED} s is not repeated warm. Growth is ten-times over usual.

A deployment has one in 100 of the users, on two nodes on loopback. Its cold training includes the start of
every party, and its warm one finds the nodes and the helper or key holder running.
`embed` downloads its model once. Of the jobs that train, only `study` and `frontier` get the item table.
"""


@dataclass(frozen=True)
class Job:
    """`{n}` in the command counts the attempts, for a command that cannot be repeated as it is."""

    command: str
    call: Callable[[], object] | None = None
    note: str = ""

    @property
    def words(self):
        """The name of the command."""
        return self.command.split()[: 2 if self.command.startswith("deploy") else 1]

    @property
    def title(self):
        return ", ".join(filter(None, [f"`{' '.join(self.words)}`", self.note]))

    def cold(self):
        if self.command == "load":
            subprocess.run([sys.executable, "-c", "import veilrec; veilrec.load('run')"], check=True)
        else:
            run_command(*self.command.format(n=0).split())

    def warm(self, attempt):
        with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
            if self.call:
                self.call()
            elif app(self.command.format(n=attempt).split(), standalone_mode=False):
                sys.exit(f"veilrec {self.command} failed")


def write_inputs(size):
    data = generate(*size)
    users, items = data.matrix.nonzero()
    rows = pl.DataFrame({"user": users, "item": pl.Series(data.catalogue.ids).gather(items)})
    rows.filter(pl.row_index() % 5 > 0).write_csv("train.csv")
    rows.gather_every(5).write_csv("test.csv")
    rows.head(20).drop("user").write_csv("mine.csv")
    rows.filter(pl.col("user") < size[0] // 100).write_csv("deployed.csv")
    rows.filter(pl.col("user") < max(3, size[0] // 200)).write_csv("node.csv")
    pl.DataFrame({"item": data.catalogue.ids, **data.catalogue.attributes}).write_csv("items.csv")
    pl.read_csv("items.csv").head(100).write_csv("new-items.csv")
    Path("study.toml").write_text(
        'data = "train.csv"\nitems = "items.csv"\nseeds = 1\nreferences = []\nsweep.epsilon = [1, 4]'
    )
    veilrec.train("train.csv", "run", items="items.csv", sums="direct", quiet=True)


def local_jobs(users, items):
    data, quiet, direct = "train.csv", {"quiet": True}, {"quiet": True, "sums": "direct"}
    fast = f"{data} --sums direct --quiet"
    yield Job("--help")
    yield Job("demo --out demo-{n} --quiet", lambda: veilrec.demo(tempfile.mkdtemp(dir="."), **quiet))
    yield Job(f"plan --users {users} --items {items}", lambda: veilrec.plan(users, items))
    yield Job(f"train {data} --out shared --quiet", lambda: veilrec.train(data, **quiet))
    yield Job(f"train {fast} --out direct", lambda: veilrec.train(data, **direct), "direct sums")
    yield Job("load", lambda: veilrec.load("run"), "in Python only")
    yield Job(
        "recommend run --history mine.csv --quiet", lambda: veilrec.recommend("run", "mine.csv"), "one user"
    )
    yield Job(
        f"recommend run --history {data} --out lists.csv --quiet",
        lambda: veilrec.recommend("run", data),
        "everyone",
    )
    yield Job(
        "embed new-items.csv --out vectors.csv --quiet",
        lambda: veilrec.embed("new-items.csv", **quiet),
        "100 titles",
    )
    yield Job("similar run 1", lambda: veilrec.similar("run", 1))
    yield Job("factors run", lambda: veilrec.factors("run"))
    yield Job("export run --out published", lambda: veilrec.export("run", "published"))
    yield Job(
        f"audit run --history {data} --test test.csv --quiet",
        lambda: veilrec.audit("run", data, "test.csv", **quiet),
    )
    yield Job(
        f"compare {data} --reference ease --quiet", lambda: veilrec.compare(data, "ease", **quiet), "EASE"
    )
    yield Job(
        "study study.toml --out study --quiet",
        lambda: veilrec.study("study.toml", tempfile.mkdtemp(dir="."), **quiet),
        "2 cells",
    )
    yield Job(f"privacy-audit {fast}", lambda: veilrec.privacy_audit(data, **direct), "direct sums")
    yield Job(
        f"attack {fast} --attack promote --out attacked",
        lambda: veilrec.attack(data, attack="promote", **direct),
        "direct sums",
    )
    yield Job(
        f"feedback {fast} --cycles 2 --out loop",
        lambda: veilrec.feedback(data, cycles=2, **direct),
        "2 cycles of direct sums",
    )
    yield Job(
        f"frontier {data} --items items.csv --updates 8 --quiet",
        lambda: veilrec.frontier(data, items="items.csv", updates=8, **quiet),
        "8 updates",
    )


def deploy_jobs(users):
    """Each needs those before it."""
    yield Job("deploy keys keys-{n} --address 127.0.0.1:8701")
    yield Job(
        f"deploy init new-{{n}} --items items.csv --devices {users // 100}", note="a node for each user"
    )
    yield Job("deploy enrol new-0 late-{n}")
    yield Job("deploy revoke new-0 late-{n}")
    yield Job("deploy tokens new-0/server --count 1000")
    yield Job("deploy catalogue new-0/server items.csv", note="with no change")
    yield Job("deploy backup new-0/server --out backup.zip")
    yield Job("deploy restore restored-{n} backup.zip")
    yield Job("deploy rotate new-0/device-1")
    yield Job("deploy propose new-0/server --out proposal.json")
    yield Job("deploy accept new-0/helper proposal.json")
    with parties("ckks", "key-holder"):
        yield Job("deploy server ckks/server --out ckks-{n}", note="with `key-holder` and `client`")
    with parties("shares", "helper"):
        yield Job("deploy server shares/server --out shares-{n}", note="with `helper` and `client`")
        yield Job("deploy audit shares/server shares-0 --epsilon 1")
        yield Job("deploy health shares/helper")
        yield Job("deploy invite shares/server --out invitation-{n}.json")
        with serving("shares"):
            yield Job("deploy join joined-{n} invitation-0.json")
            yield Job("deploy sync joined-0", note="with no open round")
    yield Job("deploy status shares/server")
    for command in (
        "add {} node.csv",
        "recommend {}",
        "export {}",
        "withdraw {}",
        "rejoin {}",
        "erase {} --user {n}",
    ):
        yield Job(f"deploy {command.replace('{}', 'shares/device-1')}")


def parties(aggregation, aggregator):
    """Every party but the server. So few users would get no rounds of pairs unless they are asked for."""
    folder, data = Path(aggregation), load("deployed.csv")
    found_federation(
        folder, data, 2, aggregation=aggregation, total_epsilon=20, min_cohort=2, rounds=2, head=50
    )
    clients = ([*VEILREC, "client", node] for node in folder.glob("device-*"))
    return running([[*VEILREC, aggregator, folder / aggregator], *clients], folder / "log")


@contextlib.contextmanager
def serving(aggregation):
    """The server, once it listens again with the model of its first run."""
    folder = Path(aggregation)
    server = [*VEILREC, "server", folder / "server", "--out", f"{aggregation}-0", "--stay"]
    with running([server], folder / "log") as (process,):
        while not any(own.status == psutil.CONN_LISTEN for own in process.net_connections()):
            if process.poll() is not None:
                sys.exit("the server stopped")
            time.sleep(0.1)
        yield


def chosen_jobs(size, names):
    users, items, _ = size
    yield from (job for job in local_jobs(users, items) if not names or job.words[0].strip("-") in names)
    if not names or "deploy" in names:
        yield from deploy_jobs(users)


def seconds(call, *arguments):
    start = time.perf_counter()
    call(*arguments)
    return time.perf_counter() - start


def measure(job, is_first):
    """Cold and warm seconds. A job that fails has none, and loses no other job's."""
    try:
        cold = seconds(job.cold)
        if cold > LONGEST_REPEATED:
            return [cold]
        if is_first:
            job.warm(1)
        return [cold, seconds(job.warm, 2)]
    except (SystemExit, Exception):
        traceback.print_exc()
        return []


def against_implicit():
    """Top 10 for every user from a loaded model, both on one thread and at the same rank."""
    from implicit.cpu.als import AlternatingLeastSquares

    run = veilrec.load("run")
    histories = load_histories("train.csv", run.catalogue).matrix
    seen = csr_matrix(histories)
    with threadpool_limits(1):
        peer = AlternatingLeastSquares(run.result["choices"]["rank"] or 1, iterations=1, num_threads=1)
        peer.fit(seen, show_progress=False)
        theirs = cpu_seconds(lambda: peer.recommend(np.arange(seen.shape[0]), seen))
        ours = cpu_seconds(lambda: run.model.top(histories))
        one = min(seconds(veilrec.recommend, run, run.catalogue.ids[:50]) for _ in range(20))
    return (
        f"one user's top 10 takes {1e3 * one:.2f} ms. Everyone's takes {ours:.3f} s of CPU, "
        f"against {theirs:.3f} s for implicit at the same rank ({theirs / ours:.1f}x)."
    )


def wide_run(items):
    """A run on timed, short histories, and the first 1,000 of them."""
    data = generate(10_000, items, 200_000)
    data = replace(data, times=np.random.default_rng(0).random(data.matrix.nnz))
    run = veilrec.train(data, test="none", sums="direct", seed=0, workers=1, quiet=True)
    return run, data.keep_users(np.arange(len(data.users)) < 1000)


def wide_lists():
    """CPU time of `veilrec.recommend` on a loaded run, on one thread."""
    with threadpool_limits(1):
        run, _ = wide_run(20_000)
        history = list(run.catalogue.ids[:20])
        one = cpu_seconds(lambda: [veilrec.recommend(run, history) for _ in range(100)]) / 100
        yield f"- One user's top 10 among 20,000 items takes {1e3 * one:.2f} ms of CPU."
        run, histories = wide_run(100_000)
        times = {
            name: cpu_seconds(partial(veilrec.recommend, run, histories, **options), 2)
            for name, options in LIST_OPTIONS.items()
        }
    each = ", ".join(f"{name} {own:.2f}" for name, own in times.items())
    yield f"- 1,000 lists from 100,000 items take, in seconds of CPU: {each}."


def rounded(value):
    return np.format_float_positional(value, 3 if value >= 1 else 2, fractional=False, trim="-")


def table(timings, sizes):
    lines = [
        f"| Job | {' | '.join(size.capitalize() for size in sizes)} | Growth |",
        "|---" * (len(sizes) + 2) + "|",
    ]
    for title, row in timings.items():
        cells = [" / ".join(map(rounded, row[size])) or "failed" for size in sizes]
        pairs = zip(row.get("ten-times", ()), row.get("usual", ()), strict=False)
        growth = " / ".join(f"{more / less:.1f}x" for more, less in pairs)
        lines.append(f"| {title} | {' | '.join(cells)} | {growth} |")
    return "\n".join(lines)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--sizes", nargs="+", choices=SIZES, default=list(SIZES))
    names = sorted({job.words[0].strip("-") for job in local_jobs(0, 0)} | {"deploy"})
    parser.add_argument("--jobs", nargs="+", choices=names, default=[])
    arguments = parser.parse_args()
    timings, findings = {}, []
    for size in arguments.sizes:
        with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
            write_inputs(SIZES[size])
            with contextlib.closing(chosen_jobs(SIZES[size], arguments.jobs)) as jobs:
                for job in jobs:
                    row = timings.setdefault(job.title, {})
                    row[size] = measure(job, is_first=not row)
                    print(size, job.title, *map(rounded, row[size]), file=sys.stderr)
            if not arguments.jobs or "recommend" in arguments.jobs:
                findings.append(f"- From a loaded {size} model, {against_implicit()}")
    if not arguments.jobs or "recommend" in arguments.jobs:
        findings += wide_lists()
    text = "\n".join([table(timings, arguments.sizes), "", *findings, ""])
    print(text)
    if arguments.sizes == list(SIZES) and not arguments.jobs:
        Path(__file__).with_suffix(".md").write_text(f"{INTRODUCTION}\n{text}")
    if not all(cell for row in timings.values() for cell in row.values()):
        sys.exit("some jobs failed")


if __name__ == "__main__":
    main()
