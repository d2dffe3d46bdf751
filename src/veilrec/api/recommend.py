"""`veilrec.recommend` and `veilrec.load`."""

from pathlib import Path
from typing import Any

import polars as pl

from veilrec.client.lists import list_frame
from veilrec.client.options import RecommendOptions
from veilrec.data.load import load_histories
from veilrec.options import parse
from veilrec.progress import Progress
from veilrec.runs.run import Run


def load(run: Run | str | Path) -> Run:
    """Open a run folder."""
    return run if isinstance(run, Run) else Run.open(run)


def recommend(run: Run | str | Path, history: Any, *, quiet: bool = True, **options: Any) -> pl.DataFrame:
    """Each user's best unseen items, as the columns `user`, `rank`, `item` and `score`.

    `history` is a file, a data frame, a sparse matrix, or one user's list of item ids. `options` are those
    of `veilrec recommend`, such as `top=10`. Nothing is sent or stored.
    """
    parsed, opened = parse(RecommendOptions, options), load(run)
    histories = load_histories(history, opened.catalogue, parsed)
    if not quiet:
        Progress(quiet).say(f"Read {histories.description}")
    return list_frame(histories, *opened.model.top(histories.matrix, parsed.top))
