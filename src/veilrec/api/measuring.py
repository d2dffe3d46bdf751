"""Calls that measure models and their guarantee."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from veilrec.api.lists import load
from veilrec.data.load import load as load_data
from veilrec.options import parse
from veilrec.progress import Progress
from veilrec.simulations.attacks.running import simulate_attack
from veilrec.simulations.audit import audit_run
from veilrec.simulations.canaries import audit_privacy
from veilrec.simulations.feedback import feedback_loop
from veilrec.simulations.health.frontier import trace
from veilrec.simulations.health.options import FrontierOptions
from veilrec.simulations.options import (
    AttackSettings,
    AuditSettings,
    CanarySettings,
    FeedbackSettings,
    SimulationOptions,
    SplitSettings,
)
from veilrec.simulations.references import comparison
from veilrec.simulations.study.running import Study, run_study
from veilrec.training.run import Run


def audit(
    run: Run | str | Path,
    history: Any,
    test: Any = None,
    *,
    config: str | Path | None = None,
    quiet: bool = False,
    **options: Any,
) -> dict[str, Any]:
    """Whom a model serves badly and whom it exposes to harm, as the contents of `audit.json`.

    `history` and `test` are files, data frames or sparse matrices. `options` are those of `veilrec audit`,
    such as `group="gender"`. The figures are exact, and outside the guarantee, unless `epsilon` is given.
    With no `test`, the data that the run was trained on is scored on the rows that training held out.
    A stored run gets `audit.json` and `report.html`, or `exact-audit.json` and `exact-report.html` if those
    hold a private audit and this one is exact. A broken limit shows in `["limits"]["passed"]`.
    """
    settings = parse(AuditSettings, options, config)
    with Progress(quiet) as progress:
        return audit_run(load(run), history, test, settings, progress)


def feedback(
    data: Any,
    out: str | Path | None = None,
    *,
    config: str | Path | None = None,
    quiet: bool = False,
    **settings: Any,
) -> dict[str, Any]:
    """Train, let every user take their list, and repeat. `out` gets `feedback.json` and `report.html`."""
    parsed = parse(FeedbackSettings, settings, config)
    with Progress(quiet) as progress:
        return feedback_loop(data, None if out is None else Path(out), parsed, progress)


def compare(
    data: Any, references: Sequence[str] = (), *, quiet: bool = False, **settings: Any
) -> dict[str, Any]:
    """Score central, non-private recommenders, such as `["popularity", "ease"]`. Default: all that can run.

    `settings` are those of `veilrec compare`. With the same `seed`, the split is the one that `train` makes.
    """
    names = [references] if isinstance(references, str) else references
    with Progress(quiet) as progress:
        return comparison(data, names, parse(SplitSettings, settings), progress)


def study(
    design: str | Path | Mapping[str, Any],
    out: str | Path | None = None,
    *,
    data: Any = None,
    dry_run: bool = False,
    workers: int | None = None,
    ray: str | None = None,
    quiet: bool = False,
) -> Study:
    """Sweep settings over seeds. `design` is a study's TOML file, or a dict with the same keys.

    `data` replaces the study's, and may be a data frame or a sparse matrix. `out` gets the tables, figures
    and page, and its finished cells are not run again. A cell that fails is listed in `failures`.
    """
    execution = parse(SimulationOptions, {"workers": workers, "ray": ray})
    return run_study(
        design, None if out is None else Path(out), data, execution, Progress(quiet), dry_run=dry_run
    )


def privacy_audit(
    data: Any, *, config: str | Path | None = None, quiet: bool = False, **settings: Any
) -> dict[str, Any]:
    """Train with planted users, and return `epsilon_lower_bound` beside the `claimed` guarantee.

    `refuted` is true if the bound is above the claim, which shows a fault. No model is kept.
    """
    parsed = parse(CanarySettings, settings, config)
    with Progress(quiet) as progress:
        dataset = load_data(data, parsed)
        progress.say(f"Read {dataset.description}")
        return audit_privacy(dataset, parsed, progress)


def attack(
    data: Any,
    out: str | Path | None = None,
    *,
    config: str | Path | None = None,
    overwrite: bool = False,
    quiet: bool = False,
    **settings: Any,
) -> Run:
    """Train as `train` does, with simulated attackers among the clients, such as `attack="promote"`.

    The run holds the model trained under attack. `result["attack"]` compares it with a clean and an
    undefended one.
    """
    parsed = parse(AttackSettings, settings, config)
    with Progress(quiet) as progress:
        return simulate_attack(
            data, None if out is None else Path(out), parsed, progress, overwrite=overwrite
        )


def frontier(
    data: Any, *, config: str | Path | None = None, quiet: bool = False, **settings: Any
) -> dict[str, Any]:
    """Train the health agents, and return each one's reward and CVaR, as the contents of `frontier.json`."""
    options = parse(FrontierOptions, settings, config)
    with Progress(quiet) as progress:
        return trace(data, options, progress)
