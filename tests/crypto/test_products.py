"""Compact reports: the shares modulo a prime, and the rounds that use them."""

import math
from dataclasses import dataclass

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import ValidationError
from scipy import stats
from support import Pairs, one_sum, random_users, simulation, with_sums

from veilrec.crypto import products
from veilrec.crypto.products import LARGEST_SUM, PRIME, ProductSharing
from veilrec.crypto.randomness import Randomness, Stream
from veilrec.crypto.statements import Outer, Square
from veilrec.errors import ReportError
from veilrec.privacy.accounting import Budget, Release
from veilrec.privacy.clipping import Clipped, clip
from veilrec.privacy.contribution import Shape, Term
from veilrec.privacy.ledger import Ledger
from veilrec.privacy.query import Query
from veilrec.privacy.rounds import PRECISION, ProtocolTerms, Round, read_round

KEY = bytes(range(32))
helper_counts, seeds = st.integers(1, 3), st.integers(0, 2**32)


def norm_above(values):
    squared = int(values @ values)
    return math.isqrt(squared - 1) + 1 if squared else 0


def product(statement, root):
    if isinstance(statement, Square):
        return np.outer(root, root)[np.triu_indices(len(root), 1)]
    left, right = np.split(root, [statement.length])
    left = np.pad(left, (0, -len(left) % statement.blocks)).reshape(-1, statement.blocks).T
    flat = np.outer(left, right).ravel()
    return np.pad(flat, (0, statement.size - len(flat)))


@st.composite
def reports(draw):
    """A statement with the smallest limits that its root meets, and that root."""
    length, blocks = draw(st.sampled_from([2, 9, 70, 1100])), draw(st.sampled_from([1, 3, 64]))
    rng, reach = np.random.default_rng(draw(seeds)), draw(st.sampled_from([0, 1, 8000 // length**0.5]))
    left = rng.integers(-reach, reach + 1, length)
    block_limit = max(norm_above(left[b::blocks]) for b in range(blocks)) if draw(st.booleans()) else None
    if draw(st.booleans()):
        return Square(length, blocks, norm_above(left), block_limit), left
    right = rng.integers(-900, 901, draw(st.integers(1, 20)))
    size = math.ceil(length / blocks) * blocks * len(right) + draw(st.integers(0, 3))
    limits = norm_above(left), block_limit, len(right), norm_above(right)
    return Outer(length, blocks, *limits, size), np.append(left, right)


def read(sharing, leader, helper_seeds):
    return [sharing.from_leader(leader), *map(sharing.from_seed, helper_seeds)]


def passes(sharing, shares):
    return sharing.accepts([sharing.answer(share, KEY) for share in shares])


def submit(statement, root, payload=None, helpers=1):
    sharing = ProductSharing(statement, helpers)
    return passes(sharing, read(sharing, *sharing.split(payload, Randomness.seeded(0), root)))


@given(reports(), helper_counts, seeds)
def test_valid_reports_pass_and_add_up(report, helpers, seed):
    (statement, root), payload = report, product(*report)
    sharing = ProductSharing(statement, helpers)
    leader, helper_seeds = sharing.split(None, Randomness.seeded(seed), root)
    shares = read(sharing, leader, helper_seeds)
    assert len(leader) == sharing.leader_bytes and passes(sharing, shares[::-1])
    assert np.array_equal(
        sharing.reduce(sharing.flat(sum(share.payload.astype(int) for share in shares))), payload
    )
    assert sharing.split(payload, Randomness.seeded(seed), root) == (leader, helper_seeds)


@given(reports(), st.sampled_from([1, -1, 5, 2**31, 2**32]), helper_counts, seeds)
def test_a_payload_that_is_not_the_product_of_its_root_is_rejected(report, error, helpers, seed):
    (statement, root), payload = report, product(*report)
    assert submit(statement, 0 * root, payload, helpers) == (not payload.any())
    assert submit(statement, root, -payload, helpers) == (not payload.any())
    payload[seed % max(1, len(payload) - 3)] += error
    assert not submit(statement, root, payload, helpers)


@given(reports(), st.sampled_from([2**14, 2**32, PRIME, -PRIME, 2**62, -(2**63)]), seeds)
def test_an_oversize_root_is_rejected_even_if_it_is_small_modulo_the_prime(report, huge, seed):
    statement, root = report
    root[seed % len(root)] = huge
    exact = product(statement, root.astype(object)) % PRIME
    assert not submit(statement, root) and not submit(statement, root, exact.astype(np.int64))


@pytest.mark.parametrize(
    ("statement", "root", "zero"),
    [
        (Square(4, 2, 5), [3, 4, 0, 0], 3),
        (Square(6, 2, 99, 5), [3, 5, 4, 0, 0, 0], 4),
        (Outer(3, 1, 5, None, 2, 13, 6), [3, 4, 0, 5, 12], 2),
        (Outer(4, 2, 99, 5, 2, 13, 8), [0, 5, 5, 0, 5, 12], 3),
        (Outer(2, 1, 99, None, 3, 13, 6), [1, 0, 5, 12, 0], 4),
    ],
)
def test_each_limit_is_exact(statement, root, zero):
    root = np.array(root)
    assert submit(statement, root)
    root[zero] = 1
    assert not submit(statement, root)


@given(reports(), helper_counts, st.integers(0, 31), seeds)
def test_an_edited_or_malformed_report_never_passes(report, helpers, bit, seed):
    statement, root = report
    sharing = ProductSharing(statement, helpers)
    leader, helper_seeds = sharing.split(None, Randomness.seeded(seed), root)
    shares = read(sharing, leader, helper_seeds)
    lines, claims = len(shares[0].payload), len(shares[0].claims)
    for word in (0, -1 - seed % claims, -1 - claims - seed % lines):
        edited = np.frombuffer(leader, np.uint32).copy()
        edited[word] ^= np.uint32(1 << bit)
        assert not passes(sharing, read(sharing, edited.tobytes(), helper_seeds))
    for junk in (bytes(len(leader)), b"\xff" * len(leader)):
        assert not passes(sharing, read(sharing, junk, helper_seeds))
    answers = [sharing.answer(share, KEY) for share in shares]
    for malformed in (answers[1:], [answers[0][:-4], *answers[1:]], [b"", *answers[1:]]):
        with pytest.raises(ReportError):
            sharing.accepts(malformed)
    with pytest.raises(ReportError):
        sharing.from_leader(leader[:-4])


def test_the_longest_run_of_extreme_residues_does_not_overflow():
    full = np.full(3000, 2**32 - 1, np.uint32)
    assert products._dot(full, full) == 3000 * (2**22 - 1) * (2**32 - 1) % PRIME


def test_words_past_the_prime_are_drawn_again(monkeypatch):
    drawn = iter([[7, PRIME, PRIME - 1, 2**32 - 1], [PRIME + 1, 8], [9]])
    monkeypatch.setattr(Stream, "fill", lambda _, array: np.array(next(drawn), array.dtype))
    assert products._residues(KEY, 4).tolist() == [7, 9, PRIME - 1, 8]


@pytest.mark.parametrize("statement", [Square(40, 4, 100, 50), Outer(90, 1, 100, None, 8, 50, 720)])
def test_shares_and_opened_values_are_uniform_and_the_checks_have_their_own_blinds(statement):
    sharing, opened = ProductSharing(statement, 1), []
    for seed in range(200):
        shares = read(sharing, *sharing.split(None, Randomness.seeded(seed)))
        opened.append(sum(np.frombuffer(sharing.answer(s, KEY)[-24:], "<u4").astype(int) for s in shares))
    blinded = (np.array(opened) % PRIME).T[[0, 3] if isinstance(statement, Square) else [0, 1, 3, 4]]
    differences = (blinded - np.roll(blinded, 1, 0)) % PRIME
    for values in (*blinded, *differences, shares[0].payload, shares[0].claims):
        assert stats.kstest(values / PRIME, "uniform").pvalue > 1e-3


@given(reports(), helper_counts)
def test_the_leak_covers_how_far_a_report_moves_the_leaders_integers(report, helpers):
    sharing = ProductSharing(report[0], helpers)
    real, empty = (
        sharing.from_leader(sharing.split(None, Randomness.seeded(0), root)[0]).factors
        for root in (report[1], None)
    )
    distance = np.abs(real.payload - empty.payload).sum() + np.abs(real.witness - empty.witness).sum()
    assert distance / 2 ** (63 - math.ceil(math.log2(helpers))) <= sharing.leak < 1e-8


def planned(shape, cohort, multiplier=2.0, helpers=1):
    protocol = ProtocolTerms(verify=True, helper_keys=(KEY,) * helpers)
    release = Release(name="x", noise_multiplier=multiplier)
    return Round(protocol=protocol, task="a", index=0, release=release, shape=shape, cohort=cohort)


caps = st.sampled_from([None, 1e-9, 0.25, 0.9])


@given(caps, st.booleans(), st.integers(1, 300_000), st.sampled_from([0, 2, 500]), helper_counts)
def test_a_whole_cohort_on_one_entry_decodes_exactly_or_is_not_compact(cap, square, cohort, noise, helpers):
    shape = Shape.square_of(2, cap) if square else Shape(terms=((512, 8),), cap=cap)
    round_ = (wide := planned(shape, cohort, noise, helpers)).compacted()
    assert read_round(round_.model_dump_json()) == round_ and (round_.compact or round_ is wide)
    term = Term(np.ones((1, 2))) if square else Term(np.eye(1, 512), np.eye(1, 8))
    worst = clip([term], round_.bounds).total() * cohort + int(
        32 * noise * round_.limit * (helpers + 1) ** 0.5
    )
    assert all(np.array_equal(round_.sharing.reduce(total), total) for total in (worst, -worst))


def test_a_cohort_that_could_overflow_takes_wide_shares():
    small, large = (planned(Shape.square_of(565, 0.25), cohort).compacted() for cohort in (90_000, 95_000))
    assert (
        small.compact
        and small.limit >= 2**18
        and small.sharing.leader_bytes < 0.52 * large.sharing.leader_bytes
    )
    assert (large.compact, large.limit) == (False, PRECISION) and "compact" not in large.model_dump_json()
    with pytest.raises(ValidationError, match="fits 32 bits"):
        Round(**small.model_dump() | {"cohort": 95_000})


@given(caps, st.sampled_from([1, 30_000, 60_000]), st.sampled_from([1e-160, 1e-3, 1, 1e160, np.nan]), seeds)
def test_clipped_factors_meet_their_own_bounds_and_keep_their_length(cap, cohort, scale, seed):
    round_, rng = planned(Shape(terms=((520, 14),), cap=cap), cohort).compacted(), np.random.default_rng(seed)
    left, right = 1.0 * (rng.random((1, 520)) < 0.1), rng.random((1, 14)) ** 4
    clipped, sharing = clip([Term(left, right * scale)], round_.bounds), round_.sharing
    shares = read(sharing, *sharing.split(None, Randomness.seeded(seed), clipped.root(0)))
    total = sharing.reduce(sharing.flat(sum(share.payload.astype(int) for share in shares)))
    assert passes(sharing, shares) and np.array_equal(total, clipped.total())
    assert (0.96 * (scale == 1 and cap != 1e-9)) <= np.linalg.norm(total) / round_.limit <= 1
    traded = Clipped(round_.bounds, [clipped.lefts[0] // 4], [2 * clipped.rights[0]])
    assert traded.within_bounds()[0] == submit(sharing._statement, traded.root(0))


@dataclass(frozen=True, eq=False)
class Groups(Query):
    name = "groups"

    @property
    def shape(self):
        return Shape(terms=((600, 9),), cap=0.5)

    def contribute(self, users):
        return [Term(users.histories, users.histories[:, :9].toarray())]


@pytest.mark.parametrize("helpers", [1, 3])
def test_a_direct_sum_of_two_factors_is_the_protocols_to_the_bit(helpers):
    users = random_users(12, 600)
    real, direct = (one_sum(users, Groups(), seed=5, sums=s, helpers=helpers) for s in ("protocol", "direct"))
    assert direct.turnout == real.turnout and real.turnout.bytes_up < 12 * 70_000
    np.testing.assert_array_equal(direct.parts[0], real.parts[0])


def test_a_helper_releases_residues_and_no_carries(monkeypatch):
    federation, released = simulation(random_users(12)), []
    (helper,) = federation.leader.peers
    release = helper.release
    monkeypatch.setattr(helper, "release", lambda *asked: released.append(release(*asked)) or released[-1])
    with_sums(federation, lambda sums: sums(Pairs(90), 1.0))
    assert stats.kstest(released[0] / LARGEST_SUM, "uniform", (-1, 2)).pvalue > 1e-6


def test_a_round_that_was_charged_with_wide_shares_resumes_with_them(monkeypatch):
    def is_compact(ledger):
        def work(sums):
            return sums(Pairs(90), 0.5) and sums.rounds[0][0].compact

        return with_sums(simulation(random_users(4)), work, ledger)

    old, new = Ledger(Budget(4, 1e-5)), Ledger(Budget(4, 1e-5))
    with monkeypatch.context() as earlier:
        earlier.setattr(Round, "compacted", lambda round_: round_)
        is_compact(old)
    assert [is_compact(old), is_compact(new), is_compact(new)] == [False, True, True]
