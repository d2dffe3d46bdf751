"""What each party refuses, whatever the others ask of it."""

import dataclasses
import math
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.sparse import csr_array
from support import Pairs, Sketch, random_users, simulation, sketch

from veilrec.client.clients import Sealer
from veilrec.crypto import sealing, signing
from veilrec.crypto.randomness import Randomness
from veilrec.crypto.shares import Sharing
from veilrec.errors import BudgetError, RefusedError, ReportError
from veilrec.privacy.accounting import Budget, Release
from veilrec.privacy.journal import Journal
from veilrec.privacy.query import decode_query
from veilrec.privacy.rounds import Round, read_round
from veilrec.privacy.users import Users
from veilrec.protocol.reports import Report
from veilrec.storage import pack_arrays

EVERYONE = list(range(6))
AGGREGATIONS = ["shares", "ckks", "plain"]


class Bench:
    """One round of a small federation, driven by hand."""

    def __init__(self, query=None, users=None, **settings):
        federation = simulation(users or random_users(6), **settings)
        self.query, self.leader, (self.clients,) = (
            query or sketch(),
            federation.leader,
            federation.nodes,
        )
        self.multiplier = Budget(federation.settings.epsilon, 1e-5).noise_multiplier(0.5)
        self.round = self.plan()

    def plan(self, multiplier=None, **changes):
        release = Release(name="x", noise_multiplier=self.multiplier if multiplier is None else multiplier)
        terms = {
            "protocol": self.clients.protocol,
            "task": "a",
            "index": 0,
            "shape": self.query.shape,
            "cohort": 6,
        }
        return Round(release=release, **terms | changes)

    def reports(self, round_=None, asked=EVERYONE):
        round_ = round_ or self.round
        return self.clients.reports(round_, self.query, self.leader.round_key(round_), asked)

    def tally(self, reports, round_=None):
        tally = self.leader.open(round_ or self.round)
        tally.add(reports, EVERYONE)
        return tally

    def vouched(self, reports, round_=None):
        """What the server hands a helper, to ask for its sum."""
        return round_ or self.round, self.tally(reports, round_).vouchers[0]

    def forge(self, vector):
        return Sealer(self.round, b"", Randomness.secure(), None).vector(0, vector)


@pytest.mark.parametrize("aggregation", AGGREGATIONS)
def test_a_reports_length_tells_nothing_of_its_user(aggregation):
    histories = np.zeros((6, 2000), np.float32)
    histories[1, 0], histories[2], histories[3, 5] = 1, 1, np.nan
    bench = Bench(sketch(2000), Users.of(csr_array(histories)), aggregation=aggregation)
    reports = bench.reports()
    assert len({(len(report.body), len(report.envelopes)) for report in reports}) == 1
    assert len(bench.tally(reports).accepted) == 6


def test_the_servers_share_looks_random_and_is_never_repeated():
    bench = Bench(sketch(2000), random_users(6, 2000))
    first, second = (np.frombuffer(bench.reports()[0].body, np.uint8) for _ in range(2))
    assert np.unpackbits(first).mean() == pytest.approx(0.5, abs=0.01)
    assert (first == second).mean() < 0.01


@pytest.mark.parametrize("aggregation", AGGREGATIONS)
def test_bad_reports_are_counted_and_change_nothing(aggregation):
    bench = Bench(epsilon=math.inf, aggregation=aggregation)
    good = bench.reports()
    bad = [good[1], Report(0, good[0].body[:-8], good[0].envelopes), dataclasses.replace(good[2], client=99)]
    tally = bench.tally([*good[1:], *bad])
    assert (tally.accepted, tally.rejected) == ({1, 2, 3, 4, 5}, 3)
    clean = Bench(epsilon=math.inf, aggregation="plain")
    expected = clean.leader.release(clean.tally(clean.reports()[1:]))
    assert np.array_equal(bench.leader.release(tally), expected)


def test_a_report_from_another_round_or_client_is_rejected():
    bench = Bench(defense="none")
    old = bench.reports(bench.plan(index=1))
    moved = [dataclasses.replace(report, client=(report.client + 1) % 6) for report in bench.reports()]
    assert bench.tally(old).accepted == bench.tally(moved).accepted == set()


@given(st.binary(max_size=200), st.binary(max_size=200))
def test_junk_is_rejected(body, envelopes):
    bench = Bench()
    (good,) = bench.reports(asked=[0])
    for junk in (Report(0, body, good.envelopes), Report(0, good.body, envelopes)):
        assert bench.tally([junk]).rejected == 1


@pytest.mark.parametrize("aggregation", ["shares", "plain"])
@pytest.mark.parametrize("cap", [None, 0.25])
def test_the_bound_is_exact(aggregation, cap):
    bench = Bench(sketch(cap=cap), aggregation=aggregation)
    bound = bench.round.bounds.block_norm or bench.round.limit

    def accepted(*entries):
        vector = np.zeros(bench.round.shape.size, np.int64)
        vector[: len(entries)] = entries
        return bool(bench.tally([bench.forge(vector)]).accepted)

    assert accepted(bound)
    assert not any([accepted(bound, 1), accepted(2**32), accepted(-(2**63), -(2**63))])


@pytest.mark.parametrize("aggregation", ["shares", "plain"])
def test_a_small_matrix_that_is_no_square_is_rejected(aggregation):
    bench = Bench(Pairs(90), aggregation=aggregation)
    assert bench.tally([bench.forge(-np.ones(bench.round.shape.size, np.int64))]).rejected == 1


@given(st.floats(0, 1, exclude_min=True), st.sampled_from([1 << 12, 1 << 22]), st.booleans())
def test_no_round_makes_an_honest_client_prove_something_false(cap, limit, square):
    bench = Bench(Pairs(90, cap) if square else sketch(cap=cap))
    round_ = bench.plan(limit=limit)
    assert bench.tally(bench.reports(round_), round_).rejected == 0


def test_a_helper_answers_a_round_once_even_after_a_restart(tmp_path):
    bench = Bench()
    (helper,), reports = bench.leader.peers, bench.reports()
    helper.journal = Journal(tmp_path)
    everyone, fewer = (bench.vouched(part) for part in (reports, reports[1:]))
    with ThreadPoolExecutor(4) as pool:
        answers = list(pool.map(lambda _: helper.release(*everyone), range(4)))
    helper.journal = Journal(tmp_path)
    assert all(np.array_equal(answer, helper.release(*everyone)) for answer in answers)
    with pytest.raises(RefusedError, match="already released"):
        helper.release(*fewer)


def test_a_helper_that_has_moved_on_never_releases_an_old_round_again():
    bench = Bench()
    (helper,), rounds = (
        bench.leader.peers,
        [bench.plan(2 * bench.multiplier, index=n) for n in range(3)],
    )
    first, second, third = (bench.vouched(bench.reports(own), own) for own in rounds)
    answers = [helper.release(*part) for part in (first, third, second, third)]
    assert np.array_equal(helper.release(*second), answers[2])
    with pytest.raises(RefusedError, match="answer is gone"):
        helper.release(*first)


def test_a_helper_keeps_its_own_budget_and_minimum():
    bench = Bench(min_cohort=6)
    (helper,) = bench.leader.peers
    with pytest.raises(RefusedError, match="min-cohort"):
        helper.release(*bench.vouched(bench.reports()[1:]))
    for multiplier in (0, bench.multiplier / 2):
        weak = bench.plan(multiplier)
        with pytest.raises(BudgetError):
            helper.release(*bench.vouched(bench.reports(weak), weak))


def test_a_helper_checks_the_proof_itself():
    bench = Bench()
    (helper,), envelopes = bench.leader.peers, {0: bench.reports()[0].envelopes}
    answers, vouchers = helper.verify(bench.round, envelopes, {})
    assert answers[0] and not vouchers
    for made_up in (bytes(len(answers[0])), answers[0] * 2):
        assert helper.verify(bench.round, envelopes, {0: made_up}) == (answers, {})


@pytest.mark.parametrize("helpers", [1, 3])
def test_a_helper_expands_a_good_seed_once_and_sums_only_the_cohort(monkeypatch, helpers):
    bench, expanded = Bench(epsilon=math.inf, helpers=helpers), []
    clean, from_seed = Bench(epsilon=math.inf, aggregation="plain"), Sharing.from_seed
    monkeypatch.setattr(Sharing, "from_seed", lambda own, seed: expanded.append(seed) or from_seed(own, seed))
    bench.tally([bench.forge(np.full(bench.round.shape.size, 2**30))])
    tally = bench.tally(bench.reports())
    assert np.array_equal(bench.leader.release(tally), clean.leader.release(clean.tally(clean.reports())))
    # The forged seed is taken out again, and its client's good one put in.
    assert len(expanded) == helpers * (7 + 2)


def test_a_reply_cannot_speak_for_another_node_in_its_batch():
    bench = Bench(aggregation="plain")
    tally, reports = bench.leader.open(bench.round), bench.reports()
    tally.add_batch([([reports[1]], [0]), ([], [1]), ([reports[2]], [2])])
    assert (tally.accepted, tally.rejected) == ({2}, 1)


def test_a_helper_takes_reports_from_enrolled_clients_only():
    bench = Bench()
    (secret, public), (_, strangers) = signing.new_key_pair(), signing.new_key_pair()
    bench.clients.signing_key = secret
    bench.leader.peers[0].enrolment = {0: public, 1: strangers}
    assert bench.tally(bench.reports()).accepted == {0}


@pytest.mark.parametrize("change", [{"helper_keys": (sealing.new_key_pair()[1],)}, {"aggregation": "plain"}])
def test_clients_and_helpers_refuse_another_protocol(change):
    bench = Bench()
    swapped = bench.plan(protocol=bench.round.protocol.model_copy(update=change))
    with pytest.raises(RefusedError, match="agreed"):
        bench.reports(swapped)
    with pytest.raises(RefusedError, match="agreed"):
        bench.leader.peers[0].verify(swapped, {}, {})


def test_a_round_cannot_claim_a_hidden_sample():
    with pytest.raises(RefusedError, match="sample"):
        read_round(Bench().round.model_dump_json().replace('"sampling_rate":1.0', '"sampling_rate":0.01'))


def test_a_broadcast_can_name_installed_queries_only():
    assert isinstance(decode_query(sketch().encode()), Sketch)
    with pytest.raises(RefusedError, match="unknown query"):
        decode_query(pack_arrays({"kind": "subprocess:Popen", "fields": {"args": "true"}}))


def test_the_key_holder_decrypts_once_with_a_key_that_nobody_else_has():
    bench = Bench(aggregation="ckks")
    holder, reports = bench.leader.peers[0], bench.reports()
    tally, fewer = bench.tally(reports), bench.tally(reports[1:])
    part = bench.leader.open_part(bench.round)
    secret = holder.journal.get("round-keys")["secret"].tobytes()
    assert secret[-256:] not in pickle.dumps((part, bench.clients, holder.round_key(bench.round)))
    released = bench.leader.release(tally)
    assert released.dtype == np.int64
    assert np.array_equal(bench.leader.release(tally), released)
    with pytest.raises(RefusedError, match="already released"):
        bench.leader.release(fewer)


def test_clients_encrypt_only_to_the_key_holders_key_for_this_round():
    bench, other = Bench(aggregation="ckks"), Bench(aggregation="ckks")
    for key in (other.leader.round_key(other.round), bench.leader.round_key(bench.plan(index=1))):
        with pytest.raises(ReportError):
            bench.clients.reports(bench.round, bench.query, key, EVERYONE)


@pytest.mark.parametrize("skew", [0, 2])
def test_one_more_user_moves_nobody_to_another_silo(skew):
    everyone = random_users(400)
    whole, rest = (
        [set(node.users.seeds) for node in simulation(users, silos=4, silo_skew=skew).nodes]
        for users in (everyone, everyone[1:])
    )
    assert [silo - {everyone.seeds[0]} for silo in whole] == rest
    weights = np.arange(1.0, 5) ** -skew
    assert list(map(len, whole)) == pytest.approx(400 * weights / weights.sum(), abs=30)
