"""The three agents, and REINFORCE on a whole episode's return."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Literal, Self

import numpy as np

from veilrec.evaluation.health import excess, value_at_risk
from veilrec.progress import Progress
from veilrec.simulations.health.environment import STEPS, Environment
from veilrec.simulations.health.policy import Episodes, Policy

Kind = Literal["reward", "average", "cvar"]

_WARM_UP_SHARE = 0.25
_FIRST_ALPHA, _NARROWED_AT = 0.5, 0.4
_MOMENTUM, _VARIANCE_DECAY = 0.8, 0.98
_CENTRAL_USERS, _CENTRAL_EPISODES = 128, 4


@dataclass(frozen=True)
class Agent:
    kind: Kind
    weight: float = 0.0
    """Lambda."""
    alpha: float = 0.95

    def returns(self, reward: np.ndarray, risk: np.ndarray, var: float) -> np.ndarray:
        if self.kind == "cvar":
            return reward - self.weight * excess(risk, var) / (1 - self.alpha)
        return reward - self.weight * risk if self.kind == "average" else reward

    def widened(self, left: float) -> Self:
        """The agent when a share `left` of training remains. Its tail starts wide, and narrows to its own.

        Once a whole tail ties with VaR, no episode exceeds it, and the penalty has no gradient.
        """
        start = min(self.alpha, _FIRST_ALPHA)
        return replace(self, alpha=float(np.interp(left, [_NARROWED_AT, 1], [self.alpha, start])))

    def advantages(self, episodes: Episodes, users: int, var: float, temperature: float) -> np.ndarray:
        """One row a user. The baseline is the user's own episodes, so nobody's gradient depends on another.

        The entropy bonus keeps a policy from turning certain before it is good.
        """
        bonus = -temperature * episodes.log_probability / STEPS
        returns = (self.returns(episodes.reward, episodes.risk, var) + bonus).reshape(users, -1)
        return returns - returns.mean(1, keepdims=True)


@dataclass(frozen=True)
class Schedule:
    """The same for every agent. The rate and the temperature end at 0."""

    updates: int
    rate: float
    temperature: float


@dataclass
class Learner:
    """An agent in training, with Adam's state."""

    agent: Agent
    policy: Policy
    var: float = 0.5
    """The latest estimate, where the batch's own VaR is not known."""
    _mean: np.ndarray | float = 0.0
    _square: np.ndarray | float = 0.0
    _updates: int = 0

    def ascend(self, gradient: np.ndarray, rate: float) -> None:
        self._updates += 1
        self._mean = _MOMENTUM * self._mean + (1 - _MOMENTUM) * gradient
        self._square = _VARIANCE_DECAY * self._square + (1 - _VARIANCE_DECAY) * gradient**2
        spread = np.sqrt(self._square / (1 - _VARIANCE_DECAY**self._updates)) + 1e-8
        weights = self.policy.weights + rate * self._mean / (1 - _MOMENTUM**self._updates) / spread
        self.policy = Policy(self.policy.environment, weights.astype(np.float32))


Gradients = Callable[[Sequence[Learner], float], list[np.ndarray]]
"""Each learner's policy gradient at a temperature, up to a constant factor."""


def train(
    environment: Environment,
    agents: Sequence[Agent],
    gradients: Gradients,
    schedule: Schedule,
    rng: np.random.Generator,
    progress: Progress,
) -> list[Policy]:
    """All agents start from one policy, trained briefly for reward. `gradients` is called once an update.

    From a random start a penalized agent settles on the safest items before it learns what anyone likes.
    """
    warm_up = round(schedule.updates * _WARM_UP_SHARE)
    # With no weight, a CVaR agent seeks reward alone, and still follows VaR for those that come after it.
    first = Learner(Agent("cvar", 0.0, agents[0].alpha), Policy.initial(environment, rng))
    for update in range(warm_up):
        first.ascend(gradients([first], schedule.temperature)[0], schedule.rate)
        progress.show("Training the agents", update + 1, schedule.updates)
    learners = [Learner(agent, first.policy, first.var) for agent in agents]
    for update in range(warm_up, schedule.updates):
        left = (schedule.updates - update) / (schedule.updates - warm_up)
        for learner, agent in zip(learners, agents, strict=True):
            learner.agent = agent.widened(left)
        for learner, gradient in zip(learners, gradients(learners, schedule.temperature * left), strict=True):
            learner.ascend(gradient, schedule.rate * min(1, 2 * left))
        progress.show("Training the agents", update + 1, schedule.updates)
    return [learner.policy for learner in learners]


def central_gradients(favourites: np.ndarray, rng: np.random.Generator) -> Gradients:
    """From a batch of users in one place, with that batch's exact VaR. Every agent gets the same batches."""

    def gradients(learners: Sequence[Learner], temperature: float) -> list[np.ndarray]:
        batch = np.repeat(rng.choice(favourites, _CENTRAL_USERS), _CENTRAL_EPISODES)
        draws, found = rng.random((len(batch), STEPS)), []
        for learner in learners:
            episodes = learner.policy.play(batch, draws)
            var = value_at_risk(episodes.risk, learner.agent.alpha)
            advantages = learner.agent.advantages(episodes, _CENTRAL_USERS, var, temperature)
            found.append(learner.policy.gradients(episodes, advantages.reshape(1, -1))[0])
        return found

    return gradients
