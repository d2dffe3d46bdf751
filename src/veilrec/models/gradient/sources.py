"""The two ways of getting a round's mean gradient: one clipped step, or many steps inside each silo."""

import math
from dataclasses import dataclass

import numpy as np

from veilrec.models.base import Task
from veilrec.models.gradient.objective import Objective, Weights
from veilrec.models.gradient.plan import Plan
from veilrec.models.gradient.queries import CLIP_VOTE, GradientStep, SiloSteps
from veilrec.privacy.private_sum import NoisySum

# Below nearly every user's norm, so that at first each report uses its whole bound.
_FIRST_CLIP = 2.0
# The most of a report's norm that one item can have.
_ITEM_CAP = 0.25
# A mean vote with this much noise is half believed.
_DOUBTFUL_VOTE = 0.3


@dataclass(frozen=True)
class Estimate:
    """The mean clipped gradient, in units of the bound, with noise of deviation `noise` an entry."""

    gradients: Weights
    noise: float


class OneStep:
    """The clip bound follows the median norm (Andrew et al. 2021), from a vote inside each report."""

    def __init__(self, task: Task, plan: Plan, gains: dict[str, float]) -> None:
        self._task, self._plan, self._gains = task, plan, gains
        self._share = plan.gradient_share / plan.rounds
        self.clip = task.options.clip or _FIRST_CLIP
        self.noise = task.sums.noise_std(self._share) / task.sums.users

    def __call__(self, objective: Objective, weights: Weights, step_size: float) -> Estimate:
        cap = _ITEM_CAP if self._task.defend else None
        query = GradientStep(vars(objective), weights, self._gains, self.clip, cap)
        released = self._task.sums(query, self._share, fraction=self._plan.fraction)
        users = max(1, released.users)
        noise = released.noise_std / users
        if self._task.options.clip is None:
            too_high = np.clip(released.parts[-1][0] / CLIP_VOTE / users, -1, 1)
            self.clip *= 2.0 ** float(-too_high / (1 + (noise / CLIP_VOTE / _DOUBTFUL_VOTE) ** 2))
        return Estimate(_mean(released, weights, self._gains, users), noise)


class InSilos:
    """Silos share out the round's step size over their local steps. The clip bound stays fixed."""

    def __init__(self, task: Task, plan: Plan, gains: dict[str, float]) -> None:
        self._sums, self._gains = task.sums, gains
        self._rate, self._steps = task.options.sampling_rate, task.options.local_steps
        self._multiplier = task.sums.silo_noise_multiplier(
            plan.gradient_share, self._rate, self._steps * plan.rounds
        )
        self.clip = task.options.clip or _FIRST_CLIP
        self.noise = self._noise(task.sums.clients, task.sums.users)

    def __call__(self, objective: Objective, weights: Weights, step_size: float) -> Estimate:
        # A report is cut to a norm of 1. This leaves room for noise, and for a silo far above the mean size.
        entries = sum(weights[name].size for name in self._gains)
        unit = self._steps * self._rate * self._sums.users / math.sqrt(self._sums.clients)
        unit += 2 * self._multiplier * math.sqrt(self._steps * entries)
        query = SiloSteps(
            objective=vars(objective),
            parameters=weights,
            gains=self._gains,
            clip=self.clip,
            sampling_rate=self._rate,
            steps=self._steps,
            step_size=step_size / self._steps,
            unit=unit,
        )
        released = self._sums.train_in_silos(query, self._multiplier)
        users = max(1, released.users)
        gradients = _mean(released, weights, self._gains, self._steps * self._rate * users / unit)
        return Estimate(gradients, self._noise(released.turnout.accepted, users))

    def _noise(self, silos: int, users: int) -> float:
        return self._multiplier * math.sqrt(silos / self._steps) / (self._rate * users)


def _mean(released: NoisySum, weights: Weights, gains: dict[str, float], divisor: float) -> Weights:
    return {
        name: (part / divisor).reshape(weights[name].shape).astype(np.float32)
        for name, part in zip(gains, released.parts, strict=False)
    }
