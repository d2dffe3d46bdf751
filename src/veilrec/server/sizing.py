"""The most rounds and the largest messages that a job can take, known before it starts."""

import contextlib
import math

import numpy as np

from veilrec.crypto.sealing import KEY_BYTES
from veilrec.data.dataset import Catalogue
from veilrec.errors import SettingsError
from veilrec.models.base import Task
from veilrec.models.gradient.plan import RECIPES, most_parameters
from veilrec.models.registry import trainer_for, trainer_name
from veilrec.models.spectral.plan import ROUNDS
from veilrec.privacy.accounting import Budget, default_delta
from veilrec.privacy.contribution import BLOCKS, MAX_ENTRIES
from veilrec.privacy.ledger import Ledger
from veilrec.privacy.private_sum import FirstRoundReached, NoRounds, PrivateSum
from veilrec.protocol.federation import FRAMING_BYTES, MAX_ITEM_GROUPS, ModelLimits
from veilrec.protocol.options import LEAST_MESSAGE_MB, MAX_MESSAGE_MB
from veilrec.server.options import FoundingSettings
from veilrec.training.job import protocol_for
from veilrec.training.mitigations import Gate
from veilrec.training.options import TrainingSettings

AUDIT_ROUNDS = 2
# Counts of items and groups, a spectral start, votes, erasure and the gate.
_OTHER_ROUNDS = 16
# A share is one word and a ciphertext at most two. The rest is for a proof or padding.
_ENTRY_BYTES = {"plain": 8, "shares": 10, "ckks": 17}
# An audit's masks of genres and providers, its popularity and its risk scores.
_AUDIT_ITEM_BYTES = 2 * MAX_ITEM_GROUPS + 17


def run_rounds(settings: TrainingSettings) -> int:
    recipe = RECIPES[settings.start]
    gradient_rounds = recipe.private_rounds if math.isfinite(settings.epsilon) else recipe.open_rounds
    usual = gradient_rounds if trainer_name(settings) == "dp-sgd" else ROUNDS
    return (usual if settings.rounds is None else settings.rounds) + _OTHER_ROUNDS


def message_mb(settings: TrainingSettings, items: int) -> int:
    """Enough for any query, report or model of a run or an audit. Settings past the limits are refused."""
    most, descends = ModelLimits.of(settings, items), trainer_name(settings) == "dp-sgd"
    weights, last_layer = most_parameters(most.head, settings.hidden, most.rank)
    groups = len(settings.adversary_groups)
    entries = max(
        items + BLOCKS,
        math.comb(most.head, 2) if settings.start == "spectral" else 0,
        max(weights, groups * (most.rank + 1) ** 2) if descends else 0,
    )
    if entries > MAX_ENTRIES:
        raise SettingsError(
            f"a report could have {entries:,} entries, over the limit of {MAX_ENTRIES:,}; "
            "lower --head, --rank or --hidden"
        )
    model = 4 * (weights + groups * last_layer) + 16 * items
    largest = max(
        entries * _ENTRY_BYTES[settings.aggregation],
        (most.fits + 1) * model,
        model + items * _AUDIT_ITEM_BYTES,
    )
    if (needed := math.ceil((largest + 2 * FRAMING_BYTES) / 2**20)) > MAX_MESSAGE_MB:
        raise SettingsError(
            f"a message could take {needed:,} MiB, over the limit of {MAX_MESSAGE_MB:,}; "
            "lower --head, --rank or --rounds"
        )
    return max(needed, LEAST_MESSAGE_MB)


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
