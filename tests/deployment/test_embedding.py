"""Devices inside an app: they join by themselves, sync, and follow the federation's changes."""

import contextlib
import runpy
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from unittest import mock

import pytest
from cluster import free_address
from parties import PATIENT, ROOT, until

from veilrec import Device, deploy
from veilrec.aggregators.rpc import serving
from veilrec.errors import RefusedError, SettingsError, UnreachableError
from veilrec.protocol.folder import PartyFolder
from veilrec.server import jobs
from veilrec.training.run import Run

HASTY = PATIENT.model_copy(update={"wait": 0, "patience": 20, "round_timeout": 60})


class Shop:
    def __init__(self, folder, **settings):
        folder.mkdir(exist_ok=True)
        self.folder, self.server, self.helper = folder, folder / "fed/server", folder / "fed/helper"
        addresses = {"server": free_address(), "aggregator": [free_address()]}
        terms = {"min_cohort": 2, "reply_jitter": 0.005, "trainer": "spectral", "rounds": 0} | settings
        deploy.init(folder / "fed", self.catalogue(16), **addresses, **terms)
        deploy.invite(self.server, folder / "invitation.json")

    def catalogue(self, items):
        (self.folder / "items.csv").write_text("item\n" + "".join(f"i{number}\n" for number in range(items)))
        return self.folder / "items.csv"

    def join(self, name, invitation="invitation.json", **options):
        return Device.join(self.folder / name, self.folder / invitation, **options)

    def listening(self):
        return jobs.Server(PartyFolder(self.server), HASTY).listening()

    @contextlib.contextmanager
    def helping(self):
        helper = PartyFolder(self.helper)
        with serving(helper, helper.card.address):
            yield

    def train(self, out, devices, **options):
        """Each device syncs now and then, until the run is done."""

        def visit():
            for device in devices:
                with contextlib.suppress(UnreachableError):
                    device.sync()
            return job.done()

        with self.helping(), ThreadPoolExecutor(1) as pool:
            job = pool.submit(jobs.train, PartyFolder(self.server), self.folder / out, HASTY, **options)
            until(visit)
        return job.result()


@pytest.fixture
def shop(tmp_path, monkeypatch):
    monkeypatch.setattr("veilrec.client.connection.Connection.__init__.__defaults__", ("", b"", ()))
    return Shop(tmp_path)


def test_devices_join_report_and_follow_a_new_catalogue_and_new_keys(shop):
    with shop.listening():
        old = [shop.join(name) for name in "ab"]
    old[0].add(["i1", "i16"], times=[datetime(2020, 1, 1, tzinfo=UTC), 1.7e9])
    first = shop.train("first", old)
    assert deploy.status(shop.helper)["nodes"] == 2

    deploy.catalogue(shop.server, shop.catalogue(17))
    deploy.propose(shop.server, shop.folder / "proposal.json")
    for party in (shop.helper, shop.server):
        deploy.accept(party, shop.folder / "proposal.json")
    deploy.rotate(old[0].folder)
    with shop.listening():
        new = [shop.join(name) for name in "cd"]
    # The first two have spent all that they have, and the newcomers bring budget of their own.
    second = shop.train("second", old + new)
    with shop.listening():
        old[0].sync_in_background().result()
    assert second.result["cost"]["reports"] == 2 * second.result["cost"]["rounds"]
    assert max(first.ledger.spent, deploy.status(shop.helper)["privacy"]["epsilon"]) <= 4
    assert (old[0].status()["version"], old[0].status()["rounds_paid"]) == (2, len(first.ledger.charges))
    assert old[0].export().select("item", "time").rows() == [("i1", 1577836800), ("i16", 1.7e9)]
    assert len(old[0].recommend(top=20)) == 15
    # Once it has joined, an app starts with no server.
    assert shop.join("a").status()["has_model"]


def test_devices_that_are_seen_once_train_a_model_and_later_installs_add_to_it(shop):
    shop, runs, devices = Shop(shop.folder / "once", visits=1, min_cohort=1), [], []
    for wave in "ab":
        with shop.listening():
            devices += [shop.join(f"{wave}{number}") for number in range(6)]
        runs.append(shop.train(wave, devices))
        deploy.catalogue(shop.server, shop.catalogue(16 + len(runs)))
    paid = [len(PartyFolder(folder).ledger.charges) for folder in shop.folder.glob("[ab][0-9]")]
    assert max(paid) == 1
    assert sum(paid) == sum(run.result["cost"]["reports"] for run in runs)
    assert runs[1].evidence()["counts"]["users"] > runs[0].evidence()["counts"]["users"]
    assert len(runs[1].evidence()["counts"]["values"]) == 17
    assert (
        runs[1].result["privacy"]["epsilon"]
        == PartyFolder(shop.helper).ledger.spent
        == pytest.approx(4, 1e-4)
    )


def test_a_token_admits_one_device_and_a_revocation_is_felt_at_once(shop):
    deploy.invite(shop.server, shop.folder / "closed.json", tokens=True)
    name = deploy.invite(shop.server, shop.folder / "open.json").split()[-1].rstrip(".")
    (token,) = deploy.tokens(shop.server)
    with shop.listening():
        with pytest.raises(SettingsError, match="needs a token"):
            shop.join("a", "closed.json")
        own, guest = shop.join("a", "closed.json", token=token), shop.join("b", "open.json")
        with pytest.raises(RefusedError, match="token has been used"):
            shop.join("c", "closed.json", token=token)
        deploy.revoke(shop.server, [str(own.status()["id"]), name])
        for refused in (own.sync, lambda: shop.join("d", "open.json")):
            with pytest.raises(RefusedError, match="revoked"):
                refused()
        assert guest.sync().reports == 0
    assert [deploy.status(shop.server)[count] for count in ("nodes", "revoked")] == [1, 1]


def test_a_schedule_waits_for_devices_outlives_a_bad_table_and_takes_a_good_one(shop, monkeypatch):
    devices, sleeps, table = [], [], shop.folder / "items.csv"
    table.unlink()
    steps = [
        lambda: None,
        lambda: table.mkdir(),
        lambda: table.rmdir() or table.write_bytes(b"\x00\xff\x01" * 99),
        lambda: table.write_text("item\n"),
        lambda: shop.catalogue(17) and devices.extend(shop.join(name) for name in "ab"),
    ]

    def sleep(seconds):
        sleeps.append(seconds)
        if len(sleeps) > len(steps):
            raise InterruptedError
        steps[len(sleeps) - 1]()

    def visit():
        for device in devices if len(sleeps) == len(steps) else ():
            with contextlib.suppress(UnreachableError):
                device.sync()
        return job.done()

    monkeypatch.setattr(jobs, "time", type("Clock", (), vars(jobs.time) | {"sleep": sleep}))
    monkeypatch.setattr(jobs, "_await_job", awaited := mock.Mock(wraps=jobs._await_job))
    with shop.helping(), ThreadPoolExecutor(1) as pool:
        job = pool.submit(deploy.server, shop.server, shop.folder / "runs", every=2, items=table, wait=0)
        until(visit)
    assert isinstance(job.exception(), InterruptedError)
    _, due, enough = awaited.call_args.args
    assert sleeps == [60] * 6 and due - time.time() == pytest.approx(2 * 86_400, abs=60) and enough == 20
    assert len(Run.open(shop.folder / "runs/000001").catalogue) == devices[0].status()["items"] == 17
    assert len(PartyFolder(shop.server).log.read("failed")) == 4


@pytest.mark.parametrize(("enough", "waits"), [(20, [60, 60, 30]), (2, [60, 60]), (0, [])])
def test_the_next_job_comes_early_if_enough_have_joined(monkeypatch, enough, waits):
    # One device joins during each sleep.
    sleeps = []
    monkeypatch.setattr(jobs, "time", mock.Mock(time=lambda: sum(sleeps), sleep=sleeps.append))
    jobs._await_job(sleeps, 150, enough)
    assert sleeps == waits


def test_the_example_app_joins_likes_and_syncs(shop, monkeypatch, capsys):
    script = str(ROOT / "examples/app.py")
    monkeypatch.setattr(
        sys, "argv", [script, str(shop.folder / "a"), str(shop.folder / "invitation.json"), "i3"]
    )
    with shop.listening():
        runpy.run_path(script, run_name="__main__")
    assert "Reports sent: 0" in capsys.readouterr().out
    assert Device(shop.folder / "a").export()["item"].to_list() == ["i3"]
