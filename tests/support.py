"""Small queries and federations for tests of the private sum."""

import sys
from dataclasses import dataclass
from unittest import mock

import numpy as np
import pytest
from scipy.sparse import csr_array

from veilrec.cli import main
from veilrec.privacy.accounting import Budget
from veilrec.privacy.contribution import Shape, Term
from veilrec.privacy.ledger import Ledger
from veilrec.privacy.private_sum import PrivateSum
from veilrec.privacy.query import Query
from veilrec.privacy.users import Users
from veilrec.simulations.options import Settings
from veilrec.simulations.simulation import Simulation


@dataclass(frozen=True, eq=False)
class Sketch(Query):
    """A user's history times its projection, and the history again as a second, sparse term."""

    name = "sketch"
    basis: np.ndarray
    cap: float | None = None

    @property
    def shape(self):
        return Shape(terms=(self.basis.shape, (len(self.basis), 1)), cap=self.cap)

    def contribute(self, users):
        return [Term(users.histories.toarray(), users.histories @ self.basis), Term(users.histories)]


@dataclass(frozen=True, eq=False)
class Pairs(Query):
    name = "pairs"
    items: int
    cap: float | None = None

    @property
    def shape(self):
        return Shape.square_of(self.items, self.cap)

    def contribute(self, users):
        return [Term(users.histories)]


def random_users(count=24, items=90, density=0.2, seed=0):
    return Users.of(csr_array(np.random.default_rng(seed).random((count, items)) < density, dtype=np.float32))


def sketch(items=90, rank=3, cap=None):
    return Sketch(np.random.default_rng(1).normal(size=(items, rank)), cap)


def simulation(users, **settings):
    parsed = Settings(**{"workers": 1, "min_cohort": 1} | settings)
    return Simulation(users, parsed, Budget(parsed.epsilon, 1e-5))


def with_sums(federation, work, ledger=None, **options):
    """Run `work(sums)` through the real ServerApp, ClientApp and aggregators."""
    ledger = ledger or Ledger(Budget(federation.settings.epsilon, 1e-5))
    return federation.run(
        lambda collector: work(PrivateSum(collector, federation.protocol, ledger, **options))
    )


def one_sum(users, query, **settings):
    return with_sums(simulation(users, **settings), lambda sums: sums(query, 1.0))


def command(*words):
    """Run the command line in this process, and return its error message or exit status, if it has one."""
    own = {"argv": ["veilrec", *map(str, words)], "stdout": sys.stdout, "stderr": sys.stderr}
    with mock.patch.multiple(sys, **own), pytest.raises(SystemExit) as stop:
        main()
    return stop.value.code or None
