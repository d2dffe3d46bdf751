"""Reference recommenders, tuned on validation data and scored as a run is."""

import math
import time
from collections.abc import Sequence
from typing import Any

from veilrec.data.load import load
from veilrec.data.options import DataOptions
from veilrec.data.split import Split, hold_out
from veilrec.errors import DataError, VeilrecError
from veilrec.models.base import Model
from veilrec.models.references.methods import METHODS, Method, method_named
from veilrec.privacy.guarantee import OUTSIDE
from veilrec.progress import Progress
from veilrec.runs.draft import Identity
from veilrec.simulations.settings import Settings
from veilrec.simulations.simulation import randomness_for
from veilrec.simulations.training import evaluate, split_of

NOT_PRIVATE = (
    "NOT PRIVATE: random and local-only use nobody else's data, and the rest are trained on everyone's, "
    f"in one place. All figures are {OUTSIDE}."
)
_VALIDATION = DataOptions(holdout=0.125)
# The search ends after this many values in a row that are no better.
_PATIENCE = 2
_COLUMNS = {"ndcg@10": "NDCG@10", "recall@10": "recall@10", "coverage@10": "coverage"}


def reference(name: str, split: Split, seed: int = 0) -> dict[str, Any]:
    """A reference's `metrics`, as in a run's result, and the `choices` it made without the test rows."""
    started, method = time.perf_counter(), method_named(name)
    method.check(split.train)
    _require_test(split)
    value = method.ladder[len(method.ladder) // 2]
    if method.setting:
        validation = hold_out(split.train, _VALIDATION, seed)
        if validation.test is not None and validation.test.nnz:
            value, _ = tune(method, validation, seed)
    return {
        "metrics": evaluate(method.prepare(split.train, seed)(value), split),
        "choices": {method.setting: value} if method.setting else {},
        "private": False,
        "seconds": round(time.perf_counter() - started, 2),
    }


def tune(method: Method, validation: Split, seed: int) -> tuple[float, Model]:
    """The value of the method's setting with the best NDCG@10 on `validation`, and its model."""
    fit, best, misses = method.prepare(validation.train, seed), -math.inf, 0
    for value in method.ladder:
        model = fit(value)
        ndcg = evaluate(model, validation)["ndcg@10"]
        if ndcg > best:
            best, misses, chosen = ndcg, 0, (value, model)
        elif (misses := misses + 1) == _PATIENCE:
            break
    return chosen


def comparison(data: Any, names: Sequence[str], settings: Settings, progress: Progress) -> dict[str, Any]:
    """The named references on one split. With no names, all that can run, and why the others cannot."""
    methods = [method_named(name) for name in dict.fromkeys(names or METHODS)]
    dataset = load(data, settings)
    identity = Identity.of(None, settings.stored(), dataset.fingerprint(), randomness_for(settings))
    split = split_of(dataset, settings, identity.split_seed)
    _require_test(split)
    progress.say(f"Read {split.train.description}")
    for method in methods if names else ():
        method.check(split.train)
    rows: dict[str, dict[str, Any]] = {}
    skipped: dict[str, str] = {}
    for method in methods:
        progress.show(f"Fitting {method.name}", len(rows) + len(skipped), len(methods))
        try:
            rows[method.name] = reference(method.name, split, settings.seed or 0)
        except VeilrecError as error:
            if names:
                raise
            skipped[method.name] = str(error)
    described = split.train.description.to_dict() | {"synthetic": dataset.synthetic}
    return {"data": described, "references": rows, "skipped": skipped, "privacy": NOT_PRIVATE}


def table(result: dict[str, Any]) -> str:
    """A `comparison` as text."""
    lines = [" " * 10 + "".join(f"{title:>11}" for title in (*_COLUMNS.values(), "seconds")) + "  chosen"]
    for name, row in result["references"].items():
        figures = "".join(f"{row['metrics'][key]:>11.4f}" for key in _COLUMNS)
        chosen = ", ".join(f"{setting} {value:g}" for setting, value in row["choices"].items())
        lines.append(f"{name:<10}{figures}{row['seconds']:>11.1f}  {chosen}".rstrip())
    lines += [f"Skipped: {why}" for why in result["skipped"].values()]
    if result["data"]["synthetic"]:
        lines.append("Note: The data is synthetic.")
    return "\n".join([*lines, result["privacy"]])


def _require_test(split: Split) -> None:
    if split.test is None or not split.test.nnz:
        raise DataError("there are no test rows to compare on; give some with --test, or raise --holdout")
