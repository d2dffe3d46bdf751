"""One user's presence in a node's store changes nothing for the others (docs/reference/proofs.md).

Nor does it matter whether the node compiles its kernels.
"""

import itertools
import math
import shutil
import sys
from collections import Counter
from dataclasses import fields, replace
from types import SimpleNamespace

import numpy as np
import pytest
from parties import Parties
from scipy.sparse import csr_array
from scipy.stats import chisquare

from veilrec import jit
from veilrec.client.clients import Clients
from veilrec.client.reporting import DeviceClients
from veilrec.client.screening import Screen
from veilrec.client.store import Store
from veilrec.crypto.randomness import Randomness
from veilrec.data.dataset import Dataset
from veilrec.data.load import load
from veilrec.evaluation.options import LimitOptions
from veilrec.evaluation.plan import AuditPlan
from veilrec.evaluation.private import private_audit
from veilrec.models.blend import queries as blend
from veilrec.models.blend.model import decayed_likes
from veilrec.models.blend.signals import Part, Signal
from veilrec.models.gradient.erasure import GroupCovariances, GroupMoments
from veilrec.options import parse
from veilrec.privacy.accounting import Budget, Release
from veilrec.privacy.ledger import Ledger
from veilrec.privacy.private_sum import NoRounds, PrivateSum, Turnout
from veilrec.privacy.query import SiloTraining
from veilrec.privacy.users import Users
from veilrec.protocol.folder import PartyFolder
from veilrec.training.job import Training, protocol_for
from veilrec.training.options import TrainingSettings

_ALL = load("synthetic:users=40,items=24,rows=400")
_ALL = replace(_ALL, user_attributes={"g": ("a", "b") * 20}, times=np.arange(float(_ALL.matrix.nnz)))
_FEW = Dataset(_ALL.users[:6], _ALL.catalogue, csr_array(np.tri(6, 24, 18, np.float32)))
# Only the user who goes has a group, times and dislikes, so the store loses those columns with them.
_OWN = np.arange(_FEW.matrix.nnz) < _FEW.matrix.indptr[1]
DATA = replace(_FEW, user_attributes={"g": ("a",) + ("",) * 5}, times=np.where(_OWN, 1000.0, np.nan))
DATA = DATA.unlike(np.arange(DATA.matrix.nnz) == 0, "disliked")
OPEN = {"aggregation": "plain", "epsilon": math.inf, "min_cohort": 1}
GROUPS = {"rebalance": True, "group": "g", "group_names": "a,b"}
SMALL = {"head": 20, "rank": 2, "rounds": 1}
ADVERSARY = {"model": "mult-vae", "hidden": [4], "adversary_column": "g", "adversary_groups": ["a", "b"]}
DPALS = {"trainer": "dpals"}
IN_SILOS = {"trainer": "dp-sgd", "noise_at": "silo", "start": "random"}


class Recorder:
    """Answers rounds exactly, and keeps a query of each kind."""

    sizes = np.ones(40, int)

    def __init__(self):
        self.queries = {}

    def collect(self, round_, query, cohort):
        self.queries.setdefault(query.wire_name + " weighted" * bool(query.group_weights), query)
        if isinstance(query, SiloTraining):
            return np.zeros(round_.shape.size, np.int64), Turnout(40, users=40)
        return query.clipped(Users.from_dataset(_ALL), round_.bounds).total(), Turnout(40, users=40)


def _large_data_queries(model):
    """The blend trainer sends these only to more users or items, or where there is a clock."""
    head, affinity = np.arange(24), np.random.default_rng(0).random((24, 3))
    return [
        blend.LastTimes(np.array([10.0, 200.0])),
        blend.Returns(30.0),
        blend.RecentCounts(head, 50.0, 10.0, 0.5),
        blend.NearPairs(head, 0.5, 0.5),
        blend.GroupItems(head, head, affinity, 3.0, 0.5, 0.5),
        blend.WeightVote(model.state(), np.eye(len(model.weights)), 24, None, 0.0),
    ]


@pytest.fixture(scope="module")
def queries():
    recorder, ledger = Recorder(), Ledger(Budget(math.inf, 1e-5))
    for task, own in enumerate([IN_SILOS, IN_SILOS | GROUPS, ADVERSARY, GROUPS, DPALS, {"rounds": 2}]):
        settings = parse(TrainingSettings, OPEN | SMALL | own)
        protocol = protocol_for(settings, silos="noise_at" in own)
        model = Training(_ALL.catalogue, settings, protocol, ledger, str(task)).run(recorder).trained.model
    recorder.queries |= {query.wire_name: query for query in _large_data_queries(model)}
    plan = AuditPlan.of(_ALL.catalogue, model.popularity, LimitOptions(group="g", group_names="a,b"))
    private_audit(PrivateSum(recorder, protocol, ledger, task="a"), model, plan)
    (covariances,) = (own for own in recorder.queries.values() if type(own) is GroupCovariances)
    moments = GroupMoments(**{field.name: getattr(covariances, field.name) for field in fields(covariances)})
    return recorder.queries | {moments.wire_name: moments}


def neighbours(folder, **settings):
    """A node with every user, one whose first was erased, and one that got the rest in another order."""
    parties = Parties(folder / "federation", DATA, nodes=1, **OPEN | settings)
    whole = Store(parties.home("device-1"))
    erased, never = (Store(PartyFolder(shutil.copytree(whole.home.path, folder / name))) for name in "ab")
    erased.erase(DATA.users[0])
    never.erase()
    for row in (4, 1, 5, 3, 2):
        never.add(DATA.keep_users(np.arange(6) == row))
    return parties, (whole, erased, never)


def vectors(store, round_, query):
    """What each client id adds."""
    clients = DeviceClients.of(store)
    clients.users = store.users()
    ((_, update),) = clients.updates(round_, query, clients.ids)
    if isinstance(update, np.ndarray):
        return update[None]
    return np.array([update[np.array([row])].total() for row in range(len(update))])


@pytest.mark.parametrize("silos", [False, True], ids=["host", "silo"])
def test_a_user_changes_only_their_own_part_of_any_sum(tmp_path, queries, silos):
    parties, stores = neighbours(tmp_path, silos=silos)
    for own in (IN_SILOS, ADVERSARY, GROUPS, DPALS):
        assert Screen(parse(TrainingSettings, own), 24).queries <= {
            query.wire_name for query in queries.values()
        }
    for kind, query in queries.items():
        if isinstance(query, SiloTraining):
            continue
        round_ = parties.round(query=query)
        whole, erased, never = (vectors(store, round_, query) for store in stores)
        moved = whole - erased
        # A user may have no preference in a vote.
        assert moved.any() or "vote" in kind, kind
        assert moved.any(1).sum() <= 1 and np.linalg.norm(moved) <= round_.limit, kind
        assert sorted(never.tolist()) == sorted(erased.tolist()), kind
    assert not any(store.home.log.read("zeros") for store in stores)


def test_a_user_moves_a_step_inside_a_silo_by_one_gradient(tmp_path, queries):
    _, stores = neighbours(tmp_path, silos=True)
    trainings = [query for query in queries.values() if isinstance(query, SiloTraining)]
    assert len(trainings) == 2
    for query in trainings:
        unit = query.unit
        query = replace(
            query, group_weights=query.group_weights and query.group_weights | {"by_group": np.ones(3)}
        )
        release = Release(name="x", noise_multiplier=1.0)
        whole, erased, never = (
            unit * np.hstack([term.left for term in query.update(own.users(), release, Randomness.seeded(0))])
            for own in stores
        )
        assert 0 < np.linalg.norm(whole - erased) <= 1 + 1e-4
        assert never == pytest.approx(erased, abs=1e-4)


@pytest.mark.parametrize("first", ["present", "erased", "never added"])
def test_the_others_ids_are_uniform_in_each_round_whoever_came_and_went(tmp_path, monkeypatch, first):
    source = Randomness.seeded(0)
    monkeypatch.setattr(Randomness, "secure", lambda: source)
    parties = Parties(tmp_path / "federation", DATA.keep_users(np.arange(6) < 3), nodes=1, **OPEN)
    store = Store(parties.home("device-1"))
    if first != "present":
        store.erase(DATA.users[0] if first == "erased" else None)
        store.add(DATA.keep_users(np.isin(np.arange(6), [1, 2])))

    def ids(rows, rounds):
        seeds = Users.from_dataset(DATA).seeds[rows]
        reporting = (
            store.users().seeds[
                store.places(SimpleNamespace(digest=b"%d" % own, protocol=store.home.federation.protocol))
            ]
            for own in rounds
        )
        return [tuple(own.tolist().index(seed) for seed in seeds) for own in reporting]

    before = ids([1, 2], range(360))
    store.erase(DATA.users[1])
    store.add(DATA.keep_users(np.arange(6) == 3))
    pairs = Counter(zip(before, ids([3, 2], range(360, 720)), strict=True))
    assert len(pairs) == 36 and chisquare(list(pairs.values())).pvalue > 1e-3


def test_a_hosts_reports_are_shuffled_by_a_secret_that_its_enroller_has_not_seen(tmp_path):
    parties = Parties(tmp_path / "federation", _ALL, nodes=1, **OPEN)
    store, round_ = Store(parties.home("device-1")), parties.round()
    before = vectors(store, round_, parties.query)
    assert (vectors(store, parties.round(task="b"), parties.query) != before).any()
    store.erase()
    store.add(_ALL)
    after = vectors(store, round_, parties.query)
    assert sorted(after.tolist()) == sorted(before.tolist()) and (after != before).any()


def test_devices_for_one_user_do_not_share_a_seed(tmp_path):
    parties = Parties(tmp_path / "federation")
    stores = [Store(parties.home(name)) for name in parties.names]
    for store in stores:
        store.erase()
        store.add(replace(parties.data.keep_users(np.arange(3) == 0), users=("me",)))
    assert len({int(store.users().seeds[0]) for store in stores}) == 3


def test_a_device_without_numba_makes_the_same_share_for_every_kind_of_query(tmp_path, queries, monkeypatch):
    monkeypatch.setattr(jit, "_MOST_LANES", 7)
    protocol = Parties(tmp_path / "federation", nodes=1).federation.protocol
    sums = PrivateSum(NoRounds(np.ones(1, int)), protocol, Ledger(Budget(4, 1e-7)))
    one, users = np.ones(1, int), Users.from_dataset(_ALL)[np.arange(1)]
    clients = Clients(one, one, users, protocol, Randomness.seeded(0))
    for (kind, query), cohort in itertools.product(queries.items(), (100, 10**6)):
        if not isinstance(query, SiloTraining):
            round_ = sums._plan(query.shape, Release(name="x", noise_multiplier=1), cohort)
            with jit.interpreting():
                (interpreted,) = clients.reports(round_, query, b"", [1])
            assert interpreted.body == clients.reports(round_, query, b"", [1])[0].body, kind


def test_no_like_decides_how_many_uncompiled_steps_a_sparse_signal_takes():
    wide = csr_array((np.ones(500), np.arange(500), np.r_[0, np.full(60, 500)]), (60, 500))
    signal, steps = Signal.of("x", np.arange(60), 0.5, Part.of(wide)), []
    for item in (1, 1, 0):
        steps.append([])
        scores, inputs, before = np.zeros((1, 60), np.float32), np.ones((1, 1), np.float32), sys.getprofile()
        with jit.interpreting():
            sys.setprofile(lambda *_: steps[-1].append(1))
            signal.add_scores(scores, np.arange(2), np.array([item]), inputs, inputs[0])
            sys.setprofile(before)
    assert scores[0, 0] == 500 and len(steps[2]) < len(steps[1]) + 100


def test_a_signal_gives_the_same_scores_and_features_without_numba(monkeypatch):
    monkeypatch.setattr(jit, "_MOST_LANES", 7)
    rng, starts = np.random.default_rng(0), np.array([0, 20])
    labels = csr_array(rng.random((60, 300)) * (rng.random((60, 300)) < 0.03))
    signal = Signal.of("x", rng.permutation(70)[:60], 0.5, Part.of(labels), Part.of(rng.normal(size=(60, 9))))
    rows, moments = rng.permutation(60)[:20], rng.integers(0, 9, 20).astype(float)

    def work():
        scores, inputs = np.zeros((1, 70), np.float32), decayed_likes(starts, moments, np.array([1, 0.8]))
        signal.add_scores(scores, starts, rows, inputs, np.ones(2, np.float32))
        return np.append(scores, signal.features(starts, rows, inputs, np.arange(-1, 40)[None]))

    with jit.interpreting():
        interpreted = work()
    np.testing.assert_allclose(interpreted, work(), rtol=1e-4, atol=1e-4)
