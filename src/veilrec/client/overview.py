"""What a model has learned about items. It needs the published model alone, and no history."""

import numpy as np
import polars as pl

from veilrec.client.features import item_features
from veilrec.client.lists import item_columns
from veilrec.data.dataset import Catalogue
from veilrec.errors import SettingsError
from veilrec.models.base import Model

# Comparing items takes memory in proportion to this times the head.
_MOST_PROBES = 1000


def similar_items(model: Model, catalogue: Catalogue, item: str, count: int) -> pl.DataFrame:
    """By the cosine of how scores respond to histories, or of public features if the model cannot tell."""
    if item not in catalogue.positions:
        raise SettingsError(f"there is no item {item!r} in the catalogue")
    at = catalogue.positions[item]
    responses = _responses(model)
    norms = np.linalg.norm(responses, axis=0)
    if at in model.personal and norms[place := model.personal_positions[at]] > 0:
        basis, cosines = "model", np.zeros(len(catalogue))
        cosines[model.personal] = responses[:, place] @ responses / (norms[place] * norms).clip(min=1e-30)
    else:
        features = item_features(catalogue)
        basis, cosines = "features", features @ features[[at]].toarray()[0]
    cosines[at] = 0
    best = np.argsort(-cosines, kind="stable")[: min(count, np.count_nonzero(cosines > 0))]
    frame = pl.DataFrame({"rank": np.arange(1, len(best) + 1), **item_columns(catalogue, best)})
    return frame.with_columns(similarity=cosines[best], basis=pl.lit(basis))


def main_factors(model: Model, catalogue: Catalogue, count: int, items: int) -> pl.DataFrame:
    """The directions in which histories move scores most, each with the items at its two ends."""
    responses = _responses(model)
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
                pl.DataFrame(
                    about | item_columns(catalogue, model.personal[best]) | {"weight": direction[best]}
                )
            )
    return pl.concat(ends)


def _responses(model: Model) -> np.ndarray:
    probes = model.personal[np.argsort(-model.popularity[model.personal], kind="stable")[:_MOST_PROBES]]
    return model.influence(probes)
