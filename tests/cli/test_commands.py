import contextlib
import csv
import io
import os
import signal
import subprocess
import sys
import time

import interfaces
import polars as pl
import pytest
import typer
from support import command

import veilrec
from veilrec.cli import app

IDS = ["007", "7", "NA", "a,b", "é", "-5", "@ada", "=1+1", "+cmd|x", *map(str, range(10, 21))]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("work")
    with (folder / "ratings.csv").open("w", newline="", encoding="utf-8") as file:
        rows = [(f"u{user}", IDS[(user + step * step) % len(IDS)]) for user in range(40) for step in range(6)]
        csv.writer(file).writerows([("user", "item"), *rows])
    (folder / "mine.csv").write_text("user,item\n0042,10\n")
    (folder / "empty.csv").touch()
    veilrec.train(folder / "ratings.csv", folder / "run", test="none", public_catalogue=True, quiet=True)
    return folder


@pytest.fixture(autouse=True)
def inside(folder, monkeypatch):
    monkeypatch.chdir(folder)


def test_train_says_what_it_read_and_what_it_guarantees(capsys):
    assert command("train", "ratings.csv", "--out", "said", "--epsilon", 2, "--public-catalogue") is None
    out, err = capsys.readouterr()
    assert "40 users" in err and "20 items" in err
    assert all(
        words in out for words in ("NDCG@10", "popularity", "epsilon 2", "per user", "trust", "per client")
    )
    metrics = veilrec.load("said").result["metrics"]
    assert f"rests on {metrics['test_rows']} test rows of {metrics['test_users']} users" in out


def test_train_says_how_many_items_were_too_rare_to_name():
    rows = [(user, item) for user in range(500) for item in ("a", "b", f"own {user % 250}")]
    run = veilrec.train(pl.DataFrame(rows, ["user", "item"], orient="row"), test="none", sums="direct")
    assert "never recommended: 250 (an exact count). --items or --public-catalogue" in str(run)


def test_options_win_over_the_settings_file(folder):
    (folder / "settings.toml").write_text('epsilon = 2\naggregation = "plain"\nmin-cohort = 3')
    command("train", "ratings.csv", "--out", "configured", "--config", "settings.toml", "--epsilon", "inf")
    settings = veilrec.load("configured").result["settings"]
    assert (settings["epsilon"], settings["aggregation"], settings["min_cohort"]) == ("inf", "plain", 3)


def test_recommend_keeps_ids_as_spelt_and_formulas_as_text(capsys):
    assert command("recommend", "run", "--history", "mine.csv", "--top", 50) is None
    header, *rows = csv.reader(io.StringIO(capsys.readouterr().out))
    assert header[:4] == ["user", "rank", "item", "score"]
    assert {row[0] for row in rows} == {"0042"}
    assert {row[2] for row in rows} == set(IDS) - {"10", "=1+1", "+cmd|x"} | {"'=1+1", "'+cmd|x"}


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("train missing.csv --out new", "missing.csv"),
        ("train empty.csv --out new", "empty"),
        ("train ratings.csv --out new --item-column film", "film"),
        ("train ratings.csv --out new --epsilon -1", "epsilon"),
        ("train ratings.csv --out new --config missing.toml", "missing.toml"),
        ("train mine.csv --out new", "min-cohort"),
        ("train ratings.csv --out run", "--overwrite"),
        ("train ratings.csv --out mine.csv", "not a run folder"),
        ("privacy-audit ratings.csv --out empty.csv", "--overwrite"),
        ("compare ratings.csv --out new/figures.json", "no folder new"),
        ("recommend new --history mine.csv", "not a run folder"),
        ("recommend run --history mine.csv --out mine.csv", "would replace the input"),
        ("recommend run --history mine.csv --out mine.csv --overwrite", "would replace the input"),
        ("recommend run --history mine.csv --out ratings.csv", "--overwrite"),
        ("recommend run --history mine.csv --out run/ledger.json --overwrite", "belongs to the run"),
        ("recommend run --history mine.csv --out run/audit.json", "belongs to the run"),
        ("compare ratings.csv --out ratings.csv --overwrite", "would replace the input"),
        ("compare ratings.csv --out run/result.json --overwrite", "belongs to the run"),
        ("privacy-audit ratings.csv --users empty.csv --out empty.csv --overwrite", "the input"),
        ("export run --out run --overwrite --not-private", "belongs to the run"),
        ("recommend run --history mine.csv --out nowhere/lists.csv", "cannot write"),
    ],
)
def test_a_mistake_gets_one_line_and_leaves_nothing(folder, words, cause):
    message = command(*words.split())
    assert message.startswith("error: ") and cause in message and "\n" not in message
    assert not (folder / "new").exists()


@pytest.mark.parametrize("name", ["lists.csv", "lists.parquet"])
def test_recommend_replaces_unasked_only_its_own_lists(tmp_path, name):
    out = tmp_path / name
    words = ("recommend", "run", "--history", "mine.csv", "--out", out)
    out.write_text("user,rank,item,score,my notes\n")
    assert "--overwrite" in command(*words) and "my notes" in out.read_text()
    assert command(*words, "--overwrite", "--explain") is None
    explained = out.read_bytes()
    assert command(*words) is None and out.read_bytes() != explained
    assert "the input" in command("recommend", "run", "--history", out, "--out", out)


def test_nothing_replaces_a_partys_files(tmp_path):
    for name in ("keys.json", "tls.pem"):
        (tmp_path / name).write_text("secret")
    for name in ("keys.json", "tls.pem"):
        assert "belongs to" in command(
            "recommend", "run", "--opt-out", "--out", tmp_path / name, "--overwrite"
        )
        assert (tmp_path / name).read_text() == "secret"


@pytest.mark.parametrize(
    "words",
    [
        "train ratings.csv --sums direct --public-catalogue",
        "attack ratings.csv --sums direct --attack random",
        "feedback ratings.csv --sums direct --cycles 1",
        "study study.toml --workers 1",
        "compare ratings.csv --reference popularity",
    ],
)
def test_exact_figures_are_for_their_owner_alone(folder, tmp_path, words):
    (folder / "study.toml").write_text(
        'data = "ratings.csv"\nseeds = 1\nreferences = []\npublic_catalogue = true'
    )
    tmp_path.chmod(0o755)
    out = tmp_path / "figures.json" if "compare" in words else tmp_path
    assert command(*words.split(), "--out", out) is None
    files = [out, *(path for path in tmp_path.rglob("*") if path.is_file() and path.suffix != ".lock")]
    assert len(files) > 1 and [path for path in files if path.stat().st_mode & 0o077] == []


def test_the_timing_table_has_every_command_and_call(monkeypatch):
    for name in ("parties", "serving"):
        monkeypatch.setattr(interfaces, name, lambda *_: contextlib.nullcontext())
    jobs = list(interfaces.chosen_jobs((0, 0, 0), []))
    titles, commands = " ".join(job.title for job in jobs), typer.main.get_command(app).commands
    assert all(
        f"`deploy {name}`" in titles or f"`{name}`" in titles for name in commands.pop("deploy").commands
    )
    assert all(f"`{name}`" in titles for name in commands)
    called = {job.words[0].replace("-", "_") for job in jobs if job.call}
    assert called == {name for name in veilrec.__all__ if name.islower()} - {"deploy"}


def test_help_loads_no_heavy_library():
    code = "import sys, veilrec.cli; print(*{'numpy', 'polars', 'torch', 'flwr'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == ""


def test_a_killed_command_resumes_and_leaves_no_worker(folder):
    words = ["train", "synthetic:users=600,items=60,rows=12000", "--out", "killed", "--workers", "2"]
    process = subprocess.Popen([sys.executable, "-m", "veilrec", *words], start_new_session=True)
    while not list(folder.glob("killed/unfinished/*.safetensors")):
        assert process.poll() is None
        time.sleep(0.01)
    process.send_signal(signal.SIGKILL)
    process.wait()
    assert command(*words[:-1], 1) is None
    assert 3.99 < veilrec.load("killed").ledger.spent <= 4
    with pytest.raises(ProcessLookupError):
        for _ in range(300):
            os.killpg(process.pid, 0)
            time.sleep(0.1)
