import errno
import json
import os
import re
import shutil

import numpy as np
import polars as pl
import pytest
from filelock import FileLock

import veilrec
from veilrec import plugins
from veilrec.errors import StorageError
from veilrec.privacy.journal import Journal
from veilrec.privacy.ledger import Ledger
from veilrec.storage import MAX_STORED_BYTES, read_arrays
from veilrec.training import audits

DATA = "synthetic:users=300,items=60,rows=6000"


def train(out, data=DATA, **settings):
    return veilrec.train(data, out, **{"quiet": True, "aggregation": "plain", "epsilon": 20} | settings)


def files(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}


class Killed(BaseException):
    pass


def fail_at_write(monkeypatch, count, error):
    """Let `count` durable writes through, and raise `error` in each later one."""
    real, writes = os.replace, iter(range(count))

    def replace(*paths):
        if next(writes, None) is None:
            raise error
        real(*paths)

    monkeypatch.setattr(os, "replace", replace)


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    return train(tmp_path_factory.mktemp("run"), seed=1)


@pytest.fixture
def folder(finished, tmp_path):
    return shutil.copytree(finished.path, tmp_path / "run")


def test_a_run_holds_nothing_per_user(finished):
    assert {name for name in files(finished.path) if not name.endswith(".lock")} == {
        "catalogue.json",
        "ledger.json",
        "model.safetensors",
        "result.json",
        "settings.json",
    }
    arrays = [value for value in read_arrays(finished.path / "model.safetensors").values() if np.ndim(value)]
    assert arrays and all(300 not in np.shape(array) for array in arrays)
    formats = {path.stem: json.loads(path.read_text())["format"] for path in finished.path.glob("*.json")}
    assert formats == {"catalogue": 1, "ledger": 2, "result": 1, "settings": 1}


@pytest.mark.parametrize("overwriting", [False, True])
def test_a_run_cut_off_at_any_write_resumes_to_the_same_model(finished, tmp_path, monkeypatch, overwriting):
    old = train(tmp_path / "old", seed=2).path
    for count in range(100):
        out = shutil.copytree(old, tmp_path / str(count)) if overwriting else tmp_path / str(count)
        with monkeypatch.context() as patch:
            fail_at_write(patch, count, Killed())
            try:
                train(out, seed=1, overwrite=overwriting)
                break
            except Killed:
                pass
        resumed = train(out, seed=1, overwrite=overwriting)
        assert resumed.result["privacy"] == finished.result["privacy"]
        assert files(out)["model.safetensors"] == files(finished.path)["model.safetensors"]
    assert 8 < count < 99


def test_an_unseeded_run_resumes_from_the_sums_that_it_paid_for(tmp_path, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(Killed):
        fail_at_write(patch, 6, Killed())
        train(tmp_path)
    paid = list(Ledger.open(tmp_path / "ledger.json").charges)
    with pytest.raises(StorageError, match="unfinished"):
        veilrec.load(tmp_path)
    with pytest.raises(StorageError, match="started with epsilon = 20"):
        train(tmp_path, epsilon=2)
    with pytest.raises(StorageError, match="other data"):
        train(tmp_path, DATA + ",seed=9")

    released, put = [], Journal.put
    monkeypatch.setattr(
        Journal, "put", lambda self, key, entry: (released.append(key), put(self, key, entry))
    )
    run = train(tmp_path)
    assert list(run.ledger.charges)[:2] == paid
    assert paid[0] not in released and run.ledger.spent <= 20


def test_a_full_disk_loses_neither_the_old_run_nor_the_new_ones_spending(folder, monkeypatch):
    before = files(folder)
    with monkeypatch.context() as patch, pytest.raises(StorageError, match="No space left"):
        fail_at_write(patch, 5, OSError(errno.ENOSPC, "No space left on device"))
        train(folder, overwrite=True)
    assert files(folder) == before
    assert train(folder, overwrite=True).result["privacy"]["private"]


def test_a_run_is_replaced_only_when_asked_and_other_files_never(folder):
    (folder / "mine.csv").write_text("kept")
    before = files(folder)
    with pytest.raises(StorageError, match="--overwrite"):
        train(folder)
    assert files(folder) == before
    assert train(folder, overwrite=True, epsilon=3).ledger.budget.epsilon == 3
    assert (folder / "mine.csv").read_text() == "kept"


def test_overwriting_deletes_only_what_veilrec_wrote(folder):
    mine = [folder / name for name in ("replacement/notes.txt", "unfinished/mine.safetensors")]
    mine.append(folder / "replacement/unfinished/draft.json")
    for path in mine:
        path.parent.mkdir(exist_ok=True)
        path.write_text("kept")
    train(folder, overwrite=True)
    assert sorted(path for path in folder.glob("*/**/*") if path.is_file()) == sorted(mine)

    (folder / "replacement/settings.json").write_text("mine")
    with pytest.raises(StorageError, match="in the way"):
        train(folder, overwrite=True)
    assert (folder / "replacement/settings.json").read_text() == "mine"


TABLES = {
    "risk": lambda changed: {"item": ["1", "2"], "risk": [0.1, 0.9 if changed else 0.2]},
    "test": lambda changed: {"user": ["1"] * 30, "item": [str(item + 30 * changed) for item in range(30)]},
    "items": lambda changed: {"item": ["1", "2"], "genres": ["a", "b" if changed else "a"]},
    "users": lambda changed: {"user": ["1", "2"], "age": [30, 40 + changed]},
}


@pytest.mark.parametrize("name", TABLES)
@pytest.mark.parametrize("as_frame", [False, True])
def test_a_run_resumes_only_with_the_same_tables(tmp_path, monkeypatch, name, as_frame):
    def attempt(changed):
        table = pl.DataFrame(TABLES[name](changed))
        table.write_csv(tmp_path / "table.csv")
        return train(tmp_path / "run", **{name: table if as_frame else tmp_path / "table.csv"})

    with monkeypatch.context() as patch, pytest.raises(Killed):
        fail_at_write(patch, 6, Killed())
        attempt(changed=False)
    with pytest.raises(StorageError, match="cannot resume"):
        attempt(changed=True)
    assert attempt(changed=False).ledger.spent <= 20


def test_a_run_resumes_only_with_the_same_plugins(tmp_path, monkeypatch):
    monkeypatch.setattr(plugins, "_loaded", {})
    plugins.Plugin("mine.py", b"RANK = 1").install()
    with monkeypatch.context() as patch, pytest.raises(Killed):
        fail_at_write(patch, 6, Killed())
        train(tmp_path)
    plugins.Plugin("mine.py", b"RANK = 2").install()
    with pytest.raises(StorageError, match="other plugins"):
        train(tmp_path)


def test_an_audit_keeps_training_out_and_refuses_a_run_that_was_replaced(folder, monkeypatch):
    stale, keep_paid = veilrec.load(folder), audits.keep_paid

    def overlapping(*arguments):
        with pytest.raises(StorageError, match="another process"):
            train(folder, overwrite=True)
        keep_paid(*arguments)

    monkeypatch.setattr(audits, "keep_paid", overlapping)
    veilrec.audit(folder, DATA, epsilon=1, quiet=True)
    assert len(veilrec.load(folder).result["audits"]) == 1
    train(folder, overwrite=True)
    with pytest.raises(StorageError, match="another run"):
        veilrec.audit(stale, DATA, epsilon=1, quiet=True)


def test_an_audit_cut_off_at_any_write_leaves_no_file_that_states_less_than_the_ledger(tmp_path, monkeypatch):
    whole = train(tmp_path / "whole", epsilon=4)
    veilrec.audit(whole, DATA, quiet=True)
    for count in range(100):
        out = shutil.copytree(whole.path, tmp_path / str(count))
        with monkeypatch.context() as patch:
            fail_at_write(patch, count, Killed())
            try:
                veilrec.audit(out, DATA, epsilon=2, seed=0, quiet=True)
                break
            except Killed:
                pass
        spent = Ledger.open(out / "ledger.json").spent
        for name in ("result.json", "audit.json"):
            stated = json.loads((out / name).read_text())["privacy"]
            assert stated["epsilon"] >= spent and (spent <= 4 or not stated["private"])
        assert (
            float(re.search(r"<b>([\d.]+)</b>, with delta", (out / "report.html").read_text())[1])
            > spent - 0.01
        )
    assert spent > 4.5 and count < 99


def test_a_result_that_lags_behind_its_ledger_is_shown_with_the_ledgers_total(folder):
    before = (folder / "result.json").read_bytes()
    total = veilrec.audit(folder, DATA, epsilon=9, quiet=True)["privacy"]["epsilon"]
    (folder / "result.json").write_bytes(before)
    assert veilrec.load(folder).result["privacy"]["epsilon"] == total > 21


def test_a_folder_of_something_else_is_left_alone(tmp_path):
    (tmp_path / "result.json").write_text("mine")
    with pytest.raises(StorageError, match="not a run folder"):
        train(tmp_path, overwrite=True)
    assert files(tmp_path) == {"result.json": b"mine"}


def test_two_processes_cannot_train_in_one_folder(tmp_path):
    with FileLock(tmp_path / ".training.lock"), pytest.raises(StorageError, match="another process"):
        train(tmp_path)


@pytest.mark.parametrize("name", ["result.json", "model.safetensors", "catalogue.json", "ledger.json"])
@pytest.mark.parametrize("damage", ["missing", "cut", "flipped"])
def test_damage_is_named(folder, name, damage):
    content = bytearray((folder / name).read_bytes())
    content[-2] ^= 0x10
    (folder / name).unlink()
    if damage != "missing":
        (folder / name).write_bytes(content[: len(content) // 2] if damage == "cut" else content)
    with pytest.raises(StorageError, match=f"{name}|unfinished"):
        veilrec.load(folder)


@pytest.mark.parametrize("name", ["result.json", "model.safetensors", "catalogue.json", "ledger.json"])
def test_an_oversized_file_is_refused_unread(folder, name):
    os.truncate(folder / name, MAX_STORED_BYTES + 1)
    with pytest.raises(StorageError, match=f"{name} is over the limit"):
        veilrec.load(folder)


@pytest.mark.parametrize(
    ("old", "new"), [('"defence"', '"defense"'), ('"files"', '"x"'), pytest.param("{", "[" * 9999, id="deep")]
)
def test_a_result_with_a_wrong_part_is_named(folder, old, new):
    (folder / "result.json").write_text((folder / "result.json").read_text().replace(old, new, 1))
    with pytest.raises(StorageError, match=r"result\.json is damaged"):
        veilrec.load(folder)
