"""Made-up interactions of any size, for demonstrations and scale tests. No real person is behind them.

Items have a long-tailed popularity and a main genre. A user favours three genres, drawn from their group's
tastes, and picks mostly from those, popular items first.
"""

import numpy as np

from veilrec.data.dataset import Attributes, Catalogue, Dataset, Description, binary_matrix
from veilrec.data.limits import check_size
from veilrec.errors import DataError

GENRE_RISK = {
    "Action": 0.65,
    "Comedy": 0.15,
    "Crime": 0.7,
    "Documentary": 0.2,
    "Fantasy": 0.35,
    "Drama": 0.3,
    "Horror": 0.85,
    "Family": 0.05,
    "Sci-Fi": 0.45,
    "Romance": 0.1,
}
GENRES = tuple(GENRE_RISK)
GROUPS = ("A", "B")
MINORITY_SHARE = 0.3
# Chances that a pick comes from the first, second or third favourite genre. The rest ignore genre.
FAVOURITE_SHARES = (0.55, 0.22, 0.1)
ROWS_PER_BLOCK = 200_000
TASTE_ROUNDS = 12


def generate(users: int = 3000, items: int = 400, rows: int | None = None, seed: int = 0) -> Dataset:
    """Exactly `rows` distinct interactions (by default 40 a user), and at least one for every user."""
    if users < 1 or items < 2 or seed < 0:
        raise DataError("synthetic data needs at least 1 user and 2 items, and a seed of 0 or more")
    longest = items // 2
    rows = users * min(40, max(1, items // 5)) if rows is None else rows
    check_size("the synthetic data", users=users, items=items, rows=rows)
    if not users <= rows <= users * longest:
        raise DataError(
            f"synthetic data with {users:,} users and {items:,} items needs between {users:,} "
            f"and {users * longest:,} rows, not {rows:,}"
        )
    rng = np.random.default_rng(seed)
    item_at_rank = rng.permutation(items)
    groups = (rng.random(users) < MINORITY_SHARE).astype(int)
    lengths = _history_lengths(users, rows, longest, rng)
    step = max(1, ROWS_PER_BLOCK * users // rows)
    blocks = [
        _histories(lengths[first : first + step], groups[first : first + step], item_at_rank, rng)
        for first in range(0, users, step)
    ]
    return Dataset(
        users=tuple(map(str, range(users))),
        catalogue=Catalogue(tuple(map(str, range(items))), _item_attributes(np.argsort(item_at_rank), rng)),
        matrix=binary_matrix(np.concatenate(blocks), lengths, items),
        user_attributes={"group": tuple(GROUPS[group] for group in groups.tolist())},
        synthetic=True,
        description=Description(f"synthetic data (seed {seed})", rows),
        listed=np.ones(items, bool),
    )


def _history_lengths(users: int, rows: int, longest: int, rng: np.random.Generator) -> np.ndarray:
    activity = rng.lognormal(sigma=0.7, size=users)
    lengths = np.ones(users, np.int64)
    while missing := rows - lengths.sum():
        room = np.flatnonzero(lengths < longest)
        lengths[room] += rng.multinomial(missing, activity[room] / activity[room].sum())
        np.minimum(lengths, longest, out=lengths)
    return lengths


def _favourite_genres(groups: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Three distinct genres a user. One group leans to the even-numbered genres, the other to the odd."""
    leaning = 1.2 * (np.arange(len(GENRES)) % 2 == groups[:, None])
    return np.argsort(-(leaning + rng.gumbel(size=leaning.shape)))[:, : len(FAVOURITE_SHARES)]


def _histories(
    lengths: np.ndarray, groups: np.ndarray, item_at_rank: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Each user's sorted items, end to end. Picks that repeat are drawn again until every history is full."""
    items = len(item_at_rank)
    favourites = _favourite_genres(groups, rng)
    pairs, missing, rounds = np.empty(0, np.int64), lengths, 0
    while missing.any():
        user = np.repeat(np.arange(len(lengths)), missing)
        # A long history exhausts its genres, so the last few picks are uniform.
        by_taste = rounds < TASTE_ROUNDS
        rank = _ranks(user, favourites, items, rng) if by_taste else rng.integers(items, size=len(user))
        drawn = np.sort(user * items + item_at_rank[rank])
        drawn = drawn[np.diff(drawn, prepend=-1) > 0]
        place = np.searchsorted(pairs, drawn)
        new = np.append(pairs, -1)[place] != drawn
        pairs = np.insert(pairs, place[new], drawn[new])
        missing = missing - np.bincount(drawn[new] // items, minlength=len(lengths))
        rounds += 1
    return (pairs % items).astype(np.int32)


def _ranks(user: np.ndarray, favourites: np.ndarray, items: int, rng: np.random.Generator) -> np.ndarray:
    """Popularity ranks by Zipf's law with a flat head. Rank r belongs to genre r modulo their number."""
    head = len(GENRES) + items / 1000
    rank = (head * np.expm1(rng.random(len(user)) * np.log1p(items / head))).astype(np.int64)
    rank = np.minimum(rank, items - 1)
    choice = np.searchsorted(np.cumsum(FAVOURITE_SHARES), rng.random(len(user)))
    in_genre = rank - rank % len(GENRES) + favourites[user, choice % len(FAVOURITE_SHARES)]
    return np.where((choice < len(FAVOURITE_SHARES)) & (in_genre < items), in_genre, rank)


def _item_attributes(rank: np.ndarray, rng: np.random.Generator) -> Attributes:
    items = len(rank)
    main = rank % len(GENRES)
    second = np.where(rng.random(items) < 0.3, rng.integers(len(GENRES), size=items), main)
    risk = np.clip(rng.normal(np.array(list(GENRE_RISK.values()))[main], 0.12), 0, 1)
    scored = rng.random(items) < 0.85
    major = rng.random(items) < np.where(rank < items / 5, 0.8, 0.3)
    return {
        "title": tuple(f"Synthetic {GENRES[genre]} {item}" for item, genre in enumerate(main)),
        "genres": tuple(
            GENRES[a] if a == b else f"{GENRES[a]}|{GENRES[b]}" for a, b in zip(main, second, strict=True)
        ),
        "provider": tuple("major" if is_major else "independent" for is_major in major),
        "risk": tuple(f"{value:.3f}" if known else "" for value, known in zip(risk, scored, strict=True)),
    }
