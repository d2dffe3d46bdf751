"""The federation's folders: who holds which secret, and what is pinned."""

import json
import math
import re
import shutil
import threading
from dataclasses import replace

import pytest
from cluster import free_address
from hypothesis import given
from hypothesis import strategies as st
from parties import PATIENT, Parties
from support import command

from veilrec import deploy
from veilrec.aggregators.members import Members
from veilrec.cli.deploy import commands
from veilrec.errors import RefusedError, SettingsError, StorageError
from veilrec.privacy.ledger import Ledger
from veilrec.protocol.federation import FEDERATION
from veilrec.protocol.folder import PartyFolder
from veilrec.protocol.keys import CARD, ENROLMENT, KEYS, TLS, new_aggregator
from veilrec.protocol.options import host_and_port
from veilrec.server.founding import enrol, revoke, summary
from veilrec.server.jobs import train


@pytest.fixture
def parties(tmp_path):
    return Parties(tmp_path / "federation")


def test_each_secret_is_in_one_folder_and_readable_by_its_owner_alone(parties):
    texts = {path: path.read_text("latin-1") for path in parties.folder.rglob("*") if path.is_file()}
    private = [path for path in texts if path.name in (KEYS, TLS)]
    assert len(private) == 7
    for path in private:
        assert (path.stat().st_mode | path.parent.stat().st_mode) & 0o077 == 0
        values = (
            json.loads(texts[path]).values()
            if path.name == KEYS
            else [texts[path].split("-----")[2][:60].strip()]
        )
        for secret in (value for value in values if len(str(value)) > 32):
            assert [other for other, text in texts.items() if secret in text] == [path]


def test_init_reads_a_catalogue_in_another_encoding(tmp_path):
    items, folder = tmp_path / "items.csv", tmp_path / "federation"
    items.write_text("item;title;risk\n1;Amélie;0,250\n2;Léon;0,750\n", "cp1252")
    assert "--encoding" in command("deploy", "init", folder, "--items", items)
    command("deploy", "init", folder, "--items", items, "--encoding", "cp1252", "--decimal", "comma")
    attributes = PartyFolder(folder / "server").federation.catalogue.attributes
    assert attributes == {"title": ("Amélie", "Léon"), "risk": ("0.25", "0.75")}


def test_a_helper_can_make_its_own_keys(tmp_path):
    own = tmp_path / "elsewhere"
    new_aggregator(own, free_address())
    parties = Parties(tmp_path / "federation", card=[str(own / CARD)])
    assert not (parties.folder / "helper").exists()
    for name in (FEDERATION, ENROLMENT):
        shutil.copy(parties.folder / name, own)
    own.rename(parties.folder / "helper")
    with parties.aggregators(), parties.devices():
        assert train(parties.home("server"), tmp_path / "run", PATIENT).result["privacy"]["private"]

    new_aggregator(own, free_address())
    shutil.copy(parties.folder / FEDERATION, own)
    with pytest.raises(StorageError, match="does not list"):
        PartyFolder(own)


@pytest.mark.parametrize("name", ["helper", "device-1"])
def test_a_party_refuses_a_changed_federation_file_or_a_lost_ledger(parties, name):
    path = parties.folder / name / FEDERATION
    original = path.read_text()
    path.write_text(json.dumps(json.loads(original) | {"run_epsilon": 40.0}))
    with pytest.raises(StorageError, match="pinned"):
        parties.home(name)
    path.write_text(original)
    path.with_name("ledger.json").unlink()
    with pytest.raises(StorageError, match=r"ledger\.json"):
        parties.home(name)


def test_init_says_what_a_first_run_or_an_audit_would_lack(tmp_path):
    assert "Note" not in summary(Parties(tmp_path / "ready", total_epsilon=6).folder)
    short = Parties(tmp_path / "short", min_cohort=10)
    assert re.search(r"enrol 7 more.*\n.*leaving no audit", summary(short.folder))
    with pytest.raises(RefusedError, match="needs 10 clients, and 3 are enrolled"):
        train(short.home("server"), tmp_path / "run", PATIENT)
    assert not (tmp_path / "run").exists()
    with pytest.raises(StorageError, match=r"give one inside it, such as .*server"):
        PartyFolder(short.folder)


def test_a_folder_serves_one_role_and_one_process(parties):
    with pytest.raises(SettingsError, match="folder of a client"):
        PartyFolder(parties.folder / "device-1", "server")
    with parties.home("helper").running(), pytest.raises(StorageError, match="already running"):
        parties.home("helper").running().__enter__()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"seed": 1}, "no seed"),
        ({"max_rounds": 3}, "one run can take"),
        ({"total_epsilon": 1}, "cannot pay for one run"),
        ({"server": "nowhere"}, "not an address"),
        ({"aggregator": ["127.0.0.1:1", "127.0.0.1:2"]}, "need 1"),
        ({"noise_at": "silo"}, "needs --silos"),
        ({"aggregation": "plain", "defense": "median"}, "for simulations"),
        ({"delta": 0.5, "devices": 2}, "whole history"),
        ({"model": "none"}, "no model"),
        ({"rounds": 17}, "at most 16 --rounds"),
        (
            {"trainer": "dp-sgd", "silos": True, "noise_at": "silo", "local_steps": 10_000, "rounds": 11},
            "steps",
        ),
    ],
)
def test_settings_that_cannot_work_are_refused_before_anything_is_made(tmp_path, settings, message):
    with pytest.raises(SettingsError, match=message):
        Parties(tmp_path / "federation", **settings)
    assert not (tmp_path / "federation").exists()


def test_keys_names_and_client_ids_are_never_reused(parties):
    with pytest.raises(StorageError, match="never replaced"):
        Parties(parties.folder)
    revoke(parties.folder, ["device-3"])
    shutil.rmtree(parties.folder / "device-3")
    for names in (["device-3"], ["server"], ["../outside"], ["twin", "twin"], ["line\n"]):
        with pytest.raises(SettingsError):
            enrol(parties.folder, names, 1)
    with pytest.raises(SettingsError, match="one party's folder"):
        enrol(parties.folder / "server", ["host"], 1)
    with pytest.raises(SettingsError, match="no node named"):
        revoke(parties.folder, ["device-1", "nobody"])
    enrol(parties.folder, ["host"], 2)
    assert list(Members(parties.home("helper"))) == [0, 1, 3, 4]


@given(st.text(max_size=20) | st.from_regex(r"\A(\[::1\]|[a-z.:/]{0,9}):[0-9]{1,6}\Z"))
def test_an_address_is_a_host_and_a_port_or_a_clear_error(text):
    try:
        host, port = host_and_port(text)
    except SettingsError:
        return
    assert 0 < port < 65536
    assert host
    assert not set(host) & set("/@?# ")


def test_a_half_copied_enrolment_does_not_stop_a_running_party(parties):
    home = parties.home("helper")
    before = home.enrolment()
    (home.path / ENROLMENT).write_text("{")
    assert home.enrolment() == before
    assert "damaged" in home.log.read("failed")[0]["reason"]
    with pytest.raises(StorageError, match="damaged"):
        parties.home("helper").enrolment()


@pytest.mark.parametrize(
    ("aggregation", "change"),
    [
        ("shares", {"helper_keys": ["11" * 32]}),
        ("shares", {"helper_keys": []}),
        ("shares", {"aggregation": "plain", "helper_keys": []}),
        ("shares", {"aggregation": "ckks", "helper_keys": [], "key_holder": "11" * 32}),
        ("shares", {"mechanism": "laplace"}),
        ("shares", {"silos": True}),
        ("shares", {"noise_at": "device"}),
        ("ckks", {"key_holder": "11" * 32}),
    ],
    ids=str,
)
def test_no_party_pins_a_file_whose_protocol_sidesteps_the_listed_cards(tmp_path, aggregation, change):
    parties = Parties(tmp_path / "federation", nodes=1, aggregation=aggregation)
    terms = json.loads((parties.folder / FEDERATION).read_text())
    for keys in parties.folder.glob(f"*/{KEYS}"):
        keys.with_name(FEDERATION).write_text(json.dumps(terms | {"protocol": terms["protocol"] | change}))
        keys.with_name("pin.json").unlink()
        with pytest.raises(StorageError, match=r"damaged: (the protocol's|plain cannot)"):
            PartyFolder(keys.parent)


@pytest.mark.parametrize("change", [{"epsilon": math.inf}, {"delta": 0.5}], ids=str)
def test_a_party_refuses_a_ledger_with_another_budget(parties, change):
    for path in parties.folder.glob("*/ledger.json"):
        home = PartyFolder(path.parent)
        path.unlink()
        Ledger.create(replace(home.federation.budget, **change), path)
        with pytest.raises(StorageError, match="another budget than"):
            PartyFolder(path.parent)
        with pytest.raises(StorageError, match="another budget"), home.running():
            pass


def test_python_can_do_what_each_deploy_command_does(tmp_path):
    shop, items = str(tmp_path / "shop"), tmp_path / "items.csv"
    assert all(getattr(deploy, own.callback.__name__).__doc__ for own in commands.registered_commands)
    items.write_text("item\n" + "".join(f"i{number}\n" for number in range(16)))
    terms = {"aggregation": "plain", "min_cohort": 1, "total_epsilon": 6, "rounds": 0, "reply_jitter": 0.005}
    assert "Fingerprint" in deploy.init(shop, str(items), server=free_address(), delta=1e-6, **terms)
    assert deploy.enrol(shop, "phone").name == ENROLMENT
    with pytest.raises(SettingsError, match="1 to 1,000,000 users"):
        deploy.enrol(shop, "empty", users=0)
    phone, server = f"{shop}/phone", f"{shop}/server"
    deploy.add(phone, items="i12")
    client = threading.Thread(target=deploy.client, args=[phone], daemon=True)
    client.start()
    run = deploy.server(server, str(tmp_path / "run"), epsilon=2, wait=120)
    assert deploy.audit(server, run.path, epsilon=1, wait=120)["mode"] == "private"
    deploy.health(phone)
    deploy.withdraw(phone)
    client.join(60)
    assert deploy.status(phone)["rounds_paid"] == deploy.status(server)["rounds_paid"] > 1
    assert deploy.export(phone)["item"].to_list() == ["i12"] and len(deploy.recommend(phone, top=3)) == 3
    with pytest.raises(SettingsError, match="say what to erase"):
        deploy.erase(phone)
    deploy.erase(phone, everything=True)
    deploy.revoke(shop, "phone")
    assert deploy.export(phone).is_empty() and deploy.status(server)["revoked"] == 1
