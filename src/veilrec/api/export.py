"""`veilrec.export`."""

from pathlib import Path

from veilrec.runs.export import write_export
from veilrec.runs.run import Run


def export(
    run: Run | str | Path,
    out: str | Path,
    *,
    public_catalogue: bool = False,
    not_private: bool = False,
    overwrite: bool = False,
) -> Run:
    """Write the part of a run that its guarantee covers to the folder `out`, which may be published.

    `load`, `recommend`, `similar` and `factors` accept that folder. A run that is not private is refused,
    unless `not_private` asks for an export that says so. `public_catalogue` declares that the items are
    public, for a run that took them from its data. `overwrite` replaces files that no export wrote.
    """
    opened = run.refreshed() if isinstance(run, Run) else Run.open(run)
    return write_export(
        opened, Path(out), public_catalogue=public_catalogue, not_private=not_private, overwrite=overwrite
    )
