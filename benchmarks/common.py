"""What the benchmarks share: real data, one thread, and CPU time."""

import contextlib
import os
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

import psutil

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


class Cost(NamedTuple):
    seconds: float
    cpu_seconds: float
    peak_bytes: int

    def __str__(self):
        return f"{self.seconds:.1f} s, {self.cpu_seconds:.1f} s of CPU, {self.peak_bytes / 1e9:.2f} GB"


def run_command(*words):
    """Run `veilrec` in a new process. CPU time and memory cover its workers too."""
    start, peak, cpu = time.perf_counter(), 0, {}
    process = psutil.Popen([sys.executable, "-m", "veilrec", *map(str, words)], stdout=subprocess.DEVNULL)
    while True:
        with contextlib.suppress(psutil.NoSuchProcess):
            family = [process, *process.children(recursive=True)]
            peak = max(peak, sum(member.memory_info().rss for member in family))
            cpu |= {member.pid: sum(member.cpu_times()[:2]) for member in family}
        with contextlib.suppress(psutil.TimeoutExpired):
            if process.wait(0.1):
                sys.exit(f"veilrec {words[0]} failed")
            return Cost(time.perf_counter() - start, sum(cpu.values()), peak)
