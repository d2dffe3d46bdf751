"""A small population and a model of it, for tests of audits and lists."""

from functools import cache

import numpy as np

from veilrec.data.load import load
from veilrec.data.options import DataOptions
from veilrec.data.split import hold_out
from veilrec.models.factors import FactorModel, unit_rows
from veilrec.simulations.audit import prepare
from veilrec.simulations.options import ComparisonOptions

DATA = "synthetic:users=1200,items=150,rows=24000"


@cache
def split():
    return hold_out(load(DATA), DataOptions(), 0)


@cache
def model():
    """An exact factorization of the 80 most popular items."""
    counts = split().train.matrix.sum(0)
    head = np.argsort(-counts, kind="stable")[:80]
    factors = np.linalg.svd(unit_rows(split().train.matrix[:, head]).toarray(), full_matrices=False)[2][:12].T
    factors = np.ascontiguousarray(factors, np.float32)
    return FactorModel(counts, head, factors, factors, np.zeros(len(head), np.float32))


def prepared(**options):
    """The ranker, the plan and the users."""
    return prepare(model(), split(), ComparisonOptions(**options))
