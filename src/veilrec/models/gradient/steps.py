"""The server's side of a gradient round: asking for it, checking it and taking the step."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from scipy.ndimage import median_filter

from veilrec.models.base import Task
from veilrec.models.gradient.objective import Objective, Weights
from veilrec.models.gradient.plan import Plan
from veilrec.models.gradient.queries import CLIP_VOTE, GradientStep, SiloSteps
from veilrec.privacy.private_sum import NoisySum

# Below nearly every user's norm, so that at first each report uses its whole bound.
_FIRST_CLIP = 2.0
# The most of a report's norm that one item can have.
ITEM_CAP = 0.25
# A mean vote with this much noise is half believed.
_DOUBTFUL_VOTE = 0.3


Estimate = tuple[Weights, float]
"""The mean clipped gradient, in units of the bound, and the deviation of the noise in an entry."""


class OneStep:
    """The clip bound follows the median norm (Andrew et al. 2021), from a vote inside each report."""

    def __init__(self, task: Task, plan: Plan, gains: dict[str, float]) -> None:
        self._task, self._plan, self._gains = task, plan, gains
        self._share = plan.gradient_share / plan.rounds
        self.clip = task.options.clip or _FIRST_CLIP
        self.noise = task.sums.noise_std(self._share) / task.sums.users

    def __call__(self, objective: Objective, weights: Weights, step_size: float) -> Estimate:
        cap = ITEM_CAP if self._task.defend else None
        query = GradientStep(vars(objective), weights, self._gains, self.clip, cap)
        released = self._task.sums(query, self._share, fraction=self._plan.fraction)
        users = max(1, released.users)
        noise = released.noise_std / users
        if self._task.options.clip is None:
            too_high = np.clip(released.parts[-1][0] / CLIP_VOTE / users, -1, 1)
            self.clip *= 2.0 ** float(-too_high / (1 + (noise / CLIP_VOTE / _DOUBTFUL_VOTE) ** 2))
        return _mean(released, weights, self._gains, users), noise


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
        return gradients, self._noise(released.turnout.accepted, users)

    def _noise(self, silos: int, users: int) -> float:
        return self._multiplier * math.sqrt(silos / self._steps) / (self._rate * users)


def _mean(released: NoisySum, weights: Weights, gains: dict[str, float], divisor: float) -> Weights:
    return {
        name: (part / divisor).reshape(weights[name].shape).astype(np.float32)
        for name, part in zip(gains, released.parts, strict=False)
    }


_NEIGHBOURS = 31
# How many times further than its neighbours an honest item may move.
_LEEWAY = 5.0
_NOISE_DEVIATIONS = 5.0


class ItemGuard:
    """Holds each item's running total of gradients to what items of a like private count have.

    A total catches a steady push, which one round's noise would hide, as well as a jump.
    """

    def __init__(self, names: Sequence[str], counts: np.ndarray) -> None:
        self._names, self._order = names, np.argsort(-counts, kind="stable")
        self._total: np.ndarray | float = 0.0
        self._variance = 0.0
        self.suspects = np.zeros(len(counts), bool)

    def restart(self) -> None:
        self._total, self._variance = 0.0, 0.0

    def checked(self, gradients: Weights, noise: float) -> Weights:
        """`gradients`, whose entries have noise of deviation `noise`, with the items' rows held back."""
        gradients = _possible(gradients, noise)
        parts = [gradients[name].reshape(len(self._order), -1) for name in self._names]
        total = self._total + np.hstack(parts)
        self._variance += noise**2
        norms = np.linalg.norm(total, axis=1)
        limits = self._limits(norms, total.shape[1])
        over = norms > limits
        total[over] *= (limits[over] / norms[over])[:, None]
        self.suspects |= over
        allowed = np.hsplit(total - self._total, np.cumsum([part.shape[1] for part in parts[:-1]]))
        self._total = total
        return gradients | {
            name: rows.reshape(gradients[name].shape) for name, rows in zip(self._names, allowed, strict=True)
        }

    def _limits(self, norms: np.ndarray, columns: int) -> np.ndarray:
        typical = np.empty_like(norms)
        typical[self._order] = median_filter(norms[self._order], _NEIGHBOURS, mode="mirror")
        signal = np.sqrt(np.maximum(typical**2 - self._variance * columns, 0))
        noise = math.sqrt(self._variance)
        return np.hypot(_LEEWAY * signal, noise * math.sqrt(columns)) + _NOISE_DEVIATIONS * noise


def _possible(gradients: Weights, noise: float) -> Weights:
    """A mean of clipped gradients has a norm of at most 1. Unverified reports can forge a longer one."""
    flat = np.concatenate([gradient.ravel() for gradient in gradients.values()], dtype=float)
    limit = 1 + noise * (math.sqrt(len(flat)) + _NOISE_DEVIATIONS)
    scale = limit / max(limit, float(np.linalg.norm(flat)))
    return {name: gradient * scale for name, gradient in gradients.items()}


_MOMENTUM = 0.5
# An adversary that remembers old guesses and an encoder that dodges them would circle each other for ever.
_ADVERSARY_MEMORY = 0.8


class ServerOptimizer:
    """SGD with momentum, or Adam. It works on a copy of `weights`."""

    def __init__(self, kind: str, weights: Weights, gains: dict[str, float]) -> None:
        self._tensors = {name: torch.tensor(array) for name, array in weights.items()}
        self._gains = gains
        groups = [{"params": [self._tensors[name]]} for name in gains]
        self._optimizer = (
            torch.optim.Adam(groups, betas=(_MOMENTUM, 0.99))
            if kind == "adam"
            else torch.optim.SGD(groups, momentum=_MOMENTUM, dampening=_MOMENTUM)
        )

    def step(self, gradients: Weights, step_size: float) -> Weights:
        if isinstance(self._optimizer, torch.optim.Adam):
            # Adam's steps have entries near 1. This gives them the length of a plain step.
            step_size *= float(np.sqrt(np.mean(np.concatenate([g.ravel() for g in gradients.values()]) ** 2)))
        for group, (name, gain) in zip(self._optimizer.param_groups, self._gains.items(), strict=True):
            group["lr"] = step_size * gain
            self._tensors[name].grad = torch.tensor(gradients[name], dtype=torch.float32)
        self._optimizer.step()
        if (guess := self._tensors.get("adversary.guess.weight")) is not None:
            guess *= _ADVERSARY_MEMORY
        return {name: tensor.numpy().copy() for name, tensor in self._tensors.items()}
