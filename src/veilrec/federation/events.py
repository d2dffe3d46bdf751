"""A party's log: one JSON object a line, in its folder and on standard error."""

import contextlib
import datetime
import json
import sys
from pathlib import Path
from typing import Any


class Events:
    """An aggregator logs only what is public: ids, counts and budgets. A device's log stays with it."""

    def __init__(self, path: Path) -> None:
        self._path = path

    def __call__(self, event: str, **fields: Any) -> None:
        time = datetime.datetime.now(datetime.UTC).isoformat(timespec="milliseconds")
        line = json.dumps({"time": time, "event": event, **fields}) + "\n"
        with self._path.open("a") as file:
            file.write(line)
        sys.stderr.write(line)

    def read(self, *names: str) -> list[dict[str, Any]]:
        """The events with these names, or all. A line that a crash cut short is skipped."""
        entries = []
        for line in self._path.read_bytes().splitlines() if self._path.exists() else []:
            with contextlib.suppress(ValueError, KeyError, TypeError):
                if (entry := json.loads(line))["event"] in names or not names:
                    entries.append(entry)
        return entries
