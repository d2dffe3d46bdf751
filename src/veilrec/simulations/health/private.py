"""Policy gradients and VaR through the private sum: one round an update, for all the agents together."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, fields
from functools import cached_property
from typing import Any

import numpy as np

from veilrec.privacy.contribution import Contribution, Shape, Term
from veilrec.privacy.private_sum import PrivateSum
from veilrec.privacy.query import Query
from veilrec.privacy.users import Users
from veilrec.simulations.health.agents import Agent, Gradients, Learner
from veilrec.simulations.health.environment import STEPS, Environment
from veilrec.simulations.health.policy import Policy

_EPISODES = 3
_CLIP = 1.0
# A histogram lies around the last VaR, and its outer bins are open. Few bins add up little noise.
_EDGES = 0.04 * np.arange(-3, 4)
_BINS = len(_EDGES) - 1
# Of a user's squared norm, what a histogram gets for each 1 that a gradient gets.
_HISTOGRAM_ENERGY = 0.3


@dataclass(frozen=True, eq=False)
class PolicyGradients(Query):
    """Each user plays a few episodes with each agent, and adds their gradient and a histogram of their risk.

    Each part is held to its own share of the norm, so that a large gradient cannot shrink a count.
    """

    name = "policy gradients and risk histograms"

    environment: dict[str, Any]
    agents: list[dict[str, Any]]
    policies: np.ndarray
    var: np.ndarray
    temperature: float

    @classmethod
    def of(cls, learners: Sequence[Learner], temperature: float) -> "PolicyGradients":
        environment = learners[0].policy.environment
        return cls(
            {entry.name: getattr(environment, entry.name) for entry in fields(environment)},
            [asdict(learner.agent) for learner in learners],
            np.stack([learner.policy.weights for learner in learners]),
            np.array([learner.var for learner in learners]),
            temperature,
        )

    @cached_property
    def tracked(self) -> list[int]:
        """The agents that need VaR."""
        return [place for place, agent in enumerate(self.agents) if agent["kind"] == "cvar"]

    @property
    def shape(self) -> Shape:
        return Shape.vector(self.policies.size + _BINS * len(self.tracked))

    def contribute(self, users: Users) -> Contribution:
        favourites = np.repeat(self._environment.favourites(users.histories), _EPISODES)
        draws = users.uniform(_EPISODES * STEPS).reshape(-1, STEPS)
        gradients, histograms = [], []
        for place, (weights, var) in enumerate(zip(self.policies, self.var, strict=True)):
            agent, policy = Agent(**self.agents[place]), Policy(self._environment, weights)
            episodes = policy.play(favourites, draws)
            own = policy.gradients(episodes, agent.advantages(episodes, len(users), var, self.temperature))
            norms = np.linalg.norm(own, axis=1, keepdims=True)
            gradients.append(own / norms.clip(min=_CLIP * (1 + agent.weight)))
            if place in self.tracked:
                bins = np.searchsorted(var + _EDGES[1:-1], episodes.risk).reshape(len(users), -1)
                histograms.append(np.eye(_BINS, dtype=np.float32)[bins].mean(1) * _HISTOGRAM_ENERGY**0.5)
        return [Term(np.hstack(gradients + histograms) / self._norm)]

    def read(self, total: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """From the sum, each agent's gradient and each tracked agent's count of users by bin."""
        gradients, counts = np.split(total * self._norm, [self.policies.size])
        return gradients.reshape(self.policies.shape), counts.reshape(-1, _BINS) / _HISTOGRAM_ENERGY**0.5

    @cached_property
    def _environment(self) -> Environment:
        return Environment(**self.environment)

    @property
    def _norm(self) -> float:
        return (len(self.agents) + _HISTOGRAM_ENERGY * len(self.tracked)) ** 0.5


def private_gradients(sums: PrivateSum, rounds: int) -> Gradients:
    """Spends all of `sums` in `rounds` calls. Each call also moves the learners' VaR, for the next."""

    def gradients(learners: Sequence[Learner], temperature: float) -> list[np.ndarray]:
        query = PolicyGradients.of(learners, temperature)
        total = sums(query, 1 / rounds)
        found, histograms = query.read(total.parts[0])
        for place, counts in zip(query.tracked, histograms, strict=True):
            learner = learners[place]
            learner.var = moved_var(learner.var, counts / total.users, learner.agent.alpha)
        return list(found)

    return gradients


def moved_var(var: float, shares: np.ndarray, alpha: float) -> float:
    """VaR from the noisy shares of users in the bins around `var`, added up from the top."""
    above = np.maximum.accumulate(np.append(0, shares[::-1].cumsum()))
    return float(np.clip(var + np.interp(1 - alpha, above, _EDGES[::-1]), 0, 1))
