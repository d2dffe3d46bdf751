"""What the benchmarks share: real data, and the time and memory of calls and commands."""

import contextlib
import os
import resource
import subprocess
import sys
import threading
import time
from pathlib import Path
from typing import NamedTuple

import psutil

from veilrec.privacy.accounting import Budget
from veilrec.privacy.ledger import Ledger
from veilrec.privacy.private_sum import PrivateSum
from veilrec.simulations.options import Settings
from veilrec.simulations.simulation import Simulation


def data_folder():
    if not os.environ.get("VEILREC_DATA"):
        sys.exit("Set VEILREC_DATA to the folder of data sets described in docs/reference/data.md.")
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


def run_command(*words, environment=None):
    """Run `veilrec` in a new process. CPU time and peak resident memory cover its workers too."""
    start, cpu_before, sizes, ended = time.perf_counter(), _cpu_of_children(), [0], threading.Event()
    command = [sys.executable, "-m", "veilrec", *map(str, words)]
    process = psutil.Popen(command, stdout=subprocess.DEVNULL, env=os.environ | (environment or {}))

    def watch_memory():
        while not ended.wait(0.1):
            with contextlib.suppress(psutil.NoSuchProcess):
                sizes.append(
                    sum(own.memory_info().rss for own in (process, *process.children(recursive=True)))
                )

    threading.Thread(target=watch_memory, daemon=True).start()
    status = process.wait()
    ended.set()
    if status:
        sys.exit(f"veilrec {' '.join(command[3:])} failed")
    return Cost(time.perf_counter() - start, _cpu_of_children() - cpu_before, max(sizes))


def _cpu_of_children():
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime
