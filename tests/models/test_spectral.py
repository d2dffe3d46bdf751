import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from memory_sums import MemoryCollector, direct_sums
from scipy.sparse import csr_array, vstack

from veilrec.crypto.randomness import Randomness
from veilrec.data.dataset import Catalogue
from veilrec.data.synthetic import generate
from veilrec.errors import SettingsError
from veilrec.models.base import Task
from veilrec.models.options import ModelOptions
from veilrec.models.registry import restore
from veilrec.models.spectral.checks import limit_rows
from veilrec.models.spectral.counts import Counts, ItemCounts, ItemPairs
from veilrec.models.spectral.evidence import Evidence, whitening
from veilrec.models.spectral.fitting import CURVATURE, Curved, Flat, misfit
from veilrec.models.spectral.plan import plan_pairs
from veilrec.models.spectral.trainer import train
from veilrec.privacy.accounting import Budget, epsilon_of
from veilrec.privacy.ledger import Ledger
from veilrec.privacy.private_sum import PrivateSum
from veilrec.privacy.query import decode_query
from veilrec.privacy.rounds import ProtocolTerms
from veilrec.privacy.users import Users
from veilrec.storage import pack_arrays, unpack_arrays


@pytest.fixture(scope="module")
def split():
    matrix = generate(users=2000, items=400, rows=80_000).matrix
    seen = matrix.copy()
    seen.data[np.random.default_rng(0).random(matrix.nnz) < 0.2] = 0
    seen.eliminate_zeros()
    return seen, (matrix - seen).toarray()


def fitted(histories, epsilon=4.0, *, sums=None, defend=True, **options):
    sums = sums or direct_sums(Users.of(histories), epsilon)
    catalogue = Catalogue(tuple(map(str, range(histories.shape[1]))))
    return train(Task(catalogue, sums, np.random.default_rng(0), ModelOptions(**options), defend))


def precision(trained, split):
    seen, held_out = split
    return np.take_along_axis(held_out, trained.model.top(seen)[0], axis=1).mean()


def spent(sums):
    return epsilon_of([round_.release for round_, _ in sums.rounds], sums.budget.noise_delta)


def tampered_sums(histories, forge):
    """Sums to which `forge(round, query)` adds an array, in units of one user's bound."""

    class Tampered(MemoryCollector):
        def collect(self, round_, query, cohort):
            total, turnout = super().collect(round_, query, cohort)
            if query.name == "validation":
                return total, turnout
            extra = round_.shape.flatten([forge(round_, query) * round_.bounds.unit])
            return total + extra.astype(np.int64), turnout

    collector = Tampered(Users.of(histories), Randomness.seeded(0))
    return PrivateSum(collector, ProtocolTerms(helper_keys=(bytes(32),)), Ledger(Budget(4.0, 1e-5)))


@pytest.fixture(scope="module")
def default(split):
    return fitted(split[0])


def test_beats_popularity_and_gains_from_budget(split, default):
    popular, exact = fitted(split[0], rounds=0), fitted(split[0], math.inf)
    assert 1.4 * precision(popular, split) < precision(default, split) < precision(exact, split)
    assert not default.notes + default.suspects + default.rollbacks + popular.notes + exact.rollbacks
    assert (default.choices["rounds"], exact.choices["rounds"]) == (4, 1)


def test_stretched_rounds_beat_one_round_on_the_same_budget(split):
    assert precision(fitted(split[0], 2.0), split) > precision(fitted(split[0], 2.0, rounds=1), split)


@pytest.mark.parametrize(("users", "rows"), [(50, 1000), (1500, 60_000), (3000, 4000), (3000, 18_000)])
def test_spends_exactly_its_budget_under_caps(users, rows):
    histories = generate(users, 1000, rows).matrix
    sums = direct_sums(Users.of(histories), 4.0)
    fitted(histories, sums=sums)
    assert 3.999 < spent(sums) <= 4
    assert all(round_.shape.cap for round_, _ in sums.rounds)


def test_a_portion_without_the_defence_leaves_the_rest_and_sets_no_caps(split):
    sums = direct_sums(Users.of(split[0]), 4.0)
    fitted(split[0], sums=sums.portion(0.5), defend=False)
    assert not any(round_.shape.cap for round_, _ in sums.rounds)
    sums(ItemCounts(400, 1.0, False), 0.5)
    assert 3.999 < spent(sums) <= 4


@pytest.mark.parametrize(("users", "rows"), [(50, 1000), (3000, 4000)])
def test_thin_data_falls_back_to_popularity_and_says_so(users, rows):
    histories = generate(users, 1000, rows).matrix
    trained = fitted(histories)
    assert "too thin" in trained.notes[0]
    assert not trained.model.factors.any()


def test_short_histories_are_counted_again_under_a_higher_ceiling():
    histories = generate(3000, 1000, 4000).matrix
    sums = direct_sums(Users.of(histories), 4.0)
    fitted(histories, sums=sums)
    assert sums.rounds[0][0].shape.cap == 1 / 8
    assert sums.rounds[1][0].shape.cap > 1 / 2


def test_a_user_with_no_history_gets_the_most_popular_items(default):
    items, _ = default.model.top(csr_array((1, 400), dtype=np.float32))
    assert items[0].tolist() == np.argsort(-default.model.popularity)[:10].tolist()


def test_a_stored_model_scores_a_user_alone_as_in_a_batch(split, default):
    stored = restore(unpack_arrays(pack_arrays(default.model.state())))
    alone, together = stored.head_scores(split[0][[7]]), default.model.head_scores(split[0])
    np.testing.assert_allclose(alone[0], together[7], atol=1e-6)


def test_the_same_sums_give_the_same_model(split, default):
    np.testing.assert_array_equal(fitted(split[0]).model.factors, default.model.factors)


def test_options_override_the_plan(split):
    trained = fitted(split[0], head=50, rank=7, rounds=2)
    assert trained.choices == {"head": 50, "rank": 7, "rounds": 2}
    assert trained.model.factors.shape == (50, 7)


@pytest.mark.parametrize("options", [{"head": 6000}, {"rounds": 17}])
def test_options_past_a_limit_are_refused_before_any_budget_is_spent(options):
    histories = csr_array((20, 7000), dtype=np.float32)
    sums = direct_sums(Users.of(histories), 4.0)
    with pytest.raises(SettingsError, match="at most"):
        fitted(histories, sums=sums, **options)
    assert not sums.rounds


@settings(max_examples=120)
@given(
    users=st.sampled_from([1, 3, 60, 400]),
    items=st.sampled_from([1, 2, 3, 9, 70]),
    density=st.sampled_from([0, 0.05, 0.5, 1]),
    epsilon=st.sampled_from([0.1, 8.0, math.inf]),
    rounds=st.sampled_from([None, 0, 1, 3]),
    rank=st.sampled_from([None, 1, 80]),
)
@pytest.mark.filterwarnings("error")
def test_any_data_gives_everyone_a_full_list(users, items, density, epsilon, rounds, rank):
    dense = np.random.default_rng(0).random((users, items)) < density
    histories = csr_array(dense, dtype=np.float32)
    trained = fitted(histories, epsilon, rounds=rounds, rank=rank)
    lists, scores = trained.model.top(histories)
    assert np.isfinite(trained.model.head_scores(histories)).all()
    assert np.isfinite(scores[lists >= 0]).all()
    assert ((lists >= 0).sum(1) == np.minimum(10, items - dense.sum(1))).all()
    assert not trained.rollbacks


@pytest.mark.parametrize(("users", "rounds"), [(10_000, 4), (50_000, 2), (1_000_000, 1)])
def test_more_users_need_fewer_rounds_and_none_sends_more(users, rounds):
    counts = Counts(users / 10 / np.arange(1, 5001) ** 0.5, 10.0, users, 1 / 8)
    plan = plan_pairs(counts, 1.5, 0.95, ModelOptions())
    assert plan.rounds == rounds
    assert 1_400_000 < plan.first_head**2 + (rounds - 1) * plan.head**2 < 1_500_000


def test_expected_counts_undo_the_luck_of_a_long_tail():
    true = 100 / np.arange(1, 20_001) ** 0.8
    counts = Counts(true + np.random.default_rng(0).normal(0, 3, len(true)), 3.0, 1000, 1 / 8)
    head = counts.order[:200]
    assert counts.values[head].sum() > 2 * true[head].sum()
    assert counts.expected[head].sum() == pytest.approx(true[head].sum(), rel=0.2)


def test_a_users_pairs_depend_on_nobody_else(split, default):
    stretch = whitening(default.model.factors, default.model.popularity[default.model.head])
    query = ItemPairs(default.model.head, stretch.directions, stretch.boosts, 0.25)
    users = Users.of(vstack([split[0][:5], csr_array((1, 400), dtype=np.float32)], "csr"))
    together = decode_query(query.encode()).contribute(users)[0].left
    np.testing.assert_allclose(query.contribute(users[2:3])[0].left[0], together[2], atol=1e-6)
    np.testing.assert_allclose(np.linalg.norm(together, axis=1), [1, 1, 1, 1, 1, 0], atol=1e-5)


def curved_gram(loadings):
    sizes = np.outer(*[np.linalg.norm(loadings, axis=1)] * 2)
    return sizes * np.exp(CURVATURE * (loadings @ loadings.T / sizes - 1))


@pytest.mark.parametrize(("form", "gram_of"), [(Flat, lambda rows: rows @ rows.T), (Curved, curved_gram)])
def test_the_fit_has_the_error_and_gradient_of_its_definition(form, gram_of):
    rng = np.random.default_rng(0)
    loadings, energy, pairs = rng.normal(size=(12, 3)), rng.uniform(5, 9, 12), rng.normal(size=(10, 10))
    stretch = whitening(rng.normal(size=(10, 2)), energy[:10])
    rounds = [Evidence(pairs + pairs.T, stretch, 0.7)]
    gram, linear = gram_of(loadings), stretch(np.eye(10))
    np.fill_diagonal(gram, energy)
    error = 0.7 * linear @ gram[:10, :10] @ linear - rounds[0].pairs
    loss, gradient = misfit(form(loadings), rounds, energy)
    assert loss == pytest.approx(np.sum(np.triu(error, 1) ** 2) / 2)

    step = 1e-6 * rng.normal(size=loadings.shape)
    ahead, behind = (misfit(form(loadings + move), rounds, energy)[0] for move in (step, -step))
    assert np.sum(gradient * step) == pytest.approx((ahead - behind) / 2, rel=1e-5)


@pytest.mark.parametrize("defend", [True, False])
def test_promotion_within_the_bounds_is_limited(split, defend):
    target, fakes = int(split[0].sum(0).argmin()), 100

    def promote(round_, query):
        cap = round_.shape.cap or 1
        if isinstance(query, ItemCounts):
            return fakes * cap * np.eye(400)[target]
        weight = min(cap, math.sqrt(0.5))
        profile = np.where(np.arange(len(query.head)) < 30, math.sqrt((1 - weight**2) / 30), 0)
        profile[query.head == target] = weight
        return fakes * np.outer(profile, profile)

    trained = fitted(split[0], sums=tampered_sums(split[0], promote), defend=defend)
    exposure = (trained.model.top(split[0])[0] == target).any(1).mean()
    assert target in trained.model.head
    assert exposure < 0.02 if defend else exposure > 0.3


def test_a_row_beyond_its_count_is_limited_and_flagged_and_the_rest_barely_move():
    rng, counts = np.random.default_rng(0), np.geomspace(200, 30, 300)
    loadings = counts[:, None] ** 0.7 * rng.normal(size=(300, 30))
    loadings[250] *= 4
    limited, is_suspect = limit_rows(loadings, counts, 5.0)
    kept = np.linalg.norm(limited, axis=1) / np.linalg.norm(loadings, axis=1)
    assert np.flatnonzero(is_suspect).tolist() == [250]
    assert kept[250] < 0.4
    assert np.mean(np.delete(kept, 250)) > 0.98


def forging(indexes, scale):
    def forge(round_, query):
        size = round_.shape.terms[0][0]
        if round_.index not in indexes:
            return np.zeros((size, size) if round_.shape.square else size)
        junk = np.random.default_rng(0).choice([-1.0, 1.0], size)
        return scale * np.outer(junk, junk) / size

    return forge


@pytest.mark.parametrize(("index", "scale"), [(1, 5000), (4, 5000), (3, -1000)])
def test_an_impossible_round_is_discarded_and_not_refunded(split, default, index, scale):
    sums = tampered_sums(split[0], forging({index}, scale))
    trained = fitted(split[0], sums=sums)
    assert trained.rollbacks == (index,)
    assert precision(trained, split) > 0.93 * precision(default, split)
    assert spent(sums) > 3.999


def test_with_every_round_forged_only_the_defence_falls_back(split):
    forge = forging({1, 2, 3, 4}, 1e5)
    defended, undefended = (
        fitted(split[0], sums=tampered_sums(split[0], forge), defend=defend) for defend in (True, False)
    )
    assert defended.rollbacks == (1, 2, 3, 4)
    assert "forged" in defended.notes[0]
    assert not undefended.rollbacks
