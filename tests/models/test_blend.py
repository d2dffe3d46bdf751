"""The default model and its trainer."""

import math
from dataclasses import replace
from functools import cache
from itertools import pairwise

import numpy as np
import polars as pl
import pytest
from scipy.sparse import csr_array

from veilrec.client.screening import Screen
from veilrec.data.dataset import Catalogue, binary_matrix
from veilrec.data.load import load
from veilrec.data.options import DataOptions
from veilrec.data.split import hold_out, with_test
from veilrec.data.synthetic import generate
from veilrec.data.vectors import VECTORS, encode
from veilrec.errors import RefusedError
from veilrec.evaluation.accuracy import accuracy
from veilrec.models.base import Popularity, Task
from veilrec.models.blend import content, queries, weights
from veilrec.models.blend.model import Blend, in_order
from veilrec.models.blend.signals import Part, Signal
from veilrec.models.blend.trainer import PRIORS, _factors
from veilrec.models.mult_vae import MultVae
from veilrec.models.registry import restore, trainer_for
from veilrec.privacy.accounting import Budget
from veilrec.privacy.ledger import Ledger
from veilrec.privacy.private_sum import PrivateSum, Turnout
from veilrec.privacy.users import Users
from veilrec.storage import pack_arrays, unpack_arrays
from veilrec.training.job import protocol_for
from veilrec.training.options import TrainingSettings

ITEMS, TOWNS, USERS = 600, 6, 4000
IDS = tuple(map(str, range(ITEMS)))
PLAIN = Catalogue(IDS)
BY_TOWN = Catalogue(IDS, {"town": tuple(str(item % TOWNS) for item in range(ITEMS))})
AT_RANDOM = Catalogue(IDS, {"colour": tuple(map(str, np.random.default_rng(0).integers(40, size=ITEMS)))})
NOISE = np.random.default_rng(0).normal(size=(ITEMS + 1, 24))
TOWN_VECTORS = tuple(encode(NOISE + 6 * np.eye(24)[np.arange(ITEMS + 1) % TOWNS]))
DAY = 86_400


@cache
def townspeople(times=None):
    """Five likes each in one town, and a sixth to predict. By the clock, the last two favour a fad."""
    rng, each = np.random.default_rng(0), ITEMS // TOWNS
    ranks = np.argsort(rng.exponential(size=(USERS, each)) * (np.arange(each) + 5), axis=1)[:, :6]
    likes = rng.permuted(ranks, axis=1) * TOWNS + np.arange(USERS)[:, None] % TOWNS
    days = np.sort(rng.uniform(0, 300, (USERS, 5)), axis=1)
    if times == "clock":
        likes[(days[:, -1] > 290) & ~(likes == 300).any(1), 4] = 300
    users = in_order(list(likes[:, :5]), ITEMS)
    if times == "clock":
        moments = 1.7e9 + DAY * days[np.repeat(np.arange(USERS), 5), users.times.data.astype(int)]
        users = replace(users, times=csr_array((moments, users.times.indices, users.times.indptr)))
    return users if times else replace(users, times=None), binary_matrix(
        likes[:, 5], np.ones(USERS, int), ITEMS
    )


class Sums:
    """Real clipping and noise. `forge` may change a round's total, in units of one user's bound."""

    def __init__(self, users, forge=None):
        self.users, self.forge, self.sizes, self.asked = users, forge, np.ones(len(users), int), []
        self.rng = np.random.default_rng(0)

    def collect(self, round_, query, cohort):
        self.asked.append((round_, query))
        total = query.clipped(self.users[cohort].reseeded(round_.index), round_.bounds).total()
        total = total + self.rng.normal(0, round_.release.noise_multiplier * round_.limit, len(total))
        if self.forge:
            total += self.forge(query, len(cohort)) * round_.bounds.unit
        return total, Turnout(len(cohort), users=len(cohort))


def train(users, catalogue=PLAIN, forge=None, evidence=None, **options):
    settings, sums = TrainingSettings(aggregation="plain", **options), Sums(users, forge)
    ledger = Ledger(Budget(settings.epsilon, 1e-5))
    private = PrivateSum(sums, protocol_for(settings, silos=False), ledger)
    task = Task(catalogue, private, np.random.default_rng(0), settings, evidence=evidence)
    trained = trainer_for(settings).train(task)
    assert ledger.spent == pytest.approx(settings.epsilon, rel=2e-3)
    return trained, sums.asked


def ndcg(model, users, test):
    return accuracy(model.top(users)[0], test)["ndcg@10"].mean()


@cache
def plain(epsilon):
    return train(townspeople()[0], epsilon=epsilon)


@pytest.fixture(scope="module")
def timed():
    return train(townspeople("clock")[0], BY_TOWN)


@pytest.mark.parametrize("epsilon", [4, math.inf])
def test_short_histories_get_a_personal_model_from_reports_that_grow_with_the_head(epsilon):
    users, test = townspeople()
    trained, asked = plain(epsilon)
    assert ndcg(trained.model, users, test) > 3 * ndcg(Popularity.of(trained.model.popularity), users, test)
    assert len(trained.model.head) == ITEMS and trained.model.decays == [1.0] and not trained.suspects
    assert {query.wire_name for _, query in asked} >= {"blend.pairs", "blend.groups", "blend.weights"}


def test_head_rank_and_rounds_size_the_groups():
    trained, asked = train(townspeople()[0], head=300, rank=7, rounds=2)
    assert [query.shape.terms for _, query in asked if query.name == "taste groups"] == [((300, 7),)] * 2
    assert [trained.choices[name] for name in ("head", "rank", "rounds")] == [300, 7, 2]


def test_attributes_that_say_nothing_lose_their_weight():
    users, test = townspeople()
    useless, without = train(users, AT_RANDOM)[0], plain(4)[0]
    assert useless.choices["weights"]["attributes"][0] < PRIORS["attributes"] / 4
    assert ndcg(useless.model, users, test) > 0.97 * ndcg(without.model, users, test)


def test_vectors_are_weighed_by_what_they_say_and_score_newer_items():
    users = townspeople()[0][:1500]
    useless = train(users, Catalogue(IDS, {VECTORS: tuple(encode(NOISE[:-1]))}))[0]
    trained = train(users, Catalogue(IDS, {VECTORS: TOWN_VECTORS[:-1]}))[0]
    assert useless.choices["weights"]["vectors"][0] < trained.choices["weights"]["vectors"][0] / 10
    Screen(TrainingSettings(), ITEMS).check_model(unpack_arrays(pack_arrays(trained.model.state())))
    model = trained.model.on_catalogue(Catalogue((*IDS, "new"), {VECTORS: TOWN_VECTORS}))
    fans = in_order([[town, town + TOWNS] for town in range(TOWNS)], ITEMS + 1)
    assert model.scores(fans)[:, ITEMS].argmax() == ITEMS % TOWNS
    assert (model.credits(fans[:1], np.array([[ITEMS]])) > 0).all()


def test_an_adversarial_vote_trusts_vectors_less():
    users, signal = (
        townspeople()[0][:300],
        content.vector_signal(Catalogue(IDS, {VECTORS: TOWN_VECTORS[:-1]})),
    )
    model = Blend(np.ones(ITEMS), np.zeros(ITEMS), [signal.state()], [1.0], np.array([1.0, 1.0]))
    cosines = model.features(users, np.tile(np.arange(ITEMS), (300, 1)))[..., 1]
    assert (
        (cosines.max(1) / model.sway(users)[:, 1]).max()
        < 1.01
        < 2 * cosines.max(1).min() / model.sway(users).max()
    )
    votes = [
        queries.WeightVote(model.state(), np.eye(2) / 10, 100, None, 0.0, amr)
        .contribute(users)[0]
        .left.sum(0)[1]
        for amr in (0.0, 0.3)
    ]
    assert votes[1] < min(votes[0], 0)


def test_an_item_stuffed_with_labels_is_held_back_and_flagged_but_an_honest_one_is_not():
    users, rare = townspeople()[0], ITEMS - 1
    shops = [str(item // 3 if item < 90 else "") for item in range(ITEMS)]
    honest = Catalogue(IDS, {"shop": tuple(shops)})
    stuffed = Catalogue(IDS, {"shop": (*shops[:rare], "|".join(shops[:90]))})
    counts = users.histories.sum(0) + 1
    signals, weights = [content.content_signal(honest).state()], np.array([0.5, 8])
    model = Blend(counts, np.log(counts), signals, [1.0], weights, content.content_digest(honest))
    guarded, suspects = model.guarded(5)
    reach = [(own.on_catalogue(stuffed).top(users)[0] == rare).any(1).mean() for own in (model, guarded)]
    assert reach[0] > 0.1 and reach[1] < reach[0] / 10
    assert not suspects and model.on_catalogue(stuffed).guarded(5)[1] == [rare]
    assert (guarded.top(users)[0] == model.top(users)[0]).mean() > 0.9


def test_what_returning_users_like_lately_rises(timed):
    trained, users = timed[0], townspeople("clock")[0]
    timeless = train(replace(users, times=None), BY_TOWN)[0]
    assert trained.choices["trend"] and not timeless.choices["trend"]
    assert (trained.model.bias - timeless.model.bias).argmax() == 300


def test_times_that_number_a_users_likes_give_an_order_and_no_clock():
    trained, asked = train(townspeople("places")[0])
    assert len(trained.model.decays) == 3 and "blend.times" not in {query.wire_name for _, query in asked}


def test_a_report_depends_on_its_user_alone_and_unknown_times_are_no_times(timed):
    users = townspeople("clock")[0][:40]
    likes = users.histories
    unknown = replace(users, times=csr_array((likes.data * np.nan, likes.indices, likes.indptr), likes.shape))
    assert len({query.wire_name for _, query in timed[1]}) == 9
    for round_, query in timed[1]:
        for own in (query, replace(query, hiding=0.5)) if hasattr(query, "hiding") else (query,):
            totals = [
                own.clipped(each, round_.bounds).total() for each in (unknown, replace(users, times=None))
            ]
            np.testing.assert_array_equal(*totals)
            whole, parts = own.clipped(users, round_.bounds).total(), (users[:1], users[1:])
            # A product of matrices rounds a little differently for each size of batch.
            apart = sum(own.clipped(part, round_.bounds).total() for part in parts)
            assert np.linalg.norm(whole - apart) < 0.01 * round_.bounds.unit


def test_a_voter_hides_the_same_like_in_every_round():
    users = townspeople()[0][:200]
    first, second = (queries._hidden(users.reseeded(index), 0.5) for index in (1, 2))
    assert (first == second).all() and 70 < first.sum() < 130


def test_devices_take_every_query_and_the_model(timed):
    screen = Screen(TrainingSettings(), ITEMS)
    for _, query in timed[1]:
        assert screen.decode(query.encode()).shape == query.shape
    screen.check_model(unpack_arrays(pack_arrays(timed[0].model.state())))


@pytest.mark.parametrize("name", ["items", "columns", "starts", "gains", "weights"])
@pytest.mark.parametrize("damage", [lambda own: own[:-1], lambda own: own + 10**6, lambda own: own - 10**6])
def test_a_device_refuses_a_model_that_would_read_outside_its_arrays(timed, name, damage):
    state = unpack_arrays(pack_arrays(timed[0].model.state()))
    signal = state["signals"][0]
    places = state, signal, signal["parts"][0], signal["parts"][0]["factors"]
    holder = next(own for own in places if name in own)
    holder[name] = holder[name][:-1] if name in ("gains", "weights") else damage(holder[name])
    with pytest.raises(RefusedError):
        Screen(TrainingSettings(), ITEMS).check_model(state)


def blend_of(factors):
    signal = Signal.of("one", np.arange(factors.shape[0]), 0.5, Part.of(factors)).state()
    return Blend(np.ones(ITEMS), np.zeros(ITEMS), [signal], [1.0], np.ones(2))


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
def test_a_device_refuses_rows_whose_starts_only_seem_to_ascend(dtype):
    state, screen = blend_of(csr_array(np.eye(4, 1))).state(), Screen(TrainingSettings(), ITEMS)
    screen.check_model(state)
    state["signals"][0]["parts"][0]["factors"]["starts"] = np.array([0, 0, np.iinfo(dtype).max, -2, 1], dtype)
    with pytest.raises(RefusedError):
        screen.check_model(state)


def test_a_device_refuses_factors_wider_than_any_network():
    screen = Screen(TrainingSettings(), ITEMS)
    screen.check_model(blend_of(np.ones((1, 4096))).state())
    with pytest.raises(RefusedError):
        screen.check_model(blend_of(np.ones((1, 4097))).state())


@pytest.mark.parametrize("form", [np.array, csr_array])
def test_likes_and_candidates_outside_a_signal_read_none_of_its_rows(form):
    users, candidates = in_order([np.array([1, 50, 60])], ITEMS), np.array([[1, 2, 70]])
    clean, marked = (blend_of(form([[first], [1.0], [2.0]])) for first in (0.0, np.nan))
    np.testing.assert_array_equal(marked.scores(users)[:, 1:], clean.scores(users)[:, 1:])
    if form is csr_array:
        np.testing.assert_array_equal(marked.features(users, candidates), clean.features(users, candidates))


def test_a_later_jobs_trend_takes_no_more_than_the_first_rounds_leave(timed, monkeypatch):
    monkeypatch.setattr("veilrec.models.blend.trainer.count_share", lambda *_: 0.45)
    evidence = timed[0].evidence | {"precision": 1000 * timed[0].evidence["precision"]}
    assert train(townspeople("clock")[0], BY_TOWN, evidence=evidence)[0].choices["trend"]


def test_scores_are_the_features_times_the_weights(timed):
    model, users = restore(timed[0].model.state()), townspeople("clock")[0][:5]
    everything = np.tile(np.arange(ITEMS), (5, 1))
    np.testing.assert_allclose(
        model.features(users, everything) @ model.weights, model.scores(users), atol=1e-4
    )


def test_the_latest_like_counts_most_and_likes_of_one_moment_count_alike(timed):
    model = timed[0].model
    forward, backward = model.scores(in_order([np.array([0, 1]), np.array([1, 0])], ITEMS))
    assert (forward - backward)[7::TOWNS].mean() > 0 > (forward - backward)[6::TOWNS].mean()
    ordered = in_order([np.array([2, 0, 1]), np.array([2, 1, 0])], ITEMS)
    tied = replace(
        ordered,
        times=csr_array((ordered.times.data.clip(max=1), ordered.times.indices, ordered.times.indptr)),
    )
    np.testing.assert_allclose(model.scores(tied)[0], model.scores(ordered).mean(0), atol=1e-4)


def test_rows_that_are_held_out_at_random_are_scored_with_no_order():
    rows = pl.DataFrame({"user": np.arange(60) // 10, "item": np.arange(60) % 17, "timestamp": np.arange(60)})
    data, options = load(rows), DataOptions()
    assert hold_out(data, options).scored.times is None
    assert hold_out(data, DataOptions(split="last")).scored.times is not None
    for place, is_later in ((3, False), (9, True)):
        is_test = pl.col("timestamp") % 10 == place
        assert with_test(load(rows.filter(~is_test)), rows.filter(is_test), options).is_later is is_later
    assert townspeople("places")[0].set_aside().times is None


def test_attributes_score_items_that_are_newer_than_the_model(timed):
    newer = Catalogue((*IDS, "here", "there"), {"town": (*BY_TOWN.attributes["town"], "0", "1")})
    model = timed[0].model
    here, there = model.on_catalogue(newer).scores(in_order([np.array([0, 6])], ITEMS + 2))[0, -2:]
    assert here > there and model.on_catalogue(BY_TOWN) is model


@pytest.mark.parametrize("hidden", [[], [5], [6, 5]])
def test_a_mult_vae_keeps_its_function_in_a_blend(hidden):
    rng, widths = np.random.default_rng(0), [20, *hidden, 3]

    def layers(own):
        return [[rng.normal(size=size).astype("f4") for size in (pair, pair[1])] for pair in pairwise(own)]

    vae = MultVae(np.ones(20), np.arange(20), layers(widths), layers(widths[::-1]))
    found, inputs = np.zeros((1, 20), np.float32), np.full((4, 1), 0.5, np.float32)
    _factors(vae, 1.0).add_scores(found, np.array([0, 4]), np.arange(4), inputs, np.ones(1, np.float32))
    liked, empty = vae.head_scores(binary_matrix(np.arange(4), np.array([4, 0]), 20))
    np.testing.assert_allclose(found[0], liked - empty, atol=1e-4)


def test_a_twentieth_of_forged_votes_leaves_the_weights_useful():
    users, test = townspeople()

    def against_tastes(query, asked):
        forged = np.zeros(query.shape.size)
        if isinstance(query, queries.WeightVote):
            wish = np.array([1.0, *[-1.0] * (len(query.whitening) - 1)]) @ query.whitening
            forged[: len(wish)] = 0.05 * asked * wish / np.linalg.norm(wish)
        return forged

    honest, attacked = (train(users, forge=forge)[0].model for forge in (None, against_tastes))
    assert (honest.weights != attacked.weights).any()
    assert ndcg(attacked, users, test) > 0.9 * ndcg(honest, users, test)


def test_a_round_of_groups_that_no_honest_users_could_send_is_rolled_back():
    def scaled(query, asked):
        return np.full(query.shape.size, 10.0 * asked * (query.name == "taste groups"))

    trained, asked = train(townspeople()[0], forge=scaled)
    assert trained.rollbacks == tuple(own.index for own, query in asked if query.name == "taste groups") != ()


def test_users_with_no_like_do_not_mislead_the_plan():
    likes = generate(900, 120).matrix
    padded = csr_array((likes.data, likes.indices, np.pad(likes.indptr, (0, 2700), "edge")), (3600, 120))
    few, many = (train(Users.of(own), Catalogue(IDS[:120]))[1] for own in (likes, padded))
    caps = [next(query.cap for _, query in own if query.name == "item pairs") for own in (few, many)]
    assert caps[1] == pytest.approx(caps[0], rel=0.15)


@pytest.mark.parametrize("catalogue", [PLAIN, BY_TOWN])
@pytest.mark.parametrize("users", [10, 2 * weights.LEAST_VOTERS])
def test_thin_data_gets_popularity_and_any_attributes(catalogue, users):
    trained = train(townspeople()[0][:users], catalogue, epsilon=0.5)[0]
    assert [own["name"] for own in trained.model.signals] == ["attributes"] * (catalogue is BY_TOWN)
    assert "too thin" in trained.notes[0] and (trained.model.top(townspeople()[0][:3])[0] >= 0).all()


@pytest.mark.parametrize("seen", [0, 30, 400])
@pytest.mark.parametrize("levels", [3, 10**6])
def test_a_long_list_is_the_best_unseen_items_in_order(seen, levels):
    bias = np.random.default_rng(0).integers(levels, size=3000).astype(np.float32)
    model = Blend(popularity=bias, bias=bias, signals=[], decays=[1.0], weights=np.ones(1, np.float32))
    order = np.argsort(-bias, kind="stable")
    listed = model.top(in_order([order[:seen]], len(bias)), 200)[0]
    assert listed[0].tolist() == order[seen : seen + 200].tolist()
