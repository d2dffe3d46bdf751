"""A model in one file: item neighbours, from private counts of pairs.

veilrec --plugin examples/plugins/neighbours.py train synthetic --model neighbours --out run
"""

from dataclasses import dataclass
from typing import Annotated

import numpy as np
from pydantic import BaseModel, Field

from veilrec.models.base import HeadModel, Trained
from veilrec.models.factors import unit_rows
from veilrec.plugins import trainer_of
from veilrec.privacy.contribution import Shape, Term
from veilrec.privacy.fields import Head, reals, size
from veilrec.privacy.query import Query


class Options(BaseModel):
    """Item neighbours"""

    damping: float = Field(default=0.5, ge=0, le=1, description="How far popular items are played down.")


@dataclass(frozen=True, eq=False)
class Histories(Query):
    """What a device adds to a sum: its history, or with a `head` the pairs among those items."""

    name = "histories"
    items: Annotated[int, size("items")]
    head: Head | None = None

    @property
    def shape(self):
        return Shape.vector(self.items) if self.head is None else Shape.square_of(len(self.head))

    def contribute(self, users):
        return [Term(unit_rows(users.histories if self.head is None else users.histories[:, self.head]))]


@dataclass(frozen=True, eq=False)
class Neighbours(HeadModel):
    kind = "neighbours"
    similarity: Annotated[np.ndarray, reals("head", "head")]

    def head_scores(self, histories):
        return histories[:, self.head] @ self.similarity


@trainer_of(Neighbours, queries=[Histories], options=Options)
def train(task):
    """Each call of `task.sums` spends a share of the budget, and returns one noisy sum."""
    counts = task.sums(Histories(len(task.catalogue)), 0.1).parts[0]
    head = np.argsort(-counts)[: task.options.head or 100]
    pairs = task.sums(Histories(len(counts), head), 0.9).parts[0]
    weights = np.maximum(counts[head], 1) ** -task.options.damping
    similarity = (pairs * np.outer(weights, weights)).astype(np.float32)
    return Trained(Neighbours(counts.astype(np.float32), head, similarity), {"head": len(head)})
