import json
import re
import shutil
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from audit_support import split
from support import command

import veilrec
from veilrec.api.measuring import feedback
from veilrec.data.synthetic import generate
from veilrec.privacy.accounting import Release, epsilon_of
from veilrec.report.audit import audit_page, verdict

HOSTILE = "<script>alert(1)</script>"
INPUTS = "--history train.csv --test test.csv --users users.csv --group kind --risk risk.csv --workers 1"


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder, data = tmp_path_factory.mktemp("audit"), split().train
    ids, items = np.array(data.catalogue.ids), data.catalogue.attributes
    for name, matrix in (("train", data.matrix), ("test", split().test[:, : len(ids)])):
        rows, columns = matrix.nonzero()
        pl.DataFrame({"user": np.array(data.users)[rows], "item": ids[columns]}).write_csv(
            folder / f"{name}.csv"
        )
    kinds = [HOSTILE if group == "B" else group for group in data.user_attributes["group"]]
    pl.DataFrame({"user": data.users, "kind": kinds}).write_csv(folder / "users.csv")
    pl.DataFrame({"item": ids, "risk": items["risk"]}).write_csv(folder / "risk.csv")
    table = {"item": [*ids, "new"], "title": [f"=T{item}" for item in (*ids, "new")]}
    genres = [
        f"{HOSTILE}|Rare" if item == "0" else own for item, own in zip(ids, items["genres"], strict=True)
    ]
    pl.DataFrame(table | {"genres": [*genres, "Rare"]}).write_csv(folder / "items.csv")
    veilrec.train(
        folder / "train.csv",
        folder / "run",
        test=folder / "test.csv",
        quiet=True,
        workers=1,
        aggregation="plain",
        # Noise could otherwise drop a rare item, and its score from the mean that unscored items get.
        public_catalogue=True,
    )
    return folder


@pytest.fixture(autouse=True)
def folder(trained, tmp_path, monkeypatch):
    shutil.copytree(trained, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)


def audit(more=""):
    return command("audit", "run", *INPUTS.split(), *more.split())


def stored(name):
    return json.loads(Path("run", name).read_text())


def test_the_exact_audit_agrees_with_the_lists_that_recommend_writes():
    before = stored("result.json")
    assert audit("--risk-cap 0.6") is None
    found = stored("audit.json")
    lists = veilrec.recommend("run", "train.csv", risk="risk.csv", risk_cap=0.6).cast(
        {"user": int, "item": int}
    )
    risk = pl.read_csv("risk.csv").cast({"risk": pl.Float64}, strict=False)
    risks = lists.join(risk.fill_null(strategy="mean"), "item").group_by("user").agg(pl.mean("risk"))["risk"]
    assert found["health"]["cvar"]["0.95"] == pytest.approx(risks.top_k(60).mean())
    unscored = lists.join(risk, "item")["risk"].is_null().mean()
    assert found["health"]["unknown"]["list_share"] == pytest.approx(unscored)

    test, gains = pl.read_csv("test.csv"), 1 / np.log2(np.arange(2, 12))
    dcg = lists.join(test, ["user", "item"]).group_by("user").agg(dcg=(1 / (pl.col("rank") + 1).log(2)).sum())
    users = test.group_by("user").len().join(dcg, "user", "left").join(pl.read_csv("users.csv"), "user")
    ndcg = users["dcg"].fill_null(0) / gains.cumsum()[users["len"].clip(1, 10) - 1]
    means = users.with_columns(ndcg=ndcg).group_by("kind").agg(pl.mean("ndcg"))["ndcg"]
    assert found["fairness"]["recgap"]["ndcg@10"] == pytest.approx(means.max() - means.min())
    assert "outside" in found["guarantee"] and stored("result.json") == before


def test_a_private_audit_is_charged_and_a_seeded_one_voids_the_total():
    totals = [stored("result.json")["privacy"]["epsilon"]]
    for more, private in (("", True), ("--seed 1", False), ("", False)):
        assert audit(f"--epsilon 1 {more}") is None
        privacy = stored("result.json")["privacy"]
        assert privacy == stored("audit.json")["privacy"] and privacy["private"] is private
        releases = [Release(**release) for release in privacy["releases"]]
        assert epsilon_of(releases, 1e-5) == pytest.approx(privacy["epsilon"], rel=1e-3)
        totals.append(privacy["epsilon"])
    assert (np.diff(totals) > 0.15).all() and veilrec.load("run").ledger.spent == totals[-1]
    low, high = stored("audit.json")["intervals"]["accuracy"]["ndcg@10"]
    assert low < stored("audit.json")["accuracy"]["ndcg@10"] < high
    assert len(stored("result.json")["audits"]) == 3
    assert "treated as public" in Path("run/report.html").read_text()


def test_an_exact_audit_goes_beside_a_paid_one_and_both_state_the_total(capsys):
    audit("--epsilon 1")
    paid = [Path("run", name).read_bytes() for name in ("audit.json", "report.html")]
    assert audit() is None and "exact-report.html" in capsys.readouterr().out
    assert paid == [Path("run", name).read_bytes() for name in ("audit.json", "report.html")]
    audit("--epsilon 1")
    assert stored("exact-audit.json")["mode"] == "exact"
    assert stored("exact-audit.json")["privacy"] == stored("result.json")["privacy"]


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"min_rating": 3, "holdout": 0.3, "k_core": 8},
        {"items": pl.DataFrame({"item": range(5, 100)}), "listed_only": True},
        {"test": "test.csv"},
    ],
)
def test_with_no_test_file_the_rows_that_training_held_out_are_scored(settings):
    rows = pl.read_csv("train.csv").with_columns(rating=pl.row_index() % 5 + 1)
    run = veilrec.train(rows, "held", sums="direct", quiet=True, **settings)
    found = veilrec.audit("held", rows.reverse(), users="users.csv", quiet=True)
    assert found["scored"] == "run" and "training held out" in found["notes"][0]
    assert found["accuracy"]["ndcg@10"] == pytest.approx(run.result["metrics"]["ndcg@10"])
    other = veilrec.audit("held", rows.head(9000), quiet=True)
    assert other["scored"] == "history" and "does better" not in verdict(run.result, other).headline


def test_the_verdict_calls_a_model_better_only_if_it_is_not_itself_a_popularity_list():
    def headline(run, **options):
        return verdict(
            run.result, veilrec.audit(run, "train.csv", "test.csv", quiet=True, **options)
        ).headline

    settings = {"test": "none", "sums": "direct", "epsilon": np.inf, "model": "mf", "quiet": True}
    personal, popular = (veilrec.train("train.csv", **settings | more) for more in ({}, {"rounds": 0}))
    assert "does better than" in headline(personal)
    for said in (headline(popular), headline(personal, opt_out=True)):
        assert "it is a popularity list" in said


@pytest.mark.parametrize(
    ("more", "status"),
    [
        ("--max-cvar 0.5", 3),
        ("--max-cvar 0.5 --risk-cap 0.5", None),
        ("--max-recgap 0", 3),
        ("--max-recgap 0.5", None),
    ],
)
def test_limits_set_the_exit_status(more, status):
    assert audit(more) == status
    assert ("breaks a limit" in Path("run/report.html").read_text()) == bool(status)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--max-cvar 0.5", "no risk scores"),
        ("--max-recgap 0.5", "needs groups"),
        ("--group kind", "give a table with --users"),
        ("--users users.csv --group kind --group-names A", "needs 2 to"),
        ("--users users.csv --group kind --group-names a,B", "spelt both 'A' and 'a'"),
        ("--trait colour", "no attribute"),
    ],
)
def test_a_private_audit_that_cannot_work_spends_nothing(words, message):
    before = stored("ledger.json")
    assert message in command("audit", "run", "--history", "train.csv", "--epsilon", 1, *words.split())
    assert stored("ledger.json") == before and not Path("run/audit.json").exists()


@pytest.mark.parametrize("options", [{}, {"epsilon": 0.001}, {"top": 999}])
def test_an_audit_with_little_to_go_on_says_what_it_left_out(options):
    few = pl.read_csv("train.csv").filter(pl.col("user") < 15)
    found = veilrec.audit("run", few, quiet=True, workers=1, **options)
    assert found["health"]["cvar"]["0.95"] is None and "hid a fifth" in found["notes"][0]
    assert (found["accuracy"][f"ndcg@{found['top']}"] is None) == ("epsilon" in options)
    assert Path("run/report.html").read_text().count("Not measured") == 2


def test_the_report_is_self_contained_and_keeps_names_as_text():
    audit("--items items.csv --provider genres")
    runs = {"clean": {"er@10": 0.0, "recgap": None}, "attacked": {"er@10": 0.421, "suspect_items": ["7"]}}
    attack = {"name": HOSTILE, "attackers": 0.05, "targets": [HOSTILE], "defense": "none", "runs": runs}
    page = audit_page(stored("result.json") | {"attack": attack}, stored("audit.json"))
    assert "<script" not in page and "&lt;script&gt;" in page and "42.1%" in page
    assert re.findall(r'(?:src=|href=|url\(|@import)"?([^">]*)', page) == ["data:,"]
    titles = re.findall(r"<h2>(\w+)", page)
    assert titles == ["The", "Privacy", "Accuracy", "Fairness", "Health", "Attack", "Cost", "How"]
    changes = [
        own["with"]["trait_share"] - own["without"]["trait_share"]
        for own in stored("audit.json")["puppets"]["values"].values()
    ]
    assert len(changes) > 5 and np.mean(changes) > 0.05


def test_a_new_item_is_recommended_from_its_features_and_explained(capsys):
    Path("mine.csv").write_text("item\n0\n")
    command(
        "recommend", "run", "--history", "mine.csv", "--items", "items.csv", "--discover", 0.1, "--explain"
    )
    last = pl.read_csv(capsys.readouterr().out.encode(), infer_schema=False).row(-1, named=True)
    assert (last["item"], last["title"], last["because"]) == ("new", "'=Tnew", "You have =T0")
    assert last["because_items"] == "0" and re.fullmatch(r"discovery: \d+ to 10", last["moved"])
    command("similar", "run", "new", "--items", "items.csv")
    assert capsys.readouterr().out.splitlines()[1].startswith("1,0,'=T0")
    assert "no item 'new'" in command("similar", "run", "new")
    Path("latin.csv").write_text("item,title\n0,Été\n", "latin-1")
    factors = ("factors", "run", "--count", 1, "--top", 2, "--items", "latin.csv")
    assert "--encoding" in command(*factors)
    assert command(*factors, "--encoding", "cp1252") is None
    assert len(capsys.readouterr().out.splitlines()) == 5


def test_recommend_says_what_it_assumed_and_what_it_left_empty(capsys):
    Path("few.csv").write_text("item,risk\n1,0.1\n2,0.9\n")
    command("recommend", "run", "--opt-out", "--risk", "few.csv", "--risk-cap", 0.3)
    out, err = capsys.readouterr()
    assert len(out.splitlines()) == 3 and "8 places are empty" in err
    assert "1 of 2 recommendations have no risk score; an item with no score counts as 0.5" in err
    assert "no list can meet" in command(
        "recommend", "run", "--opt-out", "--risk", "few.csv", "--risk-cap", 0
    )


def test_the_feedback_loop_follows_the_cap_and_adds_up_its_epsilons():
    settings = {"risk": "risk.csv", "workers": 1, "aggregation": "plain", "seed": 0, "quiet": True}
    found = feedback("train.csv", "loop", cycles=2, risk_cap=0.5, **settings)
    first, second = found["cycles"]
    assert max(first["health"]["cvar"]["0.95"], second["health"]["cvar"]["0.95"]) <= 0.5 + 1e-9
    assert second["accuracy"]["ndcg@10"] < first["accuracy"]["ndcg@10"]
    assert found["privacy"]["epsilon"] > 5.5 and "CVaR at 0.95" in Path("loop/report.html").read_text()
    assert "holds no feedback loop" in command("feedback", "train.csv", "--out", "run")


def test_a_private_audit_does_not_show_that_one_user_is_of_another_group():
    data = "synthetic:users=200,items=60,rows=3000"
    rows = generate(200, 60, 3000).matrix.nonzero()
    history, found = pl.DataFrame({"user": rows[0], "item": rows[1]}), []
    for last in "MF":
        run = veilrec.train(data, sums="direct", aggregation="plain", rounds=0, quiet=True)
        users = pl.DataFrame({"user": range(200), "gender": ["M"] * 199 + [last]})
        audit = veilrec.audit(run, history, users=users, epsilon=50, workers=1, quiet=True)
        fairness = audit["fairness"]
        found.append((fairness["attribute"], [*fairness["groups"]], fairness["too_small"], audit["notes"]))
    assert found[0] == found[1] and found[0][:3] == ("gender", ["M"], [])
