"""Two Ray nodes on loopback, started as docs/reference/simulation.md says."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest

import veilrec
from veilrec import plugins
from veilrec.errors import SettingsError, VeilrecError
from veilrec.storage import pack_arrays

DATA = "synthetic:users=1100,items=80,rows=22000"
EXAMPLES = Path(__file__).parents[2] / "examples"
# Ray's workers record their node, and the first that is asked for pairs is killed.
DIES_ONCE = """
import os, pathlib, signal, sys, time

contribute = Histories.contribute

def dying(self, users):
    if "RAY_JOB_ID" in os.environ:
        marks, node = pathlib.Path(__file__).parent, sys.modules["ray"].get_runtime_context().get_node_id()
        if self.head is not None and not (marks / "killed").exists():
            (marks / "killed").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        (marks / f"{node}.node").touch()
        # Wait for the other node, whose worker may still be starting.
        for _ in range(100):
            time.sleep(0.1 * (len(list(marks.glob("*.node"))) < 2))
    return contribute(self, users)

Histories.contribute = dying
"""


@pytest.fixture(scope="module")
def cluster():
    pytest.importorskip("ray")
    words, pipe = [sys.executable, EXAMPLES / "studies" / "two_ray_nodes.py"], subprocess.PIPE
    with subprocess.Popen(words, stdin=pipe, stdout=pipe, text=True) as nodes:
        yield nodes.stdout.readline().strip()


def on_ray(tmp_path, *words):
    """Run the command with a home of its own, which must stay empty."""
    home = tmp_path / "home"
    home.mkdir()
    environment = os.environ | {"HOME": str(home), "MPLCONFIGDIR": str(tmp_path / "fonts")}
    subprocess.run(
        [sys.executable, "-m", "veilrec", *map(str, words)], env=environment, check=True, timeout=300
    )
    assert not list(home.iterdir())


@pytest.fixture
def plugin(tmp_path):
    (tmp_path / "plugin.py").write_text((EXAMPLES / "plugins" / "neighbours.py").read_text() + DIES_ONCE)
    plugins.load(tmp_path / "plugin.py")
    return tmp_path / "plugin.py"


def test_a_training_on_two_nodes_survives_a_killed_worker_and_equals_the_local_one(tmp_path, cluster, plugin):
    settings = ["--model", "neighbours", "--seed", 1, "--noise-at", "device", "--epsilon", 50]
    on_ray(
        tmp_path, "--plugin", plugin, "train", DATA, "--out", tmp_path / "run", "--ray", cluster, *settings
    )
    assert (tmp_path / "killed").exists() and len(list(tmp_path.glob("*.node"))) == 2
    local = veilrec.train(
        DATA, model="neighbours", seed=1, noise_at="device", epsilon=50, workers=1, quiet=True
    )
    remote = veilrec.load(tmp_path / "run")
    assert pack_arrays(remote.model.state()) == pack_arrays(local.model.state())
    assert remote.result["cost"]["reports"] == 2 * 1100 and len(remote.ledger.charges) == 2


def test_a_study_on_two_nodes_survives_a_killed_worker_and_equals_the_local_one(tmp_path, cluster, plugin):
    design = tmp_path / "s.toml"
    design.write_text(
        f'data = "{DATA}"\nplugins = ["plugin.py"]\nreferences = []\nsweep.model = ["mf", "neighbours"]'
    )
    on_ray(tmp_path, "study", design, "--out", tmp_path / "out", "--ray", cluster)
    remote = [cell["metrics"] for cell in json.loads((tmp_path / "out" / "study.json").read_text())["cells"]]
    assert (tmp_path / "killed").exists()
    local = veilrec.study(design, workers=1, quiet=True).cells
    assert [(own["ndcg@10"], own["cvar"]) for own in remote] == local.select("ndcg@10", "cvar").rows()


@pytest.mark.parametrize("address", ["local", "auto", "127.0.0.1", "127.0.0.1:x", "ray://127.0.0.1:1"])
def test_no_address_makes_ray_start_a_cluster(address):
    with pytest.raises(SettingsError, match="HOST:PORT"):
        veilrec.train(DATA, ray=address, quiet=True)


def test_a_dead_address_is_refused_at_once():
    with socket.socket() as unlistening:
        unlistening.bind(("127.0.0.1", 0))
        with pytest.raises(VeilrecError, match="no Ray cluster answers"):
            veilrec.train(DATA, ray=f"127.0.0.1:{unlistening.getsockname()[1]}", quiet=True)
