"""Every `sh` and `python` block of the docs runs, on made-up files of the names that the docs use.

`console` blocks need a network, Docker or a cluster. tests/deployment follows the deployment guide.
"""

import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from support import command

import veilrec
from veilrec.data.synthetic import generate

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^```(sh|python)\n(.*?)^```", re.DOTALL | re.MULTILINE)
RUNNABLE = [page for page in PAGES if BLOCK.search(page.read_text("utf-8")) and page.stem != "deployment"]
SMALL = "synthetic:users=500,items=120,rows=15000"
# Shortens what takes minutes at its defaults.
SHORTER = {"frontier": ["--updates", 4, "--average-lambda", 1, "--cvar-lambda", 1, "--genres", 3]}


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder, data = tmp_path_factory.mktemp("files"), generate(400, 120, 12000)
    ids, (users, items) = np.array(["260", "1196", *data.catalogue.ids[2:]]), data.matrix.nonzero()
    rows = pl.DataFrame({"user": users, "item": ids[items], "rating": 4})
    genres = ["Horror", *data.catalogue.attributes["genres"][1:]]
    tables = {
        **dict.fromkeys(["DATA", "ratings.csv", "all.csv"], rows),
        **dict.fromkeys(["mine.csv", "my-ratings.csv"], rows.head(10).drop("user")),
        "train.csv": rows.filter(pl.row_index() % 5 > 0),
        "test.csv": rows.gather_every(5),
        "users.csv": pl.DataFrame({"user": range(400), "gender": ["F", "M"] * 200}),
        "items.csv": pl.DataFrame({"item": ids, "genres": genres}),
        "risk.csv": pl.DataFrame({"item": ids, "risk": np.linspace(0, 0.8, 120).round(2)}),
    }
    for name, table in tables.items():
        table.write_csv(folder / name)
    veilrec.train(folder / "train.csv", folder / "RUN", items=folder / "items.csv", test="none", rounds=2)
    shutil.copytree(ROOT / "examples", folder / "examples")
    for study in (folder / "examples").rglob("*.toml"):
        study.write_text(re.sub(r'data = "synthetic[^"]*"', f'data = "{SMALL}"', study.read_text()))
    return folder


@pytest.mark.parametrize("page", RUNNABLE, ids=lambda page: page.name)
def test_the_pages_examples_run(page, files, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(files, tmp_path / "here"))
    for language, code in BLOCK.findall(page.read_text("utf-8")):
        code = re.sub(r'(?<=[ "])synthetic(?=[ "])(?! data)', SMALL, code)
        if language == "python":
            exec(code, {"__name__": "example"})
            continue
        for words in filter(
            None, (shlex.split(line, comments=True) for line in code.replace("\\\n", " ").splitlines())
        ):
            assert words[0] == "veilrec"
            limited = any(word.startswith("--max-") for word in words)
            assert command(*words[1:], *SHORTER.get(words[1], [])) in ((None, 3) if limited else (None,)), (
                words
            )


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text("utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []
