"""A job adds to what earlier jobs learned, and a poor one cannot take a good model's place."""

from dataclasses import replace

import numpy as np
import pytest
from memory_sums import MemoryCollector

from veilrec.crypto.randomness import Randomness
from veilrec.data.dataset import Catalogue
from veilrec.data.options import DataOptions
from veilrec.data.split import hold_out
from veilrec.data.synthetic import generate
from veilrec.errors import SettingsError, StorageError
from veilrec.evaluation.accuracy import summarize
from veilrec.models.base import Popularity, Trained
from veilrec.models.spectral.counts import Counts
from veilrec.privacy.accounting import Budget
from veilrec.privacy.guarantee import guarantee
from veilrec.privacy.ledger import Ledger
from veilrec.privacy.private_sum import PrivateSum
from veilrec.privacy.rounds import ProtocolTerms
from veilrec.privacy.users import Users
from veilrec.training.continuing import Earlier, able_clients, is_worth_a_job
from veilrec.training.draft import Identity, draft
from veilrec.training.job import Training
from veilrec.training.options import TrainingSettings
from veilrec.training.run import EVIDENCE

BUDGET, PROTOCOL = Budget(4, 1e-5), ProtocolTerms(federation="test", aggregation="plain", min_cohort=2)


class Devices(MemoryCollector):
    """Some of the users. The lifetime ledger is charged as a server's is."""

    def __init__(self, users, clients, ledger):
        super().__init__(users[clients], Randomness.seeded(int(clients[0])))
        self.clients, self.ledger = clients, ledger

    def collect(self, round_, query, cohort):
        self.ledger.charge(round_.key, round_.charge.by(self.clients[cohort]))
        return super().collect(round_, query, cohort)


class Jobs:
    def __init__(self, folder, **sizes):
        self.split = hold_out(generate(seed=0, **sizes), DataOptions(), 0)
        self.folder, self.users, self.ledger = folder, Users.from_dataset(self.split.train), Ledger(BUDGET)

    def run(self, first, last, earlier=None, items=None, epsilon=4, **settings):
        out, budget = self.folder / f"{first}-{len(self.ledger.charges)}", Budget(epsilon, BUDGET.delta)
        catalogue = Catalogue(self.split.train.catalogue.ids[:items])
        identity = Identity.of(out, {}, "", Randomness.seeded(len(self.ledger.charges)))
        with draft(out, identity, budget) as begun:
            options, earlier = (
                TrainingSettings(**settings),
                earlier and Earlier.read(earlier.path, self.ledger),
            )
            training = Training(catalogue, options, PROTOCOL, begun.ledger, begun.task, earlier=earlier)
            outcome = training.run(
                Devices(self.users.on_items(slice(items)), np.arange(first, last), self.ledger)
            )
            privacy = guarantee(begun.ledger, PROTOCOL, seeded=True)
            return begun.finish(
                outcome, catalogue, PROTOCOL, 0, settings=options.model_dump(), privacy=privacy
            )

    def ndcg(self, run):
        return summarize(run.model.top(self.users)[0], self.split.test, 1)["ndcg@10"]


@pytest.fixture
def jobs(tmp_path):
    return Jobs(tmp_path, users=1500, items=150)


@pytest.mark.parametrize("settings", [{}, {"visits": 1}, {"trainer": "spectral"}], ids=str)
def test_a_job_that_few_answer_keeps_what_was_learned_though_items_were_added(jobs, settings):
    first = jobs.run(0, 1400, items=140, **settings)
    later, alone = jobs.run(1400, 1450, first, **settings), jobs.run(1450, 1500, **settings)
    assert later.result["choices"]["replaced"]
    assert len(later.model.popularity) == 150
    assert jobs.ndcg(later) > 0.95 * jobs.ndcg(first) > 1.2 * jobs.ndcg(alone)
    assert str(later).count("Turnout") == 1


def test_groups_are_carried_too(tmp_path):
    jobs = Jobs(tmp_path, users=6100, items=700, rows=42_000)
    first = jobs.run(0, 6000)
    later = jobs.run(6000, 6100, first)
    assert "group lift" in later.result["choices"]["weights"]
    assert jobs.ndcg(later) > 0.95 * jobs.ndcg(first)


def test_new_installs_improve_the_model(jobs):
    runs = [first := jobs.run(0, 300)]
    for start in range(300, 1200, 300):
        runs.append(jobs.run(start, start + 300, runs[-1]))
    assert jobs.ndcg(runs[-1]) > 1.05 * jobs.ndcg(first)
    assert runs[-1].result["privacy"]["epsilon"] == pytest.approx(4, abs=0.01)
    assert able_clients(jobs.ledger, range(1500), BUDGET, "gaussian").tolist() == [*range(1200, 1500)]
    assert (is_worth_a_job(300, 1500), is_worth_a_job(400, 1500)) == (False, True)


def test_a_later_run_states_the_epsilon_of_every_job_that_its_model_rests_on(jobs):
    later = jobs.run(0, 200, jobs.run(0, 200, epsilon=2), epsilon=2)
    assert later.result["privacy"]["epsilon"] == later.ledger.spent == jobs.ledger.spent > 2.9


def test_the_served_model_stays_if_users_prefer_it_or_too_few_can_say(jobs):
    first = jobs.run(0, 1400)
    earlier, catalogue = Earlier.read(first.path, jobs.ledger), first.catalogue
    poor = Trained(Popularity.of(-first.model.popularity), evidence=earlier.evidence)
    for trained, voters in (poor, 500), (replace(poor, evidence=None), 4):
        sums = PrivateSum(
            MemoryCollector(jobs.users[:voters], Randomness.seeded(0)), PROTOCOL, Ledger(BUDGET)
        )
        judged = earlier.judge(trained, sums, 0.01, catalogue)
        assert np.array_equal(judged.model.top(jobs.users[:9])[0], first.model.top(jobs.users[:9])[0])
        assert judged.evidence is trained.evidence


def test_evidence_must_be_whole_and_for_the_same_items(jobs):
    first = jobs.run(0, 100)
    with pytest.raises(SettingsError, match="gained items"):
        jobs.run(100, 200, first, items=100)
    (first.path / EVIDENCE).write_bytes(b"")
    with pytest.raises(StorageError, match="damaged"):
        Earlier.read(first.path, jobs.ledger)


def test_counts_are_pooled_by_the_precision_of_their_means():
    many, few = Counts(np.array([900.0]), 30, 900, 1), Counts(np.array([0.0, 100]), 10, 100, 1)
    joined = few.joined(many)
    assert joined.values == pytest.approx([900, 100], rel=0.01)
    assert (joined.users, joined.noise) == (1000, pytest.approx(10**1.5, rel=0.01))
