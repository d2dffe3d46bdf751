"""The contract of the private sum, through the real apps and aggregators."""

import math
from dataclasses import dataclass

import numpy as np
import pytest
from scipy.sparse import csr_array
from support import Pairs, one_sum, random_users, simulation, sketch, with_sums

from veilrec.errors import BudgetError, RefusedError, StorageError
from veilrec.privacy.accounting import Budget
from veilrec.privacy.contribution import Shape, Term
from veilrec.privacy.journal import Journal
from veilrec.privacy.ledger import Ledger
from veilrec.privacy.query import GroupSizes, Query, decode_query
from veilrec.privacy.users import Users
from veilrec.storage import pack_arrays, unpack_arrays

QUERIES = [sketch(), sketch(cap=0.25), Pairs(90), Pairs(90, cap=0.25)]
FEDERATIONS = [
    {},
    {"helpers": 3},
    {"defense": "none"},
    {"aggregation": "ckks"},
    {"silos": 3},
    {"silos": 3, "aggregation": "ckks", "noise_at": "silo"},
    {"silos": 3, "aggregation": "plain", "silo_skew": 2},
    {"noise_at": "device"},
]


def flat(noisy):
    return np.concatenate([part.ravel() for part in noisy.parts])


@pytest.mark.parametrize("query", QUERIES)
@pytest.mark.parametrize("federation", FEDERATIONS, ids=str)
def test_without_noise_every_federation_gives_the_same_integers(query, federation):
    expected = one_sum(random_users(), query, epsilon=math.inf, aggregation="plain")
    found = one_sum(random_users(), query, epsilon=math.inf, **federation)
    assert np.array_equal(flat(found), flat(expected))
    assert (found.users, found.turnout.rejected) == (24, 0)


def test_the_sum_is_the_sum_of_clipped_contributions():
    users = random_users()
    rows = users.histories.toarray()
    rows /= np.linalg.norm(rows, axis=1, keepdims=True)
    expected = rows.T @ rows * (1 - np.eye(90))
    assert one_sum(users, Pairs(90), epsilon=math.inf).parts[0] == pytest.approx(expected, rel=0.01)


@pytest.mark.parametrize(
    ("federation", "draws"),
    [
        ({}, 2),
        ({"helpers": 2}, 3),
        ({"aggregation": "plain"}, 1),
        ({"aggregation": "ckks"}, 1),
        ({"silos": 3, "noise_at": "silo"}, 3),
        ({"noise_at": "device"}, 4),
        ({"noise_at": "device", "aggregation": "ckks"}, 4),
    ],
    ids=str,
)
def test_each_party_adds_the_full_noise_to_rows_that_nobody_touched(federation, draws):
    nobody = Users.of(csr_array((4, 4000), dtype=np.float32))
    noisy = one_sum(nobody, sketch(4000), epsilon=1, seed=0, **federation)
    expected = Budget(1, 1e-5).noise_multiplier(1) * math.sqrt(draws)
    assert noisy.noise_std == pytest.approx(expected)
    assert flat(noisy).std() == pytest.approx(expected, rel=0.02)


def test_a_ckks_sum_makes_room_for_any_noise():
    nobody = Users.of(csr_array((4, 400), dtype=np.float32))
    noisy = one_sum(nobody, sketch(400), epsilon=0.001, seed=0, aggregation="ckks")
    assert flat(noisy).std() == pytest.approx(noisy.noise_std, rel=0.1)
    assert noisy.noise_std > 1000


@pytest.mark.parametrize(
    "blob",
    [
        b"",
        sketch().encode()[:-9],
        pack_arrays({}),
        pack_arrays({"kind": "veilrec.nowhere:Query"}),
        pack_arrays(unpack_arrays(sketch().encode()) | {"fields": {"stray": 1}}),
    ],
    ids=range(5),
)
def test_a_malformed_query_is_refused(blob):
    with pytest.raises(RefusedError, match="malformed"):
        decode_query(blob)


@dataclass(frozen=True, eq=False)
class Talkative(Query):
    name = "talkative"

    @property
    def shape(self):
        return Shape(terms=((3, 2),))

    def contribute(self, users):
        return [Term(np.ones((len(users), 3)), np.ones((len(users), 2)))]


@pytest.mark.parametrize("federation", [{}, {"silos": 2}, {"noise_at": "device"}], ids=str)
def test_no_query_can_make_a_user_with_no_data_add_anything(federation):
    nothing = csr_array((4, 9), dtype=np.float32)
    assert not flat(one_sum(Users.of(nothing), Talkative(), epsilon=math.inf, **federation)).any()
    tested = Users.of(nothing, held_out=csr_array(np.eye(4, 9, 6)))
    total = flat(one_sum(tested, Talkative(), epsilon=math.inf, **federation))
    assert np.linalg.norm(total) == pytest.approx(3, rel=0.01)


def test_a_user_with_no_history_is_counted_in_no_group_and_case_does_not_count():
    histories = csr_array(np.diag([1, 1, 0, 1]).astype(np.float32))
    users = Users.of(histories, {"Gender": ("F", "f", "F", "M")})
    sizes = one_sum(users, GroupSizes("gender", ["F", "M"]), epsilon=math.inf)
    assert sizes.parts[0] == pytest.approx([2, 1], abs=1e-3)


def test_laplace_noise_is_scaled_to_the_l1_bound_that_devices_keep():
    options = {"noise_at": "device", "mechanism": "laplace", "seed": 0}
    assert 0.99 < np.abs(flat(one_sum(random_users(1), sketch(), epsilon=math.inf, **options))).sum() <= 1
    noisy = one_sum(random_users(1, 4000), sketch(4000), epsilon=2, **options)
    assert np.abs(flat(noisy)).mean() == pytest.approx(1 / 2, rel=0.03)


def test_only_a_seed_makes_noise_repeat():
    def draw(**seed):
        np.random.seed(0)
        return flat(one_sum(random_users(), sketch(), **seed))

    assert np.array_equal(draw(seed=5), draw(seed=5))
    assert (draw(seed=5) != draw(seed=6)).mean() > 0.99
    assert (draw() != draw()).mean() > 0.99


def test_dropouts_leave_exactly_the_sum_of_those_who_stayed():
    users = Users.of(csr_array(np.eye(90, dtype=np.float32)))
    noisy = one_sum(users, sketch(), epsilon=math.inf, dropout=0.3, seed=1)
    everyone = one_sum(users, sketch(), epsilon=math.inf)
    stayed = noisy.parts[1] > 0
    assert 45 < stayed.sum() == noisy.users < 80
    assert np.array_equal(noisy.parts[0], everyone.parts[0] * stayed[:, None])


def test_a_visible_cohort_earns_no_amplification():
    ledger = Ledger(Budget(4, 1e-5))
    noisy = with_sums(
        simulation(random_users(100)), lambda sums: sums(sketch(), 1), ledger, participation=0.1
    )
    assert noisy.users == 10
    assert (ledger.releases[0].sampling_rate, ledger.spent) == (1, pytest.approx(4, abs=1e-3))


def test_a_cohort_one_short_is_refused():
    stayed = one_sum(random_users(), sketch(), dropout=0.3, seed=1).users
    one_sum(random_users(), sketch(), dropout=0.3, seed=1, min_cohort=stayed)
    with pytest.raises(RefusedError, match="min-cohort"):
        one_sum(random_users(), sketch(), dropout=0.3, seed=1, min_cohort=stayed + 1)


def test_a_release_past_the_budget_is_refused():
    with pytest.raises(BudgetError):
        with_sums(simulation(random_users()), lambda sums: [sums(sketch(), 0.4) for _ in range(3)])


def test_a_journal_replays_for_free_and_a_lost_sum_is_not_released_again(tmp_path):
    ledger = Ledger(Budget(4, 1e-5))

    def three_sums():
        work = lambda sums: [flat(sums(sketch(), 1 / 3)) for _ in range(3)]  # noqa: E731
        return with_sums(simulation(random_users()), work, ledger, journal=Journal(tmp_path))

    assert np.array_equal(three_sums(), three_sums())
    assert len(ledger.releases) == 3
    min(tmp_path.iterdir()).unlink()
    with pytest.raises(StorageError, match="cannot be released again"):
        three_sums()
