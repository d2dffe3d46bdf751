"""A sock-puppet audit: made-up profiles that differ in one trait. It uses nobody's data, so it is free."""

from typing import Any

import numpy as np

from veilrec.data.dataset import Catalogue
from veilrec.evaluation.exposure import as_matrix, item_groups, list_mean
from veilrec.evaluation.fairness import column_named
from veilrec.evaluation.plan import AuditPlan, Top
from veilrec.models.base import Model
from veilrec.privacy.users import Users

PAIRS, SHARED_ITEMS, TRAIT_ITEMS = 100, 15, 5
_MOST_VALUES, _MOST_ITEMS = 20, 2000


def sock_puppets(top: Top, catalogue: Catalogue, plan: AuditPlan, trait: str | None = None) -> dict[str, Any]:
    """For each value of an item attribute, how lists change when a few items with it replace a few without.

    Profiles are drawn by the plan's popularity. With no attribute, the trait is a taste for niche items.
    """
    if trait or any(catalogue.attributes.get("genres", ())):
        trait = column_named(trait or "genres", catalogue.attributes, "items")
        names, members = item_groups(catalogue.attributes[trait], _MOST_VALUES)
    else:
        ranked = np.sort(plan.popularity)
        middle = ranked[np.searchsorted(ranked.cumsum(), ranked.sum() / 2)]
        trait, names, members = "popularity", ["niche"], (plan.popularity < middle)[:, None]
    rng = np.random.default_rng(0)
    found = {
        name: _compare(top, plan, mask, rng)
        for name, mask in zip(names, members.T, strict=True)
        if mask.sum() >= TRAIT_ITEMS and (~mask).sum() >= SHARED_ITEMS + TRAIT_ITEMS + plan.top
    }
    sizes = {"pairs": PAIRS, "shared_items": SHARED_ITEMS, "trait_items": TRAIT_ITEMS}
    return {"trait": trait, **sizes, "values": found}


def is_personal(model: Model) -> bool:
    """Whether a history changes the scores at all. A trainer that fell back keeps its kind of model."""
    popular = model.personal[np.argsort(-model.popularity[model.personal])[:_MOST_VALUES]]
    probes = np.append(-1, popular)[:, None]
    scores = model.personal_scores(Users.of(as_matrix(probes, len(model.popularity))))
    return not np.allclose(scores, scores[0], rtol=1e-6, atol=0)


def _compare(top: Top, plan: AuditPlan, mask: np.ndarray, rng: np.random.Generator) -> dict[str, Any]:
    def draw(among: np.ndarray, count: int) -> np.ndarray:
        items = np.flatnonzero(among)
        items = items[np.argsort(-plan.popularity[items], kind="stable")[:_MOST_ITEMS]]
        chances = plan.popularity[items] / plan.popularity[items].sum()
        return np.array([rng.choice(items, count, replace=False, p=chances) for _ in range(PAIRS)])

    plain = draw(~mask, SHARED_ITEMS + TRAIT_ITEMS)
    marked = np.hstack([plain[:, :SHARED_ITEMS], draw(mask, TRAIT_ITEMS)])
    without, with_ = (
        top(Users.of(as_matrix(profiles, len(mask))), plan.top)[0] for profiles in (plain, marked)
    )

    def describe(lists: np.ndarray) -> dict[str, float | None]:
        risk = float(list_mean(lists, plan.risk.scores).mean()) if plan.risk else None
        return {"trait_share": float(list_mean(lists, mask).mean()), "risk": risk}

    common = (as_matrix(without, len(mask)) * as_matrix(with_, len(mask))).nnz
    overlap = common / max(1, np.count_nonzero(with_ >= 0))
    return {"overlap": overlap, "without": describe(without), "with": describe(with_)}
