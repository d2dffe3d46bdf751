"""The public keywords, with their defaults. Written by tools/keywords.py; do not edit."""

from collections.abc import Sequence
from typing import Any, Literal, TypedDict

Table = Any
"""A path or a data frame. `candidates` can also be a list of ids."""


class Reading(TypedDict, total=False):
    decimal: Literal["point", "comma"] | None
    encoding: str | None
    item_column: str | None


class Catalogue(Reading, total=False):
    item_vectors: Table


class ItemTable(Catalogue, total=False):
    items: Table


class History(Reading, total=False):
    date_format: str | None
    keep: list[str] | tuple[str, ...] | None
    line_per_user: bool  # False
    listed_only: bool  # False
    min_rating: float | None
    rating_column: str | None
    time_column: str | None
    user_column: str | None
    users: Table
    zeros: Literal["liked", "seen"] | None


class Data(History, total=False):
    holdout: float  # 0.2
    item_vectors: Table
    items: Table
    k_core: int  # 0
    split: Literal["random", "time", "last", "future"]  # random


class Lists(TypedDict, total=False):
    calibrate: float  # 0.0
    demote: list[str] | tuple[str, ...] | None
    demote_by: int  # 5
    discover: float  # 0.0
    exclude: list[str] | tuple[str, ...] | None
    max_item_risk: float | None
    opt_out: bool  # False
    risk_cap: float | None
    top: int  # 10


class DeviceLists(Lists, ItemTable, total=False):
    allow_seen: bool  # False
    candidates: Table
    explain: bool  # False
    risk: Table
    unknown_risk: float | None


class Recommend(DeviceLists, total=False):
    date_format: str | None
    holdout: float  # 0.2
    k_core: int  # 0
    keep: list[str] | tuple[str, ...] | None
    line_per_user: bool  # False
    listed_only: bool  # False
    min_rating: float | None
    rating_column: str | None
    split: Literal["random", "time", "last", "future"]  # random
    time_column: str | None
    user_column: str | None
    users: Table
    zeros: Literal["liked", "seen"] | None


class Compare(Data, total=False):
    cutoff: Sequence[int]
    negatives: int | None
    seed: int | None
    test: Table


class Privacy(TypedDict, total=False):
    aggregation: Literal["shares", "ckks", "plain"]  # shares
    delta: float | None
    epsilon: float  # 4.0
    helpers: int  # 1
    mechanism: Literal["gaussian", "laplace"]  # gaussian
    min_cohort: int | None
    noise_at: Literal["aggregators", "silo", "device"]  # aggregators
    participation: float  # 1.0
    visits: int | None


class Plan(Privacy, total=False):
    head: int | None
    model: str  # mf
    rank: int | None
    rounds: int | None
    silos: int | None
    start: Literal["spectral", "random"]  # spectral
    trainer: str | None


class Limits(TypedDict, total=False):
    alpha: float  # 0.95
    group: str | None
    group_names: str | None
    max_cvar: float | None
    max_recgap: float | None
    risk: Table
    unknown_risk: float | None


class Training(Privacy, Limits, total=False):
    adversary_column: str | None
    adversary_groups: list[str] | tuple[str, ...]
    adversary_weight: float  # 1.0
    amr: float  # 0.0
    apr: float  # 0.0
    beta: float  # 0.1
    clip: float | None
    defense: Literal["default", "none", "krum", "multi-krum", "median", "trimmed-mean", "detector"]  # default
    device: Literal["cpu", "cuda"]  # cpu
    gate_share: float  # 0.1
    head: int | None
    hidden: Sequence[int]
    input_dropout: float | None
    item_prior: bool  # True
    local_steps: int  # 10
    loss: Literal["pointwise", "bpr"]  # pointwise
    model: str  # mf
    optimizer: Literal["sgd", "adam"]  # sgd
    popularity_penalty: float  # 0.0
    rank: int | None
    rebalance: bool  # False
    rounds: int | None
    sampling_rate: float  # 0.1
    start: Literal["spectral", "random"]  # spectral
    step_scale: float  # 1.0
    tolerated: float  # 0.1
    trainer: str | None


class Simulated(Training, Data, total=False):
    dropout: float  # 0.0
    public_catalogue: bool  # False
    ray: str | None
    seed: int | None
    silo_column: str | None
    silo_skew: float  # 0.0
    silos: int | None
    sums: Literal["protocol", "direct"]  # protocol
    test: Table
    workers: int | None


class Train(Simulated, total=False):
    cutoff: Sequence[int]
    negatives: int | None


class Attack(Simulated, total=False):
    attack: str
    attackers: float  # 0.05
    bound: int  # 8
    encoder: str | None
    fillers: int | None
    goal: Literal["push", "bury", "degrade"] | None
    pictures: str | None
    target: str | None
    towards: Literal["score", "category"]  # score
    when: Literal["after", "before"]  # after


class PrivacyAudit(Simulated, total=False):
    canaries: int  # 2000
    confidence: float  # 0.95


class Feedback(Simulated, Lists, total=False):
    cycles: int  # 5
    provider: str | None


class Audit(Data, Lists, Limits, total=False):
    epsilon: float | None
    provider: str | None
    seed: int | None
    trait: str | None
    workers: int | None


class Frontier(Data, total=False):
    aggregation: Literal["shares", "ckks", "plain"]  # shares
    alpha: float  # 0.95
    average_lambda: Sequence[float]
    cvar_lambda: Sequence[float]
    delta: float | None
    epsilon: float | None
    genres: int  # 10
    per_genre: int  # 20
    risk: str | None
    seed: int | None
    updates: int | None
    workers: int | None


class Founding(Training, Catalogue, total=False):
    aggregator: list[str] | tuple[str, ...]
    card: list[str] | tuple[str, ...]
    devices: int  # 0
    max_message_mb: int | None
    max_rounds: int | None
    min_rating: float | None
    period_days: float | None
    reply_jitter: float  # 0.2
    server: str  # 127.0.0.1:8700
    silos: bool  # False
    total_epsilon: float | None
    users_each: int  # 1


class Job(TypedDict, total=False):
    abandon: bool  # False
    aggregator: list[str] | tuple[str, ...]
    join_rate: int  # 100
    listen: str | None
    metrics: str | None
    patience: float  # 3600
    quorum: float  # 0.25
    round_timeout: float | None
    target: int | None
    wait: float  # 30


class AuditJob(Job, Limits, Reading, total=False):
    pass
