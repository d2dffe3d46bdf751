"""Made `format-1.tar.xz`: what a user of version 0.1.0 has on disk, and what that version printed for it.

Run it with that version installed, in an empty folder. The keys inside protect nothing.
"""

import contextlib
import json
import subprocess
import sys
import tarfile
from pathlib import Path
from unittest import mock

import numpy as np
from typer.testing import CliRunner

from veilrec.cli import app
from veilrec.privacy.journal import Journal

ITEMS = 24
TRAIN = "train history.csv --items items.csv --aggregation plain --epsilon 30 --workers 1"
printed = {}


def run(command):
    result = CliRunner().invoke(app, command.split(), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def remember(command):
    printed[command] = run(command)


def cut_off(command):
    """Stop the command as a kill would, as it is about to store its second noisy sum."""
    put, totals = Journal.put, []

    def put_or_die(journal, key, entry):
        totals.extend([key] * ("total" in entry))
        if len(totals) == 2:
            raise SystemExit(9)
        put(journal, key, entry)

    with mock.patch.object(Journal, "put", put_or_die):
        assert CliRunner().invoke(app, command.split()).exit_code == 9


def write_histories(name, users):
    """Even users like the first half of the items, and odd users the second."""
    random, half = np.random.default_rng(len(users)), ITEMS // 2
    rows = [
        f"{user},i{item + number % 2 * half}"
        for number, user in enumerate(users)
        for item in random.choice(half, 6, replace=False)
    ]
    Path(name).write_text("\n".join(["user,item", *rows, ""]))


def make_runs():
    run(f"{TRAIN} --out run")
    run("audit run --history history.csv --epsilon 2 --workers 1")
    run(f"{TRAIN} --out mult-vae --model mult-vae --rounds 3 --hidden 8 --rank 4")
    for name in ("run", "mult-vae"):
        remember(f"recommend {name} --history host.csv --top 5")
    cut_off(f"{TRAIN} --out unfinished")
    Path("study.toml").write_text(
        'data = "history.csv"\naggregation = "plain"\nreferences = []\nseeds = 1\n[sweep]\nepsilon = [4]\n'
    )
    run("study study.toml --out study --workers 1")


@contextlib.contextmanager
def running(*commands):
    started = [subprocess.Popen([sys.executable, "-m", "veilrec", *own.split()]) for own in commands]
    try:
        yield
    finally:
        for process in started:
            process.terminate()
            process.wait()


def make_federation(name, aggregation, aggregator, port, *, finished):
    run(
        f"deploy init {name} --items items.csv --min-cohort 3 --epsilon 4 --total-epsilon 8 "
        f"--reply-jitter 0.005 --aggregation {aggregation} "
        f"--server 127.0.0.1:{port} --aggregator 127.0.0.1:{port + 1}"
    )
    run(f"deploy enrol {name} phone")
    run(f"deploy enrol {name} host --users 6")
    run(f"deploy add {name}/phone --item i1 --item i7 --item i11 --attribute gender=F")
    run(f"deploy add {name}/host host.csv")
    clients = [f"deploy client {name}/{node}" for node in ("phone", "host")]
    with running(f"deploy {aggregator} {name}/{aggregator}", *clients):
        (run if finished else cut_off)(f"deploy server {name}/server --out {name}/run --wait 300")
    for party in ("server", aggregator, "phone", "host"):
        remember(f"deploy status {name}/{party} --json")
    for node in ("phone", "host"):
        remember(f"deploy export {name}/{node}")
        if finished:
            remember(f"deploy recommend {name}/{node} --top 5")


def anonymous(entry):
    entry.uid, entry.gid, entry.uname, entry.gname = 0, 0, "", ""
    return entry


Path("items.csv").write_text("item,title\n" + "".join(f"i{n},Film {n}\n" for n in range(ITEMS)))
write_histories("history.csv", [f"u{n}" for n in range(300)])
write_histories("host.csv", ["eve", "ann", "dan", "bob", "cat"])
make_runs()
make_federation("shares", "shares", "helper", 9710, finished=True)
make_federation("ckks", "ckks", "key-holder", 9720, finished=True)
make_federation("cut-off", "shares", "helper", 9730, finished=False)
Path("printed.json").write_text(json.dumps(printed, indent=1))
stored = sorted(Path().iterdir())
with tarfile.open("format-1.tar.xz", "w:xz") as archive:
    for path in stored:
        archive.add(path, filter=anonymous)
