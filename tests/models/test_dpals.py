import numpy as np
import pytest

import veilrec
from veilrec.client.screening import Screen
from veilrec.data.synthetic import generate
from veilrec.errors import RefusedError, SettingsError
from veilrec.models.dpals.model import AlsModel
from veilrec.models.dpals.queries import AlsStep
from veilrec.models.validation import Vote
from veilrec.options import parse
from veilrec.privacy.clipping import Bounds
from veilrec.privacy.users import Users
from veilrec.training.options import TrainingSettings

QUICK = {"trainer": "dpals", "workers": 1, "seed": 0, "quiet": True}
USERS = Users.from_dataset(generate(users=30, items=20, rows=200))
FACTORS = np.random.default_rng(0).normal(0, 0.3, (20, 3)).astype(np.float32)
MODEL = AlsModel(np.arange(20.0), np.arange(20), FACTORS, unobserved=0.5, penalty=2.0, penalty_power=0.0)


def test_a_users_vector_minimises_the_loss():
    own = FACTORS[USERS.histories[:1].indices]
    equations = np.vstack([own, 0.5**0.5 * FACTORS, 2**0.5 * np.eye(3)])
    expected = np.linalg.lstsq(equations, np.arange(len(equations)) < len(own))[0]
    assert MODEL.user_vectors(USERS.histories)[0] == pytest.approx(expected, abs=1e-6)


def test_a_user_with_no_history_gets_the_most_popular_items():
    nobody = USERS.keeping(np.zeros(USERS.histories.nnz, bool))
    assert MODEL.top(nobody, 3)[0][0].tolist() == [19, 18, 17]


def test_a_step_uses_the_whole_bound_and_gives_back_the_papers_sums():
    step = AlsStep(MODEL.state(), 1e-3, 0.1, 0.2)
    bounds = Bounds(step.shape, 1 << 24)
    assert np.linalg.norm(step.clipped(USERS[:1], bounds).total()) / bounds.unit == pytest.approx(1, abs=1e-3)
    overall, by_item, linear = step.sums(
        step.shape.unflatten(step.clipped(USERS, bounds).total() / bounds.unit)
    )
    vectors, likes = MODEL.user_vectors(USERS.histories), USERS.histories.toarray()
    vectors, likes = (own / np.linalg.norm(own, axis=1, keepdims=True) for own in (vectors, likes))
    assert overall == pytest.approx(vectors.T @ vectors, abs=0.01)
    assert by_item == pytest.approx(np.einsum("ui,uj,uk->ijk", likes, vectors, vectors), abs=0.01)
    assert linear == pytest.approx(likes.T @ vectors, abs=0.01)


def test_it_beats_popularity_within_its_budget_and_its_plan(tmp_path):
    data, settings = "synthetic:users=2000,items=100,rows=30000", {"aggregation": "plain", "epsilon": 8}
    result = veilrec.train(data, tmp_path, sums="direct", **settings, **QUICK).result
    assert result["metrics"]["ndcg@10"] > 1.2 * result["metrics"]["popularity"]["ndcg@10"]
    assert result["privacy"]["epsilon"] == pytest.approx(8, rel=1e-4)
    plan = veilrec.plan(2000, 100, trainer="dpals", **settings)
    assert (plan["rank"], plan["rounds"]) == (result["choices"]["rank"], result["cost"]["rounds"])
    assert plan["bytes_up_per_client"] == result["cost"]["bytes_up_per_client"]
    assert len(veilrec.recommend(tmp_path, ["1", "2"], explain=True)) == 10


def test_verified_shares_accept_every_report():
    result = veilrec.train("synthetic:users=12,items=16,rows=84", rank=2, rounds=1, **QUICK).result
    assert result["defence"]["verified_bounds"] and result["cost"]["reports"] == 24


def test_a_device_refuses_what_it_could_not_solve():
    screen = Screen(parse(TrainingSettings, {"trainer": "dpals", "rank": 3}), 20)
    assert screen.decode(AlsStep(MODEL.state(), 0.1, 0.1, 0.1).encode()).shape.terms[2] == (20, 3)
    for change in ({"factors": FACTORS * 1e6}, {"penalty": 0.0}, {"factors": np.tile(FACTORS, 2)}):
        with pytest.raises(RefusedError):
            screen.decode(AlsStep(MODEL.state() | change, 0.1, 0.1, 0.1).encode())


def test_a_device_takes_the_vote_that_ends_a_later_job():
    screen = Screen(parse(TrainingSettings, {"trainer": "dpals", "rank": 3}), 20)
    assert type(screen.decode(Vote([MODEL.state()], MODEL.state()).encode())) is Vote


def test_a_report_too_large_to_send_is_refused():
    with pytest.raises(SettingsError, match="lower --head or --rank"):
        veilrec.plan(5000, 5000, trainer="dpals", rank=512)
