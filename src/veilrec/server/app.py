"""The ServerApp. It gives its work a way to collect private sums, and nothing else."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from veilrec.flower import Context, Grid, ServerApp
from veilrec.privacy.private_sum import Collector
from veilrec.progress import Progress
from veilrec.server.aggregation import Aggregation
from veilrec.server.collector import GridCollector


@dataclass(frozen=True)
class Job:
    aggregation: Aggregation[Any]
    work: Callable[[Collector], object]
    progress: Progress = field(default_factory=Progress)
    timeout: float = 3600
    collector: Callable[[Grid], Collector] | None = None
    """A deployment brings its own, which survives crashes."""


def server_app(job_of: Callable[[Context], Job]) -> ServerApp:
    app = ServerApp()

    @app.main()
    def main(grid: Grid, context: Context) -> None:
        job = job_of(context)
        own = job.collector and job.collector(grid)
        job.work(own or GridCollector(grid, job.aggregation, job.progress, job.timeout))

    return app
