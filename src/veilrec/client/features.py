"""Public item attributes, for choosing items by name and for scoring those that the model has not learned."""

import warnings
from collections.abc import Sequence

import numpy as np
from scipy.sparse import csr_array, diags_array, hstack

from veilrec.client.options import RecommendOptions
from veilrec.data.attributes import read_attributes, read_vectors, with_vectors
from veilrec.data.dataset import Catalogue, canonical_order
from veilrec.data.labels import label_matrix, labels_of
from veilrec.data.load import load_candidates
from veilrec.data.options import DataOptions
from veilrec.data.spelling import check_same_ids
from veilrec.data.vectors import VECTORS
from veilrec.errors import DataError, SettingsError
from veilrec.evaluation.fairness import column_named


def with_item_table(catalogue: Catalogue, options: DataOptions, *, new_items: bool) -> Catalogue:
    """The catalogue with `options.items` and `item_vectors`. New items go last, so that no place moves."""
    if options.items is None and options.item_vectors is None:
        return catalogue
    is_table = options.items is not None
    table = read_attributes(options.items, "item", options) if is_table else read_vectors(options)
    check_same_ids(table.source, table.rows, catalogue.ids)
    added = canonical_order(table.rows.keys() - catalogue.positions.keys()) if new_items else ()
    catalogue = table.laid_over(catalogue, added)
    return with_vectors(catalogue, options) if is_table else catalogue


def matching(catalogue: Catalogue, rules: Sequence[str]) -> np.ndarray:
    """A mask of the items that match any COLUMN=VALUE. A rule that matches none is taken for a typo."""
    found = np.zeros(len(catalogue), bool)
    columns = {"item": catalogue.ids} | catalogue.attributes
    for rule in rules:
        name, equals, value = (part.strip() for part in rule.partition("="))
        if not equals:
            raise SettingsError(f"cannot read {rule!r}; write COLUMN=VALUE, such as genres=Horror or item=42")
        column = column_named(name, columns, "items")
        if column == "item":
            texts = catalogue.positions.keys() & {value}
        else:
            wanted = value.casefold()
            near = (text for text in set(columns[column]) if wanted in text.casefold())
            texts = {text for text in near if wanted in (text.casefold(), *labels_of(text.casefold()))}
        if not texts:
            raise SettingsError(f"no item has {column} {value!r}; check its spelling")
        found |= np.fromiter(map(texts.__contains__, columns[column]), bool, len(found))
    return found


def offered(catalogue: Catalogue, options: RecommendOptions) -> np.ndarray:
    """A mask of the candidates. An unknown one cannot be ranked, which the caller must hear."""
    given = load_candidates(options.candidates, catalogue, options)
    if (read := given.description).unmatched:
        problem = f"candidates in {read.source} that the model lacks: {read.misses}; --items can add them"
        if not given.matrix.nnz:
            raise DataError(problem)
        warnings.warn(problem, stacklevel=4)
    return given.used_items()


def item_features(catalogue: Catalogue) -> csr_array:
    """A unit row for each item: its labels and title words that another item shares, weighted by rarity."""
    if "_features" not in vars(catalogue):
        vars(catalogue)["_features"] = _features(catalogue)
    return vars(catalogue)["_features"]


def _features(catalogue: Catalogue) -> csr_array:
    named = catalogue.attributes.items()
    columns = [label_matrix(name, column) for name, column in named if name not in ("risk", VECTORS)]
    matrix = hstack([csr_array((len(catalogue), 0)), *columns], "csr")
    counts = matrix.sum(0)
    useful = np.flatnonzero((counts > 1) & (counts < len(catalogue)))
    if not len(useful):
        raise SettingsError("the items have no features in common, such as genres; give some with --items")
    weighted = matrix[:, useful] @ diags_array(np.log(len(catalogue) / counts[useful]))
    norms = np.sqrt(weighted.power(2).sum(1)).clip(min=1e-9)
    return csr_array(diags_array(1 / norms) @ weighted, dtype=np.float32)
