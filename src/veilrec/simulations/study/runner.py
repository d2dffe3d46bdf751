"""Runs cells side by side, and keeps each as soon as it is done."""

import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from functools import partial

from veilrec.progress import Progress
from veilrec.simulations.hosting.workers import WorkerDied, Workers, core_count
from veilrec.simulations.study.cells import Cell, Record
from veilrec.simulations.study.sources import Splits
from veilrec.simulations.study.store import Store

Done = tuple[Cell, Record]


class Runner:
    """Cells run in other processes, so that a crash stops no other cell. `workers=1` is this process."""

    def __init__(
        self, splits: Splits, store: Store, workers: int | None, ray: str | None, progress: Progress
    ) -> None:
        self._splits, self._store, self._progress = splits, store, progress
        self._wanted, self._ray = workers, ray
        self._workers: Workers[Splits] | None = None

    def close(self) -> None:
        if self._workers:
            self._workers.close()
        self._workers = None

    def run(self, stage: str, labelled: Sequence[tuple[Cell, str]]) -> None:
        """Afterwards the store has a record of each cell."""
        waiting = {self._store.key(cell): (cell, label) for cell, label in labelled}
        everything = len(waiting)
        waiting = {key: own for key, own in waiting.items() if self._store.get(own[0]) is None}
        if kept := everything - len(waiting):
            self._progress.say(f"{stage}: {kept:,} of {everything:,} already done")
        started = time.monotonic()
        # Seed by seed, the cells done so far are a fair sample of those left. References are the slowest,
        # and would leave workers idle if they came last.
        cells = sorted(
            (cell for cell, _ in waiting.values()), key=lambda cell: (cell.settings.seed, not cell.reference)
        )
        for done, (cell, record) in enumerate(self._results(cells), 1):
            self._store.put(cell, record)
            left = timedelta(seconds=round((time.monotonic() - started) / done * (len(waiting) - done)))
            label, ndcg = waiting[self._store.key(cell)][1], f"ndcg@{cell.settings.top}"
            error = record.get("error")
            outcome = f"{ndcg} {record['metrics'][ndcg]:.4f}" if error is None else f"FAILED: {error}"
            self._progress.say(f"{stage} {kept + done}/{everything}, {left} left  {label}: {outcome}")

    def _results(self, cells: list[Cell]) -> Iterator[Done]:
        waiting = deque(cells)
        while waiting:
            out: dict[str, Cell] = {}
            try:
                yield from self._through_workers(waiting, out)
            except WorkerDied:
                self.close()
                yield from map(self._alone, out.values())

    def _alone(self, cell: Cell) -> Done:
        """After a crash, the way to tell the cell that caused it from those that were beside it."""
        try:
            (done,) = self._through_workers(deque([cell]), {})
        except WorkerDied as error:
            self.close()
            return cell, {"error": str(error)}
        return done

    def _through_workers(self, waiting: deque[Cell], out: dict[str, Cell]) -> Iterator[Done]:
        """`out` holds the cells that have been handed over and have not come back."""

        def jobs() -> Iterator[Callable[[Splits], tuple[str, Record]]]:
            while waiting:
                cell = waiting.popleft()
                out[key := self._store.key(cell)] = cell
                yield partial(_run, key, cell)

        count = min(self._wanted or core_count(), len(waiting))
        if self._workers and self._workers.count < count and not self._ray:
            self.close()
        if self._workers is None:
            self._workers = Workers(self._splits, count, self._ray, apart=self._wanted != 1)
        for key, record in self._workers.map(jobs()):
            yield out.pop(key), record


def _run(key: str, cell: Cell, splits: Splits) -> tuple[str, Record]:
    return key, cell.run(splits)
