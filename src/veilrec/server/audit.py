"""The private audit of a deployed run, answered by the devices and charged to every ledger."""

import shutil
from dataclasses import replace
from pathlib import Path
from typing import Any

from veilrec.crypto.randomness import Randomness
from veilrec.evaluation.plan import AuditPlan
from veilrec.evaluation.puppets import sock_puppets
from veilrec.privacy.accounting import Budget
from veilrec.privacy.rounds import new_task
from veilrec.protocol.folder import PartyFolder
from veilrec.protocol.options import JobOptions
from veilrec.server.jobs import Server, job_budget, own_run
from veilrec.server.options import AuditJob
from veilrec.server.sizing import AUDIT_ROUNDS
from veilrec.training.audits import Auditor, Page, Respondents
from veilrec.training.continuing import grown
from veilrec.training.draft import digest, plugins_digest
from veilrec.training.run import Run


def audit(party: PartyFolder, folder: Path, settings: AuditJob, page: Page) -> tuple[Run, dict[str, Any]]:
    """Writes `audit.json` and `report.html`. An audit that was cut short resumes with the same command."""
    server, budget = Server(party, settings), job_budget(party, settings.epsilon)
    run = own_run(party, folder)
    if len(run.catalogue) != len(catalogue := party.federation.catalogue):
        run = replace(run, model=grown(run.model, catalogue), catalogue=catalogue)
    plan = AuditPlan.of(
        run.catalogue, run.model.popularity, settings, top=min(AuditPlan.top, len(run.catalogue))
    )
    auditor = Auditor(run, plan, settings, page, sock_puppets(run.model.top, run.catalogue, plan))

    def connect() -> Respondents:
        task, journal = _task(server, run, plan, settings, budget), party.journal("audit")
        return Respondents(
            lambda work: server.run(work, journal, budget),
            server.protocol,
            budget,
            task,
            journal=journal,
            total_budget=party.federation.budget,
        )

    with party.running(), server.listening():
        found = auditor.private(connect)
        if job := party.journal("audit").get("job"):
            server.end(job["task"])
        party.journal("audit").discard("job")
    return run, found


def _task(server: Server, run: Run, plan: AuditPlan, settings: AuditJob, budget: Budget) -> str:
    """That of the unfinished audit, if it is this one, and otherwise a new one."""
    party = server.folder
    request = {"run": run.result["files"], **settings.model_dump(exclude=set(JobOptions.model_fields))}
    request |= {"plan": digest(plan.state()), "plugins": plugins_digest(), "terms": party.federation.head}
    job = party.journal("audit").get("job")
    # An audit that was begun in format 1 recorded less.
    is_new = job is None or any(request.get(name) != value for name, value in job["request"].items())
    job = job if job and not is_new else {"request": request, "task": new_task(Randomness.secure())}
    server.require_room(budget, job["task"], AUDIT_ROUNDS)
    if is_new:
        shutil.rmtree(party.path / "audit")
        party.journal("audit").put("job", job)
    server.begin(job["task"], f"the audit of {run.path}")
    party.log("job", task=job["task"], kind="audit")
    return job["task"]
