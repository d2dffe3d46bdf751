import json
import re
import shutil
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from safetensors.numpy import load_file
from support import command

import veilrec
from veilrec.data.synthetic import generate
from veilrec.errors import RefusedError, StorageError
from veilrec.models.base import Popularity
from veilrec.models.mult_vae import MultVae
from veilrec.models.registry import MODELS

PAGE = Path(__file__).parents[2] / "docs/reference/formats.md"
LINES = re.findall(r"```python\n(.*?)```", PAGE.read_text("utf-8"), re.DOTALL)
USERS, ITEMS = generate(613, 60, 9000).matrix.nonzero()
ROWS = pl.DataFrame({"user": USERS, "item": ITEMS, "rating": 2 + USERS * ITEMS % 4})
TABLE = pl.DataFrame({"item": range(60), "genres": ["a", "b", "c"] * 20})


def train(rows=ROWS, out=None, **settings):
    usual = {"items": TABLE, "listed_only": True, "trainer": "spectral", "sums": "direct", "quiet": True}
    return veilrec.train(rows, out, **usual | {"epsilon": 8, "head": 20, "rank": 4, "rounds": 2} | settings)


def about(folder="published"):
    return json.loads(Path(folder, "export.json").read_text())


def leaves(tree, path=()):
    if not isinstance(tree, dict):
        return {path: tree}
    return {key: leaf for name, own in tree.items() for key, leaf in leaves(own, (*path, name)).items()}


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    return train(out=tmp_path_factory.mktemp("run"), min_rating=3)


@pytest.fixture(autouse=True)
def run(stored, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return veilrec.load(shutil.copytree(stored.path, "run"))


def mult_vae(trained):
    rng = np.random.default_rng(0)

    def layers(*shapes):
        return [[rng.normal(size=own).astype("f4") for own in (shape, shape[1])] for shape in shapes]

    return MultVae(trained.popularity, trained.head, layers((20, 8), (8, 3)), layers((3, 8), (8, 20)))


@pytest.mark.parametrize("model", [lambda own: own, mult_vae, lambda own: Popularity.of(own.popularity)])
@pytest.mark.parametrize("top", [10, 50])
def test_the_format_pages_lines_give_the_list_that_recommend_gives(run, capsys, model, top):
    run = replace(run, model=model(run.model), path=None)
    veilrec.export(run, "published")
    code = LINES[1]
    liked = [run.catalogue.ids[item] for item in (*run.model.head[3:6], run.model.tail[0])]
    assert len(code.strip().split("\n\n")[-1].splitlines()) <= 10
    exec(code.replace('["5", "8", "13"]', repr(liked)).replace("[:10]", f"[:{top}]"), {})
    listed = veilrec.recommend("published", liked, top=top)["item"].to_list()
    assert len(listed) == top and listed == veilrec.recommend(run, liked, top=top)["item"].to_list()
    assert capsys.readouterr().out.strip() == str(listed)


@pytest.mark.parametrize("own", [{"trainer": "blend"}, {"trainer": None, "model": "mult-vae", "hidden": [6]}])
def test_the_format_pages_lines_score_a_blend(capsys, own):
    run = train(ROWS.with_columns(timestamp=pl.col("item") * 7 % 11), **own)
    veilrec.export(run, "published")
    assert about()["format"] == 2 and len(run.model.decays) == 3 and len(run.model.signals) == 2
    assert len(LINES[0].strip().split("\n\n")[-1].splitlines()) <= 10
    exec(LINES[0], {})
    history = pl.DataFrame({"user": 0, "item": [5, 8, 13], "timestamp": [1, 2, 3]})
    assert capsys.readouterr().out.strip() == str(veilrec.recommend("published", history)["item"].to_list())


def test_an_export_does_not_show_whether_a_user_liked_anything():
    found = []
    for rating in (1, 5):
        rows = ROWS.with_columns(rating=pl.when(pl.col("user") == 7).then(rating).otherwise("rating"))
        veilrec.export(train(rows, min_rating=2, epsilon=1), "published")
        found.append(about()["privacy"]["releases"][0]["noise_multiplier"])
    assert found[0] == found[1]


def test_an_export_serves_as_its_run_does(run, capsys):
    assert command("export", "run", "--out", "published") is None
    assert "epsilon 8" in capsys.readouterr().out
    assert veilrec.recommend("published", ROWS).equals(veilrec.recommend(run, ROWS))
    assert veilrec.similar("published", 1).equals(veilrec.similar(run, 1))
    assert veilrec.factors("published").equals(veilrec.factors(run))
    assert veilrec.load("published").ledger.spent == pytest.approx(run.ledger.spent)
    with pytest.raises(StorageError, match="is an export"):
        veilrec.audit("published", ROWS)


def test_neighbouring_data_gives_exports_that_differ_in_noisy_values_alone():
    for name, rows in (("with", ROWS), ("without", ROWS.filter(pl.col("user") != 7))):
        rows.write_csv(f"secret-{name}.csv")
        TABLE.write_csv(f"secret-{name}-items.csv")
        run = train(f"secret-{name}.csv", f"secret-{name}", items=f"secret-{name}-items.csv")
        veilrec.audit(run, rows, quiet=True)
        veilrec.export(run, name)
        assert {path.name for path in Path(name).iterdir()} == {
            "export.json",
            "catalogue.json",
            "model.safetensors",
        }
        assert not any(b"secret" in path.read_bytes() for path in Path(name).iterdir())
    first, second = leaves(about("with")), leaves(about("without"))
    assert first.keys() == second.keys()
    assert {path for path in first if first[path] != second[path]} <= {
        ("files", "model.safetensors"),
        ("privacy", "releases"),
        ("privacy", "epsilon"),
    }
    assert first["files", "catalogue.json"] == second["files", "catalogue.json"]
    assert set(load_file("with/model.safetensors")) == {"popularity", "head", "encoder", "factors", "bias"}


def test_an_export_states_what_audits_have_added(run):
    total = veilrec.audit("run", ROWS, epsilon=2, quiet=True)["privacy"]["epsilon"]
    veilrec.export(run, "published")
    assert about()["privacy"]["epsilon"] == total > 8.1


@pytest.mark.parametrize("settings", [{"seed": 918273}, {"epsilon": np.inf}])
def test_a_run_that_is_not_private_is_exported_only_when_asked_and_says_so(run, settings):
    exposed = train(**settings)
    with pytest.raises(RefusedError, match=r"NOT PRIVATE.*--not-private"):
        veilrec.export(exposed, "published", public_catalogue=True)
    assert not Path("published").exists()
    veilrec.export(exposed, "published", not_private=True)
    assert "NOT PRIVATE" in str(veilrec.load("published")) and Path("published/NOT-PRIVATE.txt").exists()
    assert "918273" not in str(about())
    veilrec.export(run, "published")
    assert about()["privacy"]["private"] and not Path("published/NOT-PRIVATE.txt").exists()


def test_a_run_that_does_not_say_where_its_items_came_from_needs_them_declared(run):
    run = replace(run, path=None)
    run.result["privacy"].pop("catalogue", None)
    assert veilrec.export(run, "listed").result["privacy"]["catalogue"] == "table"
    run.result["settings"]["listed_only"] = False
    with pytest.raises(RefusedError, match="--public-catalogue"):
        veilrec.export(run, "published")
    assert not veilrec.export(run, "published", not_private=True).result["privacy"]["private"]
    assert veilrec.export(run, "published", public_catalogue=True).result["privacy"]["private"]


@dataclass(frozen=True, eq=False)
class Nested(Popularity):
    kind = "nested"
    parts: dict


def test_any_models_arrays_are_named_by_their_place(run, monkeypatch):
    monkeypatch.setattr("veilrec.models.registry.resolve_name", lambda _: Nested)
    monkeypatch.setitem(MODELS, "nested", "")
    parts = {
        "a": [np.eye(3)[:, :2], {"b": np.arange(2)}],
        "a.0": np.ones(1),
        "scale": np.float32(2),
        "no": None,
    }
    veilrec.export(
        replace(run, model=Nested(run.model.popularity, run.model.head, parts), path=None), "published"
    )
    assert set(load_file("published/model.safetensors")) > {"parts.a.0", "parts.a.1.b"}
    np.testing.assert_equal(veilrec.load("published").model.parts, parts)


def test_an_export_replaces_unasked_only_an_export_and_shows_damage(run):
    Path("site").mkdir()
    Path("site/catalogue.json").write_text("mine")
    with pytest.raises(StorageError, match="--overwrite"):
        veilrec.export(run, "site")
    assert [path.read_text() for path in Path("site").iterdir()] == ["mine"]
    veilrec.export(run, "site", overwrite=True)
    Path("site/model.safetensors").write_bytes(b"cut")
    with pytest.raises(StorageError, match=r"model\.safetensors is damaged"):
        veilrec.load("site")
    veilrec.export(run, "site")
    assert len(veilrec.load("site").catalogue) == 60


def test_an_export_of_a_blend_is_replaced_by_the_next(run):
    for exported in train(trainer="blend"), train(trainer="blend"), run:
        veilrec.export(exported, "site")
        assert veilrec.load("site").model.kind == exported.model.kind


def test_a_run_on_a_k_core_is_not_exported_as_private():
    filtered = train(k_core=2)
    with pytest.raises(RefusedError, match=r"--k-core lets one user .*; pass --not-private"):
        veilrec.export(filtered, "published", public_catalogue=True)
    veilrec.export(filtered, "published", not_private=True)
    assert (about()["privacy"]["private"], about()["settings"]["k_core"]) == (False, 2)
