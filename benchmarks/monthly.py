"""Twelve monthly jobs on a lifetime epsilon of 4, against training afresh each month on a twelfth of it.

    python benchmarks/monthly.py movietweetings [--runs 3] [--visits N]

The rows are replayed in time order, in months of 30 days, or in 13 equal parts if they span less. A user
installs with their first row, and an item
joins the public catalogue with its first. After each month, the served model lists 10 items for every user so
far, and is scored on their rows of the next month. Sums are direct, with the noise of shares.
"""

import argparse
import statistics
from dataclasses import dataclass, replace

import numpy as np
from common import data_folder

from veilrec.data.dataset import Catalogue
from veilrec.data.load import load
from veilrec.evaluation.accuracy import summarize
from veilrec.privacy.accounting import Budget, Release, epsilon_of
from veilrec.privacy.ledger import Ledger
from veilrec.privacy.participation import pack
from veilrec.privacy.private_sum import Collector
from veilrec.privacy.users import Users
from veilrec.simulations.options import Settings
from veilrec.simulations.simulation import Simulation
from veilrec.training.continuing import Earlier, able_clients, is_worth_a_job
from veilrec.training.draft import UnfinishedRun
from veilrec.training.job import Training

MONTHS, MONTH, LIFETIME = 12, 30 * 86_400, Budget(4, 1e-5)
FILES = {"movietweetings": ("ratings.csv", "items.csv"), "ml-1m": ("ratings.dat", "movies.dat")}
# No constant was tuned with these seeds.
FIRST_SEED = 100


@dataclass
class Charging:
    """Charges the lifetime ledger to those who report, as a server does."""

    inner: Collector
    clients: np.ndarray
    ledger: Ledger

    @property
    def sizes(self):
        return self.inner.sizes

    def collect(self, round_, query, cohort):
        self.ledger.charge(round_.key, round_.charge.by(self.clients[cohort]))
        total, turnout = self.inner.collect(round_, query, cohort)
        return total, replace(turnout, reporters=pack(self.clients[cohort]))


def months(data):
    """The catalogue, the users so far and their numbers, and the next month's rows."""
    span = min(MONTH, (np.ptp(data.times) + 1) / (MONTHS + 1))
    ages, first = (data.times - data.times.min()) // span, np.full(len(data.catalogue), np.inf)
    np.minimum.at(first, data.matrix.indices, data.times)
    order, everyone = np.argsort(first, kind="stable"), Users.from_dataset(data)
    for month in range(MONTHS):
        items = order[: np.sum(first < data.times.min() + (month + 1) * span)]
        ids, *columns = (
            tuple(own[item] for item in items)
            for own in (data.catalogue.ids, *data.catalogue.attributes.values())
        )
        users, following = (everyone.keeping(keep) for keep in (ages <= month, ages == month + 1))
        clients, users = np.flatnonzero(users.has_data), users.on_items(items)
        users.histories.sort_indices(), users.times.sort_indices()
        catalogue = Catalogue(ids, dict(zip(data.catalogue.attributes, columns, strict=True)))
        yield catalogue, users[clients], clients, following.histories[clients][:, order]


def job(catalogue, users, clients, budget, lifetime, earlier, seed, visits):
    settings = Settings(epsilon=budget.epsilon, sums="direct", workers=1, seed=seed, visits=visits)
    simulation, begun = Simulation(users, settings, budget), UnfinishedRun(f"{seed:x}", Ledger(budget))
    training = Training(
        catalogue,
        settings,
        simulation.protocol,
        begun.ledger,
        begun.task,
        total_budget=LIFETIME,
        earlier=earlier,
    )
    outcome = simulation.run(lambda inner: training.run(Charging(inner, clients, lifetime)))
    return Earlier(
        begun.finish(outcome, catalogue, simulation.protocol, 0), outcome.trained.evidence, lifetime
    )


def replay(stages, seed, visits=None, monthly=None):
    """Each month's NDCG@10, and the epsilon of the worst-off user. With no `monthly` epsilon, jobs add up."""
    lifetime, served, scores = Ledger(LIFETIME), None, []
    for month, (catalogue, users, clients, following) in enumerate(stages):
        own = seed * MONTHS + month, visits
        if monthly:
            served = job(catalogue, users, clients, Budget(monthly, LIFETIME.delta), lifetime, None, *own)
        elif is_worth_a_job(
            len(able := able_clients(lifetime, clients, LIFETIME, "gaussian")),
            len(clients),
            served and served.run,
        ):
            served = job(
                catalogue, users[np.searchsorted(clients, able)], able, LIFETIME, lifetime, served, *own
            )
        back = np.flatnonzero(np.diff(following.indptr))
        lists = served.run.model.on_catalogue(catalogue).top(users[back])[0]
        scores.append(summarize(lists, following[back], len(catalogue))["ndcg@10"])
    return scores, lifetime.spent


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", choices=FILES)
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--visits", type=int)
    given = parser.parse_args()
    rows, items = (data_folder() / given.data / name for name in FILES[given.data])
    stages = list(months(load(rows, Settings(items=str(items)))))
    twelfth = Release(name="", noise_multiplier=LIFETIME.noise_multiplier(1 / MONTHS))
    plans = {
        "adding to the evidence": None,
        "afresh, a twelfth by composition": epsilon_of([twelfth], LIFETIME.noise_delta),
        "afresh, epsilon 4 / 12": LIFETIME.epsilon / MONTHS,
    }
    for name, monthly in plans.items():
        runs = [replay(stages, FIRST_SEED + run, given.visits, monthly) for run in range(given.runs)]
        means = [statistics.mean(scores) for scores, _ in runs]
        print(f"{name}: NDCG@10 {statistics.mean(means):.4f} ({min(means):.4f} to {max(means):.4f})", end="")
        print(f", epsilon {max(spent for _, spent in runs):.3f}")
        print("  by month:", *(f"{own:.3f}" for own in np.mean([scores for scores, _ in runs], axis=0)))


if __name__ == "__main__":
    main()
