from dataclasses import replace
from itertools import combinations

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from scipy.sparse import csr_array
from support import random_users

from veilrec.errors import DataError
from veilrec.evaluation import exposure, health
from veilrec.evaluation.fairness import recgap
from veilrec.evaluation.plan import with_latest_hidden


def test_published_examples():
    assert recgap(np.array([0.313, 0.259])) == pytest.approx(0.054)
    risks = np.array([0.7, 0.85, 0.75, 0.67, 0.8])
    assert exposure.list_mean(np.array([[0, 1, 2, 3, 4, -1]]), risks) == pytest.approx([0.754])


@given(st.lists(st.floats(0, 1), min_size=2, max_size=9))
def test_recgap_is_the_mean_over_pairs(means):
    assert recgap(np.array(means)) == pytest.approx(np.mean([abs(a - b) for a, b in combinations(means, 2)]))


@given(st.lists(st.sampled_from([0, 0.25, 0.3, 0.9]), min_size=1, max_size=30), st.integers(0, 99))
def test_cvar_is_the_mean_of_the_worst_share_even_with_ties(risks, percent):
    worst = np.repeat(sorted(risks), 100)[percent * len(risks) :]
    assert health.cvar(np.array(risks, float), percent / 100) == pytest.approx(worst.mean())


def test_unknown_risk_is_never_zero_unasked():
    scores = np.array([0.2, np.nan, 0.6])
    assert health.Risk.of(scores).scores[1] == pytest.approx(0.4)
    assert health.Risk.of(scores, 1.0).scores.tolist() == [0.2, 1, 0.6]
    with pytest.raises(DataError, match="no item"):
        health.Risk.of(np.full(3, np.nan))


def test_popularity_deltas_match_scipy():
    rng = np.random.default_rng(0)
    counts = rng.pareto(1, 60) + 1
    lists, histories = rng.random((2, 8, 60)) < 0.3
    histories[-1] = False
    found = exposure.deltas(csr_array(lists), csr_array(histories), counts)
    for name, statistic in zip(found, (np.mean, np.median, np.var, stats.skew, stats.kurtosis), strict=True):
        expected = [
            100 * (statistic(counts[a]) / statistic(counts[b]) - 1)
            for a, b in zip(lists, histories[:-1], strict=False)
        ]
        assert found[name] == pytest.approx([*expected, np.nan], nan_ok=True)


def test_exposure_of_small_lists():
    lists = np.array([[0, 1], [2, 0], [2, -1]])
    names, genres = exposure.item_groups(["a", "a|b", "b | c"], 2)
    assert names == ["a", "b"]
    assert exposure.diversity(lists, genres) == pytest.approx([1 - 0.5**0.5, 1, 0])
    assert exposure.first_position(lists, genres[:, 0]).tolist() == [1, 2, 0]
    assert exposure.list_mean(lists, genres[:, 1]).tolist() == [0.5, 0.5, 1]
    assert (exposure.gini(np.ones(4)), exposure.gini(np.array([0, 9, 0, 0]))) == (0, 0.75)
    assert exposure.surprisal(np.array([2, 1, 1])).tolist() == [1, 2, 2]


def test_an_audit_hides_the_latest_likes_of_a_timed_history():
    users = random_users(200)
    assert (with_latest_hidden(users).held_out != users.set_aside().held_out).nnz == 0
    shown = with_latest_hidden(replace(users, times=users.histories * np.arange(90, 0, -1)))
    for kept, hidden in zip(shown.histories.tolil().rows, shown.held_out.tolil().rows, strict=True):
        assert max(hidden, default=-1) < min(kept)
    assert shown.held_out.nnz == users.set_aside().held_out.nnz
