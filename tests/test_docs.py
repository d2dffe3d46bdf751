"""Every `sh` and `python` block of the docs runs, on made-up files of the names that the docs use.

`console` blocks need a network, Docker or a cluster. tests/deployment follows the deployment guide.
"""

import re
import runpy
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
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
BLOCK = re.compile(r"^```(sh|python)\n(.*?)^```", re.DOTALL | re.MULTILINE)
RUNNABLE = [page for page in PAGES if BLOCK.search(page.read_text("utf-8"))]
FENCED = re.compile(r"^```.*?^```", re.DOTALL | re.MULTILINE)
SMALL = "synthetic:users=500,items=120,rows=15000"
# Shortens what takes minutes at its defaults.
SHORTER = {
    "frontier": ["--updates", 4, "--average-lambda", 1, "--cvar-lambda", 1, "--genres", 3],
    "feedback": ["--cycles", 2, "--sums", "direct"],
}
# Other pages, and these pages' own tests, run the cryptography.
DIRECT = ("own-models.md", "gradient-training.md")


def name_of(page):
    return page.relative_to(ROOT).as_posix()


def anchors(page):
    headings = re.findall(r"^#+ (.*)", FENCED.sub("", page.read_text("utf-8")), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder, data = tmp_path_factory.mktemp("files"), generate(400, 120, 12000)
    ids = np.array(["260", "1196", "1", "1210", "2628", *data.catalogue.ids[5:]])
    users, items = data.matrix.nonzero()
    rows = pl.DataFrame({"user": users, "item": ids[items], "rating": 4})
    genres = ["Horror", *data.catalogue.attributes["genres"][1:]]
    tables = {
        **dict.fromkeys(["DATA", "ratings.csv", "all.csv"], rows),
        **dict.fromkeys(["mine.csv", "my-ratings.csv"], rows.head(10).drop("user")),
        "train.csv": rows.filter(pl.row_index() % 5 > 0),
        "test.csv": rows.gather_every(5),
        "users.csv": pl.DataFrame({"user": range(400), "gender": ["F", "M"] * 200}),
        "items.csv": pl.DataFrame({"item": ids, "genres": genres}),
        "in-stock.csv": pl.DataFrame({"item": ids[:20]}),
        "new-items.csv": pl.DataFrame({"item": ["new-1", "new-2"], "genres": genres[:2]}),
        "risk.csv": pl.DataFrame({"item": ids, "risk": np.linspace(0, 0.8, 120).round(2)}),
    }
    for name, table in tables.items():
        table.write_csv(folder / name)
    # A local folder wins over the download of the same name.
    (folder / "ml-1m").mkdir()
    for name in ("ratings.csv", "items.csv", "users.csv"):
        shutil.copy(folder / name, folder / "ml-1m")
    quick = {"test": "none", "rounds": 2, "sums": "direct", "workers": 1}
    veilrec.train(folder / "train.csv", folder / "RUN", items=folder / "items.csv", **quick)
    shutil.copytree(ROOT / "examples", folder / "examples")
    for study in (folder / "examples").rglob("*.toml"):
        text = re.sub(r'data = "synthetic[^"]*"', f'data = "{SMALL}"\\nseeds = 1', study.read_text())
        # Of each list, the last two values.
        study.write_text(re.sub(r"= \[.*, ([^,\n]+, [^,\n]+\])", r"= [\1", text))
    return folder


@pytest.mark.parametrize("page", RUNNABLE, ids=name_of)
def test_the_pages_examples_run(page, files, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(files, tmp_path / "here"))
    # Starting workers takes longer than these small runs do.
    monkeypatch.setenv("LOKY_MAX_CPU_COUNT", "1")
    names = {"__name__": "example"}
    for language, code in BLOCK.findall(page.read_text("utf-8")):
        code = re.sub(r'(?<=[ "])synthetic(?=[ "])(?! data)', SMALL, code)
        if language == "python":
            if page.name in DIRECT:
                code = re.sub(r"(veilrec.train\([^)]*)", r'\1, sums="direct"', code)
            # Each of that page's readers is for its own kinds of model. tests/runs/test_export.py runs them.
            if page.name != "formats.md":
                exec(code, names)
            continue
        for words in filter(
            None, (shlex.split(line, comments=True) for line in code.replace("\\\n", " ").splitlines())
        ):
            assert words[0] == "veilrec"
            words += ["--rounds", "2"] * (page.name == "gradient-training.md")
            words += ["--sums", "direct"] * (page.name in DIRECT and bool({"train", "attack"} & {*words}))
            limited = any(word.startswith("--max-") for word in words)
            assert command(*words[1:], *SHORTER.get(words[1], [])) in ((None, 3) if limited else (None,)), (
                words
            )


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CONTRIBUTING.md"], ids=name_of)
def test_links_lead_somewhere(page):
    prose = FENCED.sub("", page.read_text("utf-8"))
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_pages_that_the_code_names_exist():
    files = [path for folder in ("src", "benchmarks", "examples") for path in (ROOT / folder).rglob("*.py")]
    named = {page for path in files for page in re.findall(r"docs/[\w/-]+\.md", path.read_text("utf-8"))}
    assert named and [page for page in named if not (ROOT / page).exists()] == []


def test_the_options_page_is_current():
    script = runpy.run_path(str(ROOT / "tools/options_page.py"))
    assert script["PAGE"].read_text("utf-8") == script["page"](), "run python tools/options_page.py"
