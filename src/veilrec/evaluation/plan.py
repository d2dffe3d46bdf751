"""What an audit measures: its plan, and each user's values from their own data, with their ranges.

In a private audit the plan is broadcast, so all of it must be public.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Annotated, Any, Self

import numpy as np
from pydantic import Field
from scipy.sparse import csr_array

from veilrec.data.dataset import Catalogue
from veilrec.errors import SettingsError
from veilrec.evaluation import exposure
from veilrec.evaluation.accuracy import accuracy
from veilrec.evaluation.fairness import check_groups, column_named
from veilrec.evaluation.health import Risk, risk_for
from veilrec.evaluation.options import LimitOptions
from veilrec.models.base import Popularity
from veilrec.privacy.fields import Allowed, Share, Text, mask, reals, record, require, size
from veilrec.privacy.groups import MAX_GROUPS
from veilrec.privacy.users import Users

USUAL_ALPHA = 0.95
_MOST_GENRES, _MOST_PROVIDERS = 64, 20


@dataclass(frozen=True, eq=False)
class AuditPlan:
    """`genres` and `providers` are items x groups masks. A `brief` audit spends all on NDCG and risk."""

    popularity: Annotated[np.ndarray, reals("items")]
    top: Annotated[int, Field(ge=1, le=10)] = 10
    group: Text | None = None
    group_names: Annotated[Sequence[Text], Field(max_length=MAX_GROUPS)] = ()
    risk: Annotated[Risk | None, record(Risk, optional=True)] = None
    alphas: Annotated[Sequence[Share], Field(min_length=1, max_length=2)] = (USUAL_ALPHA,)
    genres: Annotated[np.ndarray, mask("items", "genres")] | None = None
    provider: Text | None = None
    provider_names: Annotated[Sequence[Text], size("providers")] = ()
    providers: Annotated[np.ndarray, mask("provided", "providers")] = field(
        default_factory=lambda: np.zeros((0, 0), bool)
    )
    brief: bool = False

    def check_fields(self, allowed: Allowed) -> None:
        require(len(self.providers) == len(self.popularity) or self.providers.shape == (0, 0))

    @classmethod
    def of(
        cls,
        catalogue: Catalogue,
        popularity: np.ndarray,
        options: LimitOptions,
        *,
        group_names: Sequence[str] | None = None,
        provider: str | None = None,
        top: int = 10,
    ) -> Self:
        """`popularity` is the model's released one. `group_names` default to those in `options`."""
        names = options.named_groups if group_names is None else list(group_names)
        if options.group:
            check_groups(options.group, names)
        elif options.max_recgap is not None:
            raise SettingsError("--max-recgap needs groups to compare; name a user attribute with --group")
        columns = catalogue.attributes
        genres = columns.get("genres", ())
        if provider or any(columns.get("provider", ())):
            provider = column_named(provider or "provider", columns, "items")
        labels, providers = exposure.item_groups(columns[provider] if provider else (), _MOST_PROVIDERS)
        return cls(
            popularity=exposure.floored(popularity, len(catalogue)),
            top=top,
            group=options.group,
            group_names=names if options.group else (),
            risk=risk_for(catalogue, options, needed=options.max_cvar is not None),
            alphas=sorted({USUAL_ALPHA, options.alpha}),
            genres=exposure.item_groups(genres, _MOST_GENRES)[1] if any(genres) else None,
            provider=provider,
            provider_names=labels,
            providers=providers,
        )

    @property
    def ndcg(self) -> str:
        return f"ndcg@{self.top}"

    def state(self) -> dict[str, Any]:
        return vars(self) | {"risk": self.risk and vars(self.risk)}

    @classmethod
    def restore(cls, state: Mapping[str, Any]) -> Self:
        fields: dict[str, Any] = {**state, "risk": state["risk"] and Risk(**state["risk"])}
        return cls(**fields)


Top = Callable[[Users, int], tuple[np.ndarray, np.ndarray]]
"""Makes lists and their scores for users, as `Model.top` does."""

RISK_EDGES = np.linspace(0, 1, 51)
# Even near zero and logarithmic beyond, out to 10,000%.
_DELTA_EDGES = 25 * np.sinh(np.linspace(-6.7, 6.7, 97))
_HIDDEN = 0.2
# Users are of like activity if the lengths of their histories lie between the same two of these.
_ACTIVITY_EDGES = 2 ** np.arange(1, 10)
_OTHER_ACCURACY = ("recall", "precision", "hit_rate")


@dataclass(frozen=True, eq=False)
class Measure:
    """A value from `low` to `high`, averaged over the users for whom the measure `per` is 1 and not 0.

    With `edges` it is counted in a histogram instead, unless it is NaN. With a `width` it is a row of norm at
    most 1, which is summed as it is. `overall` and `by_group` weigh its claim on a private audit's budget.
    """

    overall: float
    by_group: float = 0.0
    low: float = 0.0
    high: float = 1.0
    per: str = "users"
    edges: np.ndarray | None = None
    width: int | None = None


def accuracy_names(plan: AuditPlan) -> list[str]:
    return [plan.ndcg, *(f"{name}@{plan.top}" for name in _OTHER_ACCURACY if not plan.brief)]


def measures(plan: AuditPlan) -> dict[str, Measure]:
    """RecGap and CVaR get most of the budget, since limits rest on them."""
    # Every mean is centred, so it takes on the noise in the number of users. CVaR magnifies that.
    found = {"users": Measure(0.15 if plan.risk else 0.03, 0.06), "tested": Measure(0.01, 0.04)}
    for name in accuracy_names(plan):
        found[name] = (
            Measure(0.02, 0.16, per="tested") if name == plan.ndcg else Measure(0.005, 0.015, per="tested")
        )
    if plan.risk:
        found["risk histogram"] = Measure(0.08, 0.06, edges=RISK_EDGES)
        found |= {"risk": Measure(0.005, 0.01), "unscored": Measure(0.005)}
    if plan.brief:
        return found
    found |= {f"popular {name}": Measure(0.004, per="tested") for name in accuracy_names(plan)}
    found["by activity"] = Measure(0, 0.06, per="tested", width=2 * (len(_ACTIVITY_EDGES) + 1))
    found |= {f"delta {name}": Measure(0.008, 0.014, edges=_DELTA_EDGES) for name in exposure.STATISTICS}
    found["novelty"] = Measure(0.005, high=float(exposure.surprisal(plan.popularity).max()) + 1e-9)
    if plan.genres is not None:
        found["diversity"] = Measure(0.005)
    for place in range(len(plan.provider_names)):
        weight = 0.015 / len(plan.provider_names)
        found[f"share {place}"] = found[f"reach {place}"] = Measure(weight)
        found[f"first {place}"] = Measure(weight, high=plan.top, per=f"reach {place}")
    return found


def measure(plan: AuditPlan, top: Top, users: Users) -> tuple[dict[str, np.ndarray], csr_array]:
    """Each of `measures` for each user, and their lists as a users x items matrix.

    Users with no test items hide part of their history, for the accuracy measures alone.
    """
    lists = top(users, plan.top)[0]
    tested = users if users.held_out is not None else with_latest_hidden(users)
    found: dict[str, np.ndarray] = {"users": np.ones(len(users))}
    tried = lists if tested is users else top(tested, plan.top)[0]
    found |= _accuracy(tried, tested, plan.top)
    if plan.risk:
        found["risk"] = found["risk histogram"] = exposure.list_mean(lists, plan.risk.scores)
        found["unscored"] = exposure.list_mean(lists, ~plan.risk.scored)
    shown = exposure.as_matrix(lists, len(plan.popularity))
    if plan.brief:
        return found, shown
    popular = _accuracy(Popularity.of(plan.popularity).top(tested, plan.top)[0], tested, plan.top)
    found |= {f"popular {name}": popular[name] for name in accuracy_names(plan)}
    band = np.eye(len(_ACTIVITY_EDGES) + 1)[np.searchsorted(_ACTIVITY_EDGES, tested.lengths, "right")]
    ndcg = found[plan.ndcg][:, None]
    found["by activity"] = np.hstack([band * ndcg, band * (1 - ndcg)]) * found["tested"][:, None]
    changes = exposure.deltas(shown, users.histories, plan.popularity)
    found |= {f"delta {name}": change for name, change in changes.items()}
    found["novelty"] = exposure.list_mean(lists, exposure.surprisal(plan.popularity))
    if plan.genres is not None:
        found["diversity"] = exposure.diversity(lists, plan.genres)
    for place, members in enumerate(plan.providers.T):
        found[f"share {place}"] = exposure.list_mean(lists, members)
        found[f"first {place}"] = exposure.first_position(lists, members)
        found[f"reach {place}"] = found[f"first {place}"] > 0
    return found, shown


def with_latest_hidden(users: Users) -> Users:
    """About a fifth of each history moves to `held_out`: its latest likes, and among equals random ones."""
    draws, owners = users.uniform_per_item(), np.repeat(np.arange(len(users)), users.lengths)
    cuts = users.histories.indptr[1:] - np.bincount(owners[draws < _HIDDEN], minlength=len(users))
    hidden = np.empty(len(draws), bool)
    hidden[np.lexsort((-draws, users.moments, owners))] = np.arange(len(draws)) >= cuts[owners]
    return replace(users.keeping(~hidden), held_out=users.keeping(hidden).histories)


def _accuracy(lists: np.ndarray, users: Users, cutoff: int) -> dict[str, np.ndarray]:
    scores = accuracy(lists, users.held_out, cutoff)
    tested = ~np.isnan(scores[f"ndcg@{cutoff}"])
    return {"tested": tested} | {name: np.nan_to_num(own) for name, own in scores.items()}
