"""Per-user gradients are right, are bounded, and stay so where Opacus alone would slip."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from models.gradient_support import (
    ITEMS,
    VARIANTS,
    flat,
    gradient_step,
    network_parts,
    population,
    silo_steps,
    silo_update,
    without_first,
)
from scipy import stats
from support import one_sum
from torch import nn

from veilrec.crypto.randomness import Randomness
from veilrec.models.gradient.erasure import GroupCovariances, GroupMoments
from veilrec.models.gradient.objective import Objective
from veilrec.models.gradient.private_sgd import GhostClipping, add_gaussian, poisson_batch
from veilrec.models.gradient.queries import CLIP_VOTE

every_variant = pytest.mark.parametrize("variant", VARIANTS)


def autograd_gradients(variant, users):
    """Each user's gradient times the gains, from that user alone and with no hooks."""
    objective, weights, gains = network_parts(variant)
    network = objective.network(weights)
    for user in range(len(users)):
        network.zero_grad()
        objective.losses(network, users[user : user + 1]).sum().backward()
        found = objective.turned({name: network.get_parameter(name).grad.numpy() for name in gains})
        yield flat(found[name] * gain for name, gain in gains.items())


def clipped_at_median(variant, users):
    exact = np.array(list(autograd_gradients(variant, users)))
    norms = np.linalg.norm(exact, axis=1, keepdims=True)
    clip = float(np.median(norms))
    return exact / np.maximum(norms, clip), clip, norms


@every_variant
def test_terms_are_autograds_clipped_gradients(variant):
    users = population(8)
    clipped, clip, norms = clipped_at_median(variant, users)
    *terms, votes = gradient_step(variant, clip).contribute(users)
    found = [flat(np.outer(term.left[user], term.right[user]) for term in terms) for user in range(8)]
    np.testing.assert_allclose(found, clipped * np.sqrt(1 - CLIP_VOTE**2), atol=2e-4)
    np.testing.assert_allclose(votes.left, CLIP_VOTE * np.sign(clip - norms))


@every_variant
def test_a_silo_step_is_the_sum_of_autograds_clipped_gradients(variant):
    users = population(8)
    clipped, clip, _ = clipped_at_median(variant, users.reseeded(0))
    np.testing.assert_allclose(silo_update(silo_steps(variant, clip=clip), users), clipped.sum(0), atol=5e-4)


@every_variant
@pytest.mark.parametrize("clients", [{}, {"silos": 2}], ids=["devices", "silos"])
def test_a_heavy_user_moves_the_sum_by_at_most_the_bound(variant, clients):
    users, query = population(), gradient_step(variant)
    sums = [one_sum(each, query, epsilon=np.inf, **clients).parts for each in (users, without_first(users))]
    assert 0.98 < np.linalg.norm(flat(sums[0]) - flat(sums[1])) <= 1


def test_a_heavy_user_moves_no_item_by_more_than_the_cap():
    users, query = population(), gradient_step("mult-vae", cap=0.1)
    sums = [one_sum(each, query, epsilon=np.inf).parts for each in (users, without_first(users))]
    rows = np.column_stack([having - lacking for having, lacking in zip(*sums, strict=True)][:3])
    assert 0.05 < np.linalg.norm(rows, axis=1).max() <= 0.1


@every_variant
def test_a_heavy_user_moves_each_silo_step_by_at_most_the_bound(variant):
    users = population()

    def moved(steps):
        query = silo_steps(variant, step_size=0.0)
        having, lacking = (silo_update(query, each, steps=steps) for each in (users, without_first(users)))
        return np.linalg.norm(having - lacking)

    assert 0.99 < moved(1) <= 1
    assert 1 < moved(3) <= 3


@given(st.integers(-30, 30), st.integers(-30, 30), st.floats(width=32))
def test_no_weights_or_clip_can_stretch_a_gradient(inputs, slopes, clip):
    layer = nn.Linear(5, 3)
    ghost = GhostClipping(layer, {"weight": 1.0, "bias": 1e-30})
    losses = (layer(torch.full((1, 5), 10.0**inputs)) * 10.0**slopes).sum(1)
    gradients = ghost.gradients(losses, clip)
    assert torch.cat([gradients.total(name).ravel() for name in ("weight", "bias")]).double().norm() <= 1


def test_rounding_in_a_wide_layers_norm_cannot_stretch_a_gradient():
    layer, rng = nn.Linear(50_000, 1), np.random.default_rng(0)
    ghost = GhostClipping(layer, {"weight": 1.0})
    # Beside a large entry, a running sum of squares loses the small ones.
    for small in rng.uniform(1e-4, 3e-4, 10):
        inputs = torch.full((1, 50_000), small)
        inputs[:, :16] = 1
        assert ghost.gradients(layer(inputs).sum(1), 0.1).total("weight").double().norm() <= 1


def test_a_loss_that_reads_a_weight_cannot_escape_the_clip():
    layer = nn.Linear(5, 3)
    ghost, inputs = GhostClipping(layer, {"weight": 1.0}), torch.ones(1, 5)
    losses = layer(inputs).sum(1) + 1000 * (inputs @ layer.weight.T).sum(1)
    assert 0.99 < ghost.gradients(losses, 0.1).total("weight").norm() <= 1


def test_a_layer_that_is_called_twice_or_on_several_rows_a_user_is_refused():
    layer = nn.Linear(5, 5)
    GhostClipping(layer, {"weight": 1.0})
    with pytest.raises(NotImplementedError):
        layer(layer(torch.ones(1, 5)))
    layer = nn.Linear(5, 5)
    ghost = GhostClipping(layer, {"weight": 1.0})
    with pytest.raises(ValueError, match="one row for each user"):
        ghost.gradients(layer(torch.ones(1, 2, 5)).sum((1, 2)), 1.0)


@every_variant
def test_a_user_with_no_history_sends_no_gradient_and_no_vote(variant):
    nobody = without_first(population(1))
    assert not flat(one_sum(nobody, gradient_step(variant), epsilon=np.inf).parts).any()
    assert not silo_update(silo_steps(variant), nobody).any()


@pytest.mark.parametrize("kind", [GroupMoments, GroupCovariances])
def test_the_adversarys_moments_without_a_history_are_those_without_the_user(kind):
    objective, weights, _ = network_parts("adversary")
    users, query = population(), kind("g", ["a", "b"], objective.model(weights, np.ones(ITEMS)).state(), 4)
    having, lacking, absent = (
        flat(one_sum(each, query, epsilon=np.inf).parts) for each in (users, without_first(users), users[1:])
    )
    np.testing.assert_array_equal(lacking, absent)
    assert 0.1 < np.linalg.norm(having - lacking) <= 1


def test_a_silo_logs_a_user_who_fails_and_keeps_the_broadcast_as_it_was(monkeypatch, caplog):
    users, query, losses = population(), silo_steps("mult-vae"), Objective.losses
    expected = silo_update(query, without_first(users), steps=2)
    assert not caplog.messages

    def failing(objective, network, batch):
        values = losses(objective, network, batch)
        if np.diff(batch.histories.indptr).max() > 70:
            raise IndexError
        return values

    monkeypatch.setattr(Objective, "losses", failing)
    np.testing.assert_allclose(silo_update(query, users, steps=2), expected, atol=1e-5)
    assert caplog.messages == ["DP-SGD left out 2 users' gradients (IndexError)"]
    np.testing.assert_equal(query.parameters, silo_steps("mult-vae").parameters)


def test_a_user_whose_loss_is_nan_adds_nothing_in_a_silo(caplog):
    users, query = population(), silo_steps("mult-vae")
    poisoned = replace(users, histories=users.histories.copy())
    poisoned.histories.data[: poisoned.histories.indptr[1]] = np.nan
    np.testing.assert_allclose(
        silo_update(query, poisoned), silo_update(query, without_first(users)), atol=1e-6
    )
    assert "(not finite)" in caplog.text


def test_a_silo_obeys_the_release_and_not_the_query():
    query = silo_steps("bpr", sampling_rate=1.0, steps=1, clip=1e-3)
    noise = silo_update(query, population(), noise_multiplier=3, sampling_rate=1e-9, steps=16)
    # Every batch was empty, and each was noised in every entry.
    assert stats.kstest(noise / (3 * 4), "norm").pvalue > 0.001


def test_a_silo_divides_by_the_expected_batch_and_not_the_drawn_one():
    users = population()
    sizes = [len(poisson_batch(16, 0.3, Randomness.seeded(seed))) for seed in range(4)]
    assert len(set(sizes)) > 1
    for seed in range(4):
        batch = users[poisson_batch(16, 0.3, Randomness.seeded(seed))]
        sampled = silo_update(silo_steps("pointwise"), users, Randomness.seeded(seed), sampling_rate=0.3)
        np.testing.assert_allclose(sampled, silo_update(silo_steps("pointwise"), batch), atol=1e-5)


@pytest.mark.parametrize("release", [{"noise_multiplier": 1}, {"sampling_rate": 0.5, "steps": 4}])
def test_noise_and_batches_come_from_the_given_randomness_alone(release):
    def update(randomness, library_seed):
        torch.manual_seed(library_seed)
        np.random.seed(library_seed)
        return silo_update(silo_steps("pointwise"), population(), randomness, **release)

    assert not np.allclose(update(Randomness.secure(), 0), update(Randomness.secure(), 0))
    np.testing.assert_array_equal(update(Randomness.seeded(1), 0), update(Randomness.seeded(1), 1))
    assert not np.allclose(update(Randomness.seeded(1), 0), update(Randomness.seeded(1 + 2**32), 0))


def test_batches_are_poisson_at_the_stated_rate():
    randomness = Randomness.seeded(0)
    sizes = [len(poisson_batch(300, 256 / 300, randomness)) for _ in range(500)]
    assert np.mean(sizes) == pytest.approx(256, abs=1)
    assert np.var(sizes) == pytest.approx(256 * 44 / 300, rel=0.2)


def test_secure_noise_is_normal_and_independent():
    values = torch.ones(200_001)
    add_gaussian(values, 2.0, Randomness.seeded(0))
    noise = (values.numpy() - 1) / 2
    assert stats.kstest(noise, "norm").pvalue > 0.001
    assert np.mean(abs(noise) > 3) == pytest.approx(0.0027, rel=0.2)
    for lag in (1, 1 << 15, 1 << 16):
        assert abs(np.corrcoef(noise[lag:], noise[:-lag])[0, 1]) < 0.01
        assert abs(np.corrcoef(noise[lag:] ** 2, noise[:-lag] ** 2)[0, 1]) < 0.01
