"""Real processes: the guide's commands, the images' commands, and a sample of the soak's faults."""

import contextlib
import json
import re
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from cluster import free_address
from parties import ROOT, Parties, paid, process, until

from veilrec.protocol.folder import PartyFolder
from veilrec.training.run import Run

TIMEOUT = 600


@pytest.fixture(scope="module", params=["shares", "ckks"])
def guide(request, tmp_path_factory):
    """Runs every bash block of the guide, on free ports, with a proxy set that nothing may use."""
    script = "\n".join(
        re.findall(r"```bash\n(.*?)```", (ROOT / "docs/guide/deployment.md").read_text(), re.DOTALL)
    )
    changes = {"127.0.0.1:8700": free_address(), "127.0.0.1:8701": free_address()}
    ports = {address.rpartition(":")[2] for address in changes.values()}
    if request.param == "ckks":
        changes |= {
            "--aggregation shares": "--aggregation ckks",
            "helper fed/helper": "key-holder fed/key-holder",
        }
    for old, new in changes.items():
        assert old in script
        script = script.replace(old, new)
    folder, command = tmp_path_factory.mktemp("guide"), ["bash", "-e", "-c", script]
    tracer = ["strace", "-f", "-qq", "--seccomp-bpf", "-e", "trace=connect,bind,sendto", "-o", "calls"]
    if shutil.which("strace") and not subprocess.run([*tracer, "true"], cwd=folder).returncode:
        command = tracer + command
    with socket.create_server(("127.0.0.1", 0)) as proxy, (folder / "output").open("w") as output:
        address = f"http://127.0.0.1:{proxy.getsockname()[1]}"
        proxies = {"https_proxy": address, "grpc_proxy": address, "no_proxy": "", "NO_PROXY": ""}
        with process(command, folder, proxies, stdout=output, stderr=output) as shell:
            assert shell.wait(TIMEOUT) == 0, (folder / "output").read_text()
    return folder, ports


def test_the_guide_trains_recommends_and_audits(guide):
    folder, _ = guide
    run, output = Run.open(folder / "run"), (folder / "output").read_text()
    assert run.result["cost"]["reports"] == 3 * run.result["cost"]["rounds"]
    assert 4 < run.result["privacy"]["epsilon"] < 6
    assert re.search(r"^me,3,\d+,", output, re.MULTILINE)
    assert (folder / "run/report.html").exists()
    homes = [PartyFolder(path.parent) for path in folder.glob("fed/*/keys.json")]
    assert [paid(home.ledger) for home in homes] == [paid(run.ledger)] * 5


def test_no_process_connects_or_listens_anywhere_but_as_configured(guide):
    folder, ports = guide
    if not (folder / "calls").exists() or not (calls := (folder / "calls").read_text()):
        pytest.skip("strace cannot run here")
    targets = set(
        re.findall(r'sa_family=AF_INET6?, sin6?_port=htons\((\d+)\).*?"(?:::ffff:)?([^"]+)"', calls)
    )
    # Port 0 on ::1 is gRPC's check that IPv6 exists. Nothing listens on it.
    assert targets - {("0", "::1")} == {(port, "127.0.0.1") for port in ports}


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


@pytest.mark.parametrize(("profile", "nodes"), [("shares", 3), ("ckks", 1)])
def test_the_images_commands_run_a_federation_without_torch(tmp_path, profile, nodes):
    parties = Parties(tmp_path / "federation", nodes=nodes, aggregation=profile, trainer="spectral", rounds=1)
    services = yaml.safe_load((ROOT / "docker/compose.yaml").read_text())["services"]
    with contextlib.ExitStack() as stack:
        running, checks = {}, {}
        for service in services.values():
            stage, (volume,) = stages()[service["build"]["target"]], service["volumes"]
            name, mount = volume.partition("}/")[2].split(":")
            health = json.loads(stage["HEALTHCHECK"].partition("CMD ")[2])
            assert (stage["USER"], stage["WORKDIR"]) == ("10001:10001", mount)
            assert service["healthcheck"]["test"] == ["CMD", *health]
            if (parties.folder / name).exists():
                words = service.get("command", json.loads(stage["CMD"]))
                command = json.loads(stage["ENTRYPOINT"]) + [
                    re.sub(r"\$\{\w+:-(.*)}", r"\1", w) for w in words
                ]
                here = dict.fromkeys(["server:8700", "127.0.0.1:8700"], parties.federation.server.address)
                command, health = ([here.get(word, word) for word in own] for own in (command, health))
                if "EXPOSE" in stage:
                    # A container listens on all its networks. Here, that must be loopback alone.
                    assert command[-2:] == ["--listen", f"0.0.0.0:{stage['EXPOSE']}"]
                    command[-1] = parties.home(name).card.address
                running[name] = stack.enter_context(process(command, parties.folder / name))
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
            assert not re.search("libtorch|polars", Path(f"/proc/{running['device-1'].pid}/maps").read_text())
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
