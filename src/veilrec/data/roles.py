"""Which column holds the user, the item, the rating and the time."""

import polars as pl

from veilrec.data.dataset import Catalogue
from veilrec.data.names import ALL_NAMES, simplify
from veilrec.data.options import DataOptions
from veilrec.data.table import Table
from veilrec.data.values import looks_like_dates
from veilrec.errors import DataError

ROLES = ("user", "item", "rating", "quantity", "time")
RATING = r"^(\d([.,]\d+)?|10([.,]0+)?)?$"
NUMBER = r"^[+-]?[\d., ]+([eE][+-]?\d+)?$"
UNIX_TIME = r"^(\d{8,}|\d{1,3}(\D\d{3}){2,}|\d\.\d+[eE]\+?(0?[89]|1\d))([.,]\d+)?$"
MOST_UNNAMED_COLUMNS = 8
Roles = dict[str, int]


def _chosen_roles(table: Table, options: DataOptions) -> Roles:
    roles = {
        role: table.chosen(choice)
        for role, choice in options.columns.items()
        if not options.inherits(f"{role}_column") or table.named(choice) is not None
    }
    if len(set(roles.values())) < len(roles):
        raise DataError(f"the options give one column of {table.source} two roles; choose one for each")
    return roles


def interaction_roles(table: Table, options: DataOptions) -> Roles:
    roles = _chosen_roles(table, options)
    if table.header:
        roles = _by_name(table, roles)
    else:
        if not roles:
            _refuse_possible_matrix(table)
            _refuse_possible_header(table)
        roles = _by_position(table, roles, ("user", "item"))
    return _require(table, roles, "user", "item")


def history_roles(table: Table, options: DataOptions, catalogue: Catalogue) -> Roles:
    """As for interactions, but one person's list needs no user column."""
    roles = _chosen_roles(table, options)
    if table.header:
        roles = _by_name(table, roles)
        if "item" not in roles and len(table.columns) == 1 and "user" not in roles:
            roles = {"item": 0}
        if "item" in roles and "user" not in roles:
            _refuse_possible_user_column(table, roles)
    elif "user" in roles or roles.get("item", 0) > 0:
        roles = _by_position(table, roles, ("user", "item"))
    elif "item" in roles or len(table.columns) == 1 or _lists_items(table, catalogue):
        roles = _by_position(table, roles, ("item",))
    elif set(table.text(0)) <= set(catalogue.attributes.get("title", ())):
        roles = {"item": 1} | roles
    else:
        _refuse_items_on_one_line(table, catalogue)
        roles = _by_position(table, roles, ("user", "item"))
    return _require(table, roles, "item")


def _require(table: Table, roles: Roles, *required: str) -> Roles:
    for role in required:
        if role not in roles:
            raise DataError(
                f"{table.source} has no {role} column among {table.labels()}; name it with --{role}-column"
            )
    return {role: roles[role] for role in ROLES if role in roles}


def _by_name(table: Table, roles: Roles) -> Roles:
    roles = dict(roles)

    def take(role: str, names: str) -> None:
        if role not in roles and (column := table.find(names)) is not None and column not in roles.values():
            roles[role] = column

    for role in ROLES:
        take(role, role)
    # A quantity that was chosen as the rating still nets out returns.
    if "rating" in roles and roles["rating"] == table.find("quantity"):
        roles["quantity"] = roles["rating"]
    if table.find("id") is None:
        take("item", "title")
    elif "user" not in roles:
        # Beside a user column, `id` is more likely the row's own.
        take("item", "id")
    return roles


def _by_position(table: Table, roles: Roles, ids: tuple[str, ...]) -> Roles:
    """Ids come first. Of the next two columns, dates or Unix times are times and other numbers ratings."""
    free = [column for column in range(len(table.columns)) if column not in roles.values()]
    wanted = [role for role in ids if role not in roles]
    roles = roles | dict(zip(wanted, free, strict=False))
    for column in free[len(wanted) :][:2]:
        sample = table.columns[column].head(1000).cast(pl.String, strict=False)
        if sample.str.contains(UNIX_TIME).all() or looks_like_dates(table, column):
            roles.setdefault("time", column)
        elif sample.str.contains(NUMBER).any():
            roles.setdefault("time" if "rating" in roles else "rating", column)
    return roles


def _refuse_possible_matrix(table: Table) -> None:
    if len(table.columns) > MOST_UNNAMED_COLUMNS:
        raise DataError(
            f"{table.source} has {len(table.columns):,} columns and no header; write one row for each user "
            "and item, not a matrix, or number the columns with --user-column and --item-column"
        )


def _refuse_possible_header(table: Table) -> None:
    """A first row of words that never recur may as well be a header of unusual names."""
    if len(table.columns) < 2 or table.lines is None:
        return
    first = [column[0] for column in table.columns]
    recurs = any((column == cell).sum() > 1 for column, cell in zip(table.columns, first, strict=True))
    if not recurs and not any(map(str.isdigit, "".join(first))):
        raise DataError(
            f"{table.source}: cannot tell whether {first[0][:40]!r}, {first[1][:40]!r} is a header; "
            "if so, name the columns with --user-column and --item-column, and if not, give them as 1 and 2"
        )


def _refuse_possible_user_column(table: Table, roles: Roles) -> None:
    """Several people's rows under an unusual column name must not merge into one history."""
    items_repeat = table.text(roles["item"]).is_duplicated().any()
    for column, name in enumerate(map(simplify, table.header or [])):
        if column in roles.values() or not name or (name in ALL_NAMES and name not in ("id", "name")):
            continue
        groups = table.text(column).n_unique()
        if groups > 1 and (items_repeat or (column < roles["item"] and groups < len(table))):
            raise DataError(
                f"{table.source} has no user column, but {table.label(column)!r} may be one; name it with "
                "--user-column, or remove it if the rows are all one person's"
            )


def _refuse_items_on_one_line(table: Table, catalogue: Catalogue) -> None:
    if len(table) != 1 or len(table.columns) < 3 or table.text(2).str.contains(RATING).all():
        return
    if all(table.text(column)[0] in catalogue.positions for column in range(3)):
        raise DataError(f"{table.source} seems to list items on one line; put each on a line of its own")


def _lists_items(table: Table, catalogue: Catalogue) -> bool:
    """Whether a table with no header starts with an item and its rating, date or title, not with a user."""
    pairs = pl.DataFrame({"first": table.text(0), "second": table.text(1)}).unique()
    first, second = pairs["first"], pairs["second"]
    known = pl.Series(catalogue.ids, dtype=pl.String).implode()
    if first.n_unique() < 0.75 * len(first) or not first.is_in(known).any():
        return False
    if second.str.contains(RATING).all() or second.is_in(known).sum() < first.is_in(known).sum() / 2:
        return True
    if len(table.columns) == 2 and len(first) > 1:
        raise DataError(
            f"{table.source} can be read as users and items, or as items and counts; add a header line, "
            "such as user,item"
        )
    return False
