import json
import math
import signal
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pandas as pd
import polars as pl
import pytest
from scipy import stats
from support import command

import veilrec
from veilrec.data.load import load
from veilrec.errors import SettingsError, StorageError, VeilrecError
from veilrec.options import parse, read_toml
from veilrec.plugins import load as load_plugin
from veilrec.simulations.study import cells, running, store
from veilrec.simulations.study.design import StudyFile, points_of

DATA = "synthetic:users=500,items=60,rows=9000"
SMALL = {"data": DATA, "seeds": 1, "references": [], "epsilon": 8}
EXAMPLES = Path(__file__).parents[2] / "examples" / "studies"


def study(out=None, **design):
    return veilrec.study(SMALL | design, out, workers=1, quiet=True)


def sweep(out=None, workers=1, **design):
    fixed = {name: value for name, value in SMALL.items() if name != "epsilon"}
    return veilrec.study(fixed | design, out, workers=workers, quiet=True)


@pytest.fixture
def no_report(monkeypatch):
    monkeypatch.setattr(running, "write_report", lambda *_, **__: None)


@pytest.fixture
def ran(no_report):
    """The cells that have been run in this process."""
    with mock.patch.object(cells.Cell, "run", autospec=True, side_effect=cells.Cell.run) as run:
        yield run


def write_rows(path, keep=lambda table: table):
    data = load(DATA)
    users, items = data.matrix.nonzero()
    keep(pd.DataFrame({"user": users, "item": items})).to_csv(path, index=False)


def test_a_study_writes_its_tables_figures_and_labels(tmp_path, capsys):
    (tmp_path / "s.toml").write_text(
        f'data = "{DATA}"\nseeds = [3, 4]\npdf = true\n[sweep]\nepsilon = [2, inf]'
    )
    out = tmp_path / "out"
    assert command("study", tmp_path / "s.toml", "--out", out, "--workers", 1) is None
    printed = capsys.readouterr()
    assert "left" in printed.err and "NOT PRIVATE" in printed.out

    results = pl.read_parquet(out / "results.parquet")
    assert results["ndcg@10"].to_list() == pl.read_csv(out / "results.csv")["ndcg@10"].to_list()
    assert results["series"].to_list() == [None] * 4 + ["popularity"] * 2 + ["local-only"] * 2 + ["ease"] * 2
    assert (
        results.select("recgap", "coverage", "cvar", "exposure of major").null_count().sum_horizontal()[0]
        == 0
    )
    private = results.filter(epsilon=2)
    assert set(private.select("unit", "sums", "noise_source").rows()) == {("user", "direct", "seeded")}

    mean = pl.read_csv(out / "summary.csv").filter(epsilon=2, metric="ndcg@10").row(0, named=True)
    interval = stats.ttest_1samp(private["ndcg@10"].to_list(), 0).confidence_interval()
    assert (mean["low"], mean["high"]) == pytest.approx(interval)

    names = ("ndcg", "recgap", "coverage", "gini", "cvar", "bytes_up", "cpu_seconds", "pareto")
    assert all((out / "figures" / f"{name}.pdf").read_bytes().startswith(b"%PDF") for name in names)
    for name in ("report.html", "table.tex", "study.json", "figures/ndcg.svg"):
        text = " ".join((out / name).read_text().split())
        assert all(word in text for word in ("Direct sums", "seeded", "helper")), name
    recorded = json.loads((out / "study.json").read_text())
    assert recorded["seeds"] == [3, 4] and recorded["versions"]["numpy"] and recorded["data"][0]["sha256"]


def test_a_cell_is_the_run_that_train_makes_with_its_seed():
    cell = study(seeds=[7], dropout=0.1).cells.row(0, named=True)
    run = veilrec.train(DATA, epsilon=8, seed=7, dropout=0.1, sums="direct", quiet=True).result
    assert cell["ndcg@10"] == pytest.approx(run["metrics"]["ndcg@10"], abs=1e-12)
    assert cell["epsilon_spent"] == run["privacy"]["epsilon"]


def test_a_cell_is_the_run_that_attack_makes_with_its_seed():
    settings = {"attack": "promote", "defense": "none"}
    cell = study(seeds=[7], **settings).cells.row(0, named=True)
    run = veilrec.attack(DATA, epsilon=8, seed=7, sums="direct", quiet=True, **settings)
    assert cell["target_exposure"] == run.result["attack"]["runs"]["attacked"]["er@10"] > 0


def test_a_cells_recgap_gate_is_given_the_test_items(tmp_path, no_report):
    names = ",".join(sorted(set(load(DATA).user_attributes["group"])))
    settings = {"group": "group", "group_names": names, "max_recgap": 1, "epsilon": math.inf}
    metrics = study(tmp_path, **settings).cells.row(0, named=True)
    (cell,) = json.loads((tmp_path / "study.json").read_text())["cells"]
    (check,) = cell["choices"]["gate"]["checks"]
    assert check["value"] == pytest.approx(metrics["recgap"], abs=1e-6)


def test_series_sweep_attacks_defences_and_mitigations():
    series = {
        "attacked": {"sweep": {"attack": ["none", "scale"], "defense": ["default", "none"]}},
        "robust": {"aggregation": "plain", "silos": 5, "noise-at": "silo", "defense": "median"},
        "capped": {"sweep": {"risk_cap": ["none", 0.3]}},
    }
    result = study(series=series, x="epsilon")
    table = result.cells
    assert not result.failures and table["sums"].to_list() == ["direct"] * 4 + ["protocol"] + ["direct"] * 2
    assert table["rejected_reports"].gt(0).to_list()[:4] == [False, False, True, False]
    assert table["target_exposure"].null_count() == 0
    assert table["cvar"][6] <= 0.3 < table["cvar"][5]
    assert "For robust, epsilon is 8 per user, at delta 1e-05; trust: the user's own silo" in str(result)


def test_only_cells_that_changed_run_again(tmp_path, ran):
    first = sweep(tmp_path, sweep={"epsilon": [4, 8]})
    assert sweep(tmp_path, sweep={"epsilon": [4, 8]}, title="Other").cells.equals(first.cells)
    assert ran.call_count == 2
    sweep(tmp_path, sweep={"epsilon": [4, 8, 16]})
    assert ran.call_count == 3
    sweep(tmp_path, sweep={"epsilon": [4, 8]}, dropout=0.2)
    assert ran.call_count == 5
    with mock.patch.object(store, "_source_digest", lambda: "edited"):
        sweep(tmp_path, sweep={"epsilon": [4]})
    with mock.patch.object(store, "_versions", lambda: {"numpy": "99"}):
        sweep(tmp_path, sweep={"epsilon": [4]})
    assert ran.call_count == 7


@pytest.mark.parametrize("changed", ["rows.csv", "test.csv", "risk.csv", "users.csv", "plugin.py"])
def test_a_changed_file_is_never_served_from_an_old_result(tmp_path, ran, changed):
    write_rows(tmp_path / "rows.csv", lambda table: table[table.index % 5 > 0])
    write_rows(tmp_path / "test.csv", lambda table: table[table.index % 5 == 0])
    (tmp_path / "risk.csv").write_text("item,risk\n1,0.5\n2,0.1\n3,0.9\n")
    (tmp_path / "users.csv").write_text("user,group\n1,a\n2,b\n3,a\n")
    (tmp_path / "plugin.py").write_text("A = 1\nB = 2\n")
    design = tmp_path / "s.toml"
    tables = "".join(f'{name} = "{name}.csv"\n' for name in ("test", "risk", "users"))
    design.write_text(f'{tables}data = "rows.csv"\nplugins = ["plugin.py"]\nseeds = 1\nreferences = []')
    for _ in range(2):
        assert not veilrec.study(design, tmp_path / "out", workers=1, quiet=True).failures
    path = tmp_path / changed
    path.write_text("".join(path.read_text().splitlines(keepends=True)[:-1]))
    veilrec.study(design, tmp_path / "out", workers=1, quiet=True)
    assert ran.call_count == 2


def test_a_table_given_as_a_frame_counts_by_its_content(tmp_path, ran):
    for risk in (0.1, 0.1, 0.9):
        found = sweep(tmp_path, risk=pd.DataFrame({"item": ["1"], "risk": [risk]}))
        assert found.cells["mean_risk"][0] == pytest.approx(risk)
    assert ran.call_count == 2


def test_a_damaged_cell_runs_again(tmp_path, ran):
    ndcg = study(tmp_path).cells["ndcg@10"][0]
    (stored,) = (tmp_path / "cells").iterdir()
    for damaged in ("{", stored.read_text().replace(str(ndcg), "0.9")):
        stored.write_text(damaged)
        assert study(tmp_path).cells["ndcg@10"][0] == ndcg
    assert ran.call_count == 3


def test_a_killed_study_resumes(tmp_path, faulty_plugin, ran):
    plugin = faulty_plugin("epsilon == 3 and 'DIE' in os.environ and os.kill(os.getpid(), signal.SIGKILL)")
    design = {"model": "faulty", "plugins": [plugin], "sweep": {"epsilon": [1, 2, 3, 4]}}
    whole = {"data": DATA, "seeds": 1, "references": []} | design
    # The checkout may be edited while the tests run, which would rightly void the finished cells.
    code = f"""
import os, veilrec.simulations.study.store as store, veilrec
os.environ["DIE"], store._source_digest = "", lambda: "{store._source_digest()}"
veilrec.study({whole}, "out", workers=1, quiet=True)
"""
    assert subprocess.run([sys.executable, "-c", code], cwd=tmp_path).returncode == -signal.SIGKILL
    resumed = sweep(tmp_path / "out", **design)
    assert [call.args[0].settings.epsilon for call in ran.call_args_list] == [3, 4]
    assert resumed.cells["ndcg@10"].equals(sweep(**design).cells["ndcg@10"])


def test_a_cell_that_fails_or_kills_its_worker_loses_no_other(tmp_path, faulty_plugin, no_report):
    plugin = faulty_plugin("os._exit(1) if epsilon == 2 else 1 / (epsilon - 3)")
    result = sweep(tmp_path / "out", 2, model="faulty", plugins=[plugin], sweep={"epsilon": [1, 2, 3, 4]})
    assert result.cells["ndcg@10"].is_null().to_list() == [False, True, True, False]
    assert "worker process died" in result.failures[0] and "ZeroDivisionError" in result.failures[1]
    assert len(list((tmp_path / "out" / "cells").iterdir())) == 2


def test_the_command_fails_after_reporting_a_failed_cell(tmp_path, faulty_plugin):
    faulty_plugin("raise ValueError('<b>')")
    (tmp_path / "s.toml").write_text(
        f'data = "{DATA}"\nmodel = "faulty"\nplugins = ["faulty.py"]\nreferences = []'
    )
    error = command("study", tmp_path / "s.toml", "--out", tmp_path / "out", "--workers", 1, "--quiet")
    assert "cells that failed: 3" in error
    assert "ValueError: &lt;b&gt;" in (tmp_path / "out" / "report.html").read_text()


def test_tuning_picks_the_best_on_validation_rows_and_never_sees_test_rows(tmp_path, no_report):
    write_rows(tmp_path / "rows.csv", lambda table: table[table.index % 5 > 0])
    trials = []
    for part in (0, 5):
        write_rows(tmp_path / "test.csv", lambda table, part=part: table[table.index % 10 == part])
        files = {"data": str(tmp_path / "rows.csv"), "test": str(tmp_path / "test.csv")}
        result = study(tmp_path / "out", tune={"rounds": [0, 2]}, **files)
        trials.append(pl.read_csv(tmp_path / "out" / "tuning.csv"))
    assert trials[0].equals(trials[1]) and trials[0]["validation_ndcg"].arg_max() == 1
    assert result.cells["tuned"][0] == "rounds 2" and "Tuning is outside epsilon" in str(result)
    assert result.cells["ndcg@10"][0] == study(rounds=2, **files).cells["ndcg@10"][0]


def test_seeds_that_share_a_split_are_tuned_once(ran):
    result = study(seeds=3, same_split=True, tune={"rank": [2, 4]}, references=["popularity"])
    assert ran.call_count == 2 + 3 + 1
    assert result.cells["ndcg@10"].n_unique() == 4


def test_each_data_set_has_its_own_references():
    frame = pd.DataFrame(dict(zip(("user", "item"), load(DATA).matrix.nonzero(), strict=True)))
    design = {"seeds": 1, "references": ["popularity"], "sweep": {"holdout": [0.2, 0.4], "epsilon": [4, 8]}}
    table = veilrec.study(design, data=frame, workers=1, quiet=True).cells
    references = table.filter("reference")
    assert len(table) == 6 and references["holdout"].to_list() == [0.2, 0.4]
    assert references["ndcg@10"].n_unique() == 2


def test_a_dry_run_lists_the_cells_and_writes_nothing(tmp_path, ran):
    design = SMALL | {"sweep": {"dropout": [0, 0.5]}, "seeds": 2}
    listed = veilrec.study(design, tmp_path / "out", dry_run=True, quiet=True)
    assert "to run  dropout 0.5, seed 1" in str(listed) and not listed.cells["done"].any()
    assert not ran.called and not (tmp_path / "out").exists()
    study(tmp_path / "out")
    listed = veilrec.study(design, tmp_path / "out", dry_run=True, quiet=True)
    assert listed.cells["done"].to_list() == [True, False, False, False]


@pytest.mark.parametrize(
    ("design", "message"),
    [
        ({"sweep": {"dropout": [0, 2]}}, "dropout 2: dropout cannot be 2"),
        ({"sweep": {"dropuot": [0]}}, "did you mean 'dropout'"),
        ({"sweep": {"dropout": []}}, "at least 1 item"),
        ({"sweep": {"dropout": 0.1}}, "valid list"),
        ({"dropout": [0, 0.1]}, "move it under"),
        ({"sweep": {"epsilon": [1]}}, "given twice"),
        ({"sweep": {"seeds": [1]}}, "belongs at the top"),
        ({"seed": 1}, "list the study's seeds"),
        ({"seeds": [1, 1]}, "count twice"),
        ({"seeds": 10**9}, "at most"),
        ({"sweep": {name: list(range(2, 100)) for name in ("rank", "head", "rounds")}}, "past the limit"),
        ({"sweep": {"silos": [2, 501]}}, "silos 501: 500 users cannot fill"),
        ({"sweep": {"noise_at": ["device", "silo"]}}, "noise_at silo: .*needs --silos"),
        ({"sweep": {"model": ["mf", "svd"]}}, "no model 'svd'"),
        ({"sweep": {"rounds": [1, 9000]}}, "rounds 9000: .*at most"),
        ({"sweep": {"attack": ["random", "bribe"]}}, "no attack 'bribe'"),
        ({"attack": "random", "target": "nothing"}, "not in the catalogue"),
        ({"attackers": 0.1}, "no cell names an attack"),
        ({"group": "age"}, "no attribute 'age'"),
        ({"series": {"a": {"alpha": 0.5}}}, "decides what is measured"),
        ({"tune": {"holdout": [0.1]}}, "cannot be tuned"),
        ({"references": ["svd"]}, "no reference 'svd'"),
        ({"test": "none"}, "needs test rows"),
        ({"split": "time"}, "needs a time"),
        ({"data": "missing.csv"}, "missing.csv"),
        ({"x": "rank"}, "x must be"),
        ({"pareto": ["ndcg", "fame"]}, "pareto takes two of"),
    ],
)
def test_a_bad_cell_is_refused_before_any_work(tmp_path, ran, design, message):
    with pytest.raises(VeilrecError, match=message):
        study(tmp_path / "out", **design)
    assert not ran.called and not (tmp_path / "out").exists()


def test_a_folder_of_other_files_is_left_alone(tmp_path):
    (tmp_path / "results.csv").write_text("mine")
    with pytest.raises(StorageError, match="not a study folder"):
        study(tmp_path)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


def test_a_study_needs_data():
    with pytest.raises(SettingsError, match="'data' is missing"):
        veilrec.study({})


@pytest.mark.parametrize("path", sorted(EXAMPLES.glob("*.toml")), ids=lambda path: path.name)
def test_the_shipped_studies_have_valid_settings(path):
    design = parse(StudyFile, read_toml(path))
    for plugin in design.plugins:
        load_plugin(path.parent / plugin)
    assert len(points_of(design)) > 1
