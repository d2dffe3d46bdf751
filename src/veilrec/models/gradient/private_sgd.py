"""DP-SGD as a silo runs it: Opacus's optimizer, with batches and noise from a cryptographic generator."""

import math
from collections import Counter
from collections.abc import Callable, Mapping
from typing import cast

import numpy as np
import torch
from opacus.optimizers import DPOptimizerFastGradientClipping
from torch import Tensor, nn

from veilrec.crypto.randomness import Randomness, Stream
from veilrec.models.gradient.ghost import GhostClipping

# Small enough for the working arrays to stay in cache.
_PAIRS_AT_ONCE = 1 << 15
_USERS_AT_ONCE = 512


def poisson_batch(users: int, rate: float, randomness: Randomness) -> np.ndarray:
    return np.flatnonzero(randomness.uniform(users) < rate)


def add_gaussian(values: Tensor, deviation: float, randomness: Randomness) -> None:
    """Box-Muller on an AES stream, in place. A 64-bit radius reaches 9.4 deviations into the tail."""
    stream = Stream(randomness.key(), b"dp-sgd")
    for part in values.view(-1).split(2 * _PAIRS_AT_ONCE):
        pairs = math.ceil(len(part) / 2)
        uniform = (np.abs(stream.words(pairs).astype(np.float32)) + 0.5) * 2.0**-63
        angle = stream.fill(np.empty(pairs, np.int32)).astype(np.float32) * (math.pi * 2.0**-31)
        noise = np.empty((2, pairs), np.float32)
        np.cos(angle, out=noise[0])
        np.sin(angle, out=noise[1])
        noise *= np.sqrt(-2 * np.log(uniform))
        part.add_(torch.from_numpy(noise.ravel()[: len(part)]).to(part.device), alpha=deviation)


class PrivateSgd(DPOptimizerFastGradientClipping):
    """Gradients are in units of the clip bound, so the noise depends on `noise_multiplier` alone.

    `expected_batch` is the divisor. It must be public, and not the size of the batch that was drawn.
    `failures` counts the gradients that were left out, by cause. It depends on users' data.
    """

    def __init__(
        self,
        optimizer: torch.optim.Optimizer,
        network: nn.Module,
        gains: Mapping[str, float],
        *,
        clip: float,
        noise_multiplier: float,
        expected_batch: float,
        randomness: Randomness,
    ) -> None:
        super().__init__(
            optimizer,
            noise_multiplier=noise_multiplier,
            max_grad_norm=1.0,
            expected_batch_size=expected_batch,
        )
        self._ghost, self._clip, self._randomness = GhostClipping(network, gains), clip, randomness
        self._trained = {name: network.get_parameter(name) for name in gains}
        self.failures: Counter[str] = Counter()

    def step_on(self, users: int, losses_of: Callable[[slice], Tensor]) -> dict[str, Tensor]:
        """One step on a batch, given the losses of any run of its users. Returns the noisy mean gradients.

        A user whose loss fails adds nothing. The noise is added all the same, even to an empty batch.
        """
        self.zero_grad(set_to_none=True)
        for first in range(0, users, _USERS_AT_ONCE):
            self._add(losses_of, range(users)[first : first + _USERS_AT_ONCE])
        self.step()
        return {name: cast(Tensor, parameter.grad) for name, parameter in self._trained.items()}

    def _add(self, losses_of: Callable[[slice], Tensor], users: range) -> None:
        """If these users fail together, each is tried alone, so that none can change what another adds."""
        try:
            gradients = self._ghost.gradients(losses_of(slice(users.start, users.stop)), self._clip)
            if len(gradients.norms) != len(users):
                raise ValueError("there must be one gradient for each user")
            totals = {name: gradients.total(name).view_as(own) for name, own in self._trained.items()}
        except Exception as error:
            self._ghost.forget()
            if len(users) == 1:
                self.failures[type(error).__name__] += 1
            else:
                for user in users:
                    self._add(losses_of, range(user, user + 1))
            return
        self.failures += Counter({"not finite": int((~gradients.norms.isfinite()).sum())})
        for name, parameter in self._trained.items():
            parameter.grad = totals[name] if parameter.grad is None else parameter.grad.add_(totals[name])

    def accumulate(self) -> None:
        """`step_on` has summed the clipped gradients already."""

    def add_noise(self) -> None:
        """Opacus would draw from torch's generator, which keeps 32 bits of its seed."""
        for parameter in self.params:
            if parameter.grad is None:
                parameter.grad = parameter.new_zeros(parameter.shape)
            if self.noise_multiplier:
                add_gaussian(parameter.grad, self.noise_multiplier, self._randomness)
