"""A device for one user runs the kernels without numba, and must get what the compiled ones give."""

import numpy as np
import pytest
from scipy.sparse import csr_array
from support import Pairs, random_users, simulation, sketch

from veilrec import jit
from veilrec.client.clients import Clients
from veilrec.crypto.randomness import Randomness
from veilrec.models.blend.model import decayed_likes
from veilrec.models.blend.signals import Part, Signal
from veilrec.models.spectral.counts import ItemCounts
from veilrec.privacy.accounting import Budget, Release
from veilrec.privacy.ledger import Ledger
from veilrec.privacy.private_sum import NoRounds, PrivateSum


@pytest.fixture(autouse=True)
def few_lanes(monkeypatch):
    monkeypatch.setattr(jit, "_MOST_LANES", 7)


def in_both_forms(work):
    with jit.interpreting():
        interpreted = work()
    return interpreted, work()


@pytest.mark.parametrize(
    "query", [ItemCounts(90, 1.0, False), Pairs(90), Pairs(90, 0.3), sketch(), sketch(cap=0.3)]
)
@pytest.mark.parametrize("cohort", [100, 10**6])
def test_a_report_has_the_same_share(query, cohort):
    users = random_users(1)
    protocol, ids = simulation(users).protocol, np.arange(1)
    sums = PrivateSum(NoRounds(ids + 1), protocol, Ledger(Budget(4, 1e-7)))
    round_ = sums._plan(query.shape, Release(name="x", noise_multiplier=1), cohort)
    clients = Clients(ids, ids + 1, users, protocol, Randomness.seeded(0))
    interpreted, compiled = in_both_forms(lambda: clients.reports(round_, query, b"", [0])[0].body)
    assert interpreted == compiled


def test_a_signal_gives_the_same_scores_and_features():
    rng, starts = np.random.default_rng(0), np.array([0, 20])
    labels = csr_array(rng.random((60, 300)) * (rng.random((60, 300)) < 0.03))
    signal = Signal.of("x", rng.permutation(70)[:60], 0.5, Part.of(labels), Part.of(rng.normal(size=(60, 9))))
    rows, moments = rng.permutation(60)[:20], rng.integers(0, 9, 20).astype(float)

    def work():
        scores, inputs = np.zeros((1, 70), np.float32), decayed_likes(starts, moments, np.array([1, 0.8]))
        signal.add_scores(scores, starts, rows, inputs, np.ones(2, np.float32))
        return np.append(scores, signal.features(starts, rows, inputs, np.arange(-1, 40)[None]))

    np.testing.assert_allclose(*in_both_forms(work), rtol=1e-4, atol=1e-4)
