import math

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st
from scipy import stats

from veilrec.crypto import kernels
from veilrec.crypto.randomness import Randomness, Stream
from veilrec.crypto.shares import Bounded, Sharing, Square, Unchecked
from veilrec.errors import ReportError, SettingsError

KEY = bytes(range(32))
helper_counts = st.integers(1, 3)
seeds = st.integers(0, 2**32)


def triangle(root):
    return np.outer(root, root)[np.triu_indices(len(root), 1)]


def norm_above(values):
    squared = sum(int(value) ** 2 for value in np.ravel(values))
    return math.isqrt(squared - 1) + 1 if squared else 0


def at_limit(limit, length, rng):
    """A vector of squared norm exactly limit^2 that ends in a zero. `length` is at least 10."""
    values, rest = np.zeros(length, np.int64), limit**2
    spread = rng.normal(size=length - 10)
    values[9:-1] = spread * 0.9 * limit / max(np.linalg.norm(spread), 1)
    rest -= int(values @ values)
    for index in range(9):
        values[index] = math.isqrt(rest)
        rest -= int(values[index]) ** 2
    assert rest == 0
    return values


@st.composite
def matrices(draw):
    """(statement, payload, None), with the smallest limits that the payload meets."""
    rows, columns = draw(st.sampled_from([1, 2, 7, 64, 128])), draw(st.integers(1, 90))
    reach = draw(st.sampled_from([0, 1, 1000, 2**26 // (math.isqrt(rows * columns) + 1)]))
    matrix = np.random.default_rng(draw(seeds)).integers(-reach, reach + 1, (rows, columns))
    row_limit = max(map(norm_above, matrix)) if draw(st.booleans()) else None
    return Bounded(rows, columns, norm_above(matrix), row_limit), matrix.ravel(), None


@st.composite
def squares(draw):
    length, blocks = draw(st.integers(2, 70)), draw(st.sampled_from([1, 3, 64]))
    reach = draw(st.sampled_from([0, 1, 900]))
    root = np.random.default_rng(draw(seeds)).integers(-reach, reach + 1, length)
    block_limit = max(norm_above(root[b::blocks]) for b in range(blocks)) if draw(st.booleans()) else None
    return Square(length, blocks, norm_above(root), block_limit), triangle(root), root


valid_reports = matrices() | squares()


def read(sharing, leader, helper_seeds):
    return [sharing.from_leader(leader), *map(sharing.from_seed, helper_seeds)]


def passes(sharing, shares):
    return sharing.accepts([sharing.answer(share, KEY) for share in shares])


def submit(statement, payload, root=None, helpers=1):
    sharing = Sharing(statement, helpers)
    return passes(sharing, read(sharing, *sharing.split(payload, Randomness.seeded(0), root)))


@given(valid_reports, helper_counts, seeds)
def test_valid_reports_pass_and_add_up(report, helpers, seed):
    statement, payload, root = report
    sharing, original = Sharing(statement, helpers), payload.copy()
    leader, helper_seeds = sharing.split(payload, Randomness.seeded(seed), root)
    shares = read(sharing, leader, helper_seeds)
    assert len(leader) == sharing.leader_bytes
    assert passes(sharing, shares)
    assert passes(sharing, shares[::-1])
    assert np.array_equal(sum(share.payload for share in shares), original)
    assert np.array_equal(payload, original)


@given(st.lists(st.integers(-(2**63), 2**63 - 1), max_size=20), helper_counts)
def test_unchecked_shares_carry_any_words(values, helpers):
    sharing = Sharing(Unchecked(len(values)), helpers)
    shares = read(sharing, *sharing.split(np.array(values, np.int64), Randomness.secure()))
    assert sum(share.payload for share in shares).tolist() == values
    assert passes(sharing, shares)
    assert sharing.leak == 0


@pytest.mark.parametrize("rows", [1, 33, 64])
def test_a_matrix_of_many_tiles_is_exact_at_the_largest_limit(rows):
    statement = Bounded(rows, 150_001 // rows, 2**26, 2**26)
    payload = at_limit(2**26, statement.size, np.random.default_rng(rows))
    assert submit(statement, payload, helpers=2)
    payload[-1] = 1
    assert not submit(statement, payload, helpers=2)


def test_a_long_square_is_exact():
    statement = Square(2100, 64, 2**13)
    root = at_limit(2**13, 2100, np.random.default_rng(0))
    payload = triangle(root)
    assert submit(statement, payload, root)
    payload[2090] += 1
    assert not submit(statement, payload, root)


@given(st.integers(1, 64), st.integers(10, 200), st.integers(0, 2**26), helper_counts, seeds)
def test_a_matrix_over_by_one_is_rejected(rows, columns, limit, helpers, seed):
    rng = np.random.default_rng(seed)
    whole = at_limit(limit, rows * columns, rng)
    one_row = np.zeros((rows, columns), np.int64)
    one_row[seed % rows] = at_limit(limit, columns, rng)
    for statement, payload, zero in [
        (Bounded(rows, columns, limit), whole.copy(), -1),
        (Bounded(rows, columns, limit, 2**26), whole, -1),
        (Bounded(rows, columns, 2**26, limit), one_row.ravel(), (seed % rows + 1) * columns - 1),
    ]:
        assert submit(statement, payload, helpers=helpers)
        payload[zero] = -1
        assert not submit(statement, payload, helpers=helpers)


@given(st.integers(1, 8), st.integers(10, 30), st.integers(0, 2**13), helper_counts, seeds)
def test_a_root_over_by_one_is_rejected(blocks, depth, limit, helpers, seed):
    rng, length = np.random.default_rng(seed), blocks * depth
    one_block = np.zeros(length, np.int64)
    one_block[seed % blocks :: blocks] = at_limit(limit, depth, rng)
    for statement, root, zero in [
        (Square(length, blocks, limit), at_limit(limit, length, rng), -1),
        (Square(length, blocks, 2**13, limit), one_block, seed % blocks - blocks),
    ]:
        assert submit(statement, triangle(root), root, helpers)
        root[zero] = 1
        assert not submit(statement, triangle(root), root, helpers)


@given(
    valid_reports, st.sampled_from([2**32, -(2**32), 2**62, 2**63 - 1, -(2**63)]), st.integers(1, 4), seeds
)
def test_entries_whose_squares_wrap_are_rejected(report, huge, count, seed):
    statement, payload, root = report
    target = payload if root is None else root
    target[np.random.default_rng(seed).integers(len(target), size=count)] = huge
    assert not submit(statement, payload if root is None else triangle(root), root)


@given(squares(), st.integers(0, 63), seeds)
def test_a_payload_that_is_not_the_square_of_its_root_is_rejected(report, bit, seed):
    statement, payload, root = report
    assert submit(statement, -payload, root) == (not payload.any())
    assert submit(statement, payload, None) == (not payload.any())
    payload.view(np.uint64)[seed % len(payload)] ^= np.uint64(1 << bit)
    assert not submit(statement, payload, root)


@given(valid_reports, helper_counts, st.integers(0, 63), seeds)
def test_an_edited_share_is_rejected(report, helpers, bit, seed):
    statement, payload, root = report
    sharing = Sharing(statement, helpers)
    leader, helper_seeds = sharing.split(payload, Randomness.seeded(seed), root)
    share = sharing.from_leader(leader)
    witness, proof = len(share.payload), len(share.payload) + len(share.witness)
    for word in [
        seed % witness,
        witness + seed % len(share.witness),
        proof + seed % (len(share.proof) // 4) * 4,  # a proof element's top bits can cancel, harmlessly
        -1,
    ]:
        edited = np.frombuffer(leader, np.uint64).copy()
        edited[word] ^= np.uint64(1 << bit)
        assert not passes(sharing, read(sharing, edited.tobytes(), helper_seeds))
    assert not passes(sharing, read(sharing, leader, [KEY, *helper_seeds[1:]]))


@given(st.integers(2, 40), st.sampled_from([1, 2**20, 2**32, -(2**63)]), seeds)
def test_a_proof_of_another_payload_does_not_carry_over(columns, value, seed):
    """Every claim is consistent, with the same blinds, and only the payload differs."""
    sharing = Sharing(Bounded(2, columns, 0), 1)
    payload = np.zeros(2 * columns, np.int64)
    leader, helper_seeds = sharing.split(payload, Randomness.seeded(seed))
    edited = np.frombuffer(leader, np.int64).copy()
    edited[[0, columns]] += value
    assert not passes(sharing, read(sharing, edited.tobytes(), helper_seeds))


@given(valid_reports, helper_counts, seeds)
def test_junk_truncation_and_mixed_keys_never_pass(report, helpers, seed):
    statement, payload, root = report
    sharing = Sharing(statement, helpers)
    leader, helper_seeds = sharing.split(payload, Randomness.seeded(seed), root)
    shares = read(sharing, leader, helper_seeds)
    answers = [sharing.answer(share, KEY) for share in shares]
    for junk in (np.random.default_rng(seed).bytes(len(leader)), bytes(len(leader)), b"\xff" * len(leader)):
        assert not passes(sharing, read(sharing, junk, helper_seeds))
    assert not sharing.accepts([sharing.answer(shares[0], KEY[::-1]), *answers[1:]])
    for malformed in [
        lambda: sharing.from_leader(leader[: seed % len(leader)]),
        lambda: sharing.from_leader(leader + bytes(8)),
        lambda: sharing.accepts(answers[1:]),
        lambda: sharing.accepts([answers[0][:-32], *answers[1:]]),
    ]:
        with pytest.raises(ReportError):
            malformed()


@given(st.integers(1, 5), st.integers(1, 1100), seeds)
def test_the_fold_matches_python_integers_on_extreme_words(rows, columns, seed):
    rng = np.random.default_rng(seed)
    words = rng.choice([-(2**63), 2**63 - 1, -1, 2**32, seed], (rows, columns))
    challenge = rng.choice([2**42 - 1, 0, seed], rows)
    opened = np.zeros(4 * columns, np.int64)
    kernels.open_matrix(words.ravel(), np.arange(rows + 1) * columns, challenge, opened)
    folded = [int.from_bytes(element.tobytes(), "little", signed=True) for element in opened.reshape(-1, 4)]
    assert folded == (challenge.astype(object) @ words.astype(object)).tolist()


def test_the_longest_run_of_extreme_pairs_does_not_overflow():
    length, challenge = 1100, 2**42 - 1
    pairs = np.full(math.comb(length, 2), 2**63 - 1)
    cross = kernels.weigh_words(pairs, np.full(length, challenge))
    assert int.from_bytes(cross.tobytes(), "little") == len(pairs) * (2**63 - 1) * challenge**2


def test_the_room_that_needs_the_most_slack_entries_passes():
    room = 42_600_227_803_223  # the least integer that greedy square roots take nine steps over
    limit = 2**23
    payload, rest = [], limit**2 - room
    while rest:
        payload.append(math.isqrt(rest))
        rest -= payload[-1] ** 2
    assert submit(Bounded(1, len(payload), limit), np.array(payload))


def test_a_large_cohort_at_the_bound_decodes_exactly():
    """Ten reports stand for 2^33 clients each. Every aggregator's total wraps, and the true sum does not."""
    sharing, payload = Sharing(Bounded(1, 2, 2**26), 3), np.array([0, -(2**26)])
    totals = np.zeros((4, 2), np.int64)
    for client in range(10):
        shares = read(sharing, *sharing.split(payload, Randomness.seeded(client)))
        assert passes(sharing, shares)
        totals += np.array([share.payload for share in shares]) * 2**33
    assert totals.sum(axis=0).tolist() == [0, -10 * 2**59]


@pytest.mark.parametrize("statement", [Unchecked(20_000), Bounded(4, 5000, 100, 50), Square(200, 4, 100, 50)])
def test_what_one_aggregator_sends_or_holds_looks_uniform(statement):
    sharing = Sharing(statement, 1)
    shares = read(sharing, *sharing.split(np.zeros(statement.size, np.int64), Randomness.seeded(3)))
    width = 2.0**64 if isinstance(statement, Unchecked) else 2.0**63
    for share in shares:
        assert stats.kstest(share.payload / width + 0.5, "uniform").pvalue > 1e-3
        assert share.witness.all()
        for opaque in filter(None, [share.proof.tobytes(), sharing.answer(share, KEY)]):
            assert stats.chisquare(np.bincount(np.frombuffer(opaque, np.uint8), minlength=256)).pvalue > 1e-3


def test_secure_shares_never_repeat():
    sharing = Sharing(Bounded(1, 4, 9), 2)
    first, second = (sharing.split(np.arange(4), Randomness.secure()) for _ in range(2))
    assert (np.frombuffer(first[0], np.int64) != np.frombuffer(second[0], np.int64)).all()
    assert len({*first[1], *second[1]}) == 4


@given(valid_reports, helper_counts)
def test_the_leak_covers_how_far_a_report_moves_the_leaders_integers(report, helpers):
    statement, payload, root = report
    assume(payload.any())
    sharing = Sharing(statement, helpers)
    real, helper_seeds = sharing.split(payload, Randomness.seeded(0), root)
    real, empty = map(sharing.from_leader, (real, sharing.split(0 * payload, Randomness.seeded(0))[0]))
    distance = np.abs(real.payload - empty.payload).sum() + np.abs(real.witness - empty.witness).sum()
    shift = 1 + math.ceil(math.log2(helpers))
    helper, stream = sharing.from_seed(helper_seeds[0]), Stream(helper_seeds[0], b"share")
    assert np.array_equal(helper.blind, stream.words(len(helper.blind)))
    assert np.array_equal(helper.payload, stream.words(statement.size) >> shift)
    assert distance / 2 ** (64 - shift) <= sharing.leak < 1e-7


@pytest.mark.parametrize(
    "build",
    [
        lambda: Bounded(1, 2, 2**26 + 1),
        lambda: Bounded(1, 2, 5, -1),
        lambda: Bounded(513, 2, 5, 5),
        lambda: Bounded(64, 2**21, 5),
        lambda: Bounded(1, 0, 5),
        lambda: Square(5, 0, 5),
        lambda: Square(5, 1, 2**13 + 1),
        lambda: Sharing(Unchecked(5), 0),
    ],
)
def test_settings_outside_the_argument_are_refused(build):
    with pytest.raises(SettingsError):
        build()
