"""When a device's report leaves, on a clock that only the work and the waits advance."""

from types import SimpleNamespace

import pytest
from parties import Parties

from veilrec.api import device
from veilrec.client import reporting as pacing
from veilrec.client.node import Participant, Synced
from veilrec.client.store import Store
from veilrec.data.options import DataOptions
from veilrec.models.spectral.counts import ItemCounts
from veilrec.protocol.calls import File, Offer


@pytest.fixture
def clock(monkeypatch):
    spent = []
    monkeypatch.setattr(pacing, "time", SimpleNamespace(monotonic=lambda: sum(spent), sleep=spent.append))
    return spent


@pytest.fixture
def parties(tmp_path):
    return Parties(tmp_path / "federation", reply_jitter=0.2)


def seconds(parties, clock, monkeypatch, cost, items, index):
    """When the report for a history of `items` leaves, if the query takes `cost` of a history."""
    own, contribute, sent_at = Participant(parties.home("device-1")), ItemCounts.contribute, []
    own.store.erase()
    if items:
        device.add(own.store, None, [parties.federation.items[item] for item in items], [], DataOptions())
    contents = {File.of(content): content for content in (parties.query.encode(), b"")}
    query, round_key = contents
    terms = parties.round(share=0.1, index=index).model_dump_json()
    connection = SimpleNamespace(
        download=lambda file, _: contents[file], upload=lambda *_: sent_at.append(sum(clock))
    )
    clock.clear()
    with monkeypatch.context() as patch:
        patch.setattr("veilrec.client.node.rehearse", lambda *_: None)
        patch.setattr(
            ItemCounts,
            "contribute",
            lambda query, users: clock.append(cost(set(users.histories.indices))) or contribute(query, users),
        )
        own._report(
            connection,
            Offer(round=terms, query=query, round_key=round_key, held={0: 0}),
            Synced(),
            defer=False,
        )
    return sent_at[0]


def test_a_report_leaves_at_the_same_time_for_every_history(parties, clock, monkeypatch):
    histories = [], [4], [5], range(15)
    times = [
        seconds(parties, clock, monkeypatch, lambda own: len(own) / 15, own, k)
        for k, own in enumerate(histories)
    ]
    assert times == pytest.approx([1.05] * 4, abs=1e-3)
    assert not parties.home("device-1").log.read("overran")


def test_late_work_leaves_at_a_later_fixed_time_and_is_logged(parties, clock, monkeypatch):
    times = [
        seconds(parties, clock, monkeypatch, lambda _, own=own: own, [5], k)
        for k, own in enumerate([1.1, 4, 5])
    ]
    assert times == pytest.approx([4.2, 4.2, 16.8], abs=0.01)
    assert len(parties.home("device-1").log.read("overran")) == 3


def test_the_hold_stays_long_for_a_running_device_whose_catalogue_grows_vast(parties, clock, monkeypatch):
    own, holds = Participant(parties.home("device-1")), []
    with own._running():
        for most in (16, 15):
            monkeypatch.setattr("veilrec.client.store._MOST_INTERPRETED_ITEMS", most)
            clock.clear()
            with own._held(parties.round(), 1):
                pass
            holds.append(sum(clock))
    assert holds[0] == holds[1]


def test_a_device_hangs_up_before_deferred_work(parties, monkeypatch):
    own, steps = Participant(parties.home("device-1")), []
    monkeypatch.setattr(own, "_make", lambda *_: steps.append("work"))
    nothing = File.of(b"")
    offer = Offer(round=parties.round().model_dump_json(), query=nothing, round_key=nothing, held={0: 0})
    connection = SimpleNamespace(download=lambda *_: b"", close=lambda: steps.append("hang up"))
    own._report(connection, offer, Synced(), defer=True)
    assert steps == ["hang up", "work"]


def test_a_history_is_read_once_until_its_owner_changes_it(parties):
    running, owners = Store(parties.home("device-1")), Store(parties.home("device-1"))
    owners.erase()
    for count, item in enumerate(parties.federation.items[:3], 1):
        device.add(owners, None, [item], [], DataOptions())
        assert running.users() is running.users()
        assert running.users().histories.nnz == count
    owners.erase()
    assert running.users().histories.nnz == 0
