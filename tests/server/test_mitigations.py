from dataclasses import dataclass, replace

import numpy as np
import pytest
from audit_support import DATA
from memory_sums import direct_sums
from scipy.sparse import csr_array
from support import command, random_users, simulation, sketch, with_sums

import veilrec
from veilrec.crypto.randomness import Randomness
from veilrec.data.load import load
from veilrec.data.options import DataOptions
from veilrec.data.split import hold_out
from veilrec.errors import RefusedError, SettingsError
from veilrec.evaluation.options import LimitOptions
from veilrec.privacy.contribution import Shape, Term
from veilrec.privacy.query import SiloTraining
from veilrec.privacy.users import Users
from veilrec.simulations.audit import exact_figures
from veilrec.training.draft import Identity
from veilrec.training.job import group_sizes, rebalanced

GROUPS = LimitOptions(group="Sex", group_names="f, m")
QUICK = {"quiet": True, "workers": 1, "aggregation": "plain", "seed": 0}


@dataclass(frozen=True, eq=False)
class ActiveUsers(SiloTraining):
    name = "active"
    shape = Shape.vector(1)

    def train(self, users, release, randomness):
        return [Term(np.array([[np.count_nonzero(users.histories.sum(1)) / 1000]]))]


def population(women, men):
    return Users.of(random_users(women + men).histories, {"sex": ("f",) * women + ("m",) * men})


def test_rebalancing_weights_the_larger_group_down_in_any_query():
    users, query = population(12, 36), sketch()

    def work(sums):
        return rebalanced(sums, GROUPS, group_sizes(sums, GROUPS, 0.1))[0].portion(0.5)(query, 1.0)

    total = with_sums(simulation(users, epsilon=np.inf), work)
    women, men = (direct_sums(part, np.inf)(query, 1.0).parts[0] for part in (users[:12], users[12:]))
    assert total.parts[0] == pytest.approx(women + men / 3, abs=1e-3) and total.users == 24


def test_a_user_with_no_history_adds_nothing_to_a_rebalanced_sum():
    users = population(12, 12)
    histories = users.histories.toarray()
    histories[-1] = 0

    def total(users):
        return rebalanced(direct_sums(users, np.inf), GROUPS, np.array([10, 30]))[0](sketch(), 1.0).parts[0]

    emptied = total(replace(users, histories=csr_array(histories)))
    assert np.array_equal(emptied, total(users[:-1])) and not np.array_equal(emptied, total(users))


def test_training_inside_silos_uses_as_many_of_each_group():
    def work(sums):
        return rebalanced(sums, GROUPS, np.array([100, 400]))[0].train_in_silos(ActiveUsers(0.5, 2), 0.0)

    federation = simulation(population(100, 400), epsilon=np.inf, silos=2, noise_at="silo", seed=0)
    assert with_sums(federation, work).parts[0][0] == pytest.approx(0.2, abs=0.03)


def test_the_gate_and_rebalancing_come_out_of_the_runs_own_budget():
    run = veilrec.train(
        DATA, group="group", group_names="A,B", rebalance=True, max_cvar=1, max_recgap=0.5, **QUICK
    )
    names = [release["name"] for release in run.result["privacy"]["releases"]]
    assert (names[0], names[-1]) == ("group sizes", "audit")
    assert run.result["privacy"]["epsilon"] == pytest.approx(4, rel=1e-3)
    assert run.model.kind == "blend" and "Gate passed" in str(run)
    assert min(run.result["choices"]["group_weights"].values()) == pytest.approx(3 / 7, abs=0.1)


def test_the_gate_measures_the_gap_that_the_test_items_show():
    settings = QUICK | {"epsilon": np.inf, "group": "group", "group_names": "A,B"}
    run = veilrec.train(DATA, max_recgap=0.5, **settings)
    split = hold_out(load(DATA), DataOptions(), Identity.of(None, {}, "", Randomness.seeded(0)).split_seed)
    exact = exact_figures(run.model, split, group="group")["fairness"]["recgap"]["ndcg@10"]
    assert run.result["choices"]["gate"]["checks"][0]["value"] == pytest.approx(exact, abs=1e-3)


def test_a_private_audit_neither_names_a_rare_group_nor_clears_an_attacked_run():
    data = load(DATA)
    data.user_attributes["group"] = ("only me", *data.user_attributes["group"][1:])
    run = veilrec.attack(data, attack="random", sums="direct", workers=1, quiet=True)
    audit = veilrec.audit(run, data, epsilon=1, workers=1)
    assert "only me" not in str(audit) and not audit["fairness"]["too_small"]
    assert not audit["privacy"]["private"]


def test_a_model_over_a_limit_is_not_stored_or_served(tmp_path, capsys):
    assert command("train", DATA, "--out", tmp_path, "--max-cvar", 0.2, "--aggregation", "plain") == 3
    assert "HELD BACK: CVaR at 0.95" in capsys.readouterr().out
    assert veilrec.load(tmp_path).model.kind == "popularity"
    with pytest.raises(RefusedError, match="held back"):
        veilrec.recommend(tmp_path, ["1"])
    assert len(veilrec.recommend(tmp_path, opt_out=True)) == 10


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"rebalance": True, "group": "group"}, "need public groups"),
        ({"max_recgap": 0.1, "group": "group", "group_names": "A,C"}, "too few users have group C"),
        ({"max_cvar": 0.5, "noise_at": "device", "mechanism": "laplace"}, "gaussian"),
    ],
)
def test_settings_that_cannot_work_stop_before_training(settings, message):
    with pytest.raises(SettingsError, match=message):
        veilrec.train(DATA, **settings, **QUICK)
