"""Reference recommenders, tuned on validation data and scored as a run is."""

import math
import time
from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy.sparse import csr_array

from veilrec.data.dataset import Dataset
from veilrec.data.options import DataOptions
from veilrec.data.split import Split, hold_out
from veilrec.errors import DataError, VeilrecError
from veilrec.evaluation.accuracy import Scores, accuracy_of, has_test_rows, metrics_of, scores_of
from veilrec.evaluation.options import CompareOptions
from veilrec.evaluation.significance import contrasts
from veilrec.models.base import Model, Popularity
from veilrec.models.references.base import item_counts
from veilrec.models.references.methods import METHODS, Method, method_named
from veilrec.privacy.guarantee import OUTSIDE
from veilrec.progress import Progress

NOT_PRIVATE = (
    "NOT PRIVATE: random and local-only use nobody else's data, and the rest are trained on everyone's, "
    f"in one place. All figures are {OUTSIDE}."
)
# An eighth of the training rows is a tenth of all rows under the usual split.
VALIDATION_SHARE = 0.125
# Scoring is most of a search's time, and this many users tell settings apart.
_MOST_VALIDATED_USERS = 10_000
# The search ends after this many values in a row that are no better.
_PATIENCE = 2


def reference(name: str, split: Split, seed: int = 0) -> dict[str, Any]:
    """One row of a `comparison` with the usual options."""
    found, _ = comparison(split, [method_named(name)], seed, CompareOptions(), Progress(quiet=True))
    return found["references"][name]


def validation_split(data: Dataset, options: DataOptions, seed: int) -> Split:
    """Training rows, split again in the way in which `options` split off the test rows."""
    return hold_out(data, options.model_copy(update={"holdout": VALIDATION_SHARE}), seed)


def fitted(method: Method, data: Dataset, options: DataOptions, seed: int) -> tuple[Model, dict[str, float]]:
    """A model of `data`, and its settings: tuned if there are validation rows, or the middle ones."""
    if method.follows_order and options.split == "random":
        options = options.model_copy(update={"split": "last"})
    choices = method.middle
    if choices and has_test_rows(validation := validation_split(data, options, seed)):
        choices, _ = tune(method, validation, seed)
    return method.prepare(data, seed)(**choices), choices


def tune(method: Method, validation: Split, seed: int) -> tuple[dict[str, float], Model]:
    """The settings with the best NDCG@10 on `validation`, found one after another, and their model."""
    fit, scored = method.prepare(validation.train, seed), _sampled(validation.train, validation.test)
    chosen, best = method.middle, None
    for setting, ladder in method.ladders.items():
        peak, misses = -math.inf, 0
        for value in ladder:
            model = fit(**chosen | {setting: value})
            ndcg = accuracy_of(model, scored)["ndcg@10"]
            if ndcg > peak:
                peak, misses, chosen, best = ndcg, 0, chosen | {setting: value}, model
            elif (misses := misses + 1) == _PATIENCE:
                break
    return chosen, best or fit()


def comparison(
    split: Split, asked: Sequence[Method], seed: int, options: CompareOptions, progress: Progress
) -> tuple[dict[str, Any], dict[str, Scores]]:
    """The `asked` references on one split. With none, all that can run, and why the others cannot."""
    data = split.train
    if not has_test_rows(split):
        raise DataError("there are no test rows to compare on; give some with --test, or raise --holdout")
    progress.say(f"Read {data.description}")
    for method in asked:
        method.check(data)
    methods, popular = asked or [*map(method_named, METHODS)], Popularity.of(item_counts(data))
    rows, scores, skipped = dict[str, Any](), dict[str, Scores](), dict[str, str]()
    baseline = scores_of(popular, split, options)
    for method in methods:
        progress.show(f"Fitting {method.name}", len(rows) + len(skipped), len(methods))
        started = time.perf_counter()
        try:
            method.check(data)
            model, choices = fitted(method, data, options, seed)
        except VeilrecError as error:
            if asked:
                raise
            skipped[method.name] = str(error)
            continue
        scores[method.name] = scores_of(model, split, options)
        rows[method.name] = {
            "metrics": metrics_of({"model": scores[method.name], "popularity": baseline}),
            "choices": choices,
            "notes": method.notes(data),
            "private": False,
            "seconds": round(time.perf_counter() - started, 2),
        }
    best = max(scores, key=lambda name: scores[name].metrics["ndcg@10"])
    samples = {name: {seed: own.by_user["ndcg@10"]} for name, own in scores.items()}
    tests = contrasts(samples, ((best, name) for name in rows if name != best), math.comb(len(rows), 2))
    described = data.description.to_dict() | {"synthetic": data.synthetic}
    result = {"data": described, "references": rows, "tests": [*map(vars, tests)], "skipped": skipped}
    return result | {"privacy": NOT_PRIVATE}, scores


def _sampled(data: Dataset, test: csr_array) -> Split:
    """Evenly spaced users from among those who have test rows."""
    tested = np.flatnonzero(np.diff(test.indptr))
    rows = tested[:: math.ceil(len(tested) / _MOST_VALIDATED_USERS)]
    return Split(data.keep_users(np.isin(np.arange(len(data.users)), rows)), test[rows])
