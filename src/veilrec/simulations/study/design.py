"""A study file, and the combinations of settings that it asks for."""

import itertools
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Self, get_args, get_origin

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, field_validator

from veilrec.data.options import DataOptions
from veilrec.errors import SettingsError
from veilrec.models.registry import trainer_name
from veilrec.options import parse
from veilrec.simulations.options import AttackOptions, AttackSettings, ComparisonOptions

MAX_CELLS = 100_000
NONE = "none"
MEASURING = ("group", "group_names", "alpha", "risk", "unknown_risk", "provider")
CONTEXT = ("data", *DataOptions.model_fields, "test", *MEASURING)
"""Cells can be compared, and share their references, when they agree on these."""

_ELSEWHERE = {
    "seed": "list the study's seeds, as in seeds = [0, 1, 2]",
    "workers": "pass --workers to the command",
    "ray": "pass --ray to the command",
    "top": "set it once, at the top of the file",
}

Grid = dict[str, Annotated[list[Any], Field(min_length=1)]]


class CellSettings(AttackSettings, ComparisonOptions):
    data: str
    attack: str = NONE


class Series(BaseModel):
    """Any other key is a setting that stays fixed."""

    model_config = ConfigDict(frozen=True, extra="allow")

    sweep: Grid = {}
    tune: Grid = {}


class StudyFile(Series):
    title: str = "Study"
    seeds: list[NonNegativeInt] = Field(default=[0, 1, 2], min_length=1)
    same_split: bool = False
    references: list[str] | None = None
    plugins: list[str] = []
    top: int = Field(default=10, ge=1)
    x: str | None = None
    pareto: tuple[str, str] = ("epsilon", "ndcg")
    pdf: bool = False
    series: dict[str, Series] = {}

    @field_validator("seeds", mode="before")
    @classmethod
    def _count_seeds(cls, seeds: Any) -> Any:
        if type(seeds) is int and seeds > MAX_CELLS:
            raise ValueError(f"a study has at most {MAX_CELLS:,} cells")
        return list(range(seeds)) if type(seeds) is int else seeds

    @field_validator("seeds")
    @classmethod
    def _distinct_seeds(cls, seeds: list[int]) -> list[int]:
        if len(set(seeds)) < len(seeds):
            raise ValueError("a repeated seed would count twice")
        return seeds


@dataclass(frozen=True, eq=False)
class Point:
    """One combination of settings, which is run once for each seed."""

    series: str
    swept: tuple[str, ...]
    settings: CellSettings
    candidates: tuple[tuple[dict[str, Any], CellSettings], ...] = ()
    """If it is tuned: each choice of values, and the settings with them. `settings` are the first's."""
    reference: bool = False

    def __str__(self) -> str:
        return describe(self.series, {name: getattr(self.settings, name, None) for name in self.swept})

    def as_reference(self, name: str) -> Self:
        context = self.settings.model_dump(include={*CONTEXT, "top"})
        swept = tuple(setting for setting in self.swept if setting in CONTEXT)
        return type(self)(name, swept, CellSettings(**context), reference=True)


def describe(series: str, values: Mapping[str, Any]) -> str:
    return ", ".join(filter(None, [series, *(f"{name} {spelt(value)}" for name, value in values.items())]))


def spelt(value: Any) -> str:
    if isinstance(value, list | tuple):
        return "|".join(map(spelt, value)) or NONE
    if isinstance(value, float):
        return f"{value:.12g}"
    return str(value).lower() if value is None or isinstance(value, bool) else str(value)


def points_of(study: StudyFile) -> list[Point]:
    """Every combination, each checked as far as that is possible without its data."""
    layouts = {name: _layout(study, name, own) for name, own in (study.series or {"": Series()}).items()}
    sizes = (math.prod(map(len, (sweep | tune).values())) for _, sweep, tune in layouts.values())
    if (cells := sum(sizes) * len(study.seeds)) > MAX_CELLS:
        raise SettingsError(f"this study has {cells:,} cells, past the limit of {MAX_CELLS:,}; split it")
    points: dict[str, Point] = {}
    for name, (fixed, sweep, tune) in layouts.items():
        for swept in _combinations(sweep):
            given = fixed | swept | {"top": study.top}
            try:
                candidates = tuple((choice, _settings(given | choice)) for choice in _combinations(tune))
            except SettingsError as error:
                raise SettingsError(": ".join(filter(None, [describe(name, swept), str(error)]))) from error
            settings = candidates[0][1]
            point = Point(name, tuple(sweep), settings, candidates if tune else ())
            points.setdefault(f"{name} {settings!r}", point)
    if all(point.settings.attack == NONE for point in points.values()):
        given_names = {name for point in points.values() for name in point.settings.model_fields_set}
        if idle := given_names & (AttackOptions.model_fields.keys() - {"attack"}):
            raise SettingsError(f"{min(idle)} has no effect, as no cell names an attack")
    return list(points.values())


def _layout(study: StudyFile, name: str, own: Series) -> tuple[dict[str, Any], Grid, Grid]:
    """A series' fixed, swept and tuned settings. Whatever it names replaces the study's use of that name."""
    shared, mine = _parts(study), _parts(own)
    taken = {setting for part in mine for setting in part}
    if common := taken.intersection(MEASURING):
        raise SettingsError(f"{min(common)} decides what is measured, so series {name!r} cannot have its own")
    fixed, sweep, tune = (
        {setting: value for setting, value in theirs.items() if setting not in taken} | ours
        for theirs, ours in zip(shared, mine, strict=True)
    )
    return fixed, sweep, tune


def _parts(series: Series) -> list[dict[str, Any]]:
    parts = [
        {name.replace("-", "_"): value for name, value in part.items()}
        for part in (series.model_extra or {}, series.sweep, series.tune)
    ]
    names = [name for part in parts for name in part]
    for name in names:
        if name in _ELSEWHERE:
            raise SettingsError(f"{name} is not a setting of a cell; {_ELSEWHERE[name]}")
        if name in StudyFile.model_fields:
            raise SettingsError(f"{name} belongs at the top of the study file, before any [table]")
        if names.count(name) > 1:
            raise SettingsError(f"{name} is given twice; fix it, sweep it or tune it")
        if name in parts[2] and name in (*CONTEXT, "epsilon", "delta"):
            raise SettingsError(f"{name} cannot be tuned, as accuracy is no reason to choose it; sweep it")
    for name, value in parts[0].items():
        if isinstance(value, list) and name in CellSettings.option_fields() and not _takes_list(name):
            raise SettingsError(f"{name} takes one value; to try several, move it under [sweep]")
    return parts


def _takes_list(name: str) -> bool:
    kind = CellSettings.option_fields()[name].annotation
    return any(get_origin(option) in (list, tuple) for option in (kind, *get_args(kind)))


def _combinations(grid: Grid) -> Iterator[dict[str, Any]]:
    return (dict(zip(grid, values, strict=True)) for values in itertools.product(*grid.values()))


def _is_none(value: Any) -> bool:
    """A data frame cannot be compared with text."""
    return isinstance(value, str) and value == NONE


def _settings(given: dict[str, Any]) -> CellSettings:
    """TOML has no null, so "none" stands for it. Sums are direct unless the defence must see updates."""
    if _is_none(given.get("test")):
        raise SettingsError("a study needs test rows; name a file of them, or leave test out")
    unset = {name for name, field in CellSettings.option_fields().items() if field.default is None}
    given = {name: value for name, value in given.items() if not (name in unset and _is_none(value))}
    settings = parse(CellSettings, given)
    sums = given.get("sums", "protocol" if settings.sees_updates else "direct")
    return settings.model_copy(update={"sums": sums, "trainer": trainer_name(settings)})
