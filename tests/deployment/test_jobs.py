"""Whole jobs over TLS: their sums, their budget and what they leave on the server."""

import dataclasses
import json
import math

import numpy as np
import pytest
from parties import PATIENT, Parties, paid

from veilrec.aggregators.base import digest
from veilrec.client.store import Store
from veilrec.data.load import load
from veilrec.errors import BudgetError, RefusedError, SettingsError, StorageError, UnreachableError
from veilrec.privacy.accounting import Budget, Release
from veilrec.privacy.clipping import clip
from veilrec.privacy.contribution import Shape
from veilrec.privacy.journal import Journal
from veilrec.privacy.ledger import Ledger
from veilrec.privacy.private_sum import NoRounds, PrivateSum
from veilrec.privacy.users import Users
from veilrec.report.audit import audit_page
from veilrec.server.audit import audit
from veilrec.server.changes import change_catalogue
from veilrec.server.jobs import Server, train
from veilrec.server.options import AuditJob
from veilrec.server.sizing import run_rounds
from veilrec.server.status import status, status_text
from veilrec.simulations.options import Settings
from veilrec.simulations.simulation import Simulation
from veilrec.storage import read_arrays
from veilrec.training.job import Training
from veilrec.training.options import TrainingSettings

DATA = load("synthetic:users=6,items=40,rows=120")
ADVERSARY = {"adversary_column": "group", "adversary_groups": ["a", "b"]}
IMPATIENT = PATIENT.model_copy(update={"wait": 0, "patience": 0, "round_timeout": 0.01})


@pytest.mark.parametrize(
    "settings",
    [
        {"aggregation": "shares"},
        {"aggregation": "shares", "helpers": 2},
        {"aggregation": "shares", "silos": True},
        {"aggregation": "ckks"},
        {"aggregation": "plain"},
    ],
    ids=str,
)
def test_without_noise_a_deployment_has_the_simulators_sums(tmp_path, monkeypatch, settings):
    settings = settings | {"epsilon": math.inf, "rounds": 2, "rank": 3, "min_cohort": 3}
    parties = Parties(tmp_path / "federation", DATA, **settings)
    with parties.aggregators(), parties.devices():
        run = train(parties.home("server"), tmp_path / "run", PATIENT)

    simulated = Settings(**settings | {"silos": 3 if "silos" in settings else None, "workers": 1})
    users, budget = Users.from_dataset(DATA), Budget(math.inf, 1e-5)
    simulation, journal = Simulation(users, simulated, budget), Journal()
    # One user at a time, as on a node, since a matrix product's last bit can depend on its number of rows.
    monkeypatch.setattr("veilrec.client.clients._USERS_AT_ONCE", 1)
    for node, rows in enumerate(np.split(np.arange(6), 3)):
        ids, sizes = (rows[:1], np.array([2])) if simulated.silos else (rows, np.ones(2, int))
        hosted = dataclasses.replace(simulation.nodes[0], ids=ids, sizes=sizes, users=users[rows])
        simulation.nodes[node : node + 1] = [hosted]
    task = run.result["federation"]["task"]
    catalogue = parties.federation.catalogue
    training = Training(catalogue, simulated, simulation.protocol, Ledger(budget), task, journal)
    model = simulation.run(training.run).trained.model

    released = parties.home("server").log.read("released")
    assert len(released) >= 3
    assert [entry["digest"] for entry in released] == [
        digest(journal.get(e["round"])["total"]) for e in released
    ]
    assert len(model.head)
    np.testing.assert_equal(Store(parties.home("device-2")).model().state(), model.state())


def test_retraining_and_audits_draw_on_the_same_ledgers(tmp_path):
    parties = Parties(tmp_path / "federation", epsilon=2, total_epsilon=2.8)
    server = parties.home("server")
    with parties.aggregators(), parties.devices():
        first = train(server, tmp_path / "first", PATIENT)
        with pytest.raises(
            BudgetError, match=r"of 2\.8 is spent, which leaves room for --epsilon 1\.\d\d, and not 2"
        ):
            train(server, tmp_path / "second", PATIENT)
        with pytest.raises(SettingsError, match="at most 2"):
            train(server, tmp_path / "second", PATIENT, epsilon=3)
        assert not (tmp_path / "second").exists()
        assert train(server, tmp_path / "first", PATIENT).result == first.result
        second = train(server, tmp_path / "second", PATIENT, epsilon=1)
        (tmp_path / "items.csv").write_text("\n".join(["item", *server.federation.items, "new"]))
        change_catalogue(server, tmp_path / "items.csv")
        audited, found = audit(server, tmp_path / "second", AuditJob(epsilon=1, wait=120), audit_page)
    assert [run.result["privacy"]["epsilon"] for run in (first, second)] == pytest.approx([2, 2.3], rel=1e-2)
    assert len(audited.result["audits"]) == 1
    assert 2.5 < found["privacy"]["epsilon"] == audited.ledger.spent < 2.6
    for name in ("server", "helper", *parties.names):
        assert paid(parties.home(name).ledger) == paid(first.ledger) | paid(audited.ledger)
    shown = status(parties.home("server"))
    assert len(json.loads(json.dumps(shown))["rounds"]) == shown["rounds_paid"]
    assert "audit: 3 accepted of 3" in status_text(shown)

    with pytest.raises(StorageError, match="did not make"):
        train(Parties(tmp_path / "other").home("server"), tmp_path / "first", PATIENT)


def test_a_server_short_of_devices_stops_and_resumes_with_nothing_paid_twice(tmp_path):
    parties = Parties(tmp_path / "federation")
    with parties.aggregators():
        with pytest.raises(UnreachableError, match=r"needs 3 reports and has 0 \(3 absent\)"):
            train(parties.home("server"), tmp_path / "run", IMPATIENT)
        assert not parties.home("helper").ledger.charges
        with parties.devices():
            run = train(parties.home("server"), tmp_path / "run", PATIENT)
    assert paid(parties.home("server").ledger) == paid(run.ledger)


def test_a_server_stops_before_spending_if_its_helper_is_away(tmp_path):
    parties = Parties(tmp_path / "federation")
    with pytest.raises(UnreachableError, match="repeat the command"):
        train(parties.home("server"), tmp_path / "run", IMPATIENT)
    assert not parties.home("server").ledger.charges
    assert "Last event: stopped" in status_text(status(parties.home("server")))


def test_devices_that_refuse_are_not_waited_for(tmp_path):
    parties = Parties(tmp_path / "federation")
    parties.ask("device-1", parties.round(share=1))
    with parties.aggregators(), parties.devices(), pytest.raises(RefusedError, match="1 over budget"):
        train(parties.home("server"), tmp_path / "run", PATIENT)


@pytest.mark.parametrize("aggregation", ["shares", "ckks"])
def test_no_aggregator_stores_or_logs_a_history_or_an_update(tmp_path, aggregation):
    secret = dataclasses.replace(
        DATA,
        users=tuple(f"secret-name-{n}" for n in range(6)),
        user_attributes={"group": ("secret-group",) * 6},
    )
    parties = Parties(tmp_path / "federation", secret, aggregation=aggregation)
    home = parties.home("server")
    server, round_ = Server(home, PATIENT), parties.round()
    with parties.aggregators(), parties.devices(), server.listening():
        server.run(lambda collector: collector.collect(round_, parties.query, np.arange(6)), Journal())

    clipped = clip(parties.query.contribute(Users.of(DATA.matrix)), round_.bounds)
    vectors = [*(clipped[np.array([user])].total() for user in range(6)), clipped.total()]
    needles = [b"secret-", *(v.astype(kind).tobytes() for v in vectors for kind in ("<i8", "<i4"))]
    # The four bytes of a one-item history turn up in a noisy sum by chance.
    needles += [np.array(row, "<i4").tobytes() for row in DATA.matrix.tolil().rows if len(row) > 1]

    def holds_secrets(folder):
        return any(n in path.read_bytes() for path in folder.rglob("*") if path.is_file() for n in needles)

    assert "closed" in read_arrays(home.path / "rounds" / f"{round_.key}.safetensors")
    holders = {path.name for path in parties.folder.iterdir() if holds_secrets(path)}
    assert holders == set(parties.names)


@pytest.mark.parametrize(
    "settings",
    [
        {"model": "mult-vae", "start": "random", "rounds": 2, "hidden": [4]} | ADVERSARY,
        {
            "trainer": "dp-sgd",
            "silos": True,
            "noise_at": "silo",
            "start": "random",
            "rounds": 1,
            "local_steps": 2,
            "epsilon": 2,
        },
        {"rebalance": True, "group": "group", "group_names": "a,b", "max_recgap": 1, "rounds": 1},
    ],
    ids=["mult-vae", "dp-sgd in silos", "rebalanced and gated"],
)
def test_devices_answer_the_other_trainers_too(tmp_path, monkeypatch, settings):
    monkeypatch.setattr("veilrec.training.job.SMALLEST_GROUP", 1)
    grouped = dataclasses.replace(DATA, user_attributes={"group": ("a", "b") * 3})
    terms = {"epsilon": 5000, "rank": 2, "min_cohort": 1} | settings
    parties = Parties(tmp_path / "federation", grouped, nodes=1, **terms)
    with parties.aggregators(), parties.devices():
        run = train(parties.home("server"), tmp_path / "run", PATIENT)
    device = parties.home("device-1")
    assert device.ledger.charges == run.ledger.charges
    assert not device.log.read("zeros", "declined")
    assert Store(device).model().kind == run.model.kind


def test_every_job_that_fits_the_epsilon_fits_the_leak_too(tmp_path):
    parties = Parties(tmp_path / "federation", nodes=1, total_epsilon=20)
    home, budget = parties.home("server"), Budget(4, parties.federation.delta)
    collector = NoRounds(np.ones(1, int))
    sums = PrivateSum(
        collector, home.federation.protocol, Ledger(budget), total_budget=home.federation.budget
    )
    release = Release(name="x", noise_multiplier=budget.noise_multiplier(1 / 8))
    charge, ledger = sums._plan(Shape.square_of(2000, 0.25), release, 1000).charge, Ledger(home.ledger.budget)
    with pytest.raises(BudgetError, match="would take epsilon"):
        for index in range(1000):
            ledger.charge(str(index), charge)


def test_a_job_that_could_run_out_of_rounds_is_refused_before_it_starts(tmp_path):
    rounds = run_rounds(TrainingSettings())
    parties = Parties(
        tmp_path / "federation",
        nodes=1,
        total_epsilon=20,
        max_rounds=rounds,
    )
    parties.home("server").ledger.charge("a-0", parties.round().charge)
    with pytest.raises(BudgetError, match=f"{rounds - 1} of the federation's --max-rounds"):
        train(parties.home("server"), tmp_path / "run", PATIENT)


def test_an_audit_that_was_cut_short_is_not_replayed_for_other_risk_scores(tmp_path, monkeypatch):
    parties = Parties(tmp_path / "federation", total_epsilon=6, rounds=0)
    server, risk = parties.home("server"), tmp_path / "risk.csv"
    job, item = AuditJob(epsilon=1, abandon=True, risk=str(risk)), server.federation.catalogue.ids[0]
    with parties.aggregators(), parties.devices():
        trained = len(train(server, tmp_path / "run", PATIENT).ledger.charges)
        risk.write_text(f"item,risk\n{item},0.1\n")
        with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
            patch.setattr("veilrec.training.audits.is_personal", lambda *_: 1 / 0)
            audit(server, tmp_path / "run", job, audit_page)
        risk.write_text(f"item,risk\n{item},0.9\n")
        run, _ = audit(server, tmp_path / "run", job, audit_page)
    assert (len(run.result["audits"]), len(run.ledger.charges)) == (2, trained + 4)


def test_an_audit_that_was_cut_short_resumes_and_is_paid_once(tmp_path, monkeypatch):
    parties = Parties(tmp_path / "federation", total_epsilon=6, rounds=0)
    server, job = parties.home("server"), AuditJob(epsilon=1, wait=120)

    def cut(*_):
        raise UnreachableError("cut")

    with parties.aggregators(), parties.devices():
        trained = len(train(server, tmp_path / "run", PATIENT).ledger.charges)
        for target in ("aggregators.leader.SharesLeader.finish", "server.audit.sock_puppets"):
            with monkeypatch.context() as patch, pytest.raises(UnreachableError, match="cut"):
                patch.setattr(f"veilrec.{target}", cut)
                audit(server, tmp_path / "run", job, audit_page)
        run, _ = audit(server, tmp_path / "run", job, audit_page)
    assert (len(run.result["audits"]), len(run.ledger.charges)) == (1, trained + 1)
    for name in ("server", "helper", *parties.names):
        assert paid(parties.home(name).ledger) == paid(run.ledger)
