"""The private audit of a deployed run, answered by the devices and charged to every ledger."""

import shutil
from pathlib import Path
from typing import Any

from veilrec.crypto.randomness import Randomness
from veilrec.evaluation.plan import AuditPlan
from veilrec.evaluation.private import private_audit
from veilrec.evaluation.puppets import sock_puppets
from veilrec.privacy.accounting import Budget
from veilrec.privacy.private_sum import Collector, PrivateSum
from veilrec.privacy.rounds import new_task
from veilrec.protocol.folder import PartyFolder
from veilrec.protocol.options import JobOptions
from veilrec.server.jobs import Server, job_budget, own_run, require_room
from veilrec.server.options import AuditJob
from veilrec.server.sizing import AUDIT_ROUNDS
from veilrec.training.audits import charging, exclusive, keep_paid, price, publish
from veilrec.training.draft import digest, plugins_digest
from veilrec.training.run import Run

_NOTES = [
    "Each device hid a fifth of its history. Accuracy is too high if the model was trained on those items.",
    "Item popularity is the model's privately released one.",
]


def audit(home: PartyFolder, folder: Path, settings: AuditJob) -> tuple[Run, dict[str, Any]]:
    """Writes `audit.json` and `report.html`. An audit that was cut short resumes with the same command."""
    server, budget = Server(home, settings), job_budget(home, settings.epsilon)
    run = own_run(home, folder)
    with home.running(), server.listening(), exclusive(run):
        plan = AuditPlan.of(
            run.catalogue, run.model.popularity, settings, top=min(AuditPlan.top, len(run.catalogue))
        )
        tree = _charged(home, server, run, plan, budget, _task(home, run, plan, settings, budget))
        spent, puppets = price(budget, seeded=False), sock_puppets(run.model.top, run.catalogue, plan, None)
        found = publish(
            run, tree, plan, settings, spent=spent, lists={}, scored="history", notes=_NOTES, puppets=puppets
        )
        home.journal("audit").discard("job")
    return run, found


def _task(home: PartyFolder, run: Run, plan: AuditPlan, settings: AuditJob, budget: Budget) -> str:
    """That of the unfinished audit, if it is this one, and otherwise a new one."""
    request = {"run": run.result["files"], **settings.model_dump(exclude=set(JobOptions.model_fields))}
    request |= {"plan": digest(plan.state()), "plugins": plugins_digest()}
    job = home.journal("audit").get("job")
    # An audit that was begun in format 1 recorded less.
    if job is None or any(request.get(name) != value for name, value in job["request"].items()):
        job = {"request": request, "task": new_task(Randomness.secure())}
        require_room(home, budget, job["task"], AUDIT_ROUNDS)
        shutil.rmtree(home.path / "audit")
        home.journal("audit").put("job", job)
    home.log("job", task=job["task"], kind="audit")
    return job["task"]


def _charged(
    home: PartyFolder, server: Server, run: Run, plan: AuditPlan, budget: Budget, task: str
) -> dict[str, Any]:
    protocol, ledger, journal = home.federation.protocol, run.ledger, home.journal("audit")

    def work(collector: Collector) -> dict[str, Any]:
        sums = PrivateSum(collector, protocol, ledger, task=task, budget=budget, journal=journal)
        return private_audit(sums, run.model, plan)

    with charging(run, protocol, budget, seeded=False):
        tree = server.run(work, journal)
        keep_paid(run, task, price(budget, seeded=False), tree)
    return tree
