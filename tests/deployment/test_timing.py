"""When a device's reply leaves, on a clock that only the work and the waits advance."""

from types import SimpleNamespace

import numpy as np
import pytest
from parties import Parties

from veilrec.api import device
from veilrec.client import reporting as pacing
from veilrec.client.node import Device
from veilrec.client.store import Store
from veilrec.data.options import DataOptions
from veilrec.flower import Message, RecordDict
from veilrec.flower.messages import MODEL
from veilrec.flower.wire import from_wire, to_wire
from veilrec.models.spectral.counts import ItemCounts
from veilrec.server.app import Roster
from veilrec.server.rounds import round_timeout


@pytest.fixture
def clock(monkeypatch):
    spent = []
    monkeypatch.setattr(pacing, "time", SimpleNamespace(monotonic=lambda: sum(spent), sleep=spent.append))
    return spent


@pytest.fixture
def parties(tmp_path):
    return Parties(tmp_path / "federation", reply_jitter=0.2)


def seconds(parties, clock, monkeypatch, cost, items, index):
    """How long a reply takes for a history of `items`, if the query takes `cost` of a history."""
    store, contribute = Store(parties.home("device-1")), ItemCounts.contribute
    store.erase()
    if items:
        device.add(store, None, [parties.federation.items[item] for item in items], [], DataOptions())
    clock.clear()
    with monkeypatch.context() as patch:
        patch.setattr(
            ItemCounts,
            "contribute",
            lambda query, users: clock.append(cost(set(users.histories.indices))) or contribute(query, users),
        )
        assert not parties.ask("device-1", parties.round(share=0.1, index=index)).has_error()
    return sum(clock)


@pytest.mark.parametrize(
    "cost",
    [
        lambda own: len(own) ** 2,
        lambda own: 9 * (5 in own),
        lambda own: 9 * (5 not in own),
        lambda own: 0.04 * (own == {5}),
    ],
    ids=["its length", "holding an item", "lacking an item", "a little more than any stand-in"],
)
def test_a_reply_takes_the_same_time_for_every_history(parties, clock, monkeypatch, cost):
    histories = [], [4], [5], range(15)
    times = [seconds(parties, clock, monkeypatch, cost, own, index) for index, own in enumerate(histories)]
    assert times == pytest.approx([times[0]] * 4)
    assert not parties.home("device-1").log.read("overran")


def test_work_past_its_allowance_is_still_sent_and_is_logged(parties, clock, monkeypatch):
    seconds(parties, clock, monkeypatch, lambda own: float(own == {5}), [5], 0)
    assert [entry["seconds"] for entry in parties.home("device-1").log.read("overran")] == [0.95]


def test_each_reply_is_delayed_at_random_over_the_whole_jitter(parties, clock):
    own, sent_at = Device(parties.home("device-1")), []
    own.folder.log = lambda *_, **__: None
    connection = SimpleNamespace(
        receive=lambda: Message(RecordDict(), 2, MODEL), send=lambda _: sent_at.append(sum(clock))
    )
    for _ in range(200):
        own._answer_one(connection)
    assert np.histogram(np.diff(sent_at), 4, (0, 0.2))[0].min() > 10


def test_a_reply_does_not_say_when_it_was_made(parties):
    asked = from_wire(to_wire(Message(RecordDict(), 2, MODEL)))
    first, second = (Message(RecordDict(), reply_to=asked) for _ in range(2))
    second.metadata.created_at += 1
    assert to_wire(first) == to_wire(second)
    assert not to_wire(first).metadata.ttl


def test_a_history_is_read_once_until_its_owner_changes_it(parties):
    running, owners = Store(parties.home("device-1")), Store(parties.home("device-1"))
    owners.erase()
    for count, item in enumerate(parties.federation.items[:3], 1):
        device.add(owners, None, [item], [], DataOptions())
        assert running.users() is running.users()
        assert running.users().histories.nnz == count
    owners.erase()
    assert running.users().histories.nnz == 0


def test_a_round_waits_for_the_allowance_of_its_largest_node():
    devices = Roster.of({client: (client, 1) for client in range(5000)})
    host, silo = Roster.of(dict.fromkeys(range(5000), (7, 1))), Roster.of({0: (7, 5000), 1: (8, 10)})
    assert round_timeout(devices, 100_000, 600) < 601
    assert round_timeout(host, 100_000, 600) == round_timeout(silo, 100_000, 600) > 600 + 5000 * 0.15
