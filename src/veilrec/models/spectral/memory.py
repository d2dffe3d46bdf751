"""How a job takes up the evidence of earlier jobs. Their users and its own count as one population."""

import math
from dataclasses import replace
from typing import Any

from veilrec.models.base import Task
from veilrec.models.spectral.counts import Counts
from veilrec.models.spectral.plan import VOTE_SHARE

# With less than this part of all the precision so far, a job adds to the sums and decides nothing else.
MINOR = 0.1
# With more, the earlier jobs were too small for their choices to bind it.
MAJOR = 0.8
_LEAST_NOISE = 1e-3


def pooled(task: Task, counts: Counts) -> tuple[Task, Counts]:
    """The task and its first counts, with the earlier jobs' users. Its evidence gets this job's `part`."""
    earlier, own = task.evidence or {}, (counts.users / max(task.sums.noise_std(1.0), _LEAST_NOISE)) ** 2
    precision = own + earlier.get("precision", 0.0)
    task = replace(task, evidence=earlier | {"precision": precision, "part": own / precision})
    if not earlier:
        return task, counts
    joined = counts.joined(Counts(**earlier["counts"]))
    sums = task.sums.joining(joined.users / counts.users, math.sqrt(precision / own))
    return replace(task, sums=sums), joined


def recalled(task: Task, name: str, default: Any = None) -> Any:
    return (task.evidence or {}).get(name, default)


def is_minor(task: Task) -> bool:
    return bool(recalled(task, "part", 1) < MINOR)


def is_major(task: Task) -> bool:
    return bool(recalled(task, "part", 1) > MAJOR)


def for_later(task: Task, counts: Counts, **more: Any) -> dict[str, Any]:
    fields = {name: getattr(counts, name) for name in ("values", "noise", "users", "ceiling")}
    return (task.evidence or {}) | {"counts": fields} | more


def most_rounds(task: Task) -> int | None:
    """For pairs. More rounds than visits thin out each round, which pays only to find a first aim."""
    visits = task.sums.visits
    return visits and max(visits, 1 if recalled(task, "pairs") and not is_major(task) else 2)


def vote_share(task: Task) -> float:
    """For a trainer's validation. A later job has none: it ends with a vote against the served model."""
    return task.sums.small(VOTE_SHARE) if task.defend and not recalled(task, "counts") else 0.0
