from dataclasses import dataclass, replace

import numpy as np
import pytest
from audit_support import model, prepared, split
from hypothesis import given
from hypothesis import strategies as st
from scipy.sparse import csr_array
from support import random_users

from veilrec.client import reranking
from veilrec.client.explanation import moves, reasons
from veilrec.client.features import matching
from veilrec.client.overview import main_factors, similar_items
from veilrec.client.ranking import Ranker
from veilrec.data.dataset import Catalogue
from veilrec.errors import SettingsError
from veilrec.evaluation.exposure import as_matrix, list_mean
from veilrec.models.base import Model, Popularity
from veilrec.privacy.users import Users


def histories():
    return split().train.matrix[:200]


def lists(count=10, **options):
    return prepared(**options)[0].top(histories(), count)[0]


def having(rule):
    return matching(split().train.catalogue, [rule])


@pytest.mark.parametrize("count", [10, 500])
def test_steps_with_nothing_to_do_give_the_models_own_lists(count):
    assert np.array_equal(lists(count, risk_cap=1), model().top(histories(), count)[0])


def test_the_cap_holds_and_changes_only_the_lists_above_it():
    risk, plain, capped = prepared()[1].risk.scores, lists(), lists(risk_cap=0.45)
    over = list_mean(plain, risk) > 0.45
    assert 20 < over.sum() < 180 and (capped >= 0).all()
    assert np.array_equal((plain != capped).any(1), over)
    assert list_mean(capped, risk)[over].mean() > 0.42 and list_mean(capped, risk).max() <= 0.45 + 1e-9


@given(st.floats(0, 1), st.floats(0, 1), st.floats(0, 1), st.integers(0, 400), st.integers(1, 160))
def test_any_mix_of_steps_keeps_every_promise(cap, calibrate, discover, positions, count):
    ranker = replace(
        prepared(exclude=["genres=drama"], demote=["provider=major"], discover=0.1, risk_cap=1)[0],
        risk_cap=cap,
        calibrate=calibrate,
        discover=discover,
        demote_by=positions,
    )
    items = ranker.top(histories()[:12], count)[0]
    assert not (as_matrix(items, len(ranker.risk)) * histories()[:12]).nnz
    assert not having("genres=Drama")[items[items >= 0]].any()
    assert all(len(set(own[own >= 0])) == (own >= 0).sum() for own in items)
    assert (np.diff((items >= 0).astype(int)) <= 0).all()
    assert list_mean(items, ranker.risk).max() <= cap + 1e-9


def test_the_cap_reaches_past_the_best_candidates_before_it_shortens_a_list():
    cost = np.where(np.arange(900) < 897, 0.9, 0.1)[None]
    assert set(reranking.under_cap(-np.arange(900.0)[None], cost, np.array([0.1]), 3)[0]) == {897, 898, 899}
    assert reranking.shortened(np.array([[0, 897, 898]]), cost, 0.2).tolist() == [[897, 898, -1]]


def test_a_capped_list_takes_back_what_still_fits():
    worth, cost = np.array([[9.0, 8, 7, 6.9]]), np.array([[0.9, 0.9, 0.5, 0]])
    for use_slack, expected in ((False, {0, 3}), (True, {0, 2})):
        assert set(reranking.under_cap(worth, cost, np.array([0.75]), 2, use_slack=use_slack)[0]) == expected


def test_an_item_is_demoted_by_the_positions_asked():
    flagged = np.arange(6)[None] == 1
    assert reranking.demoted(np.arange(6), flagged, np.ones((1, 6), bool), 3).tolist() == [[0, 2, 3, 4, 1, 5]]
    major = having("provider=major")
    assert major[lists(demote=["provider=major"])].mean() < major[lists()].mean() - 0.05


def test_calibration_closes_its_share_of_the_gap_on_either_side():
    counts = model().popularity
    own = histories() @ counts / histories().sum(1)
    before, after = (list_mean(items, counts) - own for items in (lists(), lists(calibrate=0.5)))
    assert (abs(after) <= abs(before)).all()
    for side in (before > 20, before < -20):
        assert 0.3 < np.median(after[side] / before[side]) <= 0.5


def test_discovery_gives_the_last_places_to_matching_tail_items():
    ranker = prepared(discover=0.15)[0]
    items = ranker.top(histories())[0]
    tail = model().personal_positions[items] < 0
    assert (
        np.array_equal(items[:, :8], lists()[:, :8]) and tail[:, 9].all() and 0.35 < tail[:, 8].mean() < 0.65
    )
    match = (histories() @ ranker.features @ ranker.features.T).toarray()
    assert match[np.arange(200), items[:, 9]].mean() > 1.5 * match[:, model().tail].mean()


def test_an_opt_out_list_ignores_the_history():
    assert (lists(opt_out=True) == model().head[:10]).all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"exclude": ["Drama"]}, "COLUMN=VALUE"),
        ({"exclude": ["genres=Dramma"]}, "no item has"),
        ({"demote": ["label=x"]}, "no attribute"),
        ({"exclude": ["provider=major", "provider=independent"]}, "leave no item"),
    ],
)
def test_bad_rules_are_refused(options, message):
    with pytest.raises(SettingsError, match=message):
        prepared(**options)


def test_removing_the_named_items_lowers_the_score_more_than_removing_random_ones():
    ranker, rng, drops = Ranker(model()), np.random.default_rng(0), []
    made = ranker.lists(histories())
    for own, items, named in zip(
        histories().tolil().rows, made.items, reasons(ranker, Users.of(histories()), made), strict=True
    ):
        named = named[0][named[0] >= 0]
        assert set(named) <= set(own)
        removed = [[], named, rng.choice(own, len(named), replace=False)]
        kept = np.array([[-1 if item in gone else item for item in own] for gone in removed])
        scores = model().head_scores(as_matrix(kept, histories().shape[1]))[
            :, model().personal_positions[items[0]]
        ]
        drops.append(scores[0] - scores[1:])
    named, random = np.mean(drops, 0)
    assert named > 2 * random > 0


def test_moves_lead_from_the_models_rank_to_the_shown_one():
    made = prepared(risk_cap=0.3)[0].lists(histories()[:20], trace=True)
    told = np.reshape(moves(made), (20, 10))
    plain = model().top(histories()[:20], 150)[0]
    for user, place in np.ndindex(20, 10):
        was = plain[user].tolist().index(made.items[user, place])
        assert told[user, place] == ("" if was == place else f"risk cap: {was + 1} to {place + 1}")
    assert (told != "").any()


def test_similar_items_share_a_genre_and_factors_are_ranked():
    catalogue = split().train.catalogue
    genres = dict(zip(catalogue.ids, catalogue.attributes["genres"], strict=True))
    for at, basis in ((model().head[0], "model"), (model().tail[0], "features")):
        item = catalogue.ids[at]
        found = similar_items(model(), catalogue, item, 3)
        assert set(found["basis"]) == {basis} and item not in found["item"]
        assert genres[item].split("|")[0] in genres[found["item"][0]]
        assert similar_items(model(), catalogue, catalogue.attributes["title"][at], 3).equals(found)
    factors = main_factors(model(), catalogue, 99, 2)
    assert len(factors) == 12 * 4 and factors["share"].is_sorted(descending=True)


def test_of_equally_similar_items_the_popular_come_first():
    catalogue = Catalogue(tuple("abcde"), {"genres": ("x|y|z",) * 4 + ("w",)})
    found = similar_items(Popularity.of(np.array([1.0, 2, 9, 5, 20])), catalogue, "a", 9)
    assert found.select("item", "similarity").rows() == [("c", 1), ("d", 1), ("b", 1)]


@pytest.mark.parametrize("options", [{}, {"risk_cap": 0.5}, {"discover": 0.5}, {"calibrate": 1}])
def test_what_was_seen_and_not_liked_stays_off_the_list_and_is_no_like(options):
    ranker, items = prepared(**options)[0], histories().shape[1]
    plain = model().top(histories(), 13)[0]
    users = replace(Users.of(histories()), unliked=as_matrix(plain[:, :3], items))
    assert not (as_matrix(ranker.top(users)[0], items) * users.unliked).nnz
    assert np.array_equal(model().top(users)[0], plain[:, 3:])


@dataclass(frozen=True, eq=False)
class NextToLatest(Model):
    """Scores every item, known or not, by how near it lies to the user's latest."""

    def scores(self, users):
        latest = (users.histories if users.times is None else users.times).argmax(1)
        return -abs(np.arange(users.histories.shape[1]) - latest[:, None] - 0.25).astype(np.float32)


def test_a_model_with_no_head_ranks_the_whole_catalogue_from_times():
    likes = csr_array(np.array([[0, 1, 0, 0, 1, 0, 0]], np.float32))
    users = replace(Users.of(likes), times=likes * np.arange(7), unliked=csr_array(np.eye(1, 7, 3)))
    whole = NextToLatest(np.ones(5))
    assert whole.top(users, 3)[0].tolist() == [[5, 6, 2]]
    assert Ranker(whole, blocked=np.arange(7) == 6).top(users, 3)[0].tolist() == [[5, 2, 0]]


@dataclass(frozen=True, eq=False)
class Drawn(Model):
    """Few distinct scores, so that many tie."""

    def scores(self, users):
        return (users.uniform(users.histories.shape[1]) * 4000).astype(int).astype(np.float32)


WIDE, WIDE_USERS = Drawn(np.arange(3000.0)), random_users(20, 3000, 0.05)


@pytest.mark.parametrize(("share", "positions"), [(0.5, 5), (0.99, 700), (0.99, 10**9)])
def test_demotion_on_a_shortlist_is_that_of_the_whole_ranking(share, positions):
    flagged = np.random.default_rng(1).random(3000) < share
    whole = WIDE.top(WIDE_USERS, 2700)[0]
    places = np.argsort(np.arange(2700) + flagged[whole] * (positions + 0.5), axis=1)[:, :10]
    made = Ranker(WIDE, demoted=flagged, demote_by=positions).lists(WIDE_USERS, trace=True)
    assert np.array_equal(made.items, np.take_along_axis(whole, places, axis=1))
    assert np.allclose(made.ranks["demotion"], places + 1, atol=6)


def test_a_cap_that_only_far_items_meet_gets_the_best_of_those():
    risk = np.where(np.arange(3000) % 100, 0.9, 0.1)
    capped = Ranker(WIDE, risk=risk, risk_cap=0.1).top(WIDE_USERS)
    assert np.array_equal(capped, Ranker(WIDE, blocked=risk > 0.1).top(WIDE_USERS))
    assert (capped[0] >= 0).all()
