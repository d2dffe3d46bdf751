"""What the calls return. Each result is a plain dict, with the contents of its JSON file."""

from typing import Any, Literal, TypedDict

from veilrec.training.run import Guarantee

Section = dict[str, Any]


class Plan(TypedDict):
    users: int
    items: int
    history_length: float
    model: str
    trainer: str
    clients: int
    visits: int | None
    privacy: Section
    head: int | None
    rank: int | None
    rounds: int
    steps: list[Section]
    bytes_up_per_client: int
    bytes_down_per_client: int
    estimate: str


class Limits(TypedDict):
    passed: bool
    checks: list[Section]


class Audit(TypedDict):
    veilrec: str
    mode: Literal["exact", "private"]
    guarantee: str
    spent: Section | None
    privacy: Guarantee
    top: int
    alpha: float
    lists: Section
    scored: Literal["run", "test", "history"]
    personal: bool
    notes: list[str]
    users: float
    accuracy: dict[str, float | None]
    popularity_baseline: dict[str, float | None]
    beyond_chance: Section
    fairness: Section
    health: Section
    catalogue: Section
    popularity: Section
    providers: Section
    intervals: Section | None
    limits: Limits
    puppets: Section


class Comparison(TypedDict):
    data: Section
    references: dict[str, Section]
    tests: list[Section]
    skipped: dict[str, str]
    privacy: str


class Feedback(TypedDict):
    settings: Section
    guarantee: str
    privacy: Guarantee
    top: int
    cycles: list[Section]


class Frontier(TypedDict):
    settings: Section
    data: Section
    environment: Section
    agents: list[Section]
    at_equal_reward: Section | None
    privacy: Guarantee | None
    evaluation: str
    seconds: float


class PrivacyAudit(TypedDict):
    claimed: Guarantee
    epsilon_lower_bound: float
    refuted: bool
    best_possible_bound: float
    canaries: int
    confidence: float
    settings: Section
