"""Starts a run with no devices, so that settings which cannot train are refused before they are pinned."""

import contextlib

import numpy as np

from veilrec.crypto.sealing import KEY_BYTES
from veilrec.data.dataset import Catalogue
from veilrec.models.base import Task
from veilrec.models.registry import trainer_for
from veilrec.privacy.accounting import Budget, default_delta
from veilrec.privacy.dry_run import FirstRoundReached, NoRounds
from veilrec.privacy.ledger import Ledger
from veilrec.privacy.private_sum import PrivateSum
from veilrec.server.gate import Gate
from veilrec.server.operations.settings import FoundingSettings
from veilrec.server.training import protocol_for


def try_settings(catalogue: Catalogue, settings: FoundingSettings) -> None:
    if settings.has_limits:
        Gate.of(catalogue, settings)
    helper_keys = (bytes(KEY_BYTES),) * settings.helpers if settings.aggregation == "shares" else ()
    protocol = protocol_for(settings, silos=settings.silos, helper_keys=helper_keys)
    sizes = np.broadcast_to(settings.users_each if settings.silos else 1, protocol.min_cohort)
    ledger = Ledger(Budget(settings.epsilon, settings.delta or default_delta(1)))
    task = Task(catalogue, PrivateSum(NoRounds(sizes), protocol, ledger), np.random.default_rng(0), settings)
    with contextlib.suppress(FirstRoundReached):
        trainer_for(settings)(task)
