"""Audits of a run with simulated devices: exact, or through the private sum and charged to its ledger."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from importlib.metadata import version
from typing import Any

from filelock import FileLock

from veilrec.client.audit import RerankedAudit
from veilrec.client.features import with_item_table
from veilrec.client.options import ListOptions
from veilrec.client.ranking import Ranker
from veilrec.data.dataset import Dataset
from veilrec.data.load import load_histories
from veilrec.data.spelling import check_one_spelling
from veilrec.data.split import Split, with_test
from veilrec.errors import DataError, StorageError
from veilrec.evaluation.exact import exact_audit, with_exact_popularity
from veilrec.evaluation.fairness import column_named
from veilrec.evaluation.figures import intervals, values
from veilrec.evaluation.limits import check_limits
from veilrec.evaluation.options import LimitOptions
from veilrec.evaluation.plan import AuditPlan
from veilrec.evaluation.private import private_audit
from veilrec.models.base import Model
from veilrec.options import parse
from veilrec.privacy.accounting import Budget, epsilon_of
from veilrec.privacy.guarantee import OUTSIDE, guarantee, spending
from veilrec.privacy.private_sum import Collector, PrivateSum
from veilrec.privacy.release import Release
from veilrec.privacy.users import Users
from veilrec.progress import Progress
from veilrec.report.audit import audit_page
from veilrec.runs.run import AUDIT, REPORT, RESULT, Run
from veilrec.simulations.auditing.options import AuditSettings, ComparisonOptions
from veilrec.simulations.auditing.puppets import sock_puppets
from veilrec.simulations.settings import Settings
from veilrec.simulations.simulation import Simulation
from veilrec.storage import write_atomically, write_json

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
    catalogue = with_item_table(run.catalogue, settings, new_items=settings.discover > 0)
    data = load_histories(history, catalogue, settings)
    if not data.matrix.nnz:
        raise DataError(f"no history has an item of the run's catalogue in {data.description}")
    split = Split(data, None) if test is None else with_test(data, test, settings)
    progress.say(f"Read {split.train.description}")
    return audit_split(run, split, settings, progress)


def audit_split(run: Run, split: Split, settings: AuditSettings, progress: Progress) -> dict[str, Any]:
    """What `audit.json` holds. A stored run gets that file and the report."""
    ranker, plan, users = prepare(run.model, split, settings)
    puppets = sock_puppets(ranker.top, split.train.catalogue, plan, settings.trait)
    with _exclusive(run):
        if settings.epsilon is None:
            tree, spent = exact_audit(users, ranker.top, with_exact_popularity(plan, users)), None
        else:
            tree, spent = _charged(run, ranker, plan, users, settings, settings.epsilon, progress)
        if spent and not settings.named_groups:
            # Even the number of rare values would tell that a user who has one is there.
            tree["fairness"]["too_small"] = []
        lists = settings.model_dump(include=set(ListOptions.__annotations__) - {"top"}, exclude_defaults=True)
        notes = _notes(plan, settings, tested=split.test is not None)
        return publish(run, tree, plan, settings, spent=spent, lists=lists, notes=notes, puppets=puppets)


def publish(
    run: Run,
    tree: dict[str, Any],
    plan: AuditPlan,
    limits: LimitOptions,
    *,
    spent: dict[str, Any] | None,
    lists: dict[str, Any],
    notes: list[str],
    puppets: dict[str, Any],
) -> dict[str, Any]:
    """Assembles `audit.json`, and writes it and the report for a stored run. An exact audit spent nothing."""
    audit = {
        "veilrec": version("veilrec"),
        "mode": "private" if spent else "exact",
        "guarantee": "private sums, charged to the run's ledger" if spent else OUTSIDE,
        "spent": spent,
        "privacy": run.result["privacy"] | spending(run.ledger),
        "top": plan.top,
        "alpha": limits.alpha,
        "lists": lists,
        "notes": notes,
        **values(tree),
        "intervals": intervals(tree) if spent else None,
        "limits": check_limits(tree, plan, limits),
        "puppets": puppets,
    }
    if run.path:
        write_json(run.path / AUDIT, audit)
        write_atomically(run.path / REPORT, audit_page(run.result, audit).encode())
    return audit


def price(budget: Budget, *, seeded: bool) -> dict[str, Any]:
    return {
        "epsilon": budget.epsilon,
        "delta": budget.delta,
        "noise_source": "seeded" if seeded else "secure",
    }


def keep_paid(run: Run, task: str, spent: dict[str, Any], tree: dict[str, Any]) -> None:
    """Lists a private audit in the run's result, once. The next audit replaces `audit.json`."""
    paid = {"recgap": tree["fairness"]["recgap"], "cvar": tree["health"]["cvar"]}
    earlier = [entry for entry in run.result.get("audits", []) if entry["task"] != task]
    run.result["audits"] = [*earlier, {"task": task, **spent, **values(paid), "intervals": intervals(paid)}]


def _group(data: Dataset, asked: str | None) -> str | None:
    columns = data.user_attributes
    if asked:
        return column_named(asked, columns, "users")
    return next((name for name in ("group", "gender") if len(set(columns.get(name, ())) - {""}) > 1), None)


@contextmanager
def _exclusive(run: Run) -> Iterator[None]:
    """Brings `run` up to date with its folder, which other audits may have charged."""
    if run.path is None:
        yield
        return
    with FileLock(run.path / ".audit.lock"):
        stored = Run.open(run.path)
        if stored.result["files"] != run.result["files"]:
            raise StorageError(f"{run.path} now holds another run; load it again")
        run.result.update(stored.result)
        run.ledger.charges = stored.ledger.charges
        yield


def _charged(
    run: Run,
    ranker: Ranker,
    plan: AuditPlan,
    users: Users,
    settings: AuditSettings,
    epsilon: float,
    progress: Progress,
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The private figures and their price. The run's result states the new total, even if a round fails."""
    ledger, trained = run.ledger, run.result["settings"]
    kept = {name: trained[name] for name in _FEDERATION if name in trained}
    budget = Budget(epsilon, ledger.budget.delta)
    simulation = Simulation(
        users, parse(Settings, kept | {"seed": settings.seed, "workers": settings.workers}), budget
    )
    charged = len(ledger.charges)
    task = simulation.randomness.child("audit", charged).key()[:8].hex()
    whole = Release(name="audit", noise_multiplier=budget.noise_multiplier(1.0))
    ledger.extend(epsilon_of([*ledger.releases, whole], budget.noise_delta) * (1 + 1e-6))

    def work(collector: Collector) -> dict[str, Any]:
        sums = PrivateSum(collector, simulation.protocol, ledger, task=task, budget=budget)
        return private_audit(sums, ranker.model, plan, partial(RerankedAudit, ranker=ranker.state()))

    seeded = settings.seed is not None
    spent = price(budget, seeded=seeded)
    try:
        tree = simulation.run(work, progress)
        keep_paid(run, task, spent, tree)
    finally:
        before, seeded = run.result["privacy"], seeded and len(ledger.charges) > charged
        total = guarantee(ledger, simulation.protocol, seeded=seeded or before["noise_source"] == "seeded")
        trusts = dict.fromkeys([*before["trust"].split("; "), *total["trust"].split("; ")])
        private = before["private"] and total["private"]
        run.result["privacy"] = before | total | {"trust": "; ".join(trusts), "private": private}
        if run.path:
            write_json(run.path / RESULT, run.result)
    return tree, spent


def _notes(plan: AuditPlan, settings: AuditSettings, *, tested: bool) -> list[str]:
    notes = []
    if not tested:
        notes.append(
            "With no test file, each user hid a fifth of their history. Accuracy is too high if the model "
            "was trained on those items."
        )
    if settings.epsilon is not None:
        notes.append("Item popularity is the model's privately released one.")
        if plan.group and not settings.named_groups:
            notes.append(
                f"The set of {plan.group} values in the user table is treated as public, and groups too "
                "small to tell are not mentioned. To state the groups yourself, give --group-names."
            )
    return notes
