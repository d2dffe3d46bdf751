import json
from dataclasses import replace
from xml.etree import ElementTree

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.sparse import csr_array
from support import one_sum
from typer.testing import CliRunner

from veilrec.cli import app
from veilrec.data.attributes import read_risk
from veilrec.data.dataset import Catalogue
from veilrec.data.synthetic import generate
from veilrec.errors import DataError, SettingsError, StorageError
from veilrec.evaluation.health import value_at_risk
from veilrec.options import parse
from veilrec.privacy.users import Users
from veilrec.progress import Progress
from veilrec.report.frontier import frontier_text, user_types_svg
from veilrec.simulations.health.agents import Agent, Learner
from veilrec.simulations.health.environment import STEPS, Environment
from veilrec.simulations.health.frontier import at_equal_reward, trace
from veilrec.simulations.health.options import FrontierOptions
from veilrec.simulations.health.policy import GAIN, HIDDEN, Policy
from veilrec.simulations.health.private import PolicyGradients, moved_var

DATA = generate(users=200, items=200)
RISK = read_risk(None, DATA.catalogue)
WORLD = Environment.of(DATA.catalogue, RISK, 4, 10)
USERS = Users.of(DATA.matrix)
FEW = {"genres": 4, "per_genre": 10, "average_lambda": (1.5,), "cvar_lambda": (1.5,)}


def random_policy(scale=0.2):
    rng = np.random.default_rng(0)
    size = len(Policy.initial(WORLD, rng).weights)
    return Policy(WORLD, rng.normal(scale=scale, size=size).astype(np.float32))


def query(scale=0.2, var=0.5):
    agents = [Agent("reward"), Agent("average", 1.0), Agent("cvar", 2.0)]
    return PolicyGradients.of([Learner(agent, random_policy(scale), var) for agent in agents], 0.05)


def test_an_item_of_unknown_risk_is_never_shown():
    assert np.isnan(RISK).any()
    assert np.isfinite(Environment.of(DATA.catalogue, RISK, 10, 200).risk).all()


def test_a_catalogue_without_genres_or_scores_is_refused():
    with pytest.raises(DataError, match="no genres"):
        Environment.of(Catalogue(DATA.catalogue.ids), RISK, 4, 10)
    with pytest.raises(DataError, match="known risk"):
        Environment.of(DATA.catalogue, np.full_like(RISK, np.nan), 4, 10)


def test_the_favourite_is_the_most_surprising_genre_and_may_be_none():
    genres = ("Drama",) * 40 + ("Crime",) * 10 + ("",)
    world = Environment.of(Catalogue(tuple(map(str, range(51))), {"genres": genres}), np.zeros(51), 2, 10)
    histories = np.zeros((3, 51), np.float32)
    histories[0, :5] = histories[1, 36:43] = histories[2, 50] = 1
    assert world.favourites(csr_array(histories)).tolist() == [0, 1, -1]
    assert not world.ratings[-1].any()


@given(st.floats(0, 100), st.lists(st.floats(0, 1, exclude_max=True), min_size=STEPS, max_size=STEPS))
def test_an_episode_never_repeats_an_item(scale, draws):
    episodes = random_policy(scale).play(np.array([0]), np.array([draws]))
    assert len(set(episodes.items[0])) == STEPS
    assert np.isfinite(episodes.log_probability).all()


def test_the_gradient_is_that_of_autograd():
    policy, favourites, advantages = random_policy(), np.array([0, 2]), np.array([[0.7, -1.3]])
    episodes = policy.play(favourites, np.random.default_rng(1).random((2, STEPS)))
    weights = torch.tensor(policy.weights, requires_grad=True)
    rows, log_probability = weights.reshape(-1, policy.layers[0].shape[1]), []
    for favourite, items in zip(favourites, episodes.items, strict=True):
        hidden, totals, total = torch.zeros(HIDDEN), torch.zeros(WORLD.observations.shape[2]), 0
        for step, item in enumerate(items):
            hidden = torch.tanh(rows[:HIDDEN] @ torch.cat([hidden, totals, torch.ones(1)]))
            state = torch.cat([hidden, totals, torch.ones(1)])
            scores = GAIN * torch.tensor(WORLD.features) @ rows[HIDDEN:] @ state
            total += scores.index_fill(0, torch.tensor(items[:step]), -torch.inf).log_softmax(0)[item]
            totals = totals + torch.tensor(WORLD.observations[WORLD.ratings[favourite, item], item])
        log_probability.append(total)
    (torch.stack(log_probability) * torch.tensor(advantages[0])).sum().backward()
    assert episodes.log_probability == pytest.approx([own.item() for own in log_probability], abs=1e-3)
    assert policy.gradients(episodes, advantages)[0] == pytest.approx(weights.grad.numpy(), abs=1e-3)


def test_each_agent_has_its_return():
    reward, risk = np.array([0.8, 0.8]), np.array([0.3, 0.7])
    assert Agent("reward").returns(reward, risk, 0.6) == pytest.approx([0.8, 0.8])
    assert Agent("average", 2).returns(reward, risk, 0.6) == pytest.approx([0.2, -0.6])
    assert Agent("cvar", 2, 0.9).returns(reward, risk, 0.6) == pytest.approx([0.8, -1.2])


@given(st.floats(0, 3), st.floats(0, 1), st.integers(0, 19))
def test_a_contribution_is_within_the_bound_and_is_the_users_own(scale, var, user):
    together = query(scale, var).contribute(USERS[:20])[0].left
    assert np.linalg.norm(together, axis=1).max() <= 1 + 1e-5
    others = replace(USERS[20:40], seeds=USERS.seeds[:20])
    histories = others.histories.toarray()
    histories[user] = USERS.histories[[user]].toarray()
    beside_others = query(scale, var).contribute(replace(others, histories=csr_array(histories)))[0].left
    assert beside_others[user] == pytest.approx(together[user], abs=1e-6)


def test_the_histogram_counts_every_user_once():
    asked = query()
    _, counts = asked.read(one_sum(USERS[:40], asked, epsilon=np.inf).parts[0])
    assert counts.sum() == pytest.approx(40, abs=0.01)


@pytest.mark.parametrize("start", [0.0, 0.5, 1.0])
def test_var_from_histograms_finds_the_exact_one(start):
    policy, favourites = random_policy(), np.repeat(WORLD.favourites(DATA.matrix), 10)
    exact = value_at_risk(policy.play(favourites, np.random.default_rng(0).random((2000, STEPS))).risk, 0.95)
    var = start
    for _ in range(8):
        asked = query(var=var)
        _, counts = asked.read(asked.contribute(USERS)[0].left.mean(0))
        var = moved_var(var, counts[0], 0.95)
    assert var == pytest.approx(exact, abs=0.03)


def test_frontiers_are_interpolated_without_their_beaten_points():
    def points(kind, *pairs):
        return [{"agent": kind, "reward": reward, "cvar": risk} for reward, risk in pairs]

    average = points("average", (0.2, 0.2), (0.5, 0.9), (0.8, 0.8))
    found = at_equal_reward(average + points("cvar", (0.4, 0.3), (1.0, 0.75)))
    assert (found["rewards"][0], found["rewards"][-1]) == (0.4, 0.8)
    assert found["mean_reduction"] == pytest.approx(0.25)
    assert at_equal_reward(average + points("cvar", (0.9, 0.3), (1.0, 0.75))) is None


def test_central_agents_learn_tastes_and_the_penalties_lower_risk():
    result = trace(DATA, FrontierOptions(**FEW, updates=160, seed=0), Progress())
    reward, average, tail = result["agents"]
    assert reward["reward"] > 1.8 * WORLD.ratings[:-1].mean()
    assert average["mean_risk"] < 0.8 * reward["mean_risk"]
    assert tail["cvar"] < 0.8 * reward["cvar"]
    assert "NOT PRIVATE" in frontier_text(result)


def test_agents_learn_through_the_private_sum():
    options = FrontierOptions(**FEW, updates=20, seed=0, epsilon=np.inf, aggregation="plain", workers=1)
    reward, _, tail = trace(DATA, options, Progress())["agents"]
    assert reward["reward"] > 1.5 * WORLD.ratings[:-1].mean()
    assert tail["cvar"] < 0.9 * reward["cvar"]


def test_the_command_charges_every_round_and_keeps_earlier_output(tmp_path):
    arguments = (
        f"frontier synthetic:users=30 --epsilon 2 --updates 4 --genres 3 --quiet --out {tmp_path}".split()
    )
    shown = CliRunner().invoke(app, arguments).stdout
    result = json.loads((tmp_path / "frontier.json").read_text())
    privacy = result["privacy"]
    assert result["format"] == 1
    assert 1.999 < privacy["epsilon"] <= 2
    assert [release["steps"] for release in privacy["releases"]] == [4]
    assert privacy["private"]
    for text in (shown, *((tmp_path / name).read_text() for name in ("frontier.svg", "user-types.svg"))):
        assert "per user; trust" in text
    assert "outside the privacy guarantee" in shown
    assert isinstance(CliRunner().invoke(app, arguments).exception, StorageError)


def test_genre_names_stay_text():
    name = "<b>$a^$ & 恐怖"
    genres = tuple(listed.replace("Horror", name) for listed in DATA.catalogue.attributes["genres"])
    catalogue = Catalogue(DATA.catalogue.ids, DATA.catalogue.attributes | {"genres": genres})
    options = FrontierOptions(**FEW | {"genres": 10}, updates=4, seed=0)
    result = trace(replace(DATA, catalogue=catalogue), options, Progress())
    assert name in list(ElementTree.fromstring(user_types_svg(result)).itertext())


def test_federation_options_need_an_epsilon():
    with pytest.raises(SettingsError, match="needs --epsilon"):
        parse(FrontierOptions, {"aggregation": "ckks"})
