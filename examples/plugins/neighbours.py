"""A model in one file: item neighbours, from private counts of pairs.

veilrec --plugin examples/plugins/neighbours.py train synthetic --model neighbours --out run
"""

from dataclasses import dataclass

import numpy as np

from veilrec.models.base import Model, Trained
from veilrec.models.factors import unit_rows
from veilrec.plugins import trainer_of
from veilrec.privacy.contribution import Shape, Term
from veilrec.privacy.query import Query


@dataclass(frozen=True, eq=False)
class Histories(Query):
    """What a device adds to a sum: its history on `head`, or that times itself. veilrec clips it."""

    name = "histories"
    head: np.ndarray
    pairs: bool

    @property
    def shape(self):
        return (Shape.square_of if self.pairs else Shape.vector)(len(self.head))

    def contribute(self, users):
        return [Term(unit_rows(users.histories[:, self.head]))]


@dataclass(frozen=True, eq=False)
class Neighbours(Model):
    kind = "neighbours"
    similarity: np.ndarray

    def head_scores(self, histories):
        return histories[:, self.head] @ self.similarity


@trainer_of(Neighbours)
def train(task):
    """Each call of `task.sums` spends a share of the budget, and returns one noisy sum."""
    counts = task.sums(Histories(np.arange(len(task.catalogue)), pairs=False), 0.1).parts[0]
    head = np.argsort(-counts)[: task.options.head or 100]
    pairs = task.sums(Histories(head, pairs=True), 0.9).parts[0]
    weights = np.maximum(counts[head], 1) ** -0.5
    similarity = (pairs * np.outer(weights, weights)).astype(np.float32)
    return Trained(Neighbours(counts.astype(np.float32), head, similarity), {"head": len(head)})
