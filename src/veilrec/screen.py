"""Text from a user's files, on its way to a terminal or a page."""

import io
import math
import re
from collections.abc import Sequence
from typing import Any

# Controls other than tab and newline, marks that reorder a line, and what UTF-8 or XML cannot hold.
_UNSAFE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")
_MOST_DECIMALS = 5
_METRICS = {"ndcg": "NDCG", "mrr": "MRR", "er": "Target's exposure"}


def visible(text: str) -> str:
    r"""With each character that a terminal would obey spelt out, as in `\x1b`."""
    return _UNSAFE.sub(lambda found: found[0].encode("unicode_escape").decode(), text)


class Exact(str):
    """Data for other programs. A `SafeStream` that leads to a file leaves it as it is."""


class SafeStream:
    """Standard output or error that makes all text `visible`, and is UTF-8 unless it is a terminal."""

    def __init__(self, stream: Any) -> None:
        if isinstance(stream.buffer, io.RawIOBase):
            # Under PYTHONUNBUFFERED, Python ignores a write that is cut short. A buffer reports it.
            stream = open(stream.fileno(), "w", 1, stream.encoding, closefd=False)  # noqa: SIM115
        stream.reconfigure(
            encoding=stream.encoding if stream.isatty() else "utf-8", errors="backslashreplace"
        )
        # rich writes to this attribute, so help and progress bars keep their own colours and cursor moves.
        self.rich_proxied_file = stream

    def write(self, text: str) -> int:
        # A terminal or a pipe, which may end on one, cannot seek.
        is_exact = isinstance(text, Exact) and self.seekable() and not self.isatty()
        return self.rich_proxied_file.write(text if is_exact else visible(text))

    def __getattr__(self, name: str) -> Any:
        return getattr(self.rich_proxied_file, name)


def table(rows: Sequence[Sequence[str]]) -> list[str]:
    """Lines in which each row's name is aligned left, and its other cells right."""
    rows = [[visible(cell) for cell in row] for row in rows]
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    return ["  ".join([name.ljust(first), *map(str.rjust, cells, widths)]).rstrip() for name, *cells in rows]


def decimals(*values: float | None, least: int = 3) -> str:
    """A format that shows three digits of the largest of these, as the figures of sparse data need."""
    largest = max((abs(value) for value in values if value and math.isfinite(value)), default=1)
    return f".{max(least, min(_MOST_DECIMALS, 2 - math.floor(math.log10(largest))))}f"


def metric_name(key: str) -> str:
    """ndcg@10 as NDCG@10."""
    name, at, cutoff = key.partition("@")
    return _METRICS.get(name, name.replace("_", " ").capitalize()) + at + cutoff
