"""Crafted queries: a device refuses them unpaid, and a silo's noise survives any failure."""

import copy
import dataclasses

import numpy as np
import pytest
import torch
from parties import Parties

from veilrec.client.screening import Screen
from veilrec.crypto.randomness import Randomness
from veilrec.data.dataset import Catalogue
from veilrec.errors import BudgetError, RefusedError
from veilrec.evaluation.options import LimitOptions
from veilrec.evaluation.plan import AuditPlan
from veilrec.evaluation.query import AuditQuery
from veilrec.models.factors import FactorModel
from veilrec.models.gradient.erasure import GroupMoments
from veilrec.models.gradient.objective import Objective
from veilrec.models.gradient.queries import GradientStep, SiloSteps
from veilrec.models.gradient.trainer import first_weights
from veilrec.models.mult_vae import MultVae
from veilrec.models.spectral.counts import ItemCounts, ItemPairs
from veilrec.models.validation import Vote
from veilrec.privacy.accounting import Release
from veilrec.privacy.users import Users
from veilrec.storage import pack_arrays, unpack_arrays

ITEMS, HEAD = 16, np.arange(12)
MODEL = FactorModel(np.ones(ITEMS), HEAD, np.ones((12, 2)), np.ones((12, 2)), np.ones(12)).state()
SILOS = {"trainer": "dp-sgd", "silos": True, "noise_at": "silo", "sampling_rate": 0.5, "local_steps": 2}


@pytest.fixture(scope="module")
def silo(tmp_path_factory):
    groups = {"rebalance": True, "group": "g", "group_names": "a,b"}
    return Parties(tmp_path_factory.mktemp("silo") / "federation", nodes=1, head=12, rank=2, **SILOS | groups)


def steps(**changes):
    objective = Objective(
        **{"loss": "pointwise", "head": HEAD, "log_popularity": np.zeros(12), "rank": 2, "input_dropout": 0.9}
        | changes
    )
    weights = first_weights(objective, None, np.random.default_rng(0))
    return SiloSteps(vars(objective), weights, {"scores.bias": 1.0}, 1.0, 0.5, 2, 0.0, 1.0)


def weighted(query):
    return dataclasses.replace(query, group_weights={"group": "g", "names": ["a"], "by_group": np.ones(2)})


def audit(parties, **changes):
    columns = {"genres": ("x", "y") * 8, "provider": ("p", "q") * 8, "risk": ("0.5", "") * 8}
    catalogue, options = (
        Catalogue(parties.federation.items, columns),
        LimitOptions(group="g", group_names="a,b", alpha=0.5),
    )
    return AuditQuery(
        MODEL, AuditPlan.of(catalogue, np.ones(ITEMS), options).state() | changes, np.zeros((2, 3))
    )


def spoilt(values):
    """Copies of `values`, each with one value of another type or shape, or with a field too many."""
    if isinstance(values, dict | list):
        for key in values if isinstance(values, dict) else range(len(values)):
            for part in spoilt(values[key]):
                changed = copy.copy(values)
                changed[key] = part
                yield changed
        if isinstance(values, dict):
            yield values | {"more": 1}
    elif isinstance(values, np.ndarray):
        yield from (values[..., None], values.tolist(), np.full(values.shape, np.nan))
    else:
        yield from (np.ones(1), np.ones(2), [values], float("nan"))


def test_every_field_of_every_query_is_checked(silo):
    screen, counts = Screen.of(silo.federation), ItemCounts(ITEMS, 1.0, False)
    for query in (
        counts,
        ItemPairs(HEAD, np.ones((12, 1)), np.ones(1), 0.5),
        Vote([MODEL], MODEL),
        audit(silo),
        steps(),
        weighted(counts),
        weighted(steps()),
    ):
        assert type(screen.decode(query.encode())) is type(query)
        values = unpack_arrays(query.encode())
        for fields in spoilt(values["fields"]):
            with pytest.raises(RefusedError):
                screen.decode(pack_arrays(values | {"fields": fields}))


def test_queries_that_format_1_stored_are_still_answered(silo):
    def old(path, **fields):
        return pack_arrays({"kind": f"veilrec.{path}", "fields": fields})

    counts = old("models.spectral.queries:ItemCounts", items=ITEMS, ceiling=1.0, capped=False)
    wrapped = old(
        "server.rebalance:Weighted",
        inner=np.frombuffer(counts, np.uint8),
        **weighted(silo.query).group_weights,
    )
    screen = Screen.of(silo.federation)
    assert screen.decode(counts).encode() == silo.query.encode()
    assert screen.decode(wrapped).encode() == weighted(silo.query).encode()
    assert unpack_arrays(silo.query.encode())["kind"] == "spectral.counts"


def test_a_network_and_its_moments_are_checked_too(tmp_path):
    adversary = {"model": "mult-vae", "adversary_column": "g", "adversary_groups": ["a", "b"]}
    screen = Screen.of(Parties(tmp_path / "federation", nodes=1, rank=2, **adversary).federation)
    encoder, decoder = [np.ones((12, 2)), np.ones(2)], [np.ones((2, 12)), np.ones(12)]
    model = MultVae(np.ones(ITEMS), HEAD, [encoder], [decoder], "g", ["a"], [encoder]).state()
    query = GroupMoments("g", ["a", "b"], model, 2)
    assert type(screen.decode(query.encode())) is GroupMoments
    values = unpack_arrays(query.encode())
    others = [{"rank": 1}, {"model": MODEL}, {"model": model | {"column": "h"}}, {"column": "\ud800"}]
    for fields in (*spoilt(values["fields"]), *(values["fields"] | other for other in others)):
        with pytest.raises(RefusedError):
            screen.decode(pack_arrays(values | {"fields": fields}))
    with pytest.raises(RefusedError, match="weighs groups"):
        screen.decode(weighted(query).encode())


def test_sizes_and_kinds_past_the_pinned_trainers_are_refused_unpaid(silo):
    wide = {"encoder": np.ones((12, 3)), "factors": np.ones((12, 3))}
    long = {
        "head": np.arange(13),
        "encoder": np.ones((13, 2)),
        "factors": np.ones((13, 2)),
        "bias": np.ones(13),
    }
    own = steps()
    for query in (
        audit(silo, top=ITEMS),
        Vote([MODEL] * 5, MODEL),
        Vote([MODEL], MODEL | wide),
        Vote([MODEL], MODEL | long),
        ItemPairs(np.zeros(12, int), np.ones((12, 1)), np.ones(1), None),
        steps(rank=3),
        dataclasses.replace(own, objective=own.objective | {"hidden": [4]}),
        steps(popularity_penalty=1.0),
        dataclasses.replace(own, steps=3),
        GradientStep(own.objective, own.parameters, own.gains, 1.0, None),
        dataclasses.replace(silo.query, scope=np.arange(3)),
        weighted(ItemCounts(ITEMS, np.ones(7), False)),
    ):
        with pytest.raises(RefusedError):
            Screen.of(silo.federation).decode(query.encode())
        assert silo.ask("device-1", silo.round(query=query), query, clients=[0]).error.reason == "refused"
    assert not silo.home("device-1").ledger.charges


def test_a_spectral_device_refuses_gradient_queries_before_importing_them(tmp_path, monkeypatch):
    screen = Screen.of(Parties(tmp_path / "federation", nodes=1).federation)
    monkeypatch.setattr("veilrec.client.screening.query_class", pytest.fail)
    for query in (steps(), weighted(steps())):
        with pytest.raises(RefusedError, match="not of a kind"):
            screen.decode(query.encode())


@pytest.mark.parametrize(
    ("change", "error"),
    [
        ({"noise_multiplier": 1e-3}, BudgetError),
        ({"noise_multiplier": 1e-3, "sampling_rate": 1, "steps": 1}, BudgetError),
        ({"steps": 1_000_000}, RefusedError),
        ({"sampling_rate": 1e-9}, RefusedError),
    ],
    ids=str,
)
def test_a_release_that_would_stall_the_accountant_never_reaches_it(silo, monkeypatch, change, error):
    release = Release(**{"name": "x", "noise_multiplier": 50, "sampling_rate": 0.5, "steps": 2} | change)
    monkeypatch.setattr("veilrec.privacy.accounting._gaussian_epsilon", lambda *_: pytest.fail("accounted"))
    with pytest.raises(error):
        silo.federation.admit(silo.round(release=release), silo.home("device-1").ledger)


@pytest.mark.parametrize("fault", ["raises", "nan", "two losses"])
def test_a_failing_user_costs_a_silo_their_own_gradient_and_none_of_its_noise(silo, monkeypatch, fault):
    users, losses = Users.of(silo.data.matrix, {"name": ("a", "b", "c")}), Objective.losses

    def update(spoil, noise=1.0):
        def spoilt_losses(objective, network, batch):
            return spoil(losses(objective, network, batch), torch.tensor(batch.attributes["name"] == "b"))

        monkeypatch.setattr(Objective, "losses", spoilt_losses)
        release = Release(name="x", noise_multiplier=noise, steps=2)
        return steps().train(users, release, Randomness.seeded(0))[0].left

    def failing(values, is_b):
        if fault == "nan":
            return values * torch.where(is_b, torch.nan, 1)
        if is_b.any() and fault == "raises":
            raise IndexError
        return values.expand(2, -1) if is_b.any() else values

    def without(values, is_b):
        return values * ~is_b

    assert update(failing) == pytest.approx(update(without), abs=1e-5)
    assert update(failing) != pytest.approx(update(lambda values, _: values), abs=0.01)
    assert update(failing) != pytest.approx(update(lambda values, _: values * 0), abs=0.01)
    assert update(failing) != pytest.approx(update(failing, noise=0), abs=0.01)
