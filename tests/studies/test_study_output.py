import math
import re
from dataclasses import replace
from xml.etree import ElementTree

import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

import veilrec
from veilrec.evaluation.figures import Figure
from veilrec.report.study.output import escaped, study_text, write_report
from veilrec.report.study.summary import Row, Summary

NASTY = r"=SUM(A1) <script>$\input{x}%_"
LABELS = {"unit": "user", "delta_spent": 1e-5, "trust": "nobody", "sums": "direct", "tuned": None}


def row(epsilon, ndcg, panel="", **settings):
    figures = {"ndcg@10": Figure(ndcg, math.nan, math.nan)}
    return Row("", "curve", panel, False, {"epsilon": epsilon, **settings}, 1, figures, LABELS)


def summary(rows, x="epsilon"):
    provenance = {"seeds": [0], "data": [], "plugins": [], "versions": {}, "source_sha256": ""}
    return Summary("Title", x, 10, ("epsilon", "ndcg"), rows, provenance=provenance)


@given(st.lists(st.tuples(st.sampled_from([1, 2, 4, math.inf]), st.integers(0, 3), st.sampled_from("ab"))))
def test_the_front_holds_just_the_points_that_nothing_in_their_panel_dominates(points):
    rows = [row(*point) for point in points]

    def dominated(epsilon, ndcg, panel):
        return any(
            p == panel and e <= epsilon and n >= ndcg and (e, n) != (epsilon, ndcg) for e, n, p in points
        )

    assert summary(rows).front == {
        own for own, point in zip(rows, points, strict=True) if not dominated(*point)
    }


@given(st.text() | st.text(r"\{}$&#^_~%[]*x" + "\n"))
def test_escaped_text_holds_no_latex_of_its_own(text):
    rest = re.sub(r"\\text[a-z]+\{\}|\\[&%$#_{}]|\{[][*]\}|\\ensuremath\{\\\w+\}|-\{\}", "", escaped(text))
    assert not set(rest) & set("\\{}$&#^_~%[]\n")


def test_signs_that_pdflatex_would_refuse_or_join_are_spelt_out():
    assert escaped("ε ≤ 4\x07 --silos") == r"\ensuremath{\varepsilon} \ensuremath{\leq} 4 -{}-silos"


def test_names_stay_text_in_every_file(tmp_path):
    design = {"title": NASTY, "seeds": 1, "references": [], "series": {NASTY: {}}}
    veilrec.study(design, tmp_path, data="synthetic:users=200,items=40", workers=1, quiet=True)
    assert pl.read_csv(tmp_path / "results.csv")["series"][0] == f"'{NASTY}"
    assert pl.read_parquet(tmp_path / "results.parquet")["series"][0] == NASTY
    page, table = (tmp_path / "report.html").read_text(), (tmp_path / "table.tex").read_text()
    assert (
        "<script" not in page and "&lt;script&gt;" in page and not re.search(r'(src|href)="(?!data:)', page)
    )
    assert r"\input" not in table and r"\$\textbackslash{}input\{x\}\%\_" in table
    assert NASTY in ElementTree.parse(tmp_path / "figures" / "ndcg.svg").getroot().itertext()


@pytest.mark.parametrize("control", ["\x00", "\x1b", "\x9b", "\ufffe", "\udcff"])
def test_control_characters_break_no_file_and_reach_no_screen(tmp_path, control):
    name = f"a{control}z"
    study = replace(summary([replace(row(4, 0.3, name, loss=name), curve=name)], "loss"), title=name)
    write_report(tmp_path, study, pdf=control == "\x1b")
    drawn = "".join(ElementTree.parse(tmp_path / "figures" / "ndcg.svg").getroot().itertext())
    assert drawn.count(ascii(name).strip("'")) >= 3
    written = [(tmp_path / file).read_text("utf-8") for file in ("report.html", "table.tex")]
    assert control not in "".join([drawn, study_text(study), *written])


def test_figures_of_an_earlier_study_go_and_other_files_stay(tmp_path):
    (tmp_path / "figures").mkdir()
    for name in ("cvar.svg", "ndcg.pdf", "mine.svg"):
        (tmp_path / "figures" / name).touch()
    rows = [row(4, 0.3, panel, silos=silos) for panel in "ab" for silos in (None, 2, 10)]
    write_report(tmp_path, summary(rows, "silos"), pdf=False)
    assert {path.name for path in (tmp_path / "figures").iterdir()} == {"ndcg.svg", "pareto.svg", "mine.svg"}


def test_a_study_tests_its_best_series_and_shows_no_single_user(tmp_path, monkeypatch):
    monkeypatch.setattr("veilrec.simulations.study.running.write_report", lambda *_, **__: None)
    series = {"clear": {"epsilon": 8}, "noisy": {"epsilon": 0.01}}
    design = {"seeds": 3, "same_split": True, "references": ["random"], "series": series, "x": "rounds"}
    design |= {"sweep": {"rounds": [0]}}
    veilrec.study(design, tmp_path, data="synthetic:users=300,items=100", workers=1, quiet=True)
    tests = pl.read_csv(tmp_path / "tests.csv")
    assert len(tests) == 2 and tests["first"].str.starts_with("clear").all()
    assert tests.filter(second="random")["corrected_p"].item() < 0.001
    assert "by_user" not in (tmp_path / "study.json").read_text()
