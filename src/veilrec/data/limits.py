"""The largest inputs that the data layer accepts."""

from veilrec.errors import DataError

MAX_FILE_BYTES = 2 * 2**30
MAX_COLUMNS = 5_000
MAX_LINE_BYTES = 1_000_000
MAX_ROWS = 200_000_000
MAX_CELLS = 1_000_000_000
MAX_USERS = 50_000_000
MAX_ITEMS = 5_000_000


def check_size(source: str, *, users: int = 0, items: int = 0, rows: int = 0, columns: int = 0) -> None:
    for name, count, limit in (
        ("users", users, MAX_USERS),
        ("items", items, MAX_ITEMS),
        ("rows", rows, MAX_ROWS),
        ("columns", columns, MAX_COLUMNS),
        ("cells", rows * columns, MAX_CELLS),
    ):
        if count > limit:
            raise DataError(f"{source} has more than the limit of {limit:,} {name}; use a part of it")


def long_line(source: str, line: int) -> DataError:
    return DataError(f"{source}, line {line}: longer than the limit of {MAX_LINE_BYTES:,} bytes")


def check_bytes(source: str, size: int) -> None:
    if size > MAX_FILE_BYTES:
        raise DataError(
            f"{source} holds more than the limit of {MAX_FILE_BYTES / 2**30:g} GiB once unpacked; "
            "use a part of it, or pass a data frame or sparse matrix from Python"
        )
