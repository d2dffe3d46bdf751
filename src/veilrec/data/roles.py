"""Which column holds the user, the item, the rating and the time."""

from itertools import product

import polars as pl

from veilrec.data.dataset import Catalogue
from veilrec.data.names import ALL_NAMES, simplify
from veilrec.data.options import DataOptions
from veilrec.data.table import Roles, Table
from veilrec.data.titles import id_or_title
from veilrec.data.values import looks_like_dates
from veilrec.errors import DataError

ROLES = ("user", "item", "rating", "label", "quantity", "time")
RATING = r"^(\d([.,]\d+)?|10([.,]0+)?)?$"
NUMBER = r"^[+-]?[\d., ]+([eE][+-]?\d+)?$"
UNIX_TIME = r"^(\d{8,}|\d{1,3}(\D\d{3}){2,}|\d\.\d+[eE]\+?(0?[89]|1\d))([.,]\d+)?$"
COORDINATE = r"^-?\d{1,3}\.\d{4,}$"
IMPRESSIONS = r"^(\w+-[01] )+\w+-[01]$"
NO_IDS = {
    "times": r"^([89]\d{8}|1\d{9})(\d{3})?$|\d\d:\d\d",
    "dates": r"^(19|20)\d\d(0[1-9]|1[0-2])[0-3]\d$"
    r"|^(\d{4}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/. ](\d\d?|[A-Za-z]{3,9})[-/. ]\d\d(\d\d)?)$",
    "coordinates or other measures": r"^-?\d+\.\d\d+$",
}
MOST_UNNAMED_COLUMNS = 8
# A column with more values than this is no scale of ratings, and one with half as many may be.
FEW = 20
ROWS_TO_JUDGE = 200_000


def _chosen_roles(table: Table, options: DataOptions, *, inherit_numbers: bool) -> Roles:
    """A choice that is inherited from a run holds only if the table has that column."""
    numbers = map(str, range(1, len(table.columns) + 1)) if inherit_numbers else ()
    present = {*numbers, *map(simplify, table.header or [])}
    roles = {
        role: table.chosen(choice)
        for role, choice in options.columns.items()
        if simplify(choice) in present or not options.inherits(f"{role}_column")
    }
    if len(set(roles.values())) < len(roles):
        raise DataError(f"the options give one column of {table.source} two roles; choose one for each")
    return roles


def interaction_roles(table: Table, options: DataOptions) -> Roles:
    roles = _chosen_roles(table, options, inherit_numbers=table.find("item") is None)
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
    roles = _chosen_roles(table, options, inherit_numbers=_is_laid_out_as_trained(table, options, catalogue))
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
    elif _mostly_titles(table, catalogue):
        has_ids = _mostly_known(table, 1, catalogue) and not table.mostly(1, RATING)
        roles = {"item": 1} | roles if has_ids else _by_position(table, roles, ("item",))
    else:
        _refuse_items_on_one_line(table, catalogue)
        roles = _by_position(table, roles, ("user", "item"))
    return _require(table, roles, "item")


def _is_laid_out_as_trained(table: Table, options: DataOptions, catalogue: Catalogue) -> bool:
    """Whether the numbers of a run's columns lead to users with several rows, and to its items."""
    if table.find("item") is not None or not any(map(str.isdigit, options.columns.values())):
        return False
    roles = _by_position(table, _chosen_roles(table, options, inherit_numbers=True), ("user", "item"))
    if "user" not in roles or "item" not in roles or table.text(roles["user"]).is_unique().all():
        return False
    return _mostly_known(table, roles["item"], catalogue) and not table.mostly(roles["user"], RATING)


def _mostly_known(table: Table, column: int, catalogue: Catalogue) -> bool:
    sample = table.sample(column)
    return sum(own in catalogue.positions for own in sample) > len(sample) / 2


def _mostly_titles(table: Table, catalogue: Catalogue) -> bool:
    sample = table.sample(0)
    return sum(id_or_title(own, catalogue) != own for own in sample) > len(sample) / 2


def check_guess(table: Table, roles: Roles, options: DataOptions, *, training: bool) -> None:
    """Refuse ids that were taken by position and cannot be users and items, or a label that was missed."""
    guessed = [
        role for role in ("user", "item") if role not in options.columns or options.inherits(f"{role}_column")
    ]
    if table.header and training and "item" in guessed and not options.keep:
        _refuse_possible_label(table, roles)
    if table.header or "user" not in roles or not guessed:
        return
    if doubt := _doubt(table, roles, guessed, training):
        first = ", ".join(repr(str(column[0])[:30]) for column in table.columns[:MOST_UNNAMED_COLUMNS])
        lists = (
            ", or give --line-per-user if each line is a user and their items" if "two items" in doubt else ""
        )
        raise DataError(
            f"{table.source} has no header, and with users in {table.label(roles['user'])} and items in "
            f"{table.label(roles['item'])}, {doubt}. Its first row is {first}. Number the right columns "
            f"with --user-column and --item-column{lists}"
        )


def _doubt(table: Table, roles: Roles, guessed: list[str], training: bool) -> str | None:
    if any(table.mostly(column, IMPRESSIONS) for column in range(len(table.columns))):
        return (
            "this log of impressions, as in MIND, would be misread (only its column of histories can be used)"
        )
    for role, (kind, pattern) in product(guessed, NO_IDS.items()):
        if table.mostly(roles[role], pattern) and (kind != "times" or len(table) >= FEW):
            return f"the {role}s would be {kind}"
    if len(table) < FEW / 2:
        return None
    whole = pl.DataFrame({str(at): column for at, column in enumerate(table.columns)})
    rows, user, item = whole.head(ROWS_TO_JUDGE), str(roles["user"]), str(roles["item"])
    spare = [own for own in whole.columns if own not in (user, item, str(roles.get("time")))]
    rivals = [own for own in spare if rows[own].n_unique() > FEW]
    # A test file or a history may well have one item for each user.
    if (training or rivals) and all(
        part.n_unique([user, item]) < 1.05 * part[user].n_unique() for part in (rows, whole)
    ):
        return "hardly any user would have two items"
    if training and all(part[item].is_unique().all() for part in (rows, whole)) and len(table) > 5 * FEW:
        return "no item would have two users"
    for role in guessed if rivals and training else ():
        if all(part[str(roles[role])].n_unique() <= FEW / 2 for part in (rows, whole)):
            return f"there would be only {whole[str(roles[role])].n_unique()} {role}s"
    users = rows[user].n_unique()
    for own in rivals:
        if rows.n_unique([user, own]) == users > 1.5 * rows[own].n_unique():
            return f"the users may be orders or visits of those in {table.label(int(own))}"
    return None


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

    # A label counts beside the ratings, unless those were chosen.
    for role in [role for role in ROLES if role != "label" or "rating" not in roles]:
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
    """Ids come first. Dates or Unix times are times, and of two other numbers after the ids, the second."""
    free = [column for column in range(len(table.columns)) if column not in roles.values()]
    wanted = [role for role in ids if role not in roles]
    roles = roles | dict(zip(wanted, free, strict=False))
    rest, last_id = free[len(wanted) :], max(roles.get(role, 0) for role in ids)
    times = [at for at in rest if table.mostly(at, UNIX_TIME) or looks_like_dates(table, at)]
    if times:
        roles.setdefault("time", times[0])
    for column in [at for at in rest if at > last_id][:2]:
        numeric = table.sample(column).str.contains(NUMBER).any() and not table.mostly(column, COORDINATE)
        if numeric and column not in times:
            roles.setdefault("time" if "rating" in roles else "rating", column)
    return roles


def _refuse_possible_label(table: Table, roles: Roles) -> None:
    """Labels or returns under an unusual name must not all count as likes."""
    if len(table) < FEW or not roles.keys().isdisjoint(("rating", "label", "quantity")):
        return
    for column, values in enumerate(table.columns):
        if column in roles.values() or values.dtype.is_nested():
            continue
        sample = table.sample(column)
        binary = sample.str.contains(r"(?i)^([01]|true|false)$").all()
        signed = sample.str.contains(r"^-?\d+$").all() and sample.str.starts_with("-").any()
        if not (binary or signed):
            continue
        rows = pl.DataFrame({role: table.text(roles[role]) for role in ("user", "item")} | {"value": values})
        # A value that each user or each item keeps is an attribute.
        if all(rows.n_unique([role, "value"]) > rows[role].n_unique() for role in ("user", "item")):
            raise DataError(
                f"{table.source}: {table.label(column)!r} may say which rows are likes. If so, name it with "
                f"--rating-column; if every row is a like, give --item-column {roles['item'] + 1}"
            )


def _refuse_possible_matrix(table: Table) -> None:
    if len(table.columns) > MOST_UNNAMED_COLUMNS:
        raise DataError(
            f"{table.source} has {len(table.columns):,} columns and no header; write one row for each user "
            "and item, not a matrix, or number the columns with --user-column and --item-column, or give "
            "--line-per-user if each line is a user and their items"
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
    naming = {roles["item"], table.find("year")}
    items_repeat = (
        pl.DataFrame({str(at): table.text(at) for at in naming if at is not None}).is_duplicated().any()
    )
    for column, name in enumerate(map(simplify, table.header or [])):
        if column in roles.values() or not name or (name in ALL_NAMES and name not in ("id", "name")):
            continue
        if (
            looks_like_dates(table, column)
            or table.mostly(column, "://")
            or not all(table.text(column).mode())
        ):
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
