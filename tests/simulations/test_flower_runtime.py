"""The same apps under `flwr run`, on Flower's own SuperLink and Ray engine."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest

import veilrec
from veilrec.storage import pack_arrays

APP = Path(__file__).parents[2] / "examples" / "flower-app"
DATA = "synthetic:users=600,items=60,rows=12000"
OFFLINE = {
    "FLWR_TELEMETRY_ENABLED": "0",
    "FLWR_DISABLE_UPDATE_CHECK": "1",
    "FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
}


@pytest.fixture
def flower_environment(tmp_path):
    pytest.importorskip("ray")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    # Without this file in its home, Ray probes cloud metadata addresses.
    (tmp_path / "ray_bootstrap_config.yaml").write_text("{}")
    (tmp_path / "config.toml").write_text(
        f'[superlink]\ndefault = "here"\n[superlink.here]\naddress = "127.0.0.1:{port}"\ninsecure = true\n'
    )
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    environment = os.environ | OFFLINE | {"HOME": str(tmp_path), "FLWR_HOME": str(tmp_path), "PATH": path}
    words = ["flower-superlink", "--insecure", "--simulation", "--host", "127.0.0.1", "--port", str(port)]
    link = subprocess.Popen(words, env=environment, start_new_session=True)
    try:
        for _ in range(600):
            with socket.socket() as probe:
                if probe.connect_ex(("127.0.0.1", port)) == 0:
                    break
            time.sleep(0.1)
        yield environment
    finally:
        link.terminate()
        link.wait()
        with contextlib.suppress(ProcessLookupError):
            os.killpg(link.pid, signal.SIGKILL)


def test_flwr_run_trains_the_model_that_the_simulator_does(tmp_path, flower_environment):
    settings = tmp_path / "settings.toml"
    settings.write_text("seed = 1\nepsilon = 16\nrounds = 1")
    words = ["flwr", "run", APP, "--stream", "--federation-config", "num-supernodes=2 init-args-num-cpus=2"]
    config = f'data="{DATA}" out="{tmp_path / "run"}" settings="{settings}"'
    subprocess.run([*words, "--run-config", config], env=flower_environment, check=True, timeout=300)
    ours = veilrec.train(DATA, config=settings, quiet=True)
    assert pack_arrays(veilrec.load(tmp_path / "run").model.state()) == pack_arrays(ours.model.state())
