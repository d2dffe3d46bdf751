import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support import command

import veilrec
from veilrec import plugins
from veilrec.errors import RefusedError, SettingsError
from veilrec.privacy.query import decode_query
from veilrec.storage import pack_arrays

EXAMPLES = Path(__file__).parents[2] / "examples" / "plugins"
DATA = "synthetic:users=700,items=80,rows=14000"


def test_a_plugins_model_trains_and_is_read_only_when_the_plugin_is_named_again(tmp_path, capsys):
    plugin, run, history = shutil.copy(EXAMPLES / "neighbours.py", tmp_path), tmp_path / "run", tmp_path / "h"
    own = "--model", "neighbours", "--sums", "direct", "--quiet"
    assert command("--plugin", plugin, "train", DATA, *own, "--out", run) is None
    result = veilrec.load(run).result
    assert result["metrics"]["ndcg@10"] > result["metrics"]["popularity"]["ndcg@10"]
    assert 3.99 < result["privacy"]["epsilon"] <= 4

    history.write_text("user,item\nada,1\nada,2\n")
    shutil.copy(plugin, run)
    recommend = ["recommend", run, "--history", history]
    unnamed, named = (
        subprocess.run([sys.executable, "-m", "veilrec", *more, *recommend], capture_output=True, text=True)
        for more in ([], ["--plugin", plugin])
    )
    assert unnamed.returncode == 1 and "no model 'neighbours'" in unnamed.stderr
    assert named.returncode == 0 and named.stdout.count("ada,") == 10


def test_workers_run_the_plugins_as_they_were_read(tmp_path):
    for name in ("neighbours.py", "copycat.py"):
        plugins.load(shutil.copy(EXAMPLES / name, tmp_path))
        (tmp_path / name).unlink()
    settings = {"model": "neighbours", "attack": "copycat", "defense": "none", "sums": "direct", "seed": 0}
    alone, pooled = (veilrec.attack(DATA, workers=count, quiet=True, **settings) for count in (1, 2))
    assert pack_arrays(alone.model.state()) == pack_arrays(pooled.model.state())
    assert alone.result["attack"]["name"] == "copycat"


def test_a_broadcast_cannot_name_a_file(tmp_path, monkeypatch):
    (tmp_path / "stranger.py").write_text("raise SystemExit")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(RefusedError, match="unknown"):
        decode_query(pack_arrays({"kind": "stranger:Query", "fields": {}}))


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (None, "cannot read the plugin"),
        ("def", "SyntaxError"),
        ("\n1 / 0", "at line 2: ZeroDivisionError"),
        (
            "from veilrec import plugins\nfrom veilrec.models.factors import FactorModel\n"
            "plugins.trainer_of(FactorModel)(print)",
            "mf is a built-in model",
        ),
    ],
)
def test_a_bad_plugin_is_named(tmp_path, source, message):
    if source:
        (tmp_path / "mine.py").write_text(source)
    with pytest.raises(SettingsError, match=message):
        plugins.load(tmp_path / "mine.py")
    assert not plugins.loaded()


def test_a_plugins_option_reaches_train_and_a_sweep(tmp_path):
    data, own = "synthetic:users=200,items=60,rows=3000", ("--model", "neighbours", "--damping", 0.25)
    plugin = EXAMPLES / "neighbours.py"
    command("--plugin", plugin, "train", data, *own, "--sums", "direct", "--out", tmp_path / "run")
    assert veilrec.load(tmp_path / "run").result["settings"]["damping"] == 0.25
    series = {"mine": {"model": "neighbours", "sweep": {"damping": [0.0, 1.0]}}, "usual": {"rounds": 0}}
    design = {"data": data, "seeds": [0], "references": [], "series": series}
    cells = veilrec.study(design, workers=1, quiet=True).cells
    assert cells["damping"].to_list() == [0.0, 1.0, None]
    assert cells["ndcg@10"][0] != cells["ndcg@10"][1]
