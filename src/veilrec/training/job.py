"""One training job, as the server sees it: a catalogue, settings, a ledger and no user's data."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from veilrec.data.dataset import Catalogue
from veilrec.errors import SettingsError
from veilrec.evaluation.fairness import check_groups
from veilrec.evaluation.options import LimitOptions
from veilrec.evaluation.plan import AuditPlan
from veilrec.evaluation.private import private_audit
from veilrec.evaluation.summary import SMALLEST_GROUP, check_limits
from veilrec.models.base import Popularity, Task, Trained
from veilrec.models.registry import trainer_for
from veilrec.privacy.accounting import Budget, default_delta
from veilrec.privacy.journal import Journal
from veilrec.privacy.ledger import Ledger
from veilrec.privacy.private_sum import Collector, PrivateSum, Turnout
from veilrec.privacy.query import GroupSizes
from veilrec.privacy.rounds import ProtocolTerms
from veilrec.training.continuing import VOTE_SHARE, Earlier
from veilrec.training.options import TrainingSettings
from veilrec.training.selection import Selection

_COUNTING_SHARE = 0.01


def budget_for(settings: TrainingSettings, users: int) -> Budget:
    if settings.delta is not None and settings.delta * users >= 1:
        raise SettingsError(
            f"delta {settings.delta:g} would allow a whole history to be published; "
            f"with {users:,} users it must be below {1 / users:.2g}"
        )
    return Budget(settings.epsilon, settings.delta or default_delta(users))


def protocol_for(
    settings: TrainingSettings, *, silos: bool, helper_keys: tuple[bytes, ...] = (), key_holder: bytes = b""
) -> ProtocolTerms:
    # A silo's total and a client's own noise dwarf one user's bound, and ciphertexts cannot be checked.
    checkable = not silos and settings.noise_at == "aggregators" and settings.aggregation != "ckks"
    return ProtocolTerms(
        aggregation=settings.aggregation,
        helper_keys=helper_keys,
        key_holder=key_holder,
        noise_at=settings.noise_at,
        mechanism=settings.mechanism,
        verify=checkable and settings.defense != "none",
        silos=silos,
        min_cohort=settings.least_cohort(silos=silos),
    )


@dataclass(frozen=True)
class Outcome:
    trained: Trained
    turnouts: list[Turnout]
    clients: int
    named: np.ndarray | None = None
    """A mask of the items that the model is about, if a selection chose them."""

    def cost(self) -> dict[str, Any]:
        total = sum(self.turnouts, Turnout())
        return {
            "rounds": len(self.turnouts),
            "clients": self.clients,
            "asked": total.asked,
            "reports": total.accepted,
            "bytes_up_per_client": round(total.bytes_up / self.clients),
            "bytes_down_per_client": round(total.bytes_down / self.clients),
        }

    def defence(self, catalogue: Catalogue, protocol: ProtocolTerms) -> dict[str, Any]:
        return {
            "verified_bounds": protocol.verify,
            "rejected_reports": sum(turnout.rejected for turnout in self.turnouts),
            "suspect_items": [catalogue.ids[item] for item in self.trained.suspects],
            "rolled_back_rounds": list(self.trained.rollbacks),
        }


@dataclass(frozen=True)
class Training:
    catalogue: Catalogue
    settings: TrainingSettings
    protocol: ProtocolTerms
    ledger: Ledger
    task: str
    """Names this job's rounds in every ledger, and seeds its public randomness."""
    journal: Journal | None = None
    selection: Selection | None = None
    """None if all of the catalogue may be named."""
    total_budget: Budget | None = None
    """In a deployment, what all jobs together may spend."""
    earlier: Earlier | None = None
    """The run whose evidence this job adds to, and whose model it may replace."""

    def __post_init__(self) -> None:
        trainer_for(self.settings).require_installed(self.settings)
        if self.earlier:
            self.earlier.check(self.catalogue)

    def run(self, collector: Collector) -> Outcome:
        budget = self.ledger.budget
        if self.earlier:
            # A job that was cut short at its very end has already adopted the federation's budget.
            budget = replace(budget, epsilon=min(budget.epsilon, self.settings.epsilon))
        sums = whole = PrivateSum(
            collector,
            self.protocol,
            self.ledger,
            task=self.task,
            budget=budget,
            journal=self.journal,
            participation=self.settings.participation,
            total_budget=self.total_budget,
            visits=self.settings.visits,
        )
        catalogue, named = self.catalogue, None
        if self.settings.has_limits:
            # A bad risk table is found before anything is spent.
            Gate.of(catalogue, self.settings)
        if selection := self.selection:
            # The noise of a robust mean is not known, and no threshold can rest on it.
            named, left = (selection.listed, 1.0) if self.settings.sees_updates else selection.run(sums)
            catalogue, sums = catalogue.keep(named), sums.portion(left)
            sums = sums if named.all() else sums.on_items(np.flatnonzero(named))
        vote = sums.small(VOTE_SHARE) if self.earlier else 0.0
        trained = self._mitigated(catalogue, sums.portion(1 - vote))
        if self.earlier:
            trained = self.earlier.judge(trained, sums, vote, catalogue)
            # The model rests on every job so far, so the run's epsilon must too.
            self.ledger.adopt(self.earlier.ledger)
        return Outcome(trained, [turnout for _, turnout in whole.rounds], len(collector.sizes), named)

    def _mitigated(self, catalogue: Catalogue, sums: PrivateSum) -> Trained:
        """The trainer gets what counting the groups and the gate leave of the budget."""
        settings, left = self.settings, 1.0
        gate = Gate.of(catalogue, settings) if settings.has_limits else None
        if settings.counts_groups:
            sizes = group_sizes(sums, settings, _COUNTING_SHARE)
            left -= _COUNTING_SHARE
        share = sums.portion(left - settings.gate_share if gate else left)
        if settings.rebalance:
            share, weights = rebalanced(share, settings, sizes)
        rng = np.random.default_rng(int(self.task, 16))
        evidence = self.earlier.evidence if self.earlier else None
        task = Task(catalogue, share, rng, settings, settings.defense != "none", evidence)
        trained = trainer_for(settings).train(task)
        if settings.rebalance:
            trained = replace(trained, choices=trained.choices | {"group_weights": weights})
        return gate.judge(trained, sums.portion(settings.gate_share)) if gate else trained


# The noise does not shrink with the weights, so matching a tiny group would leave little but noise.
LEAST_WEIGHT = 0.2


@dataclass(frozen=True)
class Gate:
    """Holds back a model that breaks a limit, whichever trainer made it."""

    plan: AuditPlan
    limits: LimitOptions

    @classmethod
    def of(cls, catalogue: Catalogue, limits: LimitOptions) -> Self:
        """Its budget goes only to the figures that have a limit."""
        if limits.max_recgap is None:
            limits = limits.model_copy(update={"group": None})
        full = AuditPlan.of(catalogue, np.ones(len(catalogue)), limits)
        plan = AuditPlan(
            popularity=full.popularity,
            group=full.group,
            group_names=full.group_names,
            risk=None if limits.max_cvar is None else full.risk,
            alphas=[limits.alpha],
            brief=True,
        )
        return cls(plan, limits)

    def judge(self, trained: Trained, sums: PrivateSum) -> Trained:
        """A model that fails is dropped. Its item counts, which are already paid for, take its place."""
        verdict = check_limits(private_audit(sums, trained.model, self.plan), self.plan, self.limits)
        model = trained.model if verdict["passed"] else Popularity.of(trained.model.popularity)
        return replace(trained, model=model, choices=trained.choices | {"gate": verdict})


def group_sizes(sums: PrivateSum, options: LimitOptions, share: float) -> np.ndarray:
    """Noisy sizes, with 0 for a group lost in the noise. A misspelt name shows here, before training."""
    names = options.named_groups
    check_groups(str(options.group), names)
    released = sums(GroupSizes(str(options.group), names), share)
    sizes = released.parts[0].round()
    sizes[sizes < max(SMALLEST_GROUP, 3 * released.noise_std)] = 0
    if np.count_nonzero(sizes) < 2:
        lost = ", ".join(name for name, size in zip(names, sizes, strict=True) if not size)
        raise SettingsError(
            f"too few users have {options.group} {lost} to tell at this budget; check --group, --group-names "
            "and --users, and start again with --overwrite"
        )
    return sizes


def rebalanced(
    sums: PrivateSum, options: LimitOptions, sizes: np.ndarray
) -> tuple[PrivateSum, dict[str, float]]:
    """The sums with each group weighted down to the smallest, and those weights."""
    weights = np.clip(sizes[sizes > 0].min() / sizes.clip(min=1), LEAST_WEIGHT, 1)
    named = dict(zip(options.named_groups, weights.tolist(), strict=True))
    return sums.weighted(str(options.group), named, float(np.average(weights, weights=sizes))), named
