"""A federation's life over real TLS: helpers come and go, parties are restored, and periods pass."""

import shutil

import pytest
from cluster import free_address
from test_embedding import Shop

from veilrec import Device, deploy
from veilrec.errors import BudgetError, StorageError, UnreachableError
from veilrec.protocol.federation import Federation
from veilrec.protocol.folder import PartyFolder


@pytest.fixture(autouse=True)
def no_pauses(monkeypatch):
    monkeypatch.setattr("veilrec.client.connection.Connection.__init__.__defaults__", ("", b"", ()))


def joined(shop, names, **options):
    with shop.listening():
        return [shop.join(name, **options) for name in names]


def spent(*folders):
    return [deploy.status(folder)["privacy"]["epsilon"] for folder in folders]


def test_a_helper_is_replaced_and_then_lost_and_the_budget_goes_on(tmp_path, monkeypatch):
    shop, proposal = Shop(tmp_path), tmp_path / "proposal.json"
    devices = joined(shop, "ab")
    shop.train("first", devices, epsilon=2)

    card = deploy.keys(tmp_path / "second-helper", free_address())
    deploy.propose(shop.server, proposal, card=card)
    deploy.accept(shop.helper, proposal, successor=card)
    shop.helper = card.parent
    for party in (shop.server, shop.helper):
        deploy.accept(party, proposal)
    # It is cut short after its last round, when its ledger has become the federation's.
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr("veilrec.training.draft.UnfinishedRun.finish", lambda *_, **__: 1 / 0)
        shop.train("second", devices, epsilon=2)
    shop.train("second", devices, epsilon=2)

    card = deploy.keys(tmp_path / "third-helper", free_address())
    deploy.propose(shop.server, proposal, card=card)
    shop.helper = card.parent
    for party in (shop.server, shop.helper):
        deploy.accept(party, proposal, lost=True)
    with shop.listening(), pytest.raises(UnreachableError, match="new invitation"):
        devices[0].sync()
    assert devices[0].status()["version"] == 1 and len(devices[0].recommend(top=3)) == 3
    deploy.invite(shop.server, tmp_path / "newer.json")
    devices = joined(shop, "ab", invitation="newer.json")
    shop.train("third", devices, epsilon=2)

    totals = spent(shop.server, shop.helper, *(device.folder for device in devices))
    assert totals == pytest.approx([totals[0]] * 4) and 3.4 < totals[0] < 4
    assert devices[0].status()["unsigned"] == [2]
    with pytest.raises(BudgetError):
        shop.train("fourth", devices, epsilon=2)


def test_every_party_is_restored_from_before_a_job_and_nobody_pays_twice(tmp_path):
    shop, proposal = Shop(tmp_path), tmp_path / "proposal.json"
    old = joined(shop, "ab")
    folders = [shop.server, shop.helper, *(device.folder for device in old)]
    for folder in folders:
        deploy.backup(folder, tmp_path / f"{folder.name}.zip")
    shop.train("first", old)
    for folder in folders:
        shutil.rmtree(folder)
        deploy.restore(folder, tmp_path / f"{folder.name}.zip")
    with pytest.raises(StorageError, match="restored"):
        deploy.server(shop.server, tmp_path / "second")
    deploy.propose(shop.server, proposal, card=deploy.rotate(shop.helper))
    for party in (shop.helper, shop.server):
        deploy.accept(party, proposal)

    old, new = [Device(device.folder) for device in old], joined(shop, "cd")
    run = shop.train("second", old + new)
    assert run.result["cost"]["reports"] == 2 * run.result["cost"]["rounds"]
    assert [device.status()["rounds_paid"] for device in old] == [0, 0]
    assert all(PartyFolder(party).ledger.has_gaps for party in (shop.server, shop.helper))


def test_a_new_period_brings_a_new_budget_and_every_output_names_the_unit(tmp_path, monkeypatch):
    shop, period_of = Shop(tmp_path, period_days=30), Federation.period_of
    devices = joined(shop, "ab")
    shop.train("first", devices)
    with pytest.raises(BudgetError):
        shop.train("second", devices)
    monkeypatch.setattr(Federation, "period_of", lambda terms, now: period_of(terms, now + 61 * 86_400))
    deploy.catalogue(shop.server, shop.catalogue(18))
    run = shop.train("second", devices)
    assert {charge.period for charge in PartyFolder(devices[0].folder).ledger.charges.values()} == {0, 1}
    assert spent(shop.server, shop.helper, devices[0].folder) == pytest.approx([4] * 3, rel=0.02)
    units = run.result["privacy"]["unit"], devices[0].status()["privacy"]["unit"]
    assert units == ("user and period of 30 days",) * 2 and "per user and period of 30 days" in str(run)
