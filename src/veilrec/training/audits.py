"""One runner for every audit, simulated or deployed: what it costs, and the files that state it."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from importlib.metadata import version
from pathlib import Path
from typing import Any

from veilrec.evaluation.exact import exact_audit, with_exact_popularity
from veilrec.evaluation.figures import intervals, values
from veilrec.evaluation.options import LimitOptions
from veilrec.evaluation.plan import AuditPlan, Top
from veilrec.evaluation.private import private_audit
from veilrec.evaluation.puppets import is_personal
from veilrec.evaluation.query import AuditQuery
from veilrec.evaluation.summary import SMALLEST_GROUP, check_limits
from veilrec.privacy.accounting import Budget, Release, epsilon_of
from veilrec.privacy.guarantee import OUTSIDE, spending, trust
from veilrec.privacy.journal import Journal
from veilrec.privacy.ledger import json_number
from veilrec.privacy.private_sum import Collector, PrivateSum
from veilrec.privacy.rounds import ProtocolTerms
from veilrec.privacy.users import Users
from veilrec.storage import read_json, write_atomically, write_json
from veilrec.training.folder import locked, stored_json
from veilrec.training.run import AUDIT, AUDITS, EXACT_AUDIT, RESULT, Run

Tree = dict[str, Any]
Page = Callable[[Mapping[str, Any], Mapping[str, Any]], str]
"""Makes the report from the contents of `result.json` and `audit.json`."""


@dataclass(frozen=True)
class Respondents:
    """The federation that answers a private audit. `run` gives its collector to a piece of work."""

    run: Callable[[Callable[[Collector], Tree]], Tree]
    protocol: ProtocolTerms
    budget: Budget
    task: str
    seeded: bool = False
    journal: Journal | None = None
    ask: Callable[..., AuditQuery] = AuditQuery
    total_budget: Budget | None = None


@dataclass(frozen=True)
class Auditor:
    """Returns what `audit.json` holds. A stored run gets that file and the report."""

    run: Run
    plan: AuditPlan
    limits: LimitOptions
    page: Page
    puppets: dict[str, Any]
    lists: dict[str, Any] = field(default_factory=dict)
    """The list options that were changed."""
    scored: str = "history"
    """Where the test rows come from: the `run`, a `test` file, or a part of each `history`."""

    def exact(self, users: Users, top: Top) -> dict[str, Any]:
        with self._exclusive():
            return self._publish(exact_audit(users, top, with_exact_popularity(self.plan, users)), None)

    def private(self, connect: Callable[[], Respondents]) -> dict[str, Any]:
        """Charged to the run's ledger. `connect` is called once that is locked and up to date."""
        run = self.run
        with self._exclusive():
            asked = connect()
            spent = {
                "epsilon": asked.budget.epsilon,
                "delta": asked.budget.delta,
                "noise_source": "seeded" if asked.seeded else "secure",
            }

            def work(collector: Collector) -> Tree:
                sums = PrivateSum(
                    collector,
                    asked.protocol,
                    run.ledger,
                    task=asked.task,
                    budget=asked.budget,
                    journal=asked.journal,
                    total_budget=asked.total_budget,
                )
                return private_audit(sums, run.model, self.plan, asked.ask)

            with self._charging(asked):
                tree = asked.run(work)
                keep_paid(run, asked.task, spent, tree)
            if not self.limits.named_groups:
                # Even the number of rare values would tell that a user who has one is there.
                tree["fairness"]["too_small"] = []
            return self._publish(tree, spent)

    @contextmanager
    def _exclusive(self) -> Iterator[None]:
        """Waits for any training or audit in the run's folder, and brings the run up to date with it."""
        run = self.run
        with locked(run.path, wait=True) if run.path else nullcontext():
            run.refreshed()
            if run.path and read_json(run.path / RESULT)["privacy"] != run.result["privacy"]:
                self._state(run.result["privacy"])
            yield

    @contextmanager
    def _charging(self, asked: Respondents) -> Iterator[None]:
        """Lets the run's ledger take the audit's budget.

        Every file states the new total before anything is charged, so a kill cannot leave one that says less.
        Afterwards they state what was really spent.
        """
        ledger, before = self.run.ledger, self.run.result["privacy"]
        charged = len(ledger.charges)
        whole = Release(name="audit", noise_multiplier=asked.budget.noise_multiplier(1.0))
        most = epsilon_of([*ledger.releases, whole], ledger.budget.noise_delta) * (1 + 1e-6)
        trusts = dict.fromkeys([*before["trust"].split("; "), *trust(asked.protocol).split("; ")])
        after = {**before, "trust": "; ".join(trusts)}
        if asked.seeded and before["noise_source"] == "secure":
            after |= {"noise_source": "seeded", "private": False}
        try:
            releases = [*spending(ledger)["releases"], whole.model_dump()]
            self._state(after | {"epsilon": json_number(most), "releases": releases})
            ledger.extend(most)
            yield
        finally:
            self._state({**(after if len(ledger.charges) > charged else before), **spending(ledger)})

    def _state(self, privacy: Any) -> None:
        self.run.result["privacy"] = privacy
        if folder := self.run.path:
            write_json(folder / RESULT, {**self.run.result}, secret=True)
            for name in AUDITS:
                if audit := stored_json(folder / name):
                    self._write(folder / name, audit | {"privacy": privacy})

    def _publish(self, tree: Tree, spent: dict[str, Any] | None) -> dict[str, Any]:
        run = self.run
        audit = {
            "veilrec": version("veilrec"),
            "mode": "private" if spent else "exact",
            "guarantee": "private sums, charged to the run's ledger" if spent else OUTSIDE,
            "spent": spent,
            "privacy": {**run.result["privacy"], **spending(run.ledger)},
            "top": self.plan.top,
            "alpha": self.limits.alpha,
            "lists": self.lists,
            "scored": self.scored,
            "personal": is_personal(run.model) and not self.lists.get("opt_out"),
            "notes": list(self._notes(tree, private=bool(spent))),
            **values(tree),
            "intervals": intervals(tree) if spent else None,
            "limits": check_limits(tree, self.plan, self.limits),
            "puppets": self.puppets,
        }
        if run.path:
            self._write(audit_file(run.path, audit), audit)
        return audit

    def _write(self, path: Path, audit: dict[str, Any]) -> None:
        write_json(path, audit, secret=True)
        write_atomically(
            path.with_name(AUDITS[path.name]), self.page(self.run.result, audit).encode(), secret=True
        )

    def _notes(self, tree: Tree, *, private: bool) -> Iterator[str]:
        if self.scored == "run":
            yield "Accuracy is measured on the rows that training held out."
        elif self.scored == "history":
            yield (
                "With no test file, each user hid a fifth of their history. Accuracy is too high if the "
                "model was trained on those items."
            )
            if "split_seed" in self.run.result.get("data", {}) and self.run.result["metrics"]:
                yield "To score the rows that training held out, give --history the data that it read."
        if tree["fairness"].get("some_left_out"):
            yield (
                f"Fewer than {SMALLEST_GROUP} users are outside the groups shown. They are in no figure, "
                "since theirs would follow by subtraction."
            )
        if private:
            yield "Item popularity is the model's privately released one."
        if private and self.plan.group and not self.limits.named_groups:
            yield (
                f"The set of {self.plan.group} values in the user table is treated as public, and groups too "
                "small to tell are not mentioned. To state the groups yourself, give --group-names."
            )


def keep_paid(run: Run, task: str, spent: dict[str, Any], tree: Tree) -> None:
    """Lists a private audit in the run's result, once. The next private one replaces `audit.json`."""
    paid = {"recgap": tree["fairness"]["recgap"], "cvar": tree["health"]["cvar"]}
    earlier = [entry for entry in run.result.get("audits", []) if entry["task"] != task]
    run.result["audits"] = [*earlier, {"task": task, **spent, **values(paid), "intervals": intervals(paid)}]


def audit_file(folder: Path, audit: Mapping[str, Any]) -> Path:
    """An exact audit can be made again for free, so it never takes the place of a private one."""
    is_beside = not audit["spent"] and stored_json(folder / AUDIT).get("spent")
    return folder / (EXACT_AUDIT if is_beside else AUDIT)
