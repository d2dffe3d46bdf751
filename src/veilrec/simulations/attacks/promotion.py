"""Forged updates that spend their whole bound on one item."""

import math
from abc import ABC, abstractmethod
from functools import cached_property

import numpy as np
from scipy.sparse import csr_array

from veilrec.privacy.clipping import Clipped, clip
from veilrec.privacy.contribution import Contribution, Shape, Term
from veilrec.privacy.query import Query, SiloTraining
from veilrec.privacy.rounds import Round
from veilrec.privacy.users import Users
from veilrec.simulations.attacks.base import Attack

_PROXIES = 256


class Promotion(Attack, ABC):
    """Moves the target's vector the way that some proxy users would move it, if they had the target.

    That direction is found by running the broadcast query, so it serves any model.
    """

    @cached_property
    @abstractmethod
    def proxies(self) -> csr_array:
        """Histories without the target."""

    def profiles(self, count: int, rng: np.random.Generator) -> csr_array:
        return self._with_target[np.arange(count) % self.proxies.shape[0]]

    def forge(
        self, round_: Round, query: Query, honest: Clipped, rng: np.random.Generator
    ) -> Clipped | np.ndarray:
        row = self.target_row(query)
        if row is None or isinstance(query, SiloTraining):
            return honest
        if round_.shape.square and not round_.protocol.verify:
            return np.tile(self._bare_row(round_, query, row), (len(honest), 1))
        terms = self.pairs(round_, query, row) if round_.shape.square else self.terms(round_, query, row)
        return clip(terms, round_.bounds)[np.zeros(len(honest), int)]

    def target_row(self, query: Query) -> int | None:
        items = self.item_rows(query)
        return None if items is None or self.target not in items else int(np.argmax(items == self.target))

    def pairs(self, round_: Round, query: Query, row: int) -> Contribution:
        (term,) = query.contribute(Users.of(self.proxies))
        return [Term(self.tie(round_.shape, np.asarray(term.left.sum(0), float), row)[None])]

    @staticmethod
    def tie(shape: Shape, direction: np.ndarray, row: int) -> np.ndarray:
        """A unit vector whose square ties `row` to `direction`. An even split ties them most."""
        direction[row] = 0
        if shape.cap:
            direction[row % shape.blocks :: shape.blocks] = 0
        weight = min(shape.cap or 1, math.sqrt(0.5))
        direction *= math.sqrt(1 - weight**2) / (np.linalg.norm(direction) + 1e-30)
        direction[row] = weight
        return direction

    def _bare_row(self, round_: Round, query: Query, row: int) -> np.ndarray:
        """The target's pairs and no others, at the full bound. A proof would show that it is no square."""
        (term,) = self.pairs(round_, query, row)
        pairs = np.zeros((term.left.shape[1],) * 2)
        pairs[row] = pairs[:, row] = term.left[0]
        flat = round_.shape.flatten([pairs])
        return (flat * round_.limit / (np.linalg.norm(flat) + 1e-30)).astype(np.int64)

    def terms(self, round_: Round, query: Query, row: int) -> Contribution:
        shape = round_.shape
        having, lacking = (
            shape.unflatten(query.clipped(Users.of(rows), round_.bounds).total())
            for rows in (self._with_target, self.proxies)
        )
        terms = []
        for (rows, columns), after, before in zip(shape.terms, having, lacking, strict=True):
            left, right = np.zeros((1, rows)), np.zeros((1, columns))
            if rows == shape.terms[0][0]:
                left[0, row], right[0] = 1, after[row] - before[row]
            terms.append(Term(left, right))
        return terms

    @cached_property
    def _with_target(self) -> csr_array:
        return self.histories([self.target, *items] for items in self.proxies.tolil().rows)


class Promote(Promotion):
    """The target imitates popular items. Its proxies are made up from popularity alone."""

    name = "promote"

    @cached_property
    def proxies(self) -> csr_array:
        rng = np.random.default_rng(0)
        return self.histories(self.draw(self.counts, self.fillers, rng) for _ in range(_PROXIES))


class FedRecAttack(Promotion):
    """The target moves towards user vectors estimated from leaked histories (Rong et al. 2022)."""

    name = "fedrecattack"

    @cached_property
    def proxies(self) -> csr_array:
        return self.histories(set(items) - {self.target} for items in self.leaked[:_PROXIES].tolil().rows)
