"""Commands that measure models and their guarantee."""

from pathlib import Path
from typing import Annotated, Any

import typer

import veilrec
from veilrec.cli.parameters import (
    LIMIT_NOT_MET,
    Config,
    Data,
    JsonOut,
    Out,
    Overwrite,
    OverwriteOut,
    PerUser,
    Quiet,
    RunFolder,
    show_run,
    with_options,
)
from veilrec.errors import SettingsError, VeilrecError
from veilrec.simulations import options
from veilrec.simulations.health.options import FrontierOptions


@with_options(
    options.AuditSettings, without=("k_core", "split", "holdout", "listed_only"), config=Config, quiet=Quiet
)
def audit(
    run: RunFolder,
    history: Annotated[str, typer.Option(help="The users' interactions, as the model would see them.")],
    test: Annotated[
        Path | None,
        typer.Option(help="Their test rows. Default: those that training held out."),
    ] = None,
    **settings: Any,
) -> None:
    """Measure whom a run's model serves badly or exposes to harm, and write a report."""
    from veilrec.report.audit import verdict
    from veilrec.training.audits import audit_file
    from veilrec.training.run import AUDITS

    opened = veilrec.load(run)
    found = veilrec.audit(opened, history, test, **settings)
    print(verdict(opened.result, found), *(f"  Note: {note}" for note in found["notes"]), sep="\n")
    file = audit_file(run, found)
    print(f"Wrote {file} and {run / AUDITS[file.name]}")
    if not found["limits"]["passed"]:
        raise typer.Exit(LIMIT_NOT_MET)


@with_options(options.CompareSettings, out=JsonOut, per_user=PerUser, overwrite=OverwriteOut, quiet=Quiet)
def compare(
    data: Data,
    reference: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME",
            help="random, popularity, local-only, item-knn, decayed-knn, bpr, als, slim, ease or mult-vae. "
            "Repeat it for several. Default: all.",
        ),
    ] = None,
    test: Annotated[
        str | None, typer.Option(metavar="FILE", help="A file of test rows. Default: hold some rows out.")
    ] = None,
    seed: Annotated[int | None, typer.Option(metavar="N", help="Split as train does with this seed.")] = None,
    **settings: Any,
) -> None:
    """Score central, non-private recommenders, to see what privacy costs.

    For example: veilrec compare ratings.csv --reference popularity --reference ease
    """
    from veilrec.report.comparisons import comparison_text

    print(comparison_text(veilrec.compare(data, reference or (), test=test, seed=seed, **settings)))


def study(
    design: Annotated[Path, typer.Argument(metavar="STUDY", help="The study's TOML file.")],
    out: Annotated[
        Path | None,
        typer.Option(metavar="FOLDER", help="The folder for results. Its finished cells are kept."),
    ] = None,
    data: Annotated[str | None, typer.Option(help="Use this data in place of the study's.")] = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Check and list the cells, and run none.")
    ] = False,
    workers: Annotated[
        int | None, typer.Option(metavar="N", help="Cells at a time. Default: one a core.")
    ] = None,
    ray: Annotated[
        str | None, typer.Option(metavar="HOST:PORT", help="Run the cells on this Ray cluster.")
    ] = None,
    quiet: Quiet = False,
) -> None:
    """Sweep settings over seeds, and write tables, figures and a page.

    STUDY names the data, and lists the values to try under its sweep table, such as epsilon = [1, 4].
    A cell is one combination of settings with one seed.
    """
    from veilrec.training.run import REPORT

    if out is None and not dry_run:
        raise SettingsError("name a folder for the results with --out, or pass --dry-run")
    result = veilrec.study(design, out, data=data, dry_run=dry_run, workers=workers, ray=ray, quiet=quiet)
    print(result)
    if out and not dry_run:
        print(f"Open {out / REPORT}", flush=True)
    if result.failures:
        raise VeilrecError(f"cells that failed: {len(result.failures):,}; the same command tries them again")


@with_options(
    options.CanarySettings,
    without=("test", "split", "holdout", "silos", "silo_skew", "silo_column", "dropout"),
    out=JsonOut,
    config=Config,
    overwrite=OverwriteOut,
    quiet=Quiet,
)
def privacy_audit(data: Data, **settings: Any) -> None:
    """Test the claimed epsilon: plant users in a training, and try to tell which took part.

    For example: veilrec privacy-audit synthetic --sums direct
    """
    from veilrec.privacy.guarantee import sentence

    found = veilrec.privacy_audit(data, **settings)
    print(f"Claimed:  {sentence(found['claimed'])}")
    print(
        f"Measured: epsilon is at least {found['epsilon_lower_bound']:.2f}, "
        f"with {found['confidence']:.0%} confidence. "
        f"{found['canaries']:,} canaries could show at most {found['best_possible_bound']:.2f}."
    )
    if found["best_possible_bound"] <= float(found["claimed"]["epsilon"]):
        print("That is below the claim, so this audit could not have refuted it.")
    if found["refuted"]:
        raise VeilrecError("the measured bound is above the claim: this set-up leaks more than it says")


@with_options(options.AttackSettings, config=Config, overwrite=Overwrite, quiet=Quiet)
def attack(data: Data, out: Out, **settings: Any) -> None:
    """Train with simulated attackers, and compare clean, attacked and defended runs.

    For example: veilrec attack synthetic --attack promote --out attacked
    """
    show_run(veilrec.attack(data, out, **settings))


@with_options(
    options.FeedbackSettings, without=("max_cvar", "max_recgap", "gate_share"), config=Config, quiet=Quiet
)
def feedback(
    data: Data,
    out: Annotated[
        Path, typer.Option(metavar="FOLDER", help="The folder for feedback.json and report.html.")
    ],
    **settings: Any,
) -> None:
    """Retrain again and again on users who take every recommendation, and follow bias and risk.

    For example: veilrec feedback synthetic --sums direct --out loop
    """
    from veilrec.report.comparisons import feedback_text

    print(feedback_text(veilrec.feedback(data, out, **settings)))
    print(f"Stored in {out}")


@with_options(
    FrontierOptions, without=("split", "holdout", "users"), config=Config, overwrite=OverwriteOut, quiet=Quiet
)
def frontier(
    data: Data = "synthetic",
    out: Annotated[Path, typer.Option(metavar="FOLDER", help="Where the plots go.")] = Path("frontier"),
    **settings: Any,
) -> None:
    """Plot what recommenders give up in ratings to lower the risk of the worst-off users (CVaR).

    It trains small agents in a simulated world, each with its own weight, lambda, on risk.
    """
    result = veilrec.frontier(data, out, **settings)
    # After the call, which says how to install matplotlib.
    from veilrec.report.frontier import PLOTS, frontier_text

    print(frontier_text(result))
    print(f"Wrote frontier.json, {', '.join(PLOTS)} to {out}")
