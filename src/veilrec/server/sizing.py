"""The most rounds and the largest messages that a job can take, known before it starts."""

import math

from veilrec.client.screening import Screen
from veilrec.data.dataset import Catalogue
from veilrec.errors import RefusedError, SettingsError
from veilrec.models.blend.content import SIGNALS
from veilrec.models.registry import trainer_for
from veilrec.privacy.accounting import Budget, default_delta
from veilrec.privacy.contribution import BLOCKS, MAX_ENTRIES
from veilrec.protocol.federation import FRAMING_BYTES, MAX_ITEM_GROUPS
from veilrec.protocol.options import LEAST_MESSAGE_MB, MAX_MESSAGE_MB
from veilrec.server.options import FoundingSettings
from veilrec.storage import pack_arrays, unpack_arrays
from veilrec.training.job import Gate
from veilrec.training.options import Population, TrainingSettings
from veilrec.training.planning import Rehearsal

AUDIT_ROUNDS = 2
# Beside a trainer's main loop: counts of items and groups, a start, votes and the gate.
_OTHER_ROUNDS = 16
# A share is one word and a ciphertext at most two. The rest is for a proof or padding.
_ENTRY_BYTES = {"plain": 8, "shares": 10, "ckks": 17}
# An audit's masks of genres and providers, its popularity and its risk scores.
_AUDIT_ITEM_BYTES = 2 * MAX_ITEM_GROUPS + 17
# The enrolment is not known yet, and with fewer users a trial could give up before its later rounds.
_TRIAL_USERS = 5000


def run_rounds(settings: TrainingSettings) -> int:
    return trainer_for(settings).rounds(settings, math.isfinite(settings.epsilon)) + _OTHER_ROUNDS


def message_mb(settings: TrainingSettings, catalogue: Catalogue) -> int:
    """Enough for any query, report or model of a run or an audit. Settings past the limits are refused."""
    items, bare = len(catalogue), settings.model_copy(update={"item_prior": False})
    if (ample := _needed_mb(settings, items)) <= MAX_MESSAGE_MB:
        return max(ample, LEAST_MESSAGE_MB)
    needed, fix = _needed_mb(bare, items), "lower --head, --rank or --rounds"
    # That was room for the most labels that items can have. These may have fewer.
    if needed <= MAX_MESSAGE_MB:
        signals = [own.state() for make in SIGNALS.values() if (own := make(catalogue))]
        # A vote carries two models.
        needed += math.ceil(2 * len(pack_arrays({"signals": signals})) / 2**20)
        fix = "give the item table fewer columns, or see --no-item-prior"
    if needed > MAX_MESSAGE_MB:
        raise SettingsError(
            f"a message could take {needed:,} MiB, over the limit of {MAX_MESSAGE_MB:,}; {fix}"
        )
    return MAX_MESSAGE_MB


def _needed_mb(settings: TrainingSettings, items: int) -> int:
    most = trainer_for(settings).limits(settings, items)
    if (entries := max(items + BLOCKS, most.entries)) > MAX_ENTRIES:
        raise SettingsError(
            f"a report could have {entries:,} entries, over the limit of {MAX_ENTRIES:,}; "
            "lower --head, --rank or --hidden"
        )
    model = 4 * most.weights + 16 * items
    largest = max(
        entries * _ENTRY_BYTES[settings.aggregation],
        (most.fits + 1) * model,
        model + items * _AUDIT_ITEM_BYTES,
    )
    return math.ceil((largest + 2 * FRAMING_BYTES) / 2**20)


def try_settings(catalogue: Catalogue, settings: FoundingSettings) -> None:
    """Rehearse a run. What a plugin sends in it must pass the checks of a device."""
    trainer = trainer_for(settings)
    trainer.require_installed(settings)
    if settings.has_limits:
        Gate.of(catalogue, settings)
    least = settings.least_cohort(silos=settings.silos)
    population = Population(users=max(_TRIAL_USERS, least), items=len(catalogue))
    budget = Budget(settings.epsilon, settings.delta or default_delta(1))
    rehearsal = Rehearsal(population, settings, budget, least if settings.silos else None)
    if trainer.schedule:
        trainer.schedule(rehearsal.task(catalogue))
        return
    model, screen = trainer.train(rehearsal.task(catalogue)).model, Screen(settings, len(catalogue))
    try:
        for query in rehearsal.queries:
            screen.decode(query.encode())
        screen.check_model(unpack_arrays(pack_arrays(model.state())))
    except RefusedError as error:
        raise SettingsError(
            f"devices would refuse to train {settings.model}: {error}; see trainer_of's queries and limits"
        ) from error
    if len(rehearsal.queries) > run_rounds(settings):
        raise SettingsError(
            f"{settings.model} takes more rounds than it declares; see `rounds` of trainer_of"
        )
