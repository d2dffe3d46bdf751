"""Read interactions from wherever they are."""

import re
from collections.abc import Callable, Collection, Set
from dataclasses import replace
from itertools import compress, repeat
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
from scipy.sparse import csr_array, issparse

from veilrec.data import download
from veilrec.data.attributes import (
    DEFAULTS,
    AttributeTable,
    key_column,
    read_attributes,
    read_vectors,
    with_vectors,
)
from veilrec.data.dataset import Catalogue, Dataset, Description, binary_matrix, canonical_order
from veilrec.data.files import locate
from veilrec.data.interactions import SOLE_USER, from_matrix, from_table, k_core, kept_rows, rated_at_least
from veilrec.data.layouts import recognise
from veilrec.data.limits import check_size
from veilrec.data.lists import exploded, holds_lists, in_order
from veilrec.data.names import USUAL_NAMES, simplify
from veilrec.data.options import DataOptions, NamedFrame
from veilrec.data.roles import check_guess, history_roles, interaction_roles
from veilrec.data.sources import PATH_TYPES, plain_cell, read_table
from veilrec.data.spelling import check_same_ids
from veilrec.data.synthetic import generate
from veilrec.data.titles import id_or_title, with_catalogue_ids
from veilrec.data.vectors import VECTORS
from veilrec.errors import DataError

_ID_NAMES = USUAL_NAMES["user"] + USUAL_NAMES["item"]


def load(source: Any, options: DataOptions = DEFAULTS) -> Dataset:
    """Training data, filtered as the options say and joined with its user and item tables.

    `source` is a file, a folder, a known name such as "ml-1m", "synthetic" or "synthetic:users=1000,...",
    a pandas or polars frame, a scipy sparse matrix or a Dataset.
    """
    source, user_table, item_table = _resolve(source)
    dataset = _read(source, options, training=True)
    name = dataset.description.source
    if options.min_rating is not None and dataset.ratings is None:
        raise DataError(f"--min-rating needs ratings, and {name} has none; name them with --rating-column")
    dataset = rated_at_least(dataset, options)
    if item_table := options.items or item_table:
        dataset = _with_items(dataset, read_attributes(item_table, "item", options), options)
        dataset = replace(dataset, catalogue=with_vectors(dataset.catalogue, options))
        if options.item_vectors and (lacking := dataset.catalogue.attributes[VECTORS].count("")):
            dataset = replace(
                dataset, description=dataset.description.noting(f"items with no vector: {lacking:,}")
            )
    elif options.item_vectors:
        dataset = _with_items(dataset, read_vectors(options), options)
    elif options.listed_only:
        raise DataError("--listed-only needs a table of the items; give one with --items")
    dataset = dataset.keep_items(dataset.known_items())
    if options.k_core > 1:
        dataset = k_core(dataset, options.k_core)
    if not dataset.matrix.nnz:
        raise DataError(f"no interactions to use in {dataset.description}")
    return _with_users(dataset, options.users or user_table, options)


def load_histories(
    source: Any,
    catalogue: Catalogue,
    options: DataOptions = DEFAULTS,
    *,
    keep_unknown: bool = False,
    periods: Callable[[np.ndarray], np.ndarray] | None = None,
) -> Dataset:
    """Users' histories on a model's catalogue. Every user is kept, even with nothing left.

    A list, array or Series of item ids, or a file with no user column, is one user. Titles can stand in
    for ids. The k-core filter and the item table do not apply. With `keep_unknown`, other items follow the
    catalogue's.
    """
    # A pandas Series may hold ratings under an index of items, or lists under an index of users.
    if hasattr(source, "iloc") and _is_vector(source) and simplify(str(source.index.name)) in _ID_NAMES:
        source = source.to_frame()
    if _is_list(source):
        return _listed_history(source, catalogue, keep_unknown=keep_unknown)
    source, user_table, _ = _resolve(source)
    dataset = _read(source, options, catalogue, strict=not options.inherits("keep"), periods=periods)
    check_same_ids(dataset.description.source, dataset.catalogue.ids, catalogue.ids)
    dataset = rated_at_least(dataset, options)
    seen = dataset.matrix if dataset.unliked is None else dataset.matrix + dataset.unliked
    given = compress(dataset.catalogue.ids, np.bincount(seen.indices, minlength=seen.shape[1]))
    unmatched = tuple(item for item in given if item not in catalogue.positions)
    dataset = replace(dataset, description=replace(dataset.description, unmatched=unmatched))
    catalogue = Catalogue(catalogue.ids + unmatched) if keep_unknown else catalogue
    return _with_users(_on_catalogue(dataset, catalogue), options.users or user_table, options)


def load_candidates(source: Any, catalogue: Catalogue, options: DataOptions) -> Dataset:
    """Items as one user's history, from a list or from a table with a row for each."""
    if _is_list(source):
        return _listed_history(source, catalogue)
    table = read_table(source, options, catalogue.positions)
    ids = table.distinct_ids(key_column(table, "item", options))
    return _listed_history(ids, catalogue, table.source)


def _is_list(source: Any) -> bool:
    return isinstance(source, list | tuple | Set | range | pl.Series) or _is_vector(source)


def _is_vector(source: Any) -> bool:
    return getattr(source, "ndim", None) == 1 and not issparse(source)


def load_rows(source: Any, options: DataOptions, catalogue: Catalogue | None = None) -> Dataset:
    """Interactions that pass the rating threshold, on their own ids and with no tables joined.

    Given a catalogue, a list of its items with no user column is one user's.
    """
    dataset = rated_at_least(_read(_resolve(source)[0], options, catalogue, strict=False), options)
    return dataset.likers().keep_items(dataset.used_items())


def _listed_history(
    items: Collection[object], catalogue: Catalogue, name: str = "the list", *, keep_unknown: bool = False
) -> Dataset:
    """Oldest first, so an item's time is its last place. A set has no order."""
    given = (id_or_title(str(plain_cell(item)).strip(), catalogue) for item in items)
    places = {item: place for place, item in enumerate(given, 1)}
    unmatched = tuple(item for item in places if item not in catalogue.positions)
    if unmatched:
        check_same_ids(name, places, catalogue.ids)
    if keep_unknown:
        catalogue = Catalogue(catalogue.ids + tuple(filter(None, unmatched)))
    known = sorted(places.keys() & catalogue.positions.keys(), key=catalogue.positions.__getitem__)
    columns = np.array([catalogue.positions[item] for item in known], np.int32)
    description = Description(name, len(items), duplicates=len(items) - len(places), unmatched=unmatched)
    return Dataset(
        (SOLE_USER,),
        catalogue,
        binary_matrix(columns, np.array([len(known)]), len(catalogue)),
        times=None if isinstance(items, Set) else np.array([places[item] for item in known], float),
        description=description.dropping("item not in the catalogue", len(places) - len(known)),
    )


def _resolve(source: Any) -> tuple[Any, Any, Any]:
    """The interactions, and the user and item tables that come with them."""
    if isinstance(source, str) and source.partition(":")[0] == "synthetic" and not Path(source).exists():
        return _synthetic(source), None, None
    if isinstance(source, str) and source in download.SHA256 and not Path(source).exists():
        source = download.fetch(source)
    if isinstance(source, NamedFrame) or not isinstance(source, PATH_TYPES):
        return source, None, None
    path = locate(source)
    return recognise(path) if path.is_dir() else (path, None, None)


def _synthetic(name: str) -> Dataset:
    sizes = {}
    for setting in filter(None, name.partition(":")[2].split(",")):
        match = re.fullmatch(r"\s*(users|items|rows|seed)=(\d(?:_?\d){0,18})\s*", setting)
        if not match:
            raise DataError(
                f"cannot read {setting!r}; write synthetic:users=1000,items=500,rows=50000,seed=0"
            )
        sizes[match[1]] = int(match[2])
    return generate(**sizes)


def _read(
    source: Any,
    options: DataOptions,
    catalogue: Catalogue | None = None,
    *,
    training: bool = False,
    strict: bool = True,
    periods: Callable[[np.ndarray], np.ndarray] | None = None,
) -> Dataset:
    """Given a catalogue, the rows are histories. If `strict`, every --keep rule must match."""
    if isinstance(source, Dataset):
        return source
    if issparse(source):
        if options.keep and strict:
            raise DataError("--keep needs a table with that column, and a sparse matrix has none")
        return from_matrix(source, options)
    if catalogue is None:
        table = read_table(source, options, (), options.line_per_user)
        roles = interaction_roles(table, options)
    else:
        table = read_table(source, options, catalogue.positions, options.line_per_user)
        roles = history_roles(table, options, catalogue)
    listed = holds_lists(table, roles["item"], options)
    check_guess(table, roles, options, training=training and not listed)
    if listed:
        table = exploded(table, roles)
    kept = kept_rows(table, options, strict=strict)
    # SASRec's pairs have no times but their order, which in other such files means nothing.
    is_ordered = not table.header and len(table.columns) == 2 and options.split != "random"
    if listed or is_ordered or (catalogue is not None and len(table.columns) == 1):
        table, roles = in_order(table, roles)
    if catalogue is not None:
        table, roles = with_catalogue_ids(table, roles, catalogue)
    return from_table(table, roles, options, kept, periods)


def _with_users(dataset: Dataset, source: Any, options: DataOptions) -> Dataset:
    if source is None:
        return dataset
    table = read_attributes(source, "user", options)
    table.check_fits(dataset.users)
    return replace(
        dataset,
        user_attributes=dataset.user_attributes | table.aligned(dataset.users),
        description=dataset.description.noting(*table.gaps(dataset.users, "users")),
    )


def _with_items(dataset: Dataset, table: AttributeTable, options: DataOptions) -> Dataset:
    own = dataset.catalogue
    known = tuple(compress(own.ids, dataset.known_items()))
    table.check_fits(known)
    description = dataset.description.noting(*table.gaps(known, "items"))
    ids = canonical_order([*(() if options.listed_only else known), *table.rows])
    check_size(table.source, items=len(ids))
    earlier = AttributeTable(description.source, own.positions, own.attributes).aligned(ids)
    listed = np.array([item in table.rows for item in ids])
    catalogue = Catalogue(ids, earlier | table.aligned(ids))
    if dataset.listed is not None and not options.listed_only:
        listed[[catalogue.positions[item] for item in compress(own.ids, dataset.listed)]] = True
    return replace(_on_catalogue(dataset, catalogue), listed=listed, description=description)


def _on_catalogue(dataset: Dataset, catalogue: Catalogue) -> Dataset:
    """The same interactions with the catalogue's columns, less those of items outside it."""
    places = np.fromiter(map(catalogue.positions.get, dataset.catalogue.ids, repeat(-1)), np.int32)
    inside = places[dataset.matrix.indices] >= 0
    description = dataset.description.dropping("item not in the catalogue", int((~inside).sum()))
    kept = dataset.keep_interactions(inside)
    shape = (len(kept.users), len(catalogue))
    moved = csr_array((np.arange(kept.matrix.nnz), places[kept.matrix.indices], kept.matrix.indptr), shape)
    moved.sort_indices()
    move = binary_matrix(places[places >= 0], places >= 0, len(catalogue))
    unliked = None if dataset.unliked is None else (dataset.unliked @ move).sorted_indices()
    return replace(
        kept,
        catalogue=catalogue,
        matrix=binary_matrix(moved.indices, np.diff(moved.indptr), len(catalogue)),
        ratings=None if kept.ratings is None else kept.ratings[moved.data],
        times=None if kept.times is None else kept.times[moved.data],
        listed=np.ones(len(catalogue), bool),
        unliked=unliked,
        description=description,
    )
