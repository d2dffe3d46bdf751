"""Audits of a run with simulated devices: exact, or through the private sum and charged to its ledger."""

from contextlib import suppress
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
from veilrec.evaluation.private import private_audit
from veilrec.evaluation.puppets import sock_puppets
from veilrec.evaluation.summary import SMALLEST_GROUP
from veilrec.models.base import Model
from veilrec.options import parse
from veilrec.privacy.accounting import Budget
from veilrec.privacy.private_sum import Collector, PrivateSum
from veilrec.privacy.users import Users
from veilrec.progress import Progress
from veilrec.simulations.experiment import split_digest
from veilrec.simulations.options import AuditSettings, ComparisonOptions, Settings, SplitSettings
from veilrec.simulations.simulation import Simulation
from veilrec.simulations.training import split_of
from veilrec.training.audits import charging, exclusive, keep_paid, price, publish
from veilrec.training.run import Run

# Who adds the noise, and so whom the audit trusts, is as in training.
_FEDERATION = (
    "aggregation",
    "helpers",
    "noise_at",
    "min_cohort",
    "defense",
    "silos",
    "silo_skew",
    "silo_column",
)
_UNFILTERED = {"items": None, "listed_only": False, "k_core": 0}


def exact_figures(model: Model, split: Split, **options: Any) -> dict[str, Any]:
    """The figures of `audit.json` for a model in memory. `options` are the audit's, such as `group`."""
    ranker, plan, users = prepare(model, split, parse(ComparisonOptions, options))
    return values(exact_audit(users, ranker.top, with_exact_popularity(plan, users)))


def prepare(model: Model, split: Split, options: ComparisonOptions) -> tuple[Ranker, AuditPlan, Users]:
    """Unless the options list the groups, the user table's set of names is declared public."""
    data = split.train
    group = _group(data, options.group)
    found = set(data.user_attributes.get(group or "", ())) - {""}
    if group:
        check_one_spelling("the user table or --group-names", group, [*found, *options.named_groups])
    plan = AuditPlan.of(
        data.catalogue,
        model.popularity,
        options.model_copy(update={"group": group}),
        group_names=options.named_groups or sorted(found),
        provider=options.provider,
        top=min(options.top, len(data.catalogue)),
    )
    users = Users.from_dataset(data, split.test)
    return Ranker.of(model, data.catalogue, options), plan, users


def audit_run(
    run: Run, history: Any, test: Any, settings: AuditSettings, progress: Progress
) -> dict[str, Any]:
    if run.is_export:
        raise StorageError(f"{run.path} is an export, which has no ledger; audit the run that it came from")
    settings = settings.as_trained(run.result["settings"])
    catalogue = with_item_table(run.catalogue, settings, new_items=settings.discover > 0)
    own = None
    if test is None and run.result.get("metrics") and "split_seed" in run.result["data"]:
        with suppress(DataError):
            # Read once, as it may be a pipe.
            history = load(history, settings.model_copy(update=_UNFILTERED))
            own = _own_split(run, history)
    data = load_histories(own.train if own else history, catalogue, settings)
    if not data.matrix.nnz:
        raise DataError(f"no history has an item of the run's catalogue in {data.description}")
    if own:
        split = Split(data, _on_catalogue(own, catalogue))
    else:
        split = Split(data, None) if test is None else with_test(data, test, settings)
    progress.say(f"Read {split.train.description}")
    return audit_split(run, split, settings, progress, scored="run" if own else None)


def _own_split(run: Run, data: Dataset) -> Split | None:
    """The run's training and test rows, if `data` is what it was trained on."""
    trained = run.result["settings"]
    if trained["test"] is not None and not Path(trained["test"]).is_file():
        return None
    kept = SplitSettings.model_fields.keys() - {"users", "items"}
    settings = parse(SplitSettings, {name: trained[name] for name in kept if name in trained})
    if settings.listed_only:
        data = data.keep_items(np.array([item in run.catalogue.positions for item in data.catalogue.ids]))
    if settings.k_core > 1:
        data = k_core(data, settings.k_core)
    split = split_of(data, settings, run.result["data"]["split_seed"])
    return split if split_digest(split) == run.result["data"]["split_sha256"] else None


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
    ranker, plan, users = prepare(run.model, split, settings)
    puppets = sock_puppets(ranker.top, split.train.catalogue, plan, settings.trait)
    with exclusive(run):
        if settings.epsilon is None:
            tree, spent = exact_audit(users, ranker.top, with_exact_popularity(plan, users)), None
        else:
            tree, spent = _charged(run, ranker, plan, users, settings, settings.epsilon, progress)
        if spent and not settings.named_groups:
            # Even the number of rare values would tell that a user who has one is there.
            tree["fairness"]["too_small"] = []
        lists = settings.model_dump(include=set(ListOptions.__annotations__) - {"top"}, exclude_defaults=True)
        scored = scored or ("history" if split.test is None else "test")
        notes = _notes(run, plan, settings, scored, left_out=tree["fairness"].get("some_left_out", False))
        return publish(
            run, tree, plan, settings, spent=spent, lists=lists, scored=scored, notes=notes, puppets=puppets
        )


def _group(data: Dataset, asked: str | None) -> str | None:
    columns = data.user_attributes
    if asked:
        return column_named(asked, columns, "users")
    return next((name for name in ("group", "gender") if len(set(columns.get(name, ())) - {""}) > 1), None)


def _charged(
    run: Run,
    ranker: Ranker,
    plan: AuditPlan,
    users: Users,
    settings: AuditSettings,
    epsilon: float,
    progress: Progress,
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The private figures and their price."""
    ledger, trained = run.ledger, run.result["settings"]
    kept = {name: trained[name] for name in _FEDERATION if name in trained}
    budget = Budget(epsilon, ledger.budget.delta)
    simulation = Simulation(
        users, parse(Settings, kept | {"seed": settings.seed, "workers": settings.workers}), budget
    )
    task = simulation.randomness.child("audit", len(ledger.charges)).key()[:8].hex()

    def work(collector: Collector) -> dict[str, Any]:
        sums = PrivateSum(collector, simulation.protocol, ledger, task=task, budget=budget)
        return private_audit(sums, ranker.model, plan, partial(RerankedAudit, ranker=ranker.state()))

    spent = price(budget, seeded=settings.seed is not None)
    with charging(run, simulation.protocol, budget, seeded=settings.seed is not None):
        tree = simulation.run(work, progress)
        keep_paid(run, task, spent, tree)
    return tree, spent


def _notes(run: Run, plan: AuditPlan, settings: AuditSettings, scored: str, *, left_out: bool) -> list[str]:
    notes = []
    if scored == "run":
        notes.append("Accuracy is measured on the rows that training held out.")
    elif scored == "history":
        notes.append(
            "With no test file, each user hid a fifth of their history. Accuracy is too high if the model "
            "was trained on those items."
        )
        if "split_seed" in run.result.get("data", {}) and run.result["metrics"]:
            notes.append("To score the rows that training held out, give --history the data that it read.")
    if left_out:
        notes.append(
            f"Fewer than {SMALLEST_GROUP} users are outside the groups shown. They are in no figure, "
            "since theirs would follow by subtraction."
        )
    if settings.epsilon is not None:
        notes.append("Item popularity is the model's privately released one.")
        if plan.group and not settings.named_groups:
            notes.append(
                f"The set of {plan.group} values in the user table is treated as public, and groups too "
                "small to tell are not mentioned. To state the groups yourself, give --group-names."
            )
    return notes
