"""The same apps under `flwr run`, on Flower's own SuperLink and Ray engine."""

from pathlib import Path

import pytest
from superlink import flwr_run

import veilrec
from veilrec.storage import pack_arrays

APP = Path(__file__).parents[2] / "examples" / "flower-app"
DATA = "synthetic:users=600,items=60,rows=12000"


def test_flwr_run_trains_the_model_that_the_simulator_does(tmp_path):
    pytest.importorskip("ray")
    settings, out = tmp_path / "settings.toml", tmp_path / "run"
    settings.write_text("seed = 1\nepsilon = 16\nrounds = 1")
    print(flwr_run(APP, "num-supernodes=2 init-args-num-cpus=2", data=DATA, out=out, settings=settings))
    ours = veilrec.train(DATA, config=settings, sums="direct", workers=1, quiet=True)
    assert pack_arrays(veilrec.load(out).model.state()) == pack_arrays(ours.model.state())
