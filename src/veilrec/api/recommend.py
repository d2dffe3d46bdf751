"""`veilrec.recommend`, `veilrec.load`, and views of a model that need no history."""

from collections.abc import Sequence
from itertools import compress
from pathlib import Path
from typing import Any

import polars as pl

from veilrec.client.attributes import with_attributes
from veilrec.client.features import with_item_table
from veilrec.client.lists import list_frame
from veilrec.client.options import RecommendOptions
from veilrec.client.overview import main_factors, similar_items
from veilrec.client.ranking import Ranker
from veilrec.data.load import load_histories
from veilrec.errors import RefusedError, SettingsError
from veilrec.evaluation.health import risk_for
from veilrec.options import parse
from veilrec.progress import Progress
from veilrec.runs.run import Run
from veilrec.runs.summary import held_back


def load(run: Run | str | Path) -> Run:
    """Open a run folder."""
    return run if isinstance(run, Run) else Run.open(run)


def recommend(
    run: Run | str | Path,
    history: Any = None,
    *,
    attribute: Sequence[str] = (),
    quiet: bool = True,
    **options: Any,
) -> pl.DataFrame:
    """Each user's best unseen items, as the columns `user`, `rank`, `item` and `score`.

    `history` is a file, a data frame, a sparse matrix, or one user's list of item ids. `options` are those
    of `veilrec recommend`, such as `top=10`. Nothing is sent or stored. An adversarial Mult-VAE reads each
    user's own attribute, from the table `users` or from `attribute=["gender=F"]`.
    """
    parsed, opened = parse(RecommendOptions, options), load(run)
    if history is None and not parsed.opt_out:
        raise SettingsError("give a history with --history, or --opt-out for a list that uses none")
    if not parsed.opt_out and (reason := held_back(opened.result)):
        raise RefusedError(f"this run's model was held back: {reason}; --opt-out lists the popular items")
    catalogue = with_item_table(opened.catalogue, parsed, new_items=parsed.discover > 0)
    ranker = Ranker.of(opened.model, catalogue, parsed)
    histories = load_histories([] if history is None else history, catalogue, parsed)
    histories = with_attributes(histories, [attribute] if isinstance(attribute, str) else attribute)
    lists = list_frame(histories, ranker, parsed.top, explain=parsed.explain)
    if not quiet:
        progress = Progress(quiet)
        if history is not None:
            progress.say(f"Read {histories.description}")
        groups = ranker.model.groups_of(histories.user_attributes, len(histories.users))
        if ranker.model.attribute and (blind := (groups < 0).sum()):
            progress.say(
                f"{blind:,} of {len(groups):,} users have no {ranker.model.attribute} that the model knows, "
                "so their lists use the history alone; see --users and --attribute"
            )
        if ranker.risk is not None and (risk := risk_for(catalogue, parsed)):
            unscored = lists["item"].is_in(list(compress(catalogue.ids, ~risk.scored))).sum()
            progress.say(f"{unscored:,} of {len(lists):,} recommendations have no risk score; {risk.rule}")
        if missing := len(histories.users) * parsed.top - len(lists):
            progress.say(f"{missing:,} places are empty, as no unseen item that is allowed could fill them")
    return lists


def similar(
    run: Run | str | Path, item: object, *, top: int = 10, items: str | Path | None = None
) -> pl.DataFrame:
    """The items most like `item`. The table `items` adds features, and items newer than the model."""
    parsed, opened = parse(RecommendOptions, {"top": top, "items": items}), load(run)
    catalogue = with_item_table(opened.catalogue, parsed, new_items=True)
    return similar_items(opened.model, catalogue, str(item), parsed.top)


def factors(
    run: Run | str | Path, *, count: int = 5, top: int = 5, items: str | Path | None = None
) -> pl.DataFrame:
    """The model's `count` strongest factors, each with the `top` items at both of its ends."""
    parsed, opened = parse(RecommendOptions, {"top": top, "items": items}), load(run)
    if count < 1:
        raise SettingsError(f"count cannot be {count}: it must be at least 1")
    catalogue = with_item_table(opened.catalogue, parsed, new_items=False)
    return main_factors(opened.model, catalogue, count, parsed.top)
