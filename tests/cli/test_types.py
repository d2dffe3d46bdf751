"""What editors and type checkers are told about the calls is true."""

import doctest
import inspect
import runpy
from pathlib import Path

import pytest
from mypy import api as mypy

import veilrec
from veilrec.api import results
from veilrec.training.run import Guarantee, RunResult

ROOT = Path(__file__).parents[2]
DATA = "synthetic:users=200,items=60,rows=3000"
QUICK = {"sums": "direct", "rounds": 1, "quiet": True}
CALLS = [name for name in veilrec.__all__ if inspect.isfunction(getattr(veilrec, name))]

PROGRAM = """
import veilrec
run = veilrec.train("synthetic", epsilon=4, items="items.csv", hidden=[64], config={"shrink": 2.0})
delta: float = run.result["privacy"]["delta"]
passed: bool = veilrec.audit(run, "synthetic", group="gender")["limits"]["passed"]
veilrec.train("synthetic", epsilom=4)  # wrong
veilrec.train("synthetic", epsilon="4")  # wrong
veilrec.plan(1000, 100, aggregation="sharez")  # wrong
veilrec.recommend(run, ["1"], epsilon=4)  # wrong
run.result["privacy"]["epsilom"]  # wrong
veilrec.trian("synthetic")  # wrong
"""


def test_the_keywords_are_those_of_the_settings_classes():
    tool = runpy.run_path(str(ROOT / "tools/keywords.py"))
    assert tool["TARGET"].read_text("utf-8") == tool["source"](), "run python tools/keywords.py"


def test_mypy_rejects_each_mistake_and_nothing_else(tmp_path):
    # Reading only the modules that hold the public types keeps this to seconds.
    config = tmp_path / "mypy.ini"
    config.write_text(
        f"[mypy]\nmypy_path = {ROOT / 'src'}\ncache_dir = {tmp_path}\nno_site_packages = True\n"
        "ignore_missing_imports = True\n[mypy-veilrec.*]\nfollow_imports = skip\n"
        "[mypy-veilrec,veilrec.api.*,veilrec.training.run]\nfollow_imports = silent\n"
    )
    (program := tmp_path / "program.py").write_text(PROGRAM)
    said = mypy.run(["--config-file", str(config), str(program)])[0]
    rejected = {int(line.split(":")[1]) for line in said.splitlines() if ": error:" in line}
    assert rejected == {at for at, line in enumerate(PROGRAM.splitlines(), 1) if "# wrong" in line}, said


def test_results_have_the_keys_that_their_types_declare():
    run = veilrec.train(DATA, config={"epsilon": 1, "rank": 2}, epsilon=2, **QUICK)
    assert (run.result["settings"]["epsilon"], run.result["settings"]["rank"]) == (2, 2)
    assert run.result.keys() <= RunResult.__optional_keys__
    for kind, result in {
        Guarantee: run.result["privacy"],
        results.Audit: veilrec.audit(run, DATA, quiet=True),
        results.Comparison: veilrec.compare(DATA, ["popularity"], quiet=True),
        results.Feedback: veilrec.feedback(DATA, cycles=1, **QUICK),
        results.PrivacyAudit: veilrec.privacy_audit(DATA, canaries=10, **QUICK),
        results.Frontier: veilrec.frontier("synthetic", updates=4, average_lambda=[1], cvar_lambda=[1]),
        results.Plan: veilrec.plan(1000, 100),
    }.items():
        assert result.keys() == kind.__required_keys__


@pytest.mark.parametrize("name", CALLS)
def test_each_call_has_an_example_of_itself(name):
    examples = doctest.DocTestParser().get_examples(inspect.getdoc(getattr(veilrec, name)))
    assert any(name in compile(example.source, name, "exec").co_names for example in examples)
