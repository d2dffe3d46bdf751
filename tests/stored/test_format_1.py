"""What version 0.1.0 stored opens whole. `make_format_1.py` made the archive with that version."""

import contextlib
import csv
import io
import json
import socket
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest
from typer.testing import CliRunner

import veilrec
from veilrec.cli import app

ARCHIVE = Path(__file__).with_name("format-1.tar.xz")
with tarfile.open(ARCHIVE) as _archive:
    PRINTED = json.load(_archive.extractfile("printed.json"))


@pytest.fixture(autouse=True)
def stored(tmp_path, monkeypatch):
    with tarfile.open(ARCHIVE) as archive:
        archive.extractall(tmp_path, filter="tar")
    monkeypatch.chdir(tmp_path)


def run(command):
    result = CliRunner().invoke(app, command.split(), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def printed_by(verb):
    return [command for command in PRINTED if verb in command.split()]


def rows(text):
    """By user, and otherwise in the order printed."""
    return sorted(csv.DictReader(io.StringIO(text)), key=lambda row: row["user"])


def charges(folder):
    return json.loads(Path(folder, "ledger.json").read_text())["charges"]


@pytest.mark.parametrize("command", printed_by("recommend"))
def test_lists_are_the_same(command):
    now, then = rows(run(command)), rows(PRINTED[command])
    scores = [[float(row.pop("score")) for row in own] for own in (now, then)]
    assert now == then != []
    assert scores[0] == pytest.approx(scores[1], rel=1e-3, abs=1e-5)


@pytest.mark.parametrize("command", printed_by("export"))
def test_a_device_has_its_histories(command):
    then = rows(PRINTED[command])
    assert [{name: row[name] for name in then[0]} for row in rows(run(command))] == then


@pytest.mark.parametrize("command", printed_by("status"))
def test_a_party_has_spent_what_it_had(command):
    now, then = json.loads(run(command)), json.loads(PRINTED[command])
    spent = [own.pop("privacy")["epsilon"] for own in (now, then)]
    assert spent[0] == pytest.approx(spent[1], rel=1e-6) and spent[0] > 0
    assert {name: now[name] for name in then} == then


@pytest.mark.parametrize("folder", ["run", "mult-vae", "shares/run", "ckks/run"])
def test_a_run_has_spent_what_it_had(folder):
    then, opened = json.loads(Path(folder, "result.json").read_text()), veilrec.load(folder)
    assert opened.ledger.spent == pytest.approx(then["privacy"]["epsilon"], rel=1e-6)
    assert "epsilon" in str(opened) and len(opened.catalogue) == 24


def test_another_audit_adds_to_the_one_that_was_paid_for():
    before, paid = veilrec.load("run").ledger.spent, charges("run")
    run("audit run --history history.csv --epsilon 1 --workers 1")
    assert veilrec.load("run").ledger.spent > before > 30
    assert len(veilrec.load("run").result["audits"]) == 2
    assert all(key in charges("run") for key in paid)


def test_an_unfinished_run_resumes_and_pays_for_nothing_twice():
    paid = list(charges("unfinished"))
    run("train history.csv --items items.csv --aggregation plain --epsilon 30 --workers 1 --out unfinished")
    assert len(paid) == 2 and list(charges("unfinished"))[:2] == paid
    assert veilrec.load("unfinished").ledger.spent == pytest.approx(30, rel=1e-3)


def test_a_study_goes_on_in_its_folder_and_keeps_its_cells():
    """A cell's key covers veilrec's source, so a new version computes it again, beside the old one."""
    cells = {path: path.read_bytes() for path in Path("study/cells").iterdir()}
    Path("study/results.csv").unlink()
    run("study study.toml --out study --workers 1")
    assert cells and all(path.read_bytes() == content for path, content in cells.items())
    assert "ndcg" in Path("study/results.csv").read_text()


def free_address():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        return f"127.0.0.1:{taken.getsockname()[1]}"


@contextlib.contextmanager
def running(*commands):
    started = [subprocess.Popen([sys.executable, "-m", "veilrec", *own.split()]) for own in commands]
    try:
        yield
    finally:
        for process in started:
            process.kill()
            process.wait()


@pytest.mark.parametrize(
    ("name", "aggregator", "job"),
    [("cut-off", "helper", "--out cut-off/run"), ("ckks", "key-holder", "--out again")],
)
def test_a_federation_goes_on_with_its_keys_and_ledgers(name, aggregator, job):
    paid, here, there = list(charges(f"{name}/server")), free_address(), free_address()
    clients = [f"deploy client {name}/{node} --server {here}" for node in ("phone", "host")]
    with running(f"deploy {aggregator} {name}/{aggregator} --listen {there}", *clients):
        # In a process of its own, a server that fails can leave nothing behind in the tests' process.
        server = f"deploy server {name}/server {job} --listen {here} --aggregator {there} --wait 120"
        subprocess.run([sys.executable, "-m", "veilrec", *server.split(), "--patience", "60"], check=True)
    assert veilrec.load(job.split()[1]).ledger.spent == pytest.approx(4, rel=1e-3)
    ledgers = [list(charges(f"{name}/{party}")) for party in ("server", aggregator, "phone", "host")]
    assert all(own == ledgers[0] for own in ledgers) and ledgers[0][: len(paid)] == paid != ledgers[0]


def test_a_run_is_exported_once_its_items_are_known_to_be_public():
    with pytest.raises(veilrec.VeilrecError, match="--public-catalogue"):
        veilrec.export("run", "published")
    for folder, declared in (("run", True), ("shares/run", False)):
        veilrec.export(folder, "published", public_catalogue=declared)
        assert veilrec.recommend("published", opt_out=True).equals(veilrec.recommend(folder, opt_out=True))


def test_an_exact_audit_leaves_the_private_one_that_was_stored():
    paid = Path("run/audit.json").read_bytes()
    run("audit run --history history.csv")
    assert Path("run/audit.json").read_bytes() == paid and Path("run/exact-audit.json").exists()


@pytest.mark.parametrize(("name", "aggregator"), [("shares", "helper"), ("ckks", "key-holder")])
def test_a_federation_takes_new_items_and_keys_and_loses_nothing(name, aggregator):
    parties = [f"{name}/{party}" for party in (aggregator, "server", "phone", "host")]
    shown = [f"deploy {verb} {name}/{node}" for verb in ("export", "recommend") for node in ("phone", "host")]
    paid, before = list(map(charges, parties)), list(map(run, shown))
    ids = json.loads(Path(name, "server/federation.json").read_text())["items"]
    Path("more.csv").write_text("\n".join(["item", *ids, "newer"]))
    run(f"deploy catalogue {name}/server more.csv")
    run(f"deploy rotate {name}/{aggregator}")
    run(f"deploy propose {name}/server --card {name}/{aggregator}/next-keys/card.json --out proposal.json")
    assert all("Version 2 is in force" in run(f"deploy accept {party} proposal.json") for party in parties)
    assert list(map(charges, parties)) == paid and all(paid)
    assert list(map(run, shown[:2])) == before[:2]
    assert [rows(run(command))[0]["item"] for command in shown[2:]] == [
        rows(own)[0]["item"] for own in before[2:]
    ]
