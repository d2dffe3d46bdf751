"""Real processes: the guide's commands, the images' commands, and a sample of the soak's faults."""

import contextlib
import json
import re
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import yaml
from cluster import free_address
from parties import ROOT, THREE_USERS, Parties, paid, process, until

from veilrec.protocol.folder import PartyFolder
from veilrec.training.run import Run

TIMEOUT = 600


@contextlib.contextmanager
def traced(folder, addresses):
    """Gives a prefix for commands, and a proxy that none may use. They may reach `addresses` alone."""
    tracer = [
        "strace",
        "-f",
        "-qq",
        "--seccomp-bpf",
        "-e",
        "trace=connect,bind,sendto",
        "-A",
        "-o",
        folder / "calls",
    ]
    can_trace = shutil.which("strace") and not subprocess.run([*tracer, "true"]).returncode
    with socket.create_server(("127.0.0.1", 0)) as proxy:
        address = f"http://127.0.0.1:{proxy.getsockname()[1]}"
        proxies = {"https_proxy": address, "grpc_proxy": address, "no_proxy": "", "NO_PROXY": ""}
        # With -D, a signal to the process reaches the command, and not the tracer.
        yield [*tracer, "-D"] if can_trace else [], proxies
    if can_trace:
        pattern = r'sa_family=AF_INET6?, sin6?_port=htons\((\d+)\).*?"(?:::ffff:)?([^"]+)"'
        targets = {f"{host}:{port}" for port, host in re.findall(pattern, (folder / "calls").read_text())}
        # Port 0 on ::1 is gRPC's check that IPv6 exists. Nothing listens on it.
        assert targets - {"::1:0"} == set(addresses)


def test_the_guide_trains_recommends_and_audits_and_calls_no_other_address(tmp_path):
    guide = (ROOT / "docs/guide/deployment.md").read_text()
    script = "\n".join(re.findall(r"```bash\n(.*?)```", guide, re.DOTALL))
    changes = {"127.0.0.1:8700": free_address(), "127.0.0.1:8701": free_address()}
    for old, new in changes.items():
        assert old in script
        script = script.replace(old, new)
    with (
        traced(tmp_path, changes.values()) as (tracer, proxies),
        (tmp_path / "output").open("w") as file,
        process([*tracer, "bash", "-e", "-c", script], tmp_path, proxies, stdout=file, stderr=file) as shell,
    ):
        assert shell.wait(TIMEOUT) == 0, (tmp_path / "output").read_text()
    run, output = Run.open(tmp_path / "run"), (tmp_path / "output").read_text()
    assert run.result["cost"]["reports"] == 3 * run.result["cost"]["rounds"]
    assert 4 < run.result["privacy"]["epsilon"] < 6
    assert re.search(r"^me,3,\d+,", output, re.MULTILINE)
    assert (tmp_path / "run/report.html").exists()
    homes = [PartyFolder(path.parent) for path in tmp_path.glob("fed/*/keys.json")]
    assert [paid(home.ledger) for home in homes] == [paid(run.ledger)] * 5


def stages():
    """The instructions of each stage of the Dockerfile, with those that it inherits."""
    found = {}
    for line in (ROOT / "docker/Dockerfile").read_text().splitlines():
        word, _, rest = line.partition(" ")
        if word == "FROM":
            parent, name = rest.split(" AS ")
            stage = found[name] = dict(found.get(parent, {}))
        elif word.isupper():
            stage[word] = rest
    return found


@pytest.mark.parametrize("profile", ["shares", "ckks"])
def test_the_images_commands_run_a_federation_without_torch(tmp_path, profile):
    one_user = THREE_USERS.keep_users(np.arange(3) == 0)
    parties = Parties(tmp_path / "federation", one_user, 1, min_cohort=1, aggregation=profile, rounds=1)
    services = yaml.safe_load((ROOT / "docker/compose.yaml").read_text())["services"]
    with contextlib.ExitStack() as stack:
        addresses, running, checks = [card.address for card in parties.federation.parties], {}, {}
        tracer, proxies = stack.enter_context(traced(tmp_path, addresses))
        for service in services.values():
            stage, (volume,) = stages()[service["build"]["target"]], service["volumes"]
            name, mount = volume.partition("}/")[2].split(":")
            health = json.loads(stage["HEALTHCHECK"].partition("CMD ")[2])
            assert (stage["USER"], stage["WORKDIR"]) == ("10001:10001", mount)
            assert service["healthcheck"]["test"] == ["CMD", *health]
            if (parties.folder / name).exists():
                words = re.sub(r"\$\{\w+:-(.*?)}", r"\1", service.get("command", "")).split()
                command = json.loads(stage["ENTRYPOINT"]) + (words or json.loads(stage["CMD"]))
                here = dict.fromkeys(["server:8700", "127.0.0.1:8700"], parties.federation.server.address)
                command, health = ([here.get(word, word) for word in own] for own in (command, health))
                if "EXPOSE" in stage:
                    # A container listens on all its networks. Here, that must be loopback alone.
                    assert command[-2:] == ["--listen", f"0.0.0.0:{stage['EXPOSE']}"]
                    command[-1] = parties.home(name).card.address
                running[name] = stack.enter_context(
                    process([*tracer, *command], parties.folder / name, proxies)
                )
                checks[service["build"]["target"]] = health, parties.folder / name

        def has_models():
            assert [party.poll() for party in running.values()] == [None] * len(running)
            return all((parties.folder / name / "model.safetensors").exists() for name in parties.names)

        until(has_models)
        # The other roles' checks are the same under both profiles.
        for check in checks.values() if profile == "shares" else [checks["key-holder"]]:
            with process(*check) as checking:
                assert checking.wait(TIMEOUT) == 0
        if sys.platform == "linux":
            loaded = Path(f"/proc/{running['device-1'].pid}/maps").read_text()
            assert set(re.findall("numpy|libtorch|polars|llvmlite", loaded)) == {"numpy"} | (
                {"llvmlite"} if profile == "ckks" else set()
            )
        for party in running.values():
            party.terminate()
        assert [party.wait(TIMEOUT) for party in running.values()] == [0] * len(running)
    if profile == "shares":
        with process(*checks["helper"]) as checking:
            assert checking.wait(TIMEOUT) == 1


def test_killed_parties_finish_the_run(tmp_path):
    faults = [
        "shares: server killed with the sum released and not stored",
        "ckks: key-holder killed with reports encrypted",
        "local noise: device-1 killed with its report stored",
    ]
    command = [sys.executable, ROOT / "benchmarks/soak.py", "--only", *faults]
    with process(command, tmp_path, stdout=subprocess.PIPE, text=True) as soak:
        assert soak.communicate(timeout=TIMEOUT)[0].endswith("3 faults, 0 lost\n")
