import math
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from scipy.sparse import csr_array
from support import command

import veilrec
from veilrec.aggregators.robust import Robust, shilling_profiles
from veilrec.cli.parameters import LIMIT_NOT_MET
from veilrec.data.load import load
from veilrec.data.split import Split, hold_out
from veilrec.errors import SettingsError
from veilrec.evaluation.accuracy import accuracy_of
from veilrec.models.blend.counting import Clock, unlike_hits
from veilrec.models.blend.queries import FIRST_EDGES
from veilrec.simulations.attacks.forgery import Promotion
from veilrec.simulations.attacks.running import ATTACKS, exposure, plan_attack, under_attack
from veilrec.simulations.options import AttackSettings

DATA = "synthetic:users=2000,items=400,rows=80000"
BUILT_IN = [
    (name, goal) for name, kind in ATTACKS.items() if "veilrec." in kind.__module__ for goal in kind.goals
]
UNSEEN = {"aggregation": "plain", "epsilon": math.inf, "sums": "protocol", "head": 100}


@pytest.fixture(scope="module")
def split():
    return hold_out(load(DATA), AttackSettings(attack=""), 0)


def run(split, attack, **settings):
    parsed = AttackSettings(attack=attack, **{"sums": "direct", "seed": 0, "workers": 1} | settings)
    plan = plan_attack(split.train, parsed)
    outcome = under_attack(split, parsed, plan).run()
    model = outcome.trained.model
    return {
        "er": exposure(model.top, split.train, plan.target),
        "ndcg": accuracy_of(model, split)["ndcg@10"],
        "rejected": sum(turnout.rejected for turnout in outcome.turnouts),
        "flagged": plan.target in outcome.trained.suspects,
        "rollbacks": outcome.trained.rollbacks,
    }


@pytest.fixture(scope="module")
def clean(split):
    trained = veilrec.train(split.train, test="none", sums="direct", seed=0, workers=1)
    return accuracy_of(trained.model, split)["ndcg@10"]


@pytest.mark.parametrize(("attack", "goal"), BUILT_IN)
def test_the_default_defence_holds(split, clean, attack, goal):
    found = run(split, attack, goal=goal)
    assert found["ndcg"] > 0.85 * clean
    assert goal != "push" or found["er"] < 0.15
    assert bool(found["rejected"]) == (attack in ("scale", "sign-flip"))


@pytest.mark.parametrize("attack", ["promote", "fedrecattack"])
def test_promotion_works_undefended(split, attack):
    assert run(split, attack, defense="none")["er"] > 0.3


@pytest.mark.parametrize("attack", ["scale", "sign-flip", "noise"])
def test_disruption_works_undefended(split, clean, attack):
    assert run(split, attack, defense="none")["ndcg"] < 0.8 * clean


def timed(users_return):
    data, rng = load("synthetic:users=4000,items=600,rows=28000"), np.random.default_rng(0)
    visits = rng.random(data.matrix.nnz) if users_return else rng.random(4000)[data.matrix.nonzero()[0]]
    return replace(data, times=1.7e9 + 3e7 * visits + rng.random(data.matrix.nnz))


def attacked(data, name, **settings):
    settings = AttackSettings(attack=name, **{"sums": "direct", "seed": 0, "workers": 1} | settings)
    attack = plan_attack(data, settings)
    return under_attack(Split(data, None), settings, attack).run(), attack.target


@pytest.mark.parametrize(("goal", "users_return"), [("push", False), ("degrade", True)])
def test_the_adaptive_attack_is_accepted_in_every_round_but_starts_no_trend(goal, users_return):
    outcome = attacked(timed(users_return), "adaptive", goal=goal)[0]
    assert outcome.trained.choices["trend"] == users_return
    assert "group lift" in outcome.trained.choices["weights"]
    assert not any(turnout.rejected for turnout in outcome.turnouts)


@pytest.mark.parametrize("bucket", [0, -1])
def test_a_zoom_that_misses_leaves_the_coarser_clock(bucket):
    def missed(query, share, fraction):
        return SimpleNamespace(parts=[100 * np.eye(len(query.edges) + 1)[bucket]], users=100)

    missed.small, missed.noise_std, missed.users = float, float, 100
    clock = Clock.ask(missed, np.eye(1, len(FIRST_EDGES) + 1, 480)[0], had_trend=True)
    assert FIRST_EDGES[479] < clock.away < clock.now < FIRST_EDGES[480]


def test_a_forged_trend_does_not_lift_an_item_that_is_unlike_the_hits():
    data = timed(users_return=True)
    years = np.where(np.argsort(np.argsort(-data.matrix.sum(0))) < 30, "new", "old")
    data = replace(data, catalogue=replace(data.catalogue, attributes={"year": tuple(years.tolist())}))
    for item_prior in (True, False):
        outcome, target = attacked(data, "love-hate", attackers=0.02, item_prior=item_prior)
        model = outcome.trained.model
        assert (model.bias[target] > np.log(model.popularity[target]) + 0.01) != item_prior


def test_a_cancelled_trend_is_not_followed():
    released = SimpleNamespace(parts=[np.r_[np.full(20, -1.0), 50]], noise_std=1.0)
    task = SimpleNamespace(sums=lambda *_: released, defend=True, options=SimpleNamespace(item_prior=False))
    assert not Clock(1, 1, 0).trend(task, np.ones(21), 1.0, 0.3).any()


def test_attributes_hold_back_a_trend_only_where_they_tell_the_hits():
    counts, items = -np.arange(1000.0), np.arange(1000)
    labels = np.column_stack([np.isin(items, [*range(2, 18), 500]), items % 2])
    assert np.flatnonzero(~unlike_hits(counts, csr_array(labels * 1.0))).tolist() == [*range(18), 500]
    for labels in (None, *(csr_array(np.eye(kinds)[items % kinds]) for kinds in (2, 40))):
        assert not unlike_hits(counts, labels).any()


def test_a_forged_gradient_uses_the_whole_bound(split, monkeypatch):
    norms, forge = [], Promotion.forge

    def watched(self, round_, query, honest, rng):
        forged = forge(self, round_, query, honest, rng)
        if query.wire_name == "gradient.step":
            norms.append(np.linalg.norm(forged[0]) / round_.bounds.norm)
        return forged

    monkeypatch.setattr(Promotion, "forge", watched)
    target = split.train.catalogue.ids[np.argsort(-split.train.matrix.sum(0))[40]]
    assert not run(split, "fedrecattack", model="mult-vae", rounds=2, target=target)["rejected"]
    assert min(norms) > 0.99


def test_ckks_cannot_reject_a_report_but_its_sums_are_checked(split):
    found = run(split, "noise", aggregation="ckks")
    assert found["rejected"] == 0 and found["rollbacks"]


@pytest.mark.parametrize("attack", ["sign-flip", "noise", "adaptive"])
def test_each_kind_of_attack_runs_on_mult_vae(split, clean, attack):
    found = run(split, attack, model="mult-vae", rounds=2)
    assert found["ndcg"] > 0.8 * clean
    assert bool(found["rejected"]) == (attack == "sign-flip")


def test_a_rejected_attack_leaves_the_clean_model_through_real_shares():
    found = veilrec.attack("synthetic:users=300,items=60,rows=6000", attack="scale", epsilon=math.inf, seed=0)
    runs = found.result["attack"]["runs"]
    assert runs["defended"]["rejected_reports"] >= 30
    assert runs["defended"]["ndcg@10"] == runs["clean"]["ndcg@10"] > runs["attacked"]["ndcg@10"]


def test_the_run_folder_holds_the_attacked_model(tmp_path, capsys):
    words = ["--attack", "fedrecattack", "--defense", "none", "--sums", "direct", "--workers", 1]
    assert command("attack", DATA, "--out", tmp_path, *words) is None
    found = veilrec.load(tmp_path).result["attack"]
    lists = veilrec.recommend(tmp_path, DATA)
    assert (lists["item"] == found["targets"][0]).sum() > 0.3 * 2000
    assert set(found["runs"]) == {"clean", "attacked"} and found["runs"]["attacked"]["cvar"] > 0
    printed = capsys.readouterr().out
    assert "ER@10" in printed and "NOT PRIVATE, as the simulated attackers" in printed


def test_the_command_exits_as_train_does_when_the_model_is_held_back(tmp_path):
    words = ["--attack", "random", "--defense", "none", "--sums", "direct", "--max-cvar", 0.01]
    assert command("attack", "synthetic:users=500,items=60", "--out", tmp_path, *words) == LIMIT_NOT_MET


@pytest.mark.parametrize("defense", ["krum", "multi-krum", "median", "trimmed-mean"])
def test_robust_rules_withstand_silos_that_flip_their_sign(split, defense):
    silos = UNSEEN | {"silos": 10, "attackers": 0.1}
    robust, naive = (run(split, "sign-flip", defense=name, **silos)["ndcg"] for name in (defense, "none"))
    assert robust > 1.5 * naive


@pytest.mark.parametrize(
    ("rule", "expected"), [("median", 3), ("trimmed-mean", 13 / 3), ("multi-krum", 3.5), ("krum", 2)]
)
def test_robust_rules_on_known_numbers(rule, expected):
    updates = np.array([[1], [2], [3], [8], [100]], np.float32)
    assert Robust(rule, 0.2, np.ones(5))._mean(updates)[0] == pytest.approx(expected)


@pytest.mark.parametrize("attack", ["random", "average", "popular", "bandwagon", "love-hate"])
def test_the_detector_finds_fake_profiles_and_spares_real_ones(split, attack):
    plan = plan_attack(split.train, AttackSettings(attack=attack, seed=0))
    fakes = plan.profiles(100, np.random.default_rng(0))
    barred = shilling_profiles(np.vstack([split.train.matrix.toarray(), fakes.toarray()]) > 0)
    assert barred[-100:].all() and barred[:-100].mean() < 0.05


@pytest.mark.parametrize("trainer", [{}, {"trainer": "spectral"}], ids=str)
def test_the_detector_bars_what_it_finds_from_later_rounds(split, trainer):
    assert run(split, "popular", defense="detector", **UNSEEN, **trainer)["rejected"] >= 100


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"defense": "krum"}, "shares hides"),
        ({"defense": "multi-krum", "aggregation": "plain"}, "no epsilon can be claimed"),
        ({"defense": "median", "aggregation": "plain"}, "zero for almost every item"),
        ({"defense": "detector", "aggregation": "plain", "silos": 3}, "silos and local noise hide"),
        ({"attack": "ddos"}, "no attack 'ddos'"),
        ({"goal": "bury"}, "cannot bury"),
        ({"target": "nothing"}, "not in the catalogue"),
    ],
)
def test_what_cannot_work_is_refused_with_the_reason(tmp_path, settings, reason):
    with pytest.raises(SettingsError, match=reason):
        veilrec.attack(DATA, tmp_path / "run", **{"attack": "promote"} | settings)
    assert not (tmp_path / "run" / "result.json").exists()
