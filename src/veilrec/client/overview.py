"""What a model has learned about items. It needs the published model alone, and no history."""

import numpy as np
import polars as pl

from veilrec.client.features import item_features
from veilrec.client.lists import item_columns
from veilrec.data.dataset import Catalogue
from veilrec.data.titles import id_or_title
from veilrec.errors import SettingsError
from veilrec.evaluation.exposure import floored
from veilrec.models.base import Model

# An item is compared with at least this many of those that it raises most.
_LEAST_RIVALS = 200
# Factors come from how these many popular items move the scores of those many.
_MOST_PROBES, _MOST_SHOWN = 1000, 2000


def similar_items(model: Model, catalogue: Catalogue, item: str, count: int) -> pl.DataFrame:
    """By the cosine of how having each moves the scores, or of public features if the model cannot tell."""
    if (item := id_or_title(item, catalogue)) not in catalogue.positions:
        raise SettingsError(f"there is no item {item!r} in the catalogue")
    at, model = catalogue.positions[item], model.on_catalogue(catalogue)
    if at in model.personal and (own := model.influence(np.array([at]))[0]).any():
        basis, cosines = "model", np.zeros(len(catalogue))
        rivals = model.personal[np.argsort(-own, kind="stable")[: _LEAST_RIVALS + count]]
        for some in np.array_split(rivals, len(rivals) // _LEAST_RIVALS + 1):
            moves = model.influence(some)
            cosines[some] = (
                moves @ own / (np.linalg.norm(moves, axis=1) * np.linalg.norm(own)).clip(min=1e-30)
            )
    else:
        features = item_features(catalogue)
        basis, cosines = "features", features @ features[[at]].toarray()[0]
    cosines[at] = 0
    # Where items have few attributes, many are equally alike. The popular ones then come first.
    cosines, popularity = cosines.astype(float).round(4), floored(model.popularity, len(catalogue))
    best = np.lexsort((-popularity, -cosines))[: min(count, np.count_nonzero(cosines > 0))]
    frame = pl.DataFrame({"rank": np.arange(1, len(best) + 1), **item_columns(catalogue, best)})
    return frame.with_columns(similarity=cosines[best], basis=pl.lit(basis))


def main_factors(model: Model, catalogue: Catalogue, count: int, items: int) -> pl.DataFrame:
    """The directions in which histories move scores most, each with the items at its two ends."""
    shown = model.personal[np.argsort(-model.popularity[model.personal], kind="stable")[:_MOST_SHOWN]]
    responses = model.influence(shown[:_MOST_PROBES], shown)
    if not responses.any():
        raise SettingsError("this model has no factors: it gives everyone the most popular items")
    _, strengths, directions = np.linalg.svd(responses, full_matrices=False)
    shares = strengths**2 / np.square(strengths).sum()
    ends = []
    for factor, direction in enumerate(directions[shares > 1e-8][:count]):
        direction = direction * np.sign(direction[np.abs(direction).argmax()])
        for end, sign in (("high", 1), ("low", -1)):
            best = np.argsort(-sign * direction, kind="stable")[:items]
            about = {"factor": factor + 1, "share": float(shares[factor]), "end": end}
            ends.append(
                pl.DataFrame(about | item_columns(catalogue, shown[best]) | {"weight": direction[best]})
            )
    return pl.concat(ends)
