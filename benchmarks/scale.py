"""Time and memory of whole commands, and what one report costs.

python benchmarks/scale.py [large] [million] [growth] [workers] [reports]
"""

import contextlib
import sys
import tempfile
from unittest import mock

import numpy as np
from common import cpu_seconds, data_folder, run_command
from threadpoolctl import threadpool_limits

import veilrec
from veilrec.data.synthetic import generate
from veilrec.models.spectral.counts import ItemCounts, ItemPairs
from veilrec.privacy.accounting import Budget
from veilrec.privacy.ledger import Ledger
from veilrec.privacy.private_sum import PrivateSum
from veilrec.privacy.rounds import Round
from veilrec.privacy.users import Users
from veilrec.simulations.hosting.workers import ONE_THREAD
from veilrec.simulations.options import Settings
from veilrec.simulations.simulation import Simulation

DEVICES, CATALOGUE = 10_000_000, 100_000


def train(label, data, *options):
    with tempfile.TemporaryDirectory() as out:
        cost = run_command(
            "train", data, "--out", out, "--seed", 0, "--quiet", *options, environment=ONE_THREAD
        )
        result = veilrec.load(out).result
    figures = f"NDCG@10 {result['metrics']['ndcg@10']:.3f}, head {result['choices'].get('head')}"
    figures += f", {result['cost']['bytes_up_per_client'] / 1e6:.1f} MB up"
    print(f"{label:<44}{cost}; {figures}, {result['cost']['rounds']} rounds", flush=True)
    return cost


def synthetic(users, items, rows):
    return f"synthetic:users={users},items={items},rows={rows}"


def tenfold(label, users, items, *options):
    small, big = (
        train(f"{label}, {count:,} users", synthetic(count, items, 50 * count), *options)
        for count in (users, 10 * users)
    )
    ratios = (f"{name} {more / less:.1f}x" for name, more, less in zip(big._fields, big, small, strict=True))
    print(f"  ten times the users: {', '.join(ratios)}")


def large():
    train("direct, shaped like MovieLens-20M", synthetic(138_000, 27_000, 20_000_000), "--sums", "direct")


def million():
    tenfold("direct", 100_000, 100_000, "--sums", "direct")


def growth():
    """By default a larger population affords a larger head, and so sends larger reports."""
    tenfold("shares, head 300", 2000, 1000, "--head", 300, "--rounds", 4, "--workers", 2)
    tenfold("shares, default head", 2000, 1000, "--workers", 2)


def workers():
    jobs = {
        "MovieLens-1M": [data_folder() / "ml-1m"],
        "20,000 users": [synthetic(20_000, 1000, 1_000_000), "--head", 300, "--rounds", 4],
    }
    for label, words in jobs.items():
        one, two = (train(f"{label}, shares, {n} of 2 cores", *words, "--workers", n) for n in (1, 2))
        print(f"  two workers against one: {one.seconds / two.seconds:.2f}x")


class ReportTimer:
    """A collector that times a few devices' reports, and their checking and adding by all aggregators."""

    def __init__(self, simulation):
        self.simulation, self.sizes = simulation, simulation.sizes

    def collect(self, round_, query, cohort):
        node, aggregation, asked = self.simulation.nodes[0], self.simulation.leader, cohort.tolist()
        key, reports = aggregation.round_key(round_), {}

        def make():
            reports.update({client: node.reports(round_, query, key, [client])[0] for client in asked})

        def add():
            tally = aggregation.open(round_)
            tally.add(list(reports.values()), asked)
            if tally.rejected:
                raise RuntimeError("some reports were rejected")

        self.device, self.aggregators = cpu_seconds(make) / len(asked), cpu_seconds(add) / len(asked)
        self.bytes = len(reports[0].body) + len(reports[0].envelopes)
        raise StopIteration


@mock.patch.object(Round, "compacted", lambda round_: round_)  # ten million reports do not fit 32 bits
def reports():
    """The spectral trainer's two rounds for ten million devices, measured on 40 of them."""
    planned = veilrec.plan(DEVICES, CATALOGUE, trainer="spectral")
    users, head = Users.of(generate(40, CATALOGUE, 2000).matrix), planned["head"]
    popular = np.argsort(-users.histories.sum(0))[:head]
    direction = np.full((head, 1), head**-0.5, np.float32)
    queries = ItemCounts(CATALOGUE, 0.125, True), ItemPairs(popular, direction, np.zeros(1, np.float32), 0.3)
    budget, totals = Budget(4, 1e-5), np.zeros(2)
    simulation = Simulation(users, Settings(), budget)
    for query in queries:
        timer = ReportTimer(simulation)
        times = sum(step["rounds"] for step in planned["steps"] if step["name"] == query.name)
        with threadpool_limits(1), contextlib.suppress(StopIteration):
            PrivateSum(timer, simulation.protocol, Ledger(budget))(query, 0.5)
        print(
            f"{query.name:<12} x{times}  {timer.bytes / 1e6:5.2f} MB  device {timer.device * 1e3:6.2f} ms  "
            f"server and helper together {timer.aggregators * 1e3:6.2f} ms"
        )
        totals += times * DEVICES * np.array([timer.bytes, timer.aggregators])
    upload, core_hours = totals / (1e12, 3600)
    download = DEVICES * planned["bytes_down_per_client"] / 1e12
    print(f"{DEVICES:,} devices: {upload:.0f} TB up, {download:.2f} TB down, {core_hours:.0f} core-hours")
    for hours in (1, 24):
        print(
            f"  in {hours:2} h: {8000 * upload / 3600 / hours:6.1f} Gbit/s, {core_hours / hours:5.1f} cores"
        )


if __name__ == "__main__":
    parts = {part.__name__: part for part in (large, million, growth, workers, reports)}
    for name in sys.argv[1:] or parts:
        parts[name]()
