"""Training and test data. The training side never depends on what the test items are."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy.sparse import csr_array

from veilrec.data.dataset import Dataset, binary_matrix, kept_lengths
from veilrec.data.options import DataOptions
from veilrec.data.spelling import check_same_ids
from veilrec.errors import DataError

USERS_PER_BLOCK = 4096
SHARED_CUT = "--split future cuts at a time that is read from everyone's rows"
_NO_CLOCK = (
    "the times only number each user's rows, so just long histories are tested; --split last tests all"
)


@dataclass(frozen=True, eq=False)
class Split:
    """`test` has train's rows. Columns past train's catalogue are items outside it, which count as misses."""

    train: Dataset
    test: csr_array | None
    is_later: bool = True
    """False if the test rows are known to be scattered through the histories."""

    @property
    def scored(self) -> Dataset:
        """The histories to make lists from. Their order foretells only rows that come after them."""
        return self.train if self.is_later else replace(self.train, times=None)

    def on_items(self, keep: np.ndarray | None) -> "Split":
        """With only the catalogue's items that a mask keeps, or with all."""
        if keep is None or keep.all():
            return self
        if self.test is None:
            return Split(self.train.keep_items(keep), None)
        outside = np.pad(~keep, (0, self.test.shape[1] - len(keep)), constant_values=True)
        test = self.test[:, np.argsort(outside, kind="stable")]
        test.sort_indices()
        return Split(self.train.keep_items(keep), test, self.is_later)


def hold_out(dataset: Dataset, options: DataOptions, seed: int | None = None) -> Split:
    """Hold out the rows that `options.split` names. Equal times are ordered at random.

    Every user stays, even with nothing left to train on. Only under `future` do a user's training rows depend
    on anyone else's, through the one point at which it cuts.
    """
    times = None if options.split == "random" else dataset.times
    if options.split != "random" and (times is None or np.isnan(times).any()):
        raise DataError(
            f"--split {options.split} needs a time on every row of {dataset.description.source}; "
            "name the column with --time-column, or use --split random"
        )
    rng, lengths = np.random.default_rng(seed), np.diff(dataset.matrix.indptr)
    if times is not None and options.split == "future":
        held = np.zeros(len(times), bool)
        held[np.lexsort((rng.random(len(times)), times))[len(times) * 9 // 10 :]] = True
        tested = held & np.repeat(kept_lengths(dataset.matrix, ~held) > 0, lengths)
    else:
        # Without the nudge, 0.29 x 100 would round down to 28.
        share = np.minimum((lengths * options.holdout + 1e-9).astype(int), lengths - 1)
        held = tested = _choose(dataset.matrix, 1 if options.split == "last" else share, times, rng)
    train, test = dataset.keep_interactions(~held), dataset.keep_interactions(tested).matrix
    described = train.description.noting(f"{test.nnz:,} held out ({options.split} split)")
    if times is not None and options.split == "future" and _are_places(dataset.matrix, times):
        described = described.noting(_NO_CLOCK)
    described = described.dropping("after the cut, of users with no earlier row", held.sum() - test.nnz)
    split = Split(replace(train, description=described), test, is_later=times is not None)
    return split.on_items(train.known_items())


def _are_places(matrix: csr_array, times: np.ndarray) -> bool:
    """Whether most users who have several rows count them up by one from the same start."""
    lengths = np.diff(matrix.indptr)
    starts, lengths = matrix.indptr[:-1][lengths > 0], lengths[lengths > 0]
    counted = np.maximum.reduceat(times, starts) - times.min(initial=np.inf) + 1 == lengths
    return bool(counted[lengths > 1].sum() > max(1, (lengths > 1).sum() / 2))


def _choose(
    matrix: csr_array, counts: np.ndarray | int, times: np.ndarray | None, rng: np.random.Generator
) -> np.ndarray:
    """A mask of `counts` entries of each user: the latest, or with no times, random ones."""
    held, cuts = np.zeros(matrix.nnz, bool), matrix.indptr[1:] - counts
    for first in range(0, matrix.shape[0], USERS_PER_BLOCK):
        bounds = matrix.indptr[first : first + USERS_PER_BLOCK + 1]
        start, stop, lengths = bounds[0], bounds[-1], np.diff(bounds)
        rows = np.repeat(np.arange(len(lengths)), lengths)
        order = np.argsort((rows << 48) | rng.integers(2**48, size=len(rows)))
        if times is not None:
            order = order[np.lexsort((times[start:stop][order], rows))]
        held[start + order[np.arange(start, stop) >= cuts[first + rows]]] = True
    return held


def with_test(train: Dataset, source: Any, options: DataOptions) -> Split:
    """Pair `train` with a test file. Rows that cannot be scored are counted in train's description."""
    # Imported here so that holding a Split does not load polars.
    from veilrec.data.load import load_rows

    tested = load_rows(source, options, train.catalogue if len(train.users) == 1 else None)
    name = tested.description.source
    check_same_ids(name, tested.users, train.users)
    check_same_ids(name, tested.catalogue.ids, train.catalogue.ids)
    user_rows = {user: row for row, user in enumerate(train.users)}
    rows = np.array([user_rows.get(user, -1) for user in tested.users], np.int32)
    columns = np.array([train.catalogue.positions.get(item, -1) for item in tested.catalogue.ids], np.int32)
    outside = columns < 0
    columns[outside] = len(train.catalogue) + np.arange(outside.sum())
    shape = (len(train.users), len(train.catalogue) + int(outside.sum()))

    pairs = tested.matrix.tocoo()
    known = rows[pairs.row] >= 0
    test = csr_array((pairs.data[known], (rows[pairs.row[known]], columns[pairs.col[known]])), shape=shape)
    test -= test * binary_matrix(train.matrix.indices, np.diff(train.matrix.indptr), shape[1])
    test.sort_indices()
    if not test.nnz:
        why = "its rows are all in the training data" if known.any() else "it has none of the training users"
        raise DataError(f"{name} leaves nothing to test: {why}")

    notes = [f"{test.nnz:,} test rows from {name}"]
    if strangers := int((rows < 0).sum()):
        notes.append(f"test users not scored, as they have no training rows: {strangers:,}")
    if repeats := int(known.sum()) - test.nnz:
        notes.append(f"test rows not scored, as they are also training rows: {repeats:,}")
    notes += [f"test rows dropped, {why}: {count:,}" for why, count in tested.description.dropped.items()]
    is_later = True
    if train.times is not None and tested.times is not None:
        last = np.full(len(train.users), -np.inf)
        np.fmax.at(last, train.matrix.nonzero()[0], train.times)
        is_later = bool(np.mean(tested.times[known] < last[rows[pairs.row[known]]]) < 0.5)
    return Split(replace(train, description=train.description.noting(*notes)), test, is_later)
