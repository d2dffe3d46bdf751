"""An audit in its run's folder, simulated or deployed: what it costs, and the files that state it."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any

from veilrec.errors import StorageError
from veilrec.evaluation.figures import intervals, values
from veilrec.evaluation.limits import check_limits
from veilrec.evaluation.options import LimitOptions
from veilrec.evaluation.plan import AuditPlan
from veilrec.evaluation.puppets import is_personal
from veilrec.privacy.accounting import Budget, Release, epsilon_of
from veilrec.privacy.guarantee import OUTSIDE, spending, trust
from veilrec.privacy.ledger import json_number
from veilrec.privacy.rounds import ProtocolTerms
from veilrec.report.audit import audit_page
from veilrec.storage import read_json, write_atomically, write_json
from veilrec.training.folder import locked
from veilrec.training.run import AUDIT, AUDITS, EXACT_AUDIT, RESULT, Run


@contextmanager
def exclusive(run: Run) -> Iterator[None]:
    """Waits for any training or audit in the run's folder, and brings `run` up to date with it."""
    with locked(run.path, wait=True) if run.path else nullcontext():
        run.refreshed()
        if run.path and read_json(run.path / RESULT)["privacy"] != run.result["privacy"]:
            _state(run, run.result["privacy"])
        yield


@contextmanager
def charging(run: Run, protocol: ProtocolTerms, budget: Budget, *, seeded: bool) -> Iterator[None]:
    """Lets the run's ledger take an audit's `budget`.

    Every file states the new total before anything is charged, so a kill cannot leave one that says less.
    Afterwards they state what was really spent.
    """
    ledger, before, charged = run.ledger, run.result["privacy"], len(run.ledger.charges)
    whole = Release(name="audit", noise_multiplier=budget.noise_multiplier(1.0))
    most = epsilon_of([*ledger.releases, whole], ledger.budget.noise_delta) * (1 + 1e-6)
    trusts = dict.fromkeys([*before["trust"].split("; "), *trust(protocol).split("; ")])
    after = before | {"trust": "; ".join(trusts)}
    if seeded and before["noise_source"] == "secure":
        after |= {"noise_source": "seeded", "private": False}
    try:
        releases = [*spending(ledger)["releases"], whole.model_dump()]
        _state(run, after | {"epsilon": json_number(most), "releases": releases})
        ledger.extend(most)
        yield
    finally:
        _state(run, (after if len(ledger.charges) > charged else before) | spending(ledger))


def _state(run: Run, privacy: dict[str, Any]) -> None:
    run.result["privacy"] = privacy
    if run.path:
        write_json(run.path / RESULT, run.result, secret=True)
        for name in AUDITS:
            if audit := _stored(run.path / name):
                _write(run.path / name, run, audit | {"privacy": privacy})


def publish(
    run: Run,
    tree: dict[str, Any],
    plan: AuditPlan,
    limits: LimitOptions,
    *,
    spent: dict[str, Any] | None,
    lists: dict[str, Any],
    scored: str,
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
        "scored": scored,
        "personal": is_personal(run.model) and not lists.get("opt_out"),
        "notes": notes,
        **values(tree),
        "intervals": intervals(tree) if spent else None,
        "limits": check_limits(tree, plan, limits),
        "puppets": puppets,
    }
    if run.path:
        _write(audit_file(run.path, audit), run, audit)
    return audit


def price(budget: Budget, *, seeded: bool) -> dict[str, Any]:
    return {
        "epsilon": budget.epsilon,
        "delta": budget.delta,
        "noise_source": "seeded" if seeded else "secure",
    }


def keep_paid(run: Run, task: str, spent: dict[str, Any], tree: dict[str, Any]) -> None:
    """Lists a private audit in the run's result, once. The next private one replaces `audit.json`."""
    paid = {"recgap": tree["fairness"]["recgap"], "cvar": tree["health"]["cvar"]}
    earlier = [entry for entry in run.result.get("audits", []) if entry["task"] != task]
    run.result["audits"] = [*earlier, {"task": task, **spent, **values(paid), "intervals": intervals(paid)}]


def audit_file(folder: Path, audit: dict[str, Any]) -> Path:
    """An exact audit can be made again for free, so it never takes the place of a private one."""
    is_beside = not audit["spent"] and _stored(folder / AUDIT).get("spent")
    return folder / (EXACT_AUDIT if is_beside else AUDIT)


def _stored(path: Path) -> dict[str, Any]:
    with suppress(StorageError):
        return read_json(path)
    return {}


def _write(path: Path, run: Run, audit: dict[str, Any]) -> None:
    write_json(path, audit, secret=True)
    write_atomically(path.with_name(AUDITS[path.name]), audit_page(run.result, audit).encode(), secret=True)
