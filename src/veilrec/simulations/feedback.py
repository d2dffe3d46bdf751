"""The feedback loop (Ferraro et al. 2021): users take their lists, the model is retrained, and so on."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from veilrec.data.load import load
from veilrec.data.split import Split
from veilrec.errors import SettingsError, StorageError
from veilrec.evaluation.exposure import as_matrix
from veilrec.models.base import Popularity
from veilrec.models.references.base import item_counts
from veilrec.privacy.guarantee import OUTSIDE, catalogue_terms
from veilrec.privacy.ledger import Ledger
from veilrec.privacy.rounds import new_task
from veilrec.progress import Progress
from veilrec.report.comparisons import feedback_page
from veilrec.simulations.audit import figures_of, prepare
from veilrec.simulations.options import FeedbackSettings
from veilrec.simulations.simulation import randomness_for
from veilrec.simulations.training import SimulatedTraining, split_of, split_seed
from veilrec.storage import write_atomically, write_json
from veilrec.training.folder import make_private, stored_json
from veilrec.training.job import budget_for
from veilrec.training.run import REPORT

FEEDBACK = "feedback.json"


def feedback_loop(
    data: Any, out: Path | None, settings: FeedbackSettings, progress: Progress
) -> dict[str, Any]:
    """An exact audit after each training. Every cycle reads the same users, so their epsilons compose."""
    if settings.has_limits:
        raise SettingsError("the feedback loop publishes no model, so it takes no --max-cvar or --max-recgap")
    is_taken = out and out.exists() and (out.is_file() or any(out.iterdir()))
    if out and is_taken and "cycles" not in stored_json(out / FEEDBACK):
        raise StorageError(f"{out} exists and holds no feedback loop; choose another --out")
    split = split_of(load(data, settings), settings, split_seed(settings))
    progress.say(f"Read {split.train.description}")
    # Finds a bad list option before the first training.
    prepare(Popularity.of(item_counts(split.train)), split, settings)
    total, cycles = Ledger(budget_for(settings, len(split.train.users))), []
    for cycle in range(settings.cycles):
        task = new_task(randomness_for(settings).child("cycle", cycle))
        job = SimulatedTraining.of(split, settings, task, publishes=False)
        ranker, plan, users = prepare(job.run().trained.model, split, settings)
        cycles.append(figures_of(ranker, plan, users))
        total.charges |= job.training.ledger.charges
        split = _taking(split, ranker.top(users, plan.top)[0])
        progress.show("feedback loop", cycle + 1, settings.cycles)
    result = {
        "settings": settings.stored(),
        "guarantee": OUTSIDE,
        "privacy": job.simulation.guarantee(total) | catalogue_terms(job.source),
        "top": plan.top,
        "cycles": cycles,
    }
    if out:
        make_private(out)
        write_json(out / FEEDBACK, result, secret=True)
        write_atomically(out / REPORT, feedback_page(result).encode(), secret=True)
    return result


def _taking(split: Split, lists: np.ndarray) -> Split:
    """Users take their lists in order, after all else that they have. A taken test item is no longer one."""
    data, (users, places) = split.train, np.nonzero(lists >= 0)
    taken, times = as_matrix(lists, len(data.catalogue)), None
    if data.times is not None:
        owners, latest = data.matrix.nonzero()[0], np.zeros(len(data.users))
        np.fmax.at(latest, owners, data.times)
        later = latest[users] + (places + 1) * np.maximum(np.spacing(latest[users]), 1)
        order = np.lexsort((np.append(data.matrix.indices, lists[users, places]), np.append(owners, users)))
        times = np.append(data.times, later)[order]
    train = replace(data, matrix=data.matrix + taken, ratings=None, times=times)
    if split.test is None:
        return Split(train, None)
    taken.resize(split.test.shape)
    return Split(train, split.test - split.test * taken, split.is_later)
