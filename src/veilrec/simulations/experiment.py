"""The main job: data in, a stored run out."""

import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from scipy.sparse import csr_array

from veilrec.data.dataset import Dataset
from veilrec.data.load import load
from veilrec.data.split import SHARED_CUT, Split
from veilrec.errors import StorageError
from veilrec.evaluation.accuracy import Scores, beside_popularity, metrics_of
from veilrec.evaluation.health import risk_for
from veilrec.evaluation.options import MetricOptions
from veilrec.models.registry import trainer_name
from veilrec.privacy.guarantee import OUTSIDE
from veilrec.progress import Progress
from veilrec.simulations.options import Settings
from veilrec.simulations.simulation import randomness_for
from veilrec.simulations.training import SimulatedTraining, split_of
from veilrec.training.draft import Identity, UnfinishedRun, check_destination, digest, draft
from veilrec.training.job import Outcome
from veilrec.training.run import RESULT, Run
from veilrec.training.selection import began_unselected


@dataclass(frozen=True)
class Experiment(SimulatedTraining):
    """A training that charges the ledger of a run folder, and so can resume."""

    split: Split
    draft: UnfinishedRun
    started: float
    rows: dict[str, Any]
    """What an audit needs to hold out the same rows again."""

    def scores(self, outcome: Outcome, options: MetricOptions) -> dict[str, Scores]:
        return beside_popularity(outcome.trained.model, self.split, options, outcome.named)

    def finish(
        self, outcome: Outcome, void: str | None = None, scores: dict[str, Scores] | None = None, **more: Any
    ) -> Run:
        """Evaluate and store the run. `void` says why it is not private, and `more` goes into its result."""
        data = self.split.train
        catalogue = self.split.train.catalogue.keep(outcome.named)
        unnamed = {"unnamed_items": len(data.catalogue) - len(catalogue)}
        parts = {
            "settings": self.simulation.settings.stored(),
            "data": data.description.to_dict()
            | unnamed
            | {"synthetic": data.synthetic, "guarantee": OUTSIDE, **self.rows},
            "notes": list(self._labels()),
            "metrics": metrics_of(scores or self.scores(outcome, MetricOptions())),
            "privacy": self.guarantee() | ({"private": False, "void": void} if void else {}),
        }
        return self.draft.finish(outcome, catalogue, self.simulation.protocol, self.started, **parts, **more)

    def _labels(self) -> Iterator[str]:
        settings = self.simulation.settings
        if self.split.train.synthetic:
            yield "The data is synthetic."
        if settings.split == "future" and settings.test is None:
            yield f"{SHARED_CUT}, so epsilon holds only if that time is public."
        if (
            self.split.train.times is not None
            and not self.split.is_later
            and "blend" in str(settings.trainer)
        ):
            yield "The test rows are not the latest, so the figures leave out order; --split last tests it."
        if settings.sums == "direct":
            yield f"Sums were computed directly, with the bounds and noise of {settings.aggregation}."


@contextmanager
def experiment(
    data: Any,
    out: Path | None,
    settings: Settings,
    progress: Progress,
    *,
    overwrite: bool = False,
    publishes: bool = True,
) -> Iterator[Experiment]:
    started = time.perf_counter()
    unfinished = None if overwrite else _unfinished(out)
    if unfinished and not settings.trainer and unfinished.settings.get("model") == settings.model:
        # It goes on with the trainer that was the default when it began.
        settings = settings.model_copy(update={"trainer": unfinished.settings.get("trainer")})
    settings = settings.model_copy(update={"trainer": trainer_name(settings)})
    if out:
        check_destination(out, overwrite=overwrite)
    dataset = load(data, settings)
    if unfinished and not unfinished.inputs:
        # In format 1, only users with a like were clients.
        dataset = dataset.likers()
    # Test rows that are given do not depend on the seed, and count towards the identity.
    given = Split(dataset, None) if settings.test is None else split_of(dataset, settings, 0)
    inputs = table_inputs(given) | {"risk scores": _risk_digest(dataset, settings)}
    # As format 1 had it, with no unliked rows.
    likes = replace(dataset, unliked=None).fingerprint()
    identity = Identity.of(out, settings.stored(), likes, randomness_for(settings), inputs)
    split = split_of(dataset, settings, identity.split_seed) if settings.test is None else given
    rows = {"split_seed": identity.split_seed, "split_sha256": split_digest(split)}
    progress.say(f"Read {split.train.description}")
    unstored = SimulatedTraining.of(split, settings, identity.task, publishes=publishes)
    with draft(out, identity, unstored.training.ledger.budget, overwrite=overwrite) as begun:
        if paid := len(begun.ledger.charges):
            progress.say(f"Resuming, with {paid} rounds already paid for")
        # The detector's findings are not in the sums, so it starts again. It claims no epsilon.
        journal = None if settings.defense == "detector" else begun.journal
        training = replace(unstored.training, ledger=begun.ledger, journal=journal)
        if training.selection and began_unselected(begun.ledger):
            if not training.selection.listed.all():
                raise StorageError(
                    f"the run in {out} began with every item of its data in the catalogue; resume it with "
                    "--public-catalogue if they are public, or start again with another --out"
                )
            training = replace(training, selection=None)
        yield Experiment(unstored.simulation, training, unstored.source, split, begun, started, rows)


def _unfinished(out: Path | None) -> Identity | None:
    with suppress(StorageError):
        return Identity.read(out) if out and not (out / RESULT).exists() else None
    return None


def table_inputs(split: Split) -> dict[str, str]:
    """Digests of what was read, besides the likes and the attributes."""
    return {
        "test rows": digest(_entries(split.test)),
        "listed items": digest(split.train.listed),
        "unliked rows": digest(_entries(split.train.unliked)),
    }


def split_digest(split: Split) -> str:
    """Of the training rows and each user's number of test rows, whatever tables were joined to them."""
    data = split.train.keep_items(split.train.used_items())
    tested = None if split.test is None else split.test.indptr.astype("<i8")
    return digest(data.users, data.catalogue.ids, _entries(data.matrix), tested)


def _entries(matrix: csr_array | None) -> list[np.ndarray]:
    return [] if matrix is None else [matrix.indptr.astype("<i4"), matrix.indices.astype("<i4")]


def _risk_digest(dataset: Dataset, settings: Settings) -> str:
    risk = None if settings.risk is None else risk_for(dataset.catalogue, settings)
    return digest(risk and [risk.scores, risk.scored])
