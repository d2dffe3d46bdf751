"""Calls that measure models and their guarantee. `data`, `config` and `quiet` are as for `train`."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Unpack, cast

from veilrec.api import keywords, results
from veilrec.api.lists import load
from veilrec.api.training import Config, check_per_user, configured, write_per_user
from veilrec.data.load import load as load_data
from veilrec.errors import SettingsError, require_extra
from veilrec.evaluation.references import comparison
from veilrec.models.references.methods import method_named
from veilrec.options import parse
from veilrec.progress import Progress
from veilrec.simulations import options
from veilrec.simulations.attacks.running import simulate_attack
from veilrec.simulations.audit import audit_run
from veilrec.simulations.canaries import audit_privacy
from veilrec.simulations.feedback import feedback_loop
from veilrec.simulations.health.frontier import trace
from veilrec.simulations.health.options import FrontierOptions
from veilrec.simulations.study.running import Study, run_study
from veilrec.simulations.training import split_of, split_seed
from veilrec.storage import write_atomically, write_json
from veilrec.training.folder import check_new_file, inputs_of
from veilrec.training.run import Run


def audit(
    run: Run | str | Path,
    history: Any,
    test: Any = None,
    *,
    config: Config = None,
    quiet: bool = False,
    **settings: Unpack[keywords.Audit],
) -> results.Audit:
    """Whom a model serves badly and whom it exposes to harm. A broken limit shows in `["limits"]["passed"]`.

    Args:
        run: A stored one gets `audit.json` and `report.html`. An exact audit never replaces a private one,
            and goes beside it as `exact-audit.json` and `exact-report.html`.
        history: The users' interactions, as a file, a data frame or a sparse matrix.
        test: Their test rows. Default: those that training held out, if `history` is the run's data.
        settings: The options of `veilrec audit`. With no `epsilon`, figures are exact and not private.

    >>> veilrec.audit("run", "ratings.csv", users="users.csv", group="gender")["fairness"]["recgap"]
    """
    parsed = configured(options.AuditSettings, settings, config)
    with Progress(quiet) as progress:
        return cast(results.Audit, audit_run(load(run), history, test, parsed, progress))


def feedback(
    data: Any,
    out: str | Path | None = None,
    *,
    config: Config = None,
    quiet: bool = False,
    **settings: Unpack[keywords.Feedback],
) -> results.Feedback:
    """Train, let every user take their list, and repeat, with an exact audit after each training.

    Args:
        out: A folder for `feedback.json` and `report.html`.
        settings: The options of `veilrec feedback`. Each of the `cycles` spends `epsilon` again.

    >>> veilrec.feedback("synthetic", cycles=3, sums="direct")["cycles"][-1]["catalogue"]["gini"]
    """
    parsed = configured(options.FeedbackSettings, settings, config)
    with Progress(quiet) as progress:
        return cast(results.Feedback, feedback_loop(data, _path(out), parsed, progress))


def compare(
    data: Any,
    references: Sequence[str] = (),
    *,
    out: str | Path | None = None,
    per_user: str | Path | None = None,
    overwrite: bool = False,
    quiet: bool = False,
    **settings: Unpack[keywords.Compare],
) -> results.Comparison:
    """Score central, non-private recommenders.

    Args:
        references: Their names. Default: all that can run.
        out: A JSON file for the result. One that exists needs `overwrite`.
        per_user: A CSV or Parquet file for each user's metrics, which only its owner can read.
        settings: The options of `veilrec compare`. The same `seed` gives the split that `train` makes.

    >>> veilrec.compare("synthetic", ["popularity", "ease"])["references"]["ease"]["metrics"]
    """
    parsed = parse(options.CompareSettings, settings)
    methods = [*map(method_named, [references] if isinstance(references, str) else dict.fromkeys(references))]
    if out:
        check_new_file(Path(out), inputs_of(parsed, data), overwrite=overwrite)
    if out and per_user and Path(out).resolve() == Path(per_user).resolve():
        raise SettingsError("--out and --per-user name the same file; choose two")
    check_per_user(per_user, parsed, data, overwrite=overwrite)
    with Progress(quiet) as progress:
        split = split_of(load_data(data, parsed), parsed, split_seed(parsed))
        result, scores = comparison(split, methods, parsed.seed or 0, parsed, progress)
    write_per_user(per_user, split, scores)
    if out:
        write_json(Path(out), result, secret=True)
    return cast(results.Comparison, result)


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
    """Sweep settings over seeds. A cell that fails is listed in the result's `failures`.

    Args:
        design: A study's TOML file, or a dict with the same keys.
        out: A folder for the tables, figures and page. Its finished cells are not run again.
        data: Replaces the study's, and may be a data frame or a sparse matrix.
        dry_run: Check and list the cells, and run none.
        workers, ray: How many cells run at a time, and the HOST:PORT of a Ray cluster to run them on.

    >>> veilrec.study({"data": "synthetic", "sweep": {"epsilon": [1, 4]}}).summary
    """
    if out is not None and not dry_run:
        require_extra("plots", "a study's report")
    execution = parse(options.SimulationOptions, {"workers": workers, "ray": ray})
    return run_study(design, _path(out), data, execution, Progress(quiet), dry_run=dry_run)


def privacy_audit(
    data: Any,
    *,
    out: str | Path | None = None,
    config: Config = None,
    overwrite: bool = False,
    quiet: bool = False,
    **settings: Unpack[keywords.PrivacyAudit],
) -> results.PrivacyAudit:
    """Train with planted users, and bound epsilon from below. A `refuted` claim shows a fault.

    Args:
        out: A JSON file for the result. No model is kept.
        settings: The options of `veilrec privacy-audit`, such as the number of `canaries`.

    >>> veilrec.privacy_audit("synthetic", sums="direct")["epsilon_lower_bound"]
    """
    parsed = configured(options.CanarySettings, settings, config)
    if out:
        check_new_file(Path(out), inputs_of(parsed, data, config), overwrite=overwrite)
    with Progress(quiet) as progress:
        dataset = load_data(data, parsed)
        progress.say(f"Read {dataset.description}")
        result = audit_privacy(dataset, parsed, progress)
    if out:
        write_json(Path(out), result, secret=True)
    return cast(results.PrivacyAudit, result)


def attack(
    data: Any,
    out: str | Path | None = None,
    *,
    config: Config = None,
    overwrite: bool = False,
    quiet: bool = False,
    **settings: Unpack[keywords.Attack],
) -> Run:
    """Train as `train` does, with simulated attackers, and compare with a clean and an undefended model.

    Args:
        out: The folder for the run, which holds the model trained under attack.
        settings: The options of `veilrec attack`, of which `attack` is required.

    >>> veilrec.attack("synthetic", attack="promote").result["attack"]["runs"]
    """
    parsed = configured(options.AttackSettings, settings, config)
    with Progress(quiet) as progress:
        return simulate_attack(data, _path(out), parsed, progress, overwrite=overwrite)


def frontier(
    data: Any,
    out: str | Path | None = None,
    *,
    config: Config = None,
    overwrite: bool = False,
    quiet: bool = False,
    **settings: Unpack[keywords.Frontier],
) -> results.Frontier:
    """Train the health agents, and measure each one's reward and CVaR.

    Args:
        out: A folder for `frontier.json`, `frontier.svg` and `user-types.svg`.
        settings: The options of `veilrec frontier`. With no `epsilon`, training is central and not private.

    >>> veilrec.frontier("synthetic")["at_equal_reward"]
    """
    parsed, folder = configured(FrontierOptions, settings, config), _path(out)
    if folder:
        require_extra("plots", "the frontier's figures")
        from veilrec.report.frontier import PLOTS

        for name in ("frontier.json", *PLOTS) if folder.exists() else ():
            check_new_file(folder / name, inputs_of(parsed, data, config), overwrite=overwrite)
    with Progress(quiet) as progress:
        result = trace(data, parsed, progress)
    if folder:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        write_json(folder / "frontier.json", result, secret=True)
        for name, draw in PLOTS.items():
            write_atomically(folder / name, draw(result), secret=True)
    return cast(results.Frontier, result)


def _path(out: str | Path | None) -> Path | None:
    return None if out is None else Path(out)
