"""Starts a run with no devices, so that settings which cannot train are refused before they are pinned."""

import contextlib
from dataclasses import dataclass
from typing import NoReturn

import numpy as np

from veilrec.data.dataset import Catalogue
from veilrec.federation.keys import KEY_BYTES
from veilrec.models.base import Task
from veilrec.models.registry import trainer_for
from veilrec.privacy.accounting import Budget, default_delta
from veilrec.privacy.ledger import Ledger
from veilrec.privacy.private_sum import PrivateSum
from veilrec.privacy.query import Query
from veilrec.privacy.rounds import Round
from veilrec.server.gate import Gate
from veilrec.server.operations.settings import FoundingSettings
from veilrec.server.training import protocol_for


class _FirstRoundError(Exception):
    """The run has passed every check that comes before its first round."""


@dataclass(frozen=True)
class _NoDevices:
    sizes: np.ndarray

    def collect(self, round_: Round, query: Query, cohort: np.ndarray) -> NoReturn:
        raise _FirstRoundError


def try_settings(catalogue: Catalogue, settings: FoundingSettings) -> None:
    if settings.has_limits:
        Gate.of(catalogue, settings)
    helper_keys = (bytes(KEY_BYTES),) * settings.helpers if settings.aggregation == "shares" else ()
    protocol = protocol_for(settings, silos=settings.silos, helper_keys=helper_keys)
    sizes = np.broadcast_to(settings.users_each if settings.silos else 1, protocol.min_cohort)
    ledger = Ledger(Budget(settings.epsilon, settings.delta or default_delta(1)))
    task = Task(
        catalogue, PrivateSum(_NoDevices(sizes), protocol, ledger), np.random.default_rng(0), settings
    )
    with contextlib.suppress(_FirstRoundError):
        trainer_for(settings)(task)
