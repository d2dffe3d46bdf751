"""`veilrec.compare`."""

from collections.abc import Sequence
from typing import Any

from veilrec.options import parse
from veilrec.progress import Progress
from veilrec.simulations.references import comparison
from veilrec.simulations.settings import SplitSettings


def compare(
    data: Any, references: Sequence[str] = (), *, quiet: bool = False, **settings: Any
) -> dict[str, Any]:
    """Score central, non-private recommenders, such as `["popularity", "ease"]`. Default: all that can run.

    `settings` are those of `veilrec compare`. With the same `seed`, the split is the one that `train` makes.
    """
    names = [references] if isinstance(references, str) else references
    with Progress(quiet) as progress:
        return comparison(data, names, parse(SplitSettings, settings), progress)
