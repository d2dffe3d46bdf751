"""A collector for runs that only check or plan their settings."""

from dataclasses import dataclass
from typing import NoReturn

import numpy as np

from veilrec.privacy.query import Query
from veilrec.privacy.rounds import Round


class FirstRoundReached(Exception):
    """The run has passed every check that comes before its first round."""


@dataclass(frozen=True)
class NoRounds:
    sizes: np.ndarray

    def collect(self, round_: Round, query: Query, cohort: np.ndarray) -> NoReturn:
        raise FirstRoundReached
