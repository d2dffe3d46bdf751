"""What the benchmarks share: real data, one thread, and CPU time."""

import os
import sys
import time
from pathlib import Path

from veilrec.privacy.accounting import Budget
from veilrec.privacy.ledger import Ledger
from veilrec.privacy.private_sum import PrivateSum
from veilrec.simulations.settings import Settings
from veilrec.simulations.simulation import Simulation


def data_folder():
    if not os.environ.get("VEILREC_DATA"):
        sys.exit("Set VEILREC_DATA to the folder of data sets described in docs/data.md.")
    return Path(os.environ["VEILREC_DATA"])


def cpu_seconds(work, repeats=3):
    """The best of a few runs, so that imports and compilation do not count."""

    def once():
        start = time.process_time()
        work()
        return time.process_time() - start

    return min(once() for _ in range(repeats))


def one_round(users, query, **settings):
    """A whole round at epsilon 4 in this process: every client, every aggregator and the noise."""
    budget = Budget(4, 1e-5)
    simulation = Simulation(users, Settings(workers=1, **settings), budget)
    noisy = simulation.run(
        lambda collector: PrivateSum(collector, simulation.protocol, Ledger(budget))(query, 1)
    )
    if noisy.users != len(users):
        raise RuntimeError("some reports were rejected")
    return noisy
