"""`flwr run` on Flower's own SuperLink and simulation engine, on loopback and with all reporting off."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

OFFLINE = {
    "FLWR_TELEMETRY_ENABLED": "0",
    "FLWR_DISABLE_UPDATE_CHECK": "1",
    "FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
}


def flwr_run(app, federation_config, **run_config):
    """Run the app in the folder `app` to its end, and return its log. A failed app does not raise."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    config = " ".join(f'{name}="{value}"' for name, value in run_config.items())
    command = [
        "flwr",
        "run",
        app,
        "--stream",
        "--federation-config",
        federation_config,
        "--run-config",
        config,
    ]
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as home:
        # Without this file in its home, Ray probes cloud metadata addresses.
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        Path(home, "config.toml").write_text(
            f'[superlink]\ndefault = "here"\nhere = {{ address = "127.0.0.1:{port}", insecure = true }}'
        )
        path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        environment = (
            os.environ | OFFLINE | {"HOME": home, "FLWR_HOME": home, "RAY_TMPDIR": home, "PATH": path}
        )
        with _superlink(port, environment):
            ended = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=900)
    return ended.stdout + ended.stderr


@contextlib.contextmanager
def _superlink(port, environment):
    command = ["flower-superlink", "--insecure", "--simulation", "--host", "127.0.0.1", "--port", str(port)]
    silent = subprocess.DEVNULL
    link = subprocess.Popen(command, env=environment, stdout=silent, stderr=silent, start_new_session=True)
    try:
        while link.poll() is None and not _listens(port):
            time.sleep(0.2)
        yield
    finally:
        link.terminate()
        link.wait()
        with contextlib.suppress(ProcessLookupError):
            os.killpg(link.pid, signal.SIGKILL)


def _listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
