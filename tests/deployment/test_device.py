"""What a device refuses, whatever its server asks, and what its owner can do."""

import math
import time
from dataclasses import dataclass, replace

import numpy as np
import pytest
from parties import Parties

from veilrec.aggregators.tallies import PlainTally
from veilrec.api import device
from veilrec.client.node import Participant
from veilrec.client.options import RecommendOptions
from veilrec.client.store import Store
from veilrec.crypto import sealing, signing
from veilrec.data.options import DataOptions
from veilrec.errors import DataError, RefusedError, StorageError
from veilrec.evaluation.options import LimitOptions
from veilrec.evaluation.plan import AuditPlan
from veilrec.evaluation.query import AuditQuery
from veilrec.flower.messages import read_reports
from veilrec.models.base import Popularity
from veilrec.models.mult_vae import MultVae
from veilrec.models.spectral.counts import ItemCounts
from veilrec.models.validation import Vote
from veilrec.privacy.accounting import Release
from veilrec.privacy.contribution import Shape, Term
from veilrec.privacy.query import SiloTraining
from veilrec.protocol.reports import sign_round_key
from veilrec.storage import pack_arrays


@dataclass(frozen=True, eq=False)
class Unnoised(SiloTraining):
    shape = Shape.vector(16)

    def train(self, users, release, randomness):
        return [Term(users.histories.sum(0)[None])]


@pytest.fixture
def parties(tmp_path):
    return Parties(tmp_path / "federation", total_epsilon=5)


def declined(reply):
    return reply.error.reason if reply.has_error() else None


def paid(parties):
    return list(parties.home("device-1").ledger.charges)


def deliver(home, model):
    Store(home).keep_model(pack_arrays(model.state()))


@pytest.mark.parametrize("settings", [{}, {"aggregation": "plain", "noise_at": "device"}], ids=str)
def test_a_round_has_one_answer_across_restarts_and_new_data(tmp_path, settings):
    parties = Parties(tmp_path / "federation", **settings)
    first = read_reports(parties.ask("device-1", parties.round()).content)
    device.add(Store(parties.home("device-1")), None, list(parties.federation.items), [], DataOptions())
    assert read_reports(parties.ask("device-1", parties.round()).content) == first
    other = ItemCounts(parties.query.items, 0.5, False)
    assert declined(parties.ask("device-1", parties.round(), other)) == "refused"
    assert declined(parties.ask("device-1", parties.round(cohort=4))) == "refused"
    assert not declined(parties.ask("device-1", parties.round(index=1)))
    assert declined(parties.ask("device-1", parties.round())) == "refused"
    assert paid(parties) == ["a-0", "a-1"]


def test_a_device_keeps_its_own_budget_for_a_run_and_in_all(parties):
    for weak in (parties.round(share=1.1), parties.round(release=Release(name="x", noise_multiplier=0))):
        assert declined(parties.ask("device-1", weak)) == "over budget"
    assert not declined(parties.ask("device-1", parties.round(share=0.9)))
    assert declined(parties.ask("device-1", parties.round(share=0.2, index=1))) == "over budget"
    assert not declined(parties.ask("device-1", parties.round(share=0.2, task="b")))
    assert declined(parties.ask("device-1", parties.round(share=0.9, task="c"))) == "over budget"
    assert paid(parties) == ["a-0", "b-0"]


@pytest.mark.parametrize(
    "change",
    [
        {"helper_keys": (sealing.new_key_pair()[1],)},
        {"aggregation": "plain"},
        {"min_cohort": 1},
        {"noise_at": "silo"},
    ],
    ids=lambda change: next(iter(change)),
)
def test_a_device_refuses_other_keys_or_weaker_terms(parties, change):
    swapped = parties.round(protocol=parties.federation.protocol.model_copy(update=change))
    assert declined(parties.ask("device-1", swapped)) == "refused"
    assert not paid(parties)


def test_a_device_refuses_silo_training_other_clients_and_huge_reports(tmp_path):
    parties = Parties(tmp_path / "federation", max_message_mb=16)
    training, huge = Unnoised(1.0, 1), ItemCounts(1 << 22, 1.0, False)
    with pytest.raises(RefusedError, match="max-message-mb"):
        parties.federation.admit(parties.round(query=huge), parties.home("device-1").ledger)
    replies = [
        parties.ask("device-1", parties.round(query=training), training),
        parties.ask("device-1", parties.round(query=huge), huge),
        parties.ask("device-1", parties.round(), clients=[1]),
        parties.ask("device-1", parties.round(), clients=[0, 0]),
    ]
    assert set(map(declined, replies)) == {"refused"}
    assert not paid(parties)


def test_a_device_runs_no_query_whose_sizes_could_crash_it(parties):
    catalogue = parties.federation.catalogue
    model, short = (Popularity.of(np.ones(size)).state() for size in (len(catalogue), 1))
    plan = AuditPlan.of(catalogue, model["popularity"], LimitOptions()).state()
    for query in (
        Vote([short], model),
        Vote([model], list(short.items())),
        Vote([model], model | {"head": np.array([0, 0])}),
        Vote([model], model, group_weights={"group": None, "names": [], "by_group": np.ones(1)}),
        AuditQuery(model, plan | {"top": 0}, np.zeros((1, 1))),
        AuditQuery(model, plan | {"popularity": np.ones(1)}, np.zeros((1, 1))),
    ):
        assert declined(parties.ask("device-1", parties.round(query=query), query)) == "refused"
    assert not paid(parties)
    assert not declined(
        parties.ask("device-1", parties.round(query=Vote([model], model)), Vote([model], model))
    )


def test_a_device_encrypts_to_the_pinned_key_holder_only(tmp_path):
    parties = Parties(tmp_path / "federation", aggregation="ckks")
    round_ = parties.round()
    servers_key = sign_round_key(round_.ckks.new_keys()[1], round_, signing.new_key_pair()[0])
    assert declined(parties.ask("device-1", round_, round_key=servers_key)) == "refused"
    assert not paid(parties)


@pytest.mark.parametrize("fault", ["raises", "two rows"])
def test_a_query_meets_each_user_alone_and_a_failure_sends_zeros(tmp_path, monkeypatch, fault):
    parties = Parties(tmp_path / "federation", nodes=1, aggregation="plain", epsilon=math.inf)
    lengths = np.diff(parties.data.matrix.indptr)
    assert len(set(lengths)) > 1

    def total(index, query, clients):
        reports = read_reports(
            parties.ask("device-1", parties.round(index=index), query, clients=clients).content
        )
        tally = PlainTally(parties.round())
        tally.add(reports, clients)
        assert tally.accepted == set(clients)
        return tally.total

    rows = Store(parties.home("device-1")).places(parties.round())
    others, batches = total(0, parties.query, np.flatnonzero(lengths[rows] != lengths[0]).tolist()), []
    contribute = ItemCounts.contribute

    def probe(query, users):
        batches.append(len(users))
        if lengths[0] not in np.diff(users.histories.indptr):
            return contribute(query, users)
        if fault == "raises":
            raise RefusedError(f"the history is {users.histories.indices}")
        return [Term(np.ones((2, query.items)))]

    monkeypatch.setattr(ItemCounts, "contribute", probe)
    assert others.any()
    assert np.array_equal(total(1, parties.query, [0, 1, 2]), others)
    assert set(batches) == {1}


def test_a_device_recommends_from_the_last_model_that_fits(parties):
    home, items = parties.home("device-1"), parties.federation.items
    store = Store(home)
    with pytest.raises(StorageError, match="no model yet"):
        device.recommend(store, RecommendOptions())
    deliver(home, Popularity.of(np.arange(len(items))))
    with pytest.raises(RefusedError):
        deliver(home, Popularity.of(np.arange(2)))
    unseen = [item for item in reversed(items) if item not in device.export(store.dataset())["item"]]
    assert device.recommend(store, RecommendOptions(top=2))["item"].to_list() == unseen[:2]
    store.erase()
    assert device.recommend(store, RecommendOptions(top=1))["item"].to_list() == [items[-1]]


def test_erasing_removes_the_data_and_its_reports_but_not_the_ledger(parties):
    store = Store(parties.home("device-1"))
    device.add(store, None, [], ["group=secret-group"], DataOptions())
    assert set(device.export(store.dataset())["group"]) == {"secret-group"}
    parties.ask("device-1", parties.round())
    store.erase()
    assert device.export(store.dataset()).is_empty()
    assert not list(store.home.path.glob("*/*"))
    assert declined(parties.ask("device-1", parties.round())) == "refused"
    assert not declined(parties.ask("device-1", parties.round(index=1)))
    assert paid(parties) == ["a-0", "a-1"]


def test_a_node_holds_no_more_users_than_it_is_enrolled_for(tmp_path):
    parties = Parties(tmp_path / "federation", nodes=1)
    store, extra = Store(parties.home("device-1")), tmp_path / "extra.csv"
    extra.write_text(f"user,item\n$array,{parties.federation.items[0]}\n")
    before = device.export(store.dataset())
    with pytest.raises(DataError, match="enrolled for 3"):
        device.add(store, extra, [], [], DataOptions())
    with pytest.raises(DataError, match="not UTF-8"):
        store.add(replace(parties.data, user_attributes={"group": ("a", "b", "\udcff")}))
    assert device.export(store.dataset()).equals(before)
    store.erase(parties.data.users[1])
    device.add(store, extra, [], [], DataOptions())
    assert store.dataset().users == (parties.data.users[0], parties.data.users[2], "$array")


def empty_store(parties):
    store = Store(parties.home("device-1"))
    store.erase()
    return store


def test_a_store_keeps_dislikes_and_times_and_the_later_verdict_stands(tmp_path):
    parties = Parties(tmp_path / "federation", nodes=1, min_rating=4)
    store, file, (a, b, c) = empty_store(parties), tmp_path / "rows.csv", parties.federation.items[:3]
    for rows in (f"x,{a},5,10\nx,{b},4,20\nx,{c},1,30\ny,{a},4,40", f"x,{a},2,50", f"x,{c},5,60\nx,{b},5,5"):
        file.write_text(f"user,item,rating,timestamp\n{rows}\n")
        device.add(store, file, [], [], DataOptions())
    expected = [("x", b, 20, 1), ("x", c, 60, 1), ("x", a, None, 0), ("y", a, 40, 1)]
    exported, users = device.export(store.dataset()), store.users()
    assert (exported.columns, exported.rows()) == (["user", "item", "time", "liked"], expected)
    assert users.times.toarray()[:, :3].tolist() == [[0, 20, 60], [40, 0, 0], [0, 0, 0]]
    assert np.argwhere(users.unliked.toarray()).tolist() == [[0, 0]]

    exported.write_csv(file)
    device.add(empty_store(parties), file, [], [], DataOptions())
    assert device.export(store.dataset()).rows() == expected


@pytest.mark.parametrize(
    ("latest", "expected"), [("", 2e9), (1.7e9, 2e9), (1.7e12, 2e12), (7, 8), (20240131, 20240132)]
)
def test_an_item_is_added_at_the_present_time_or_after_the_last(tmp_path, monkeypatch, latest, expected):
    parties = Parties(tmp_path / "federation")
    store, (a, b) = empty_store(parties), parties.federation.items[:2]
    device.add(store, None, [a], [], DataOptions())
    data = replace(store.dataset(), times=np.array([float(latest or "nan")]))
    empty_store(parties).add(data)
    monkeypatch.setattr(time, "time", lambda: 2e9)
    device.add(store, None, [b], [], DataOptions())
    assert store.dataset().times[1] == expected


def test_a_withdrawn_device_answers_nothing_until_it_rejoins(parties):
    store = Store(parties.home("device-1"))
    store.withdraw()
    assert declined(parties.ask("device-1", parties.round())) == "refused"
    with pytest.raises(RefusedError, match="withdrawn"):
        Participant(store.home).run()
    store.rejoin()
    assert not declined(parties.ask("device-1", parties.round()))


def test_a_device_answers_only_so_many_rounds_however_little_they_cost(tmp_path):
    parties = Parties(tmp_path / "federation", nodes=1, rounds=0, max_rounds=40)
    ledger, free = parties.home("device-1").ledger, Release(name="x", noise_multiplier=1e8)
    for task in range(39):
        ledger.charge(f"{task}-0", parties.round(release=free).charge)
    for task, reason in (("a", None), ("a", None), ("b", "over budget")):
        assert declined(parties.ask("device-1", parties.round(release=free, task=task))) == reason


def test_an_attribute_is_the_same_however_its_name_is_cased(tmp_path):
    parties = Parties(tmp_path / "federation", nodes=1)
    store = Store(parties.home("device-1"))
    store.add(replace(parties.data, user_attributes={"gender": ("F", "M", "")}))
    store.add(replace(parties.data, user_attributes={"Gender": ("", "", "F")}))
    assert store.dataset().user_attributes["gender"] == ("F", "M", "F")


def test_a_device_ranks_with_the_layer_for_its_own_group(tmp_path):
    adversary = {"model": "mult-vae", "adversary_column": "gender", "adversary_groups": ["F", "M"]}
    parties = Parties(tmp_path / "federation", **adversary)
    store, items = Store(parties.home("device-1")), parties.federation.items
    usual, own, other = ([np.zeros((16, 1)), np.array([sign])] for sign in (1.0, -1.0, 1.0))
    decoder = [[np.arange(16.0)[None], np.zeros(16)]]
    model = MultVae(np.ones(16), np.arange(16), [usual], decoder, "gender", ["F", "M"], [own, other])
    deliver(store.home, model)
    unseen = [item for item in items if item not in device.export(store.dataset())["item"]]
    assert device.recommend(store, RecommendOptions(top=1))["item"].to_list() == unseen[-1:]
    device.add(store, None, [], ["Gender=F"], DataOptions())
    assert device.recommend(store, RecommendOptions(top=1))["item"].to_list() == unseen[:1]


def test_a_history_is_read_once_a_round_and_never_for_a_refusal(parties, monkeypatch):
    users, reads = Store.users, []
    monkeypatch.setattr(Store, "users", lambda store, period: reads.append(1) or users(store, period))
    rounds = parties.round(share=2), parties.round(), parties.round()
    assert [declined(parties.ask("device-1", round_)) for round_ in rounds] == ["over budget", None, None]
    monkeypatch.setattr("veilrec.client.clients.Sealer.factors", lambda *_: 1 / 0)
    assert [declined(parties.ask("device-1", parties.round(index=1))) for _ in range(2)] == [
        "failed",
        "refused",
    ]
    assert len(reads) == 2
