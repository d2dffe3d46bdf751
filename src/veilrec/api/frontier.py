"""`veilrec.frontier`."""

from pathlib import Path
from typing import Any

from veilrec.options import parse
from veilrec.progress import Progress
from veilrec.simulations.health.frontier import trace
from veilrec.simulations.health.options import FrontierOptions


def frontier(
    data: Any, *, config: str | Path | None = None, quiet: bool = False, **settings: Any
) -> dict[str, Any]:
    """Train the health agents, and return each one's reward and CVaR, as the contents of `frontier.json`."""
    options = parse(FrontierOptions, settings, config)
    with Progress(quiet) as progress:
        return trace(data, options, progress)
