"""Every model, trainer, client, aggregation and place of noise trains, or is refused with the reason."""

from itertools import product

import dp_accounting
import numpy as np
import pytest
from scipy.sparse import csr_array

import veilrec
from veilrec.errors import SettingsError

DATA = "synthetic:users=12,items=16,rows=84"
EPSILON, ROUNDS, LOCAL_STEPS = 6, 2, 3
COMBINATIONS = [
    *product(
        ["mf", "mult-vae"],
        ["spectral", "dp-sgd"],
        ["device", "silo"],
        ["shares", "ckks", "plain"],
        ["aggregators", "silo", "device"],
    ),
    ("mf", "blend", "device", "shares", "aggregators"),
    ("mf", "blend", "device", "ckks", "aggregators"),
    ("mf", "blend", "device", "plain", "device"),
    ("mf", "blend", "silo", "shares", "silo"),
    ("mf", "blend-sgd", "silo", "plain", "silo"),
    ("mult-vae", "blend-sgd", "device", "shares", "aggregators"),
]
TRUSTED = {
    "shares": "any one of the server and its helper",
    "ckks": "the key holder",
    "plain": "the server is honest",
    "silo": "the user's own silo",
    "device": "nobody",
}


def refusal(model, trainer, client, noise_at):
    if (client, noise_at) == ("device", "silo"):
        return "--noise-at silo needs --silos"
    if (client, noise_at) == ("silo", "device"):
        return "no devices to add noise on"
    if (model, trainer) == ("mult-vae", "spectral"):
        return "the spectral trainer cannot train mult-vae"
    return None


def train(out=None, **settings):
    fixed = {"epsilon": EPSILON, "rounds": ROUNDS, "rank": 2, "workers": 1}
    return veilrec.train(DATA, out, quiet=True, **fixed | settings)


def recomputed_epsilon(privacy):
    accountant = dp_accounting.pld.PLDAccountant(value_discretization_interval=5e-3)
    for release in privacy["releases"]:
        noise = dp_accounting.GaussianDpEvent(release["noise_multiplier"])
        accountant.compose(
            dp_accounting.PoissonSampledDpEvent(release["sampling_rate"], noise), release["steps"]
        )
    return accountant.get_epsilon(privacy["delta"])


@pytest.mark.parametrize(("model", "trainer", "client", "aggregation", "noise_at"), COMBINATIONS)
def test_trains_or_is_refused(model, trainer, client, aggregation, noise_at, tmp_path):
    settings = {"model": model, "trainer": trainer, "aggregation": aggregation, "noise_at": noise_at}
    settings |= {"silos": 2} if client == "silo" else {}
    in_silos = trainer.endswith("sgd") and noise_at == "silo"
    settings |= {"local_steps": LOCAL_STEPS, "sampling_rate": 0.5} if in_silos else {}
    if reason := refusal(model, trainer, client, noise_at):
        with pytest.raises(SettingsError, match=reason):
            train(tmp_path / "run", **settings)
        assert not (tmp_path / "run").exists()
        return

    trained, stored = train(tmp_path / "run", **settings), veilrec.load(tmp_path / "run")
    privacy = stored.result["privacy"]
    assert stored.model.kind == ("blend" if "blend" in trainer else model)
    assert (privacy["unit"], privacy["noise_source"]) == ("user", "secure")
    assert privacy["trust"].startswith(TRUSTED[aggregation if noise_at == "aggregators" else noise_at])
    assert 0.99 * EPSILON < privacy["epsilon"] <= EPSILON
    if in_silos:
        # Sampled steps are priced as if their noise were chosen as the run goes, which costs a little more.
        assert 0.97 * privacy["epsilon"] < recomputed_epsilon(privacy) <= privacy["epsilon"]
    else:
        assert recomputed_epsilon(privacy) == pytest.approx(privacy["epsilon"], rel=0.01)
    sampled = sum(release["steps"] for release in privacy["releases"] if release["sampling_rate"] < 1)
    assert sampled == in_silos * ROUNDS * LOCAL_STEPS
    assert stored.result["defence"]["rejected_reports"] == 0

    # The second history is empty.
    histories = csr_array(np.eye(2, len(stored.catalogue)) * [[1], [0]])
    items, scores = stored.model.top(histories, 5)
    np.testing.assert_array_equal(items, trained.model.top(histories, 5)[0])
    assert np.isfinite(scores).all() and 0 not in items[0]
    assert [len(set(row) - {-1}) for row in items.tolist()] == [5, 5]


@pytest.mark.parametrize("model", ["mf", "mult-vae"])
def test_laplace_noise_trains_on_devices_only(model):
    settings = {"model": model, "trainer": "dp-sgd", "mechanism": "laplace"}
    privacy = train(noise_at="device", **settings).result["privacy"]
    spent = sum(release["steps"] / release["noise_multiplier"] for release in privacy["releases"])
    assert 0.99 * EPSILON < spent <= EPSILON
    with pytest.raises(SettingsError, match="local privacy only"):
        train(noise_at="silo", silos=2, **settings)


@pytest.mark.parametrize("model", ["mf", "mult-vae"])
def test_with_noise_off_every_path_trains_the_same_model(model):
    def scores(**settings):
        run = train(model=model, trainer="dp-sgd", epsilon=np.inf, seed=0, start="random", **settings)
        return run.model.head_scores(csr_array(np.eye(len(run.catalogue))))

    shares = scores()
    np.testing.assert_array_equal(scores(aggregation="plain"), shares)
    np.testing.assert_allclose(scores(aggregation="ckks"), shares, atol=0.01)
    np.testing.assert_allclose(scores(silos=2), shares, atol=0.01)
