"""Audits of a run with simulated devices: exact, or through the private sum and charged to its ledger."""

from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from scipy.sparse import csr_array

from veilrec.client.features import with_item_table
from veilrec.client.options import ListOptions
from veilrec.client.ranking import Ranker, RerankedAudit
from veilrec.data.dataset import Catalogue, Dataset, binary_matrix
from veilrec.data.interactions import k_core
from veilrec.data.load import load, load_histories
from veilrec.data.spelling import check_one_spelling
from veilrec.data.split import Split, with_test
from veilrec.errors import DataError, StorageError
from veilrec.evaluation.exact import exact_audit, with_exact_popularity
from veilrec.evaluation.fairness import column_named
from veilrec.evaluation.figures import values
from veilrec.evaluation.plan import AuditPlan
from veilrec.evaluation.puppets import sock_puppets
from veilrec.models.base import Model
from veilrec.options import parse
from veilrec.privacy.accounting import Budget
from veilrec.privacy.users import Users
from veilrec.progress import Progress
from veilrec.report.audit import audit_page
from veilrec.simulations.experiment import split_digest
from veilrec.simulations.options import AuditSettings, ComparisonOptions, Settings, SplitSettings
from veilrec.simulations.simulation import Simulation
from veilrec.simulations.training import split_of
from veilrec.training.audits import Auditor, Respondents
from veilrec.training.run import Run

# Who adds the noise, and so whom the audit trusts, is as in training.
_FEDERATION = {
    "aggregation",
    "helpers",
    "noise_at",
    "min_cohort",
    "defense",
    "silos",
    "silo_skew",
    "silo_column",
    "sums",
}
_UNFILTERED = {"items": None, "item_vectors": None, "listed_only": False, "k_core": 0}


def exact_figures(model: Model, split: Split, **options: Any) -> dict[str, Any]:
    """The figures of `audit.json` for a model in memory. `options` are the audit's, such as `group`."""
    return figures_of(*prepare(model, split, parse(ComparisonOptions, options)))


def figures_of(ranker: Ranker, plan: AuditPlan, users: Users) -> dict[str, Any]:
    return values(exact_audit(users, ranker.top, with_exact_popularity(plan, users)))


def prepare(
    model: Model, split: Split, options: ComparisonOptions, *, private: bool = False
) -> tuple[Ranker, AuditPlan, Users]:
    """Unless the options list the groups, the user table's set of names is declared public."""
    data = split.train
    group = _group(data, options.group, private=private)
    found = set(data.user_attributes.get(group or "", ())) - {""}
    if group:
        check_one_spelling("the user table or --group-names", group, [*found, *options.named_groups])
    if private and not options.group and len(found) < 2:
        # An empty group then stands where a rare one would, and is as little mentioned.
        found |= {"(nobody)", "(nobody else)"}
    plan = AuditPlan.of(
        data.catalogue,
        model.popularity,
        options.model_copy(update={"group": group}),
        group_names=options.named_groups or sorted(found),
        provider=options.provider,
        top=min(options.top, len(data.catalogue)),
    )
    users = Users.from_dataset(split.scored, split.test)
    return Ranker.of(model, data.catalogue, options), plan, users


def audit_run(
    run: Run, history: Any, test: Any, settings: AuditSettings, progress: Progress
) -> dict[str, Any]:
    if run.is_export:
        raise StorageError(f"{run.path} is an export, which has no ledger; audit the run that it came from")
    settings = settings.as_trained(run.result["settings"])
    catalogue = with_item_table(run.catalogue, settings, new_items=True)
    own = None
    if test is None and run.result.get("metrics") and "split_seed" in run.result["data"]:
        with suppress(DataError):
            # Read once, as it may be a pipe.
            reading = _UNFILTERED | {"split": run.result["settings"]["split"]}
            history = load(history, settings.model_copy(update=reading))
            own = _own_split(run, history)
    data = load_histories(own.train if own else history, catalogue, settings)
    if not data.matrix.nnz:
        raise DataError(f"no history has an item of the run's catalogue in {data.description}")
    if own:
        split = Split(data, _on_catalogue(own, catalogue), own.is_later)
    else:
        split = Split(data, None) if test is None else with_test(data, test, settings)
    progress.say(f"Read {split.train.description}")
    return audit_split(run, split, settings, progress, scored="run" if own else None)


def _own_split(run: Run, data: Dataset) -> Split | None:
    """The run's training and test rows, if `data` is what it was trained on."""
    trained = run.result["settings"]
    if trained["test"] is not None and not Path(trained["test"]).is_file():
        return None
    kept = SplitSettings.model_fields.keys() - {"users", "items", "item_vectors"}
    settings = parse(SplitSettings, {name: trained[name] for name in kept if name in trained})
    # An item that only test rows have can still be listed, if the run knows it.
    data = replace(data, listed=np.array([item in run.catalogue.positions for item in data.catalogue.ids]))
    if settings.listed_only:
        data = data.keep_items(np.asarray(data.listed))
    if settings.k_core > 1:
        data = k_core(data, settings.k_core)
    # In format 1, only users with a like were clients.
    splits = (split_of(own, settings, run.result["data"]["split_seed"]) for own in (data, data.likers()))
    return next((own for own in splits if split_digest(own) == run.result["data"]["split_sha256"]), None)


def _on_catalogue(split: Split, catalogue: Catalogue) -> csr_array:
    """The split's test rows with the catalogue's columns. Other items go after those, as misses."""
    test = csr_array(split.test)
    places = np.full(test.shape[1], -1)
    places[: len(split.train.catalogue)] = [catalogue.positions.get(i, -1) for i in split.train.catalogue.ids]
    outside = np.flatnonzero(places < 0)
    places[outside] = len(catalogue) + np.arange(len(outside))
    return binary_matrix(
        places[test.indices], np.diff(test.indptr), len(catalogue) + len(outside)
    ).sorted_indices()


def audit_split(
    run: Run, split: Split, settings: AuditSettings, progress: Progress, *, scored: str | None = None
) -> dict[str, Any]:
    """What `audit.json` holds. A stored run gets that file and the report."""
    ranker, plan, users = prepare(run.model, split, settings, private=settings.epsilon is not None)
    puppets = sock_puppets(ranker.top, split.train.catalogue, plan, settings.trait)
    lists = settings.model_dump(include=set(ListOptions.__annotations__) - {"top"}, exclude_defaults=True)
    scored = scored or ("history" if split.test is None else "test")
    auditor, epsilon = Auditor(run, plan, settings, audit_page, puppets, lists, scored), settings.epsilon
    if epsilon is None:
        return auditor.exact(users, ranker.top)

    def simulate() -> Respondents:
        trained, budget = run.result["settings"], Budget(epsilon, run.ledger.budget.delta)
        kept = {name: trained[name] for name in _FEDERATION if name in trained}
        simulation = Simulation(
            users, parse(Settings, kept | {"seed": settings.seed, "workers": settings.workers}), budget
        )
        return Respondents(
            partial(simulation.run, progress=progress),
            simulation.protocol,
            budget,
            task=simulation.randomness.child("audit", len(run.ledger.charges)).key()[:8].hex(),
            seeded=settings.seed is not None,
            # The ranker's model also knows the items that are newer than the run.
            ask=lambda _, planned, limits: RerankedAudit(
                model=ranker.model.state(), plan=planned, thresholds=limits, ranker=ranker.state()
            ),
        )

    return auditor.private(simulate)


def _group(data: Dataset, asked: str | None, *, private: bool) -> str | None:
    """A private audit goes by the column's name alone, since one user can add a second value."""
    columns = data.user_attributes
    if asked:
        return column_named(asked, columns, "users")
    usual = (name for name in ("group", "gender") if name in columns)
    return next((name for name in usual if private or len(set(columns[name]) - {""}) > 1), None)
