"""What an audit measures. In a private audit the plan is broadcast, so all of it must be public."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, Self

import numpy as np
from pydantic import Field

from veilrec.data.dataset import Catalogue
from veilrec.errors import SettingsError
from veilrec.evaluation.exposure import floored, item_groups
from veilrec.evaluation.fairness import check_groups, column_named
from veilrec.evaluation.health import Risk, risk_for
from veilrec.evaluation.options import LimitOptions
from veilrec.privacy.fields import (
    Allowed,
    Share,
    Text,
    mask,
    reals,
    record,
    require,
    size,
)
from veilrec.privacy.groups import MAX_GROUPS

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
        provider_names, providers = item_groups(columns[provider] if provider else (), _MOST_PROVIDERS)
        return cls(
            popularity=floored(popularity, len(catalogue)),
            top=top,
            group=options.group,
            group_names=names if options.group else (),
            risk=risk_for(catalogue, options, needed=options.max_cvar is not None),
            alphas=sorted({USUAL_ALPHA, options.alpha}),
            genres=item_groups(genres, _MOST_GENRES)[1] if any(genres) else None,
            provider=provider,
            provider_names=provider_names,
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
