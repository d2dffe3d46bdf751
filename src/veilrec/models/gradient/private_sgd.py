"""Per-user gradients by ghost clipping, and DP-SGD on them."""

import math
import warnings
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import cast

import numpy as np
import torch
from opacus.grad_sample import GradSampleHooksFastGradientClipping
from opacus.optimizers import DPOptimizerFastGradientClipping
from torch import Tensor, nn

from veilrec.crypto.randomness import Randomness, Stream

_LEAST_CLIP = 1e-6
# Added to each factor's norm, so that squares too small for a float cannot hide a large product.
_UNDERFLOW = 1e-15
# Room for the rounding of single-precision norms.
_SAFETY = 1 - 1e-4


@dataclass(frozen=True)
class Gradients:
    """User `u`'s gradient for a parameter is `scales[u] * gain * outer(backprops[u], activations[u])`."""

    factors: dict[str, tuple[Tensor, Tensor]]
    gains: Mapping[str, float]
    scales: Tensor
    norms: Tensor
    """Before clipping."""

    def scaled(self, name: str, turned: bool = False) -> tuple[Tensor, Tensor]:
        """A parameter's two factors, with the scale in the second."""
        left, right = reversed(self.factors[name]) if turned else self.factors[name]
        return left, right * (self.scales * self.gains[name])[:, None]

    def total(self, name: str) -> Tensor:
        left, right = self.scaled(name)
        if left.is_cpu and torch.backends.mkldnn.matmul.fp32_precision in ("none", "ieee"):  # type: ignore[attr-defined]
            return left.T @ right
        # TF32 and bfloat16 would round a clipped gradient past its bound. Neither applies to doubles.
        return (left.T.double() @ right.double()).float()


class GhostClipping(GradSampleHooksFastGradientClipping):
    """Opacus finds each user's norm from a layer's activations and backprops. This keeps those as well.

    Gradients are built from them alone, so a loss that reads a weight directly cannot escape the clip.
    Each parameter's gradient is multiplied by its entry in `gains`; one with no entry is frozen.
    """

    def __init__(self, network: nn.Module, gains: Mapping[str, float]) -> None:
        super().__init__(network, loss_reduction="sum")
        self.NORM_SAMPLERS = {nn.Linear: self._keep}
        self._gains, self._network = gains, network
        self._names: dict[Tensor, str] = {parameter: name for name, parameter in network.named_parameters()}
        self._biases = [parameter for parameter, name in self._names.items() if name.endswith("bias")]
        self._factors: dict[str, tuple[Tensor, Tensor]] = {}

    def gradients(self, losses: Tensor, clip: float) -> Gradients:
        """Each user's gradient over `clip`, held to a norm of 1. One that is not finite counts as zero."""
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Full backward hook is firing")
            # Asking only for the biases reaches every layer, and skips the unclipped weight gradients.
            torch.autograd.grad(losses.sum(), self._biases)
        norms = self.get_norm_sample()
        if losses.shape != norms.shape:
            raise ValueError("there must be one loss for each user")
        scales = _SAFETY / norms.clamp(min=max(_LEAST_CLIP, clip))
        broken = ~norms.isfinite()
        factors = {name: self._factors[name] for name in self._gains}
        self._factors.clear()
        if broken.any():
            scales = scales.masked_fill(broken, 0)
            factors = {
                name: (left.masked_fill(broken[:, None], 0), right.masked_fill(broken[:, None], 0))
                for name, (left, right) in factors.items()
            }
        return Gradients(factors, self._gains, scales, norms)

    def forget(self) -> None:
        """Drop what a failed pass has left in the hooks, which would make the next pass fail too."""
        self._factors.clear()
        for layer in self._network.modules():
            vars(layer).pop("activations", None)
            vars(layer).pop("max_batch_len", None)
        for parameter in self._names:
            vars(parameter)["_forward_counter"] = 0

    def _keep(self, layer: nn.Linear, inputs: list[Tensor], backprops: Tensor) -> dict[Tensor, Tensor]:
        if backprops.dim() != 2:
            raise ValueError("a layer must see one row for each user")
        backprop_norms, norms = _norms(backprops), {}
        for parameter, activations in (
            (layer.weight, inputs[0]),
            (layer.bias, torch.ones_like(backprops[:, :1])),
        ):
            name = self._names[parameter]
            self._factors[name] = backprops, activations
            gain = abs(self._gains.get(name, 0.0))
            norms[parameter] = gain * backprop_norms * _norms(activations)
        return norms


def _norms(rows: Tensor) -> Tensor:
    """`Tensor.norm` rounds more, and on long rows falls short by more than `_SAFETY` allows."""
    return rows.square().sum(1).sqrt() + _UNDERFLOW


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
