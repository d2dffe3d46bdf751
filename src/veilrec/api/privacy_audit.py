"""`veilrec.privacy_audit`."""

from pathlib import Path
from typing import Any

from veilrec.data.load import load
from veilrec.options import parse
from veilrec.progress import Progress
from veilrec.simulations.canaries.audit import audit_privacy
from veilrec.simulations.canaries.options import CanarySettings


def privacy_audit(
    data: Any, *, config: str | Path | None = None, quiet: bool = False, **settings: Any
) -> dict[str, Any]:
    """Train with planted users, and return `epsilon_lower_bound` beside the `claimed` guarantee.

    `refuted` is true if the bound is above the claim, which shows a fault. No model is kept.
    """
    parsed = parse(CanarySettings, settings, config)
    with Progress(quiet) as progress:
        dataset = load(data, parsed)
        progress.say(f"Read {dataset.description}")
        return audit_privacy(dataset, parsed, progress)
