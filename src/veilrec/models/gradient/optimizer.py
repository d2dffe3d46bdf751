"""The server's step. It sees only noisy sums, so a resumed run retraces it exactly."""

import numpy as np
import torch

from veilrec.models.gradient.objective import Weights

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
