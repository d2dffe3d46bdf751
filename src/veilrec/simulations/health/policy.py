"""A recurrent network that reads (last item, its rating) and samples the next item, without repeats.

Items are read and scored by their public features, so the network's size, and with it the noise of a private
gradient, does not grow with the catalogue. The backward pass is written out to keep users' gradients apart.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from veilrec.simulations.health.environment import STEPS, Environment

HIDDEN = 12
# Multiplies the scores, so that the policy can become sharp within few steps of training.
GAIN = 2.0


@dataclass(frozen=True)
class Episodes:
    """The first axis is the episode, and the second, where there is one, the step."""

    items: np.ndarray
    reward: np.ndarray
    """The mean rating."""
    risk: np.ndarray
    """The mean risk of the items shown."""
    log_probability: np.ndarray
    states: np.ndarray
    surprises: np.ndarray
    """The shown item's features less their expectation."""


@dataclass(frozen=True)
class Policy:
    """The state is [hidden, totals, 1], and the items' scores are features x `head` x state.

    `totals` adds up what has been read, and starts at zero, which is the start token. With it a few steps of
    training are enough to remember and to count. hidden = tanh(`cell` x [last hidden, totals, 1]).
    """

    environment: Environment
    weights: np.ndarray
    """`cell` and `head`, end to end."""

    @classmethod
    def initial(cls, environment: Environment, rng: np.random.Generator) -> Self:
        """Uniform over the items."""
        width = _state_width(environment)
        cell = rng.normal(scale=0.2, size=HIDDEN * width)
        head = np.zeros(environment.features.shape[1] * width)
        return cls(environment, np.append(cell, head).astype(np.float32))

    @property
    def layers(self) -> tuple[np.ndarray, np.ndarray]:
        rows = self.weights.reshape(-1, _state_width(self.environment))
        return rows[:HIDDEN], rows[HIDDEN:]

    def play(self, favourites: np.ndarray, draws: np.ndarray) -> Episodes:
        """One episode for each favourite genre, from a row of `STEPS` uniform draws."""
        (cell, head), world = self.layers, self.environment
        count, features = len(favourites), world.features
        episodes, liked, log_probability = np.arange(count), np.zeros(count), np.zeros(count)
        items = np.zeros((count, STEPS), np.intp)
        states = np.zeros((count, STEPS, cell.shape[1]), np.float32)
        surprises = np.zeros((count, STEPS, features.shape[1]), np.float32)
        state = np.zeros_like(states[:, 0])
        state[:, -1] = 1
        for step in range(STEPS):
            state[:, :HIDDEN] = np.tanh(state @ cell.T)
            states[:, step] = state
            scores = features @ (GAIN * head @ state.T)
            earlier = items[:, :step].T, episodes
            scores[earlier] = -np.inf
            # The floor keeps out subnormal numbers, which are slow.
            odds = np.exp(np.maximum(scores - scores.max(0), -60))
            odds[earlier] = 0
            running = odds.cumsum(0)
            items[:, step] = shown = (running < (1 - draws[:, step]).astype(np.float32) * running[-1]).sum(0)
            log_probability += np.log(odds[shown, episodes] / running[-1])
            surprises[:, step] = features[shown] - (features.T @ odds / running[-1]).T
            ratings = world.ratings[favourites, shown]
            liked += ratings
            state[:, HIDDEN:-1] += world.observations[ratings, shown]
        return Episodes(items, liked / STEPS, world.risk[items].mean(1), log_probability, states, surprises)

    def gradients(self, episodes: Episodes, advantages: np.ndarray) -> np.ndarray:
        """For each row of `advantages`, the sum over its episodes of advantage x grad log probability."""
        (cell, head), hidden = self.layers, episodes.states[..., :HIDDEN]
        at_head = episodes.surprises * (GAIN * advantages).reshape(-1, 1, 1).astype(np.float32)
        at_cell, cell_inputs = at_head @ head[:, :HIDDEN], episodes.states.copy()
        cell_inputs[:, 0, :HIDDEN], cell_inputs[:, 1:, :HIDDEN] = 0, hidden[:, :-1]
        for step in reversed(range(STEPS)):
            at_cell[:, step] *= 1 - hidden[:, step] ** 2
            if step:
                at_cell[:, step - 1] += at_cell[:, step] @ cell[:, :HIDDEN]

        def by_user(errors: np.ndarray, inputs: np.ndarray) -> np.ndarray:
            errors, inputs = (part.reshape(len(advantages), -1, part.shape[2]) for part in (errors, inputs))
            return (errors.transpose(0, 2, 1) @ inputs).reshape(len(advantages), -1)

        return np.hstack([by_user(at_cell, cell_inputs), by_user(at_head, episodes.states)])


def _state_width(environment: Environment) -> int:
    return HIDDEN + environment.observations.shape[2] + 1
