import json
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
from memory_sums import MemoryCollector
from models.gradient_support import VARIANTS, ndcg, network_parts, population, split, task
from perturbation import perturbed

import veilrec
from veilrec.crypto.randomness import Randomness
from veilrec.errors import SettingsError
from veilrec.models.base import Popularity
from veilrec.models.gradient import networks as losses
from veilrec.models.gradient.plan import random_sizes
from veilrec.models.gradient.queries import GradientStep
from veilrec.models.gradient.steps import ItemGuard
from veilrec.models.gradient.trainer import train
from veilrec.models.spectral.trainer import train as train_spectral
from veilrec.privacy.accounting import Budget
from veilrec.privacy.contribution import MAX_ENTRIES
from veilrec.privacy.journal import Journal
from veilrec.privacy.ledger import Ledger
from veilrec.privacy.private_sum import PrivateSum
from veilrec.privacy.rounds import ProtocolTerms
from veilrec.privacy.users import Users

VAE = {"model": "mult-vae", "trainer": "dp-sgd"}
ADVERSARY = VAE | {"adversary_column": "group", "adversary_groups": ("A", "B")}
TINY = "synthetic:users=60,items=30"


class Tampering(MemoryCollector):
    """Lets `change(query, parts)` edit the sum of each gradient round."""

    def __init__(self, change):
        super().__init__(Users.from_dataset(split().train), Randomness.seeded(0))
        self.change = change

    def collect(self, round_, query, cohort):
        total, turnout = super().collect(round_, query, cohort)
        if isinstance(query, GradientStep):
            parts = round_.shape.unflatten(total / round_.bounds.unit)
            self.change(query, parts)
            total = (round_.shape.flatten(parts) * round_.bounds.unit).astype(np.int64)
        return total, turnout


def tampered_sums(change, epsilon=np.inf, ledger=None, **options):
    return PrivateSum(
        Tampering(change),
        ProtocolTerms(aggregation="plain"),
        ledger or Ledger(Budget(epsilon, 1e-5)),
        **options,
    )


def popularity_ndcg():
    return ndcg(Popularity.of(split().train.matrix.sum(0)))


@pytest.mark.parametrize(
    "options", [VAE, VAE | {"hidden": (24,)}, VAE | {"optimizer": "adam"}, {}, {"loss": "bpr"}], ids=str
)
def test_gradients_alone_beat_popularity(options):
    trained = train(task(start="random", rounds=40, rank=12, **options))
    assert ndcg(trained.model) > 1.3 * popularity_ndcg()
    assert not trained.rollbacks


def test_training_in_silos_beats_popularity():
    options = {"start": "random", "rounds": 15, "local_steps": 3, "sampling_rate": 0.5, "rank": 8}
    silos = {"silos": 3, "silo_skew": 1, "noise_at": "silo", "epsilon": 50, "step_scale": 2}
    run = veilrec.train(split().train, quiet=True, workers=1, seed=0, **VAE, **options, **silos)
    assert run.result["metrics"]["ndcg@10"] > 1.2 * run.result["metrics"]["popularity"]["ndcg@10"]


@pytest.mark.parametrize("options", [VAE, {}], ids=str)
def test_a_spectral_start_ranks_as_the_spectral_model_does(options):
    histories = split().train.matrix
    started, spectral = train(task(rounds=0, **options)).model, train_spectral(task()).model
    assert np.mean(started.top(histories)[0] == spectral.top(histories)[0]) > 0.999


@pytest.mark.parametrize("options", [VAE, VAE | {"hidden": (40, 30)}, {}, {"loss": "bpr"}], ids=str)
def test_private_defaults_spend_the_budget_and_do_no_harm(options):
    job = task(4, **options)
    trained = train(job)
    assert 3.99 < job.sums.ledger.spent <= 4
    assert ndcg(trained.model) > 0.9 * ndcg(train_spectral(task(4)).model)
    assert not trained.suspects and not trained.rollbacks


@pytest.mark.parametrize("variant", VARIANTS)
def test_the_stored_model_scores_as_the_network_does(variant):
    objective, weights, _ = network_parts(variant)
    network, histories = objective.network(weights), population().histories
    rows = torch.tensor(histories[:, objective.head].toarray())
    expected = network(rows) if objective.is_vae else network.scores(network.encode(rows))
    found = objective.model(weights, np.ones(histories.shape[1])).head_scores(histories)
    np.testing.assert_allclose(found, expected.detach(), atol=1e-4)


def test_a_stored_mult_vae_recommends_without_torch(tmp_path):
    run = veilrec.train(TINY, tmp_path / "run", quiet=True, workers=1, rounds=1, hidden=[6], **VAE)
    code = (
        "import sys, veilrec; from scipy.sparse import eye_array; model = veilrec.load(sys.argv[1]).model;"
        "print(model.top(eye_array(1, len(model.popularity), format='csr'))[0].tolist());"
        "sys.exit('torch' in sys.modules)"
    )
    printed = subprocess.run([sys.executable, "-c", code, run.path], capture_output=True, check=True).stdout
    first = type(split().test)(np.eye(1, len(run.catalogue)))
    assert json.loads(printed) == run.model.top(first)[0].tolist()


def test_bpr_negatives_are_outside_the_training_history():
    scores = torch.zeros(200, 10, requires_grad=True)
    shown, targets = torch.eye(10)[[0]] + torch.eye(10)[[9]], torch.eye(10)[[4]].expand(200, -1)
    draws = torch.linspace(0, 1 - 2**-24, 200)[:, None]
    losses.bpr(losses.without(scores, shown), targets, draws).sum().backward()
    assert (scores.grad[:, 4] < 0).all()
    assert torch.nonzero((scores.grad > 0).any(0)).ravel().tolist() == [1, 2, 3, 5, 6, 7, 8]


def test_the_clip_moves_to_the_median_norm_unless_it_is_given():
    votes = []
    sums = tampered_sums(lambda query, parts: votes.append(parts[-1][0] / 0.1 / 600))
    assert train(task(sums=sums, rounds=12, **VAE)).choices["clip"] != 2
    assert abs(votes[-1]) < 0.2 < abs(votes[0])
    assert train(task(rounds=2, clip=0.7, **VAE)).choices["clip"] == 0.7


@pytest.mark.parametrize("optimizer", ["sgd", "adam"])
def test_a_run_that_was_cut_off_resumes_to_the_same_model(optimizer):
    def run(ledger, journal, stop=None):
        asked = []

        def count(query, parts):
            asked.append(query)
            if len(asked) == stop:
                raise KeyboardInterrupt

        sums = tampered_sums(count, ledger=ledger, journal=journal)
        return train(task(sums=sums, start="random", rounds=5, optimizer=optimizer)).model, len(asked)

    whole, _ = run(Ledger(Budget(4, 1e-5)), None)
    ledger, journal = Ledger(Budget(4, 1e-5)), Journal(None)
    with pytest.raises(KeyboardInterrupt):
        run(ledger, journal, stop=4)
    resumed, asked = run(ledger, journal)
    np.testing.assert_array_equal(resumed.factors, whole.factors)
    assert asked == 2 and 3.99 < ledger.spent <= 4


def test_a_promoted_item_is_held_back_and_named():
    def promote(query, parts):
        parts[0][-1] -= 150 / np.sqrt(parts[0].shape[1])

    def reach(trained):
        return np.linalg.norm(trained.model.factors[-1] - clean.model.factors[-1])

    clean, open_, defended = (
        train(task(sums=tampered_sums(change), defend=defend, rounds=6))
        for change, defend in [(lambda *_: None, True), (promote, False), (promote, True)]
    )
    assert set(defended.suspects) - set(clean.suspects) == {defended.model.head[-1]}
    assert reach(defended) < reach(open_) / 4


def test_the_guard_leaves_pure_noise_alone_and_cuts_an_impossible_sum():
    rng, guard = np.random.default_rng(0), ItemGuard(["rows"], np.arange(2000.0))
    for _ in range(10):
        noise = rng.normal(0, 0.01, (2000, 9))
        np.testing.assert_allclose(guard.checked({"rows": noise}, 0.01)["rows"], noise, atol=1e-12)
    assert not guard.suspects.any()
    assert np.linalg.norm(guard.checked({"rows": np.full((2000, 9), 1e6)}, 0.0)["rows"]) <= 1.001


def test_a_collapse_is_rolled_back_with_no_refund():
    def wreck(query, parts):
        parts[0][:] = np.random.default_rng(0).normal(0, 20, parts[0].shape)

    def run(defend):
        job = task(sums=tampered_sums(wreck, 50), defend=defend, rounds=4, step_scale=30)
        return job.sums, train(job)

    (_, wrecked), (sums, defended) = run(False), run(True)
    assert ndcg(defended.model) > 1.5 * ndcg(wrecked.model)
    assert [sums.rounds[index][0].release.name for index in defended.rollbacks] == ["gradient"] * 4
    assert "undid 4 of 4" in defended.notes[-1]
    assert sums.ledger.spent > 49.9


def test_apr_loses_less_to_a_perturbation():
    def kept(apr):
        model = train(task(rounds=30, step_scale=3, apr=apr)).model
        return ndcg(perturbed(model, split().train.matrix, 0.3)), ndcg(model)

    (plain, plain_clean), (robust, robust_clean) = kept(0), kept(0.2)
    assert robust > plain
    assert robust_clean - robust < (plain_clean - plain) / 2


def test_the_popularity_penalty_recommends_less_popular_items():
    histories = split().train.matrix
    plain, evened = (train(task(rounds=10, popularity_penalty=weight, **VAE)).model for weight in (0, 5))
    popularity = histories.sum(0)
    assert popularity[evened.top(histories)[0]].mean() < 0.9 * popularity[plain.top(histories)[0]].mean()


def test_the_adversary_learns_and_the_encoder_works_against_it():
    objective, weights, _ = network_parts("adversary")
    network, latent = objective.network(weights), torch.ones(1, 4, requires_grad=True)
    (plain, learned), (reversed_, unchanged) = (
        torch.autograd.grad(network.adversary(latent, scale)[0, 0], [latent, network.adversary.guess.weight])
        for scale in (-1, 3)
    )
    assert plain.any() and torch.allclose(reversed_, -3 * plain)
    assert learned.any() and torch.equal(learned, unchanged)


def test_adversarial_training_leaves_the_groups_with_the_same_mean():
    histories, minority = split().train.matrix, np.array(split().train.user_attributes["group"]) == "B"

    def gap(model):
        latent = model.user_vectors(histories)
        return np.linalg.norm(latent[minority].mean(0) - latent[~minority].mean(0))

    plain, hidden = (train(task(rounds=6, **options)).model for options in (VAE, ADVERSARY))
    assert gap(hidden) < gap(plain) / 50
    assert ndcg(hidden) > 0.85 * ndcg(plain)


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"loss": "bpr"}, "--loss needs --trainer dp-sgd"),
        ({"start": "random"}, "--start needs --trainer dp-sgd"),
        ({"device": "cuda"}, "--device needs --trainer dp-sgd"),
        (VAE | {"apr": 0.1}, "--apr needs --model mf"),
        ({"trainer": "dp-sgd", "hidden": [8]}, "--hidden needs --model mult-vae"),
        (VAE | {"hidden": [0]}, "1 to 4,096 units"),
        (VAE | {"hidden": [4096] * 3}, "a report holds"),
        (VAE | {"silos": 2, "noise_at": "silo", "local_steps": 10_000}, "at most 100,000 steps"),
        (VAE | {"hidden": [4], "rank": 5}, "--rank cannot be above"),
        (VAE | {"local_steps": 3}, "--local-steps needs --noise-at silo"),
        (VAE | {"adversary_column": "group"}, "two or more different --adversary-groups"),
        (VAE | {"adversary_groups": ["A", "B"]}, "needs --adversary-column"),
        (ADVERSARY | {"adversary_groups": ["A", "Z"]}, "too few users have 'Z' as their group"),
        (ADVERSARY | {"adversary_column": "grop"}, "too few users have 'A', 'B' as their grop"),
    ],
)
def test_options_that_cannot_work_are_refused(options, reason):
    with pytest.raises(SettingsError, match=reason):
        veilrec.train(TINY, quiet=True, workers=1, epsilon=np.inf, **options)


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"head": 10**6, "rank": 1}, "at most 50,000 items"),
        ({"head": 20_000, "rank": 512}, "a report holds"),
        (VAE | {"head": 5_000, "hidden": (2_000,)}, "a report holds"),
    ],
)
def test_a_network_past_the_limits_is_refused_before_anything_is_spent(options, reason):
    job = replace(task(4, start="random", **options), catalogue=range(10**6))
    with pytest.raises(SettingsError, match=reason):
        train(job)
    assert not job.sums.rounds


def test_the_default_rank_of_a_large_head_fits_in_a_report():
    head, rank = random_sizes(replace(task(4, start="random", head=40_000), catalogue=range(10**6)))
    assert head == 40_000 and 2 * head * rank < MAX_ENTRIES


def test_every_round_of_an_adversarial_run_is_in_the_ledger():
    job = task(4, rounds=2, **ADVERSARY)
    train(job)
    charges = {round_.key: round_.charge for round_, _ in job.sums.rounds}
    names = [charge.release.name for charge in charges.values()]
    assert job.sums.ledger.charges == charges and 3.99 < job.sums.ledger.spent <= 4
    assert [names[0], *names[-5:]] == ["group sizes", *["gradient", "validation"] * 2, "adversary's moments"]


def test_cuda_without_a_gpu_is_refused_before_anything_is_spent(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    job = task(4, device="cuda")
    with pytest.raises(SettingsError, match="needs a GPU"):
        train(job)
    assert not job.sums.rounds


@pytest.mark.parametrize("options", [VAE | {"epsilon": 0.05}, {"trainer": "dp-sgd", "loss": "bpr"}], ids=str)
def test_data_with_nothing_to_learn_still_gives_a_finite_model(options):
    run = veilrec.train("synthetic:users=12,items=3", quiet=True, workers=1, seed=0, **options)
    histories = type(split().test)(np.eye(2, len(run.catalogue)))
    assert np.isfinite(run.model.head_scores(histories)).all()
