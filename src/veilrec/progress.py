"""Progress on standard error."""

import sys
from typing import Self

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, TextColumn, TimeElapsedColumn, TimeRemainingColumn
from rich.progress import Progress as Bars

from veilrec.screen import visible


class Progress:
    """One bar that is reused for each stage, and lines that stay. A quiet one shows nothing."""

    def __init__(self, quiet: bool = True) -> None:
        # While a bar shows, rich would take a `SafeStream` for the terminal itself.
        file = getattr(sys.stderr, "rich_proxied_file", None)
        self._console = Console(
            file=file, stderr=True, quiet=quiet, markup=False, highlight=False, soft_wrap=True
        )
        self._bars = Bars(
            TextColumn("{task.description}", markup=False),
            BarColumn(),
            MofNCompleteColumn(),
            TimeElapsedColumn(),
            TimeRemainingColumn(),
            console=self._console,
            transient=True,
            redirect_stdout=False,
            disable=quiet or not (self._console.is_terminal or self._console.is_jupyter),
        )
        self._bar = self._bars.add_task("", visible=False)
        self._stage = ""

    def __enter__(self) -> Self:
        self._bars.start()
        return self

    def __exit__(self, *_: object) -> None:
        if not self._bars.disable:
            self._bars.stop()

    def say(self, line: str) -> None:
        self._console.print(visible(line))

    def show(self, stage: str, done: int, total: int) -> None:
        if stage != self._stage:
            self._stage = stage
            self._bars.reset(self._bar, description=visible(stage), visible=True)
            if self._bars.disable:
                self.say(stage)
        self._bars.update(self._bar, completed=done, total=total)
