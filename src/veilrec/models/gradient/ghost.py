"""Clipped per-user gradients as pairs of factors, from one backward pass under Opacus's ghost hooks."""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from opacus.grad_sample import GradSampleHooksFastGradientClipping
from torch import Tensor, nn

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
