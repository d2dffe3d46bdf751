"""Chooses, privately, which items a run may name when no public table lists them (docs/reference/privacy.md).

This is the weighted Gaussian mechanism of Gopi et al., "Differentially Private Set Union" (2020), in
several counts. After the first, users spend their norm on the items that are neither named nor hopeless.
Only a simulation runs it: it alone knows the candidates, whose number and places must decide nothing.
"""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.sparse import csr_array
from scipy.special import ndtri

from veilrec.data.dataset import Dataset
from veilrec.errors import RefusedError
from veilrec.models.factors import unit_rows
from veilrec.privacy.accounting import Mechanism
from veilrec.privacy.contribution import Contribution, Shape, Term
from veilrec.privacy.ledger import Ledger
from veilrec.privacy.private_sum import PrivateSum
from veilrec.privacy.query import Query
from veilrec.privacy.users import Users

# The threshold grows with the number of items that one user can put forward.
MOST_ITEMS = 512
# Of the delta for leaks, of which shares take at most half, and sampled steps seven eighths.
_LEAK_SHARE, _LEAK_SHARE_IN_SILOS = 0.4, 0.125
_PROBE_SHARE, _PROBED_USERS, _PROBE_DEVIATIONS = 0.005, 3000, 3
# The usual share of the budget is this times the root of the noise for each user, within limits.
_USUAL_SHARE, _USUAL_LIMITS = 10.0, (0.02, 0.3)
# The part of that share for each usual count.
_USUAL_COUNTS = (0.4, 0.6)
# While fewer items than this are named, another count takes this share of the whole budget.
_FURTHER_COUNTS = ((30, 0.25), (10, 0.35))
# An item stays a candidate with a count this many deviations above zero, which adds to the later counts.
_HOPEFUL, _LATER_GAIN = 1.5, 2.0

ADVICE = "give a table of the items with --items, or pass --public-catalogue if they are public"


@dataclass(frozen=True, eq=False)
class UnlistedShare(Query):
    """The share of a history that the item table lacks."""

    name = "unlisted share"
    wire_name = "selection.unlisted"

    unlisted: np.ndarray

    @property
    def shape(self) -> Shape:
        return Shape.vector(1)

    def contribute(self, users: Users) -> Contribution:
        lengths = np.diff(users.histories.indptr).clip(min=1)
        return [Term((users.histories[:, self.unlisted].sum(1) / lengths)[:, None])]


@dataclass(frozen=True, eq=False)
class Candidates(Query):
    """Those of `hopeful` that a user puts forward, at a norm of 1. A cap on blocks would go by place."""

    name = "item selection"
    wire_name = "selection.candidates"
    coarse = True

    unlisted: np.ndarray
    hopeful: np.ndarray
    """Places in `unlisted`."""

    @property
    def shape(self) -> Shape:
        # A shape cannot be empty, and whether there are any candidates must not show.
        return Shape.vector(len(self.hopeful) + 1)

    def contribute(self, users: Users) -> Contribution:
        rows = unit_rows(_put_forward(users.histories, self.unlisted)[:, self.hopeful])
        rows.resize(len(users), len(self.hopeful) + 1)
        return [Term(rows)]


@dataclass(frozen=True, eq=False)
class Selection:
    """`listed` marks the public items. `candidates` are the places of the others that anyone puts forward."""

    listed: np.ndarray
    candidates: np.ndarray

    @classmethod
    def of(cls, data: Dataset) -> Self:
        listed = np.zeros(len(data.catalogue), bool) if data.listed is None else data.listed
        return cls(listed, np.unique(_put_forward(data.matrix, np.flatnonzero(~listed)).indices))

    def run(self, sums: PrivateSum) -> tuple[np.ndarray, float]:
        """A mask of the items that may be named, and the share of the budget that is left.

        Whether a table lists every item depends on the data, so even that is asked through a private sum.
        """
        unlisted, named, left = np.flatnonzero(~self.listed), self.listed.copy(), 1.0
        if named.any():
            probe = sums(UnlistedShare(unlisted), _PROBE_SHARE, fraction=min(1, _PROBED_USERS / sums.users))
            left -= _PROBE_SHARE
            if probe.parts[0][0] < _PROBE_DEVIATIONS * probe.noise_std:
                return named, left
        usual = float(np.clip(_USUAL_SHARE * math.sqrt(sums.noise_std(1.0) / sums.users), *_USUAL_LIMITS))
        schedule = [*((math.inf, usual * part) for part in _USUAL_COUNTS), *_FURTHER_COUNTS]
        part = _LEAK_SHARE_IN_SILOS if sums.protocol.noise_at == "silo" else _LEAK_SHARE
        delta = part * sums.budget.leak_delta / len(schedule)
        deviations = _deviations(delta / MOST_ITEMS, sums.protocol.mechanism)
        hopeful, totals = self.candidates, np.zeros(len(self.candidates))
        weights = noise = spent = 0.0
        for wanted, share in schedule:
            if named.sum() >= wanted:
                break
            counts = sums(Candidates(unlisted, hopeful), left * share, delta=delta)
            weight = (_LATER_GAIN if spent else 1) / counts.noise_std**2
            totals += weight * counts.parts[0][:-1]
            weights, spent = weights + weight * counts.scale, spent + share
            noise = math.hypot(noise, weight * counts.noise_std)
            # One user adds at most its `scale` to an item in each count.
            passed = totals > weights + deviations * noise
            named[unlisted[hopeful[passed]]] = True
            undecided = ~passed & (totals > _HOPEFUL * noise)
            hopeful, totals = hopeful[undecided], totals[undecided]
        if named.sum() < 2:
            raise RefusedError(f"too few users share any item for a private run to name it; {ADVICE}")
        return named, left * (1 - spent)


def _put_forward(histories: csr_array, unlisted: np.ndarray) -> csr_array:
    """Each user's first `MOST_ITEMS` unlisted items. The catalogue's order goes by ids alone."""
    own = Users.of(histories[:, unlisted])
    starts = own.histories.indptr
    return own.keeping(np.arange(starts[-1]) - np.repeat(starts[:-1], np.diff(starts)) < MOST_ITEMS).histories


def began_unselected(ledger: Ledger) -> bool:
    """Whether a run has spent budget with no selection first, as one of format 1 has."""
    first = next(iter(ledger.charges.values()), None)
    return first is not None and first.release.name not in (UnlistedShare.name, Candidates.name)


def _deviations(chance: float, mechanism: Mechanism) -> float:
    """How many deviations the noise exceeds with at most this chance, with a margin for its rounding."""
    # For any weighted sum of Laplace variables, Chernoff's bound at 1 / deviation gives e^(1 - deviations).
    return 1.001 * (1 - math.log(chance) if mechanism == "laplace" else -float(ndtri(chance)))
