"""What is trained and what each user's loss is: the public description that every party works from."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any

import numpy as np
import torch
from pydantic import Field
from scipy.special import ndtri
from torch import Tensor, nn

from veilrec.models.base import Model
from veilrec.models.factors import FactorModel
from veilrec.models.gradient import networks as losses
from veilrec.models.gradient.networks import Adversary, FactorNetwork, MultVaeNetwork
from veilrec.models.mult_vae import MultVae
from veilrec.privacy.fields import (
    Allowed,
    Head,
    Number,
    Share,
    Text,
    pinned,
    reals,
    require,
    size,
)
from veilrec.privacy.groups import memberships
from veilrec.privacy.users import Users

Weights = dict[str, np.ndarray]
"""Parameters by their torch names. Those of `Objective.item_parameters` have one row an item."""
Network = FactorNetwork | MultVaeNetwork
Misfit = Callable[[Tensor], Tensor]
"""Each user's loss, from their scores."""


def loss_of(model: str, loss: str) -> str:
    return "multinomial" if model == "mult-vae" else loss


@dataclass(frozen=True, eq=False)
class Objective:
    """Each user hides `input_dropout` of their head items, and the network ranks those among the unseen."""

    loss: str
    """multinomial for Mult-VAE; pointwise or bpr for matrix factorization."""
    head: Head
    log_popularity: Annotated[np.ndarray, reals("head")]
    rank: Annotated[int, Field(ge=1), size("rank")]
    input_dropout: Share
    hidden: Annotated[Sequence[int], pinned("hidden")] = ()
    beta: Number = 0.0
    apr: Annotated[Number, pinned("apr")] = 0.0
    popularity_penalty: Annotated[Number, pinned("popularity_penalty")] = 0.0
    adversary_column: Annotated[str | None, pinned("adversary_column")] = None
    adversary_groups: Sequence[Text] = ()
    reversal: Annotated[Number, Field(ge=0, le=1e6)] = 0.0
    device: Annotated[str, pinned("device")] = "cpu"

    def check_fields(self, allowed: Allowed) -> None:
        agreed = allowed.settings
        require(len(self.head) and self.loss == loss_of(agreed["model"], agreed["loss"]))
        require(0 <= self.beta <= agreed["beta"])
        require(
            2 * bool(self.adversary_column) <= len(self.adversary_groups) <= len(agreed["adversary_groups"])
        )

    @property
    def is_vae(self) -> bool:
        return self.loss == "multinomial"

    @property
    def encoder_layers(self) -> list[str]:
        return [*(f"encoder.{depth}" for depth in range(len(self.hidden))), "mean"]

    @property
    def decoder_layers(self) -> list[str]:
        return [*(f"decoder.{depth}" for depth in range(len(self.hidden))), "scores"]

    @property
    def input_matrix(self) -> str:
        """The one parameter that `Weights` holds transposed, since torch has its items as columns."""
        return f"{self.encoder_layers[0]}.weight"

    @property
    def item_parameters(self) -> tuple[str, ...]:
        return "scores.weight", "scores.bias", self.input_matrix

    def turned(self, arrays: Mapping[str, Any]) -> dict[str, Any]:
        """From torch's layout to that of `Weights`, or back."""
        return {name: array.T if name == self.input_matrix else array for name, array in arrays.items()}

    def blank_network(self) -> Network:
        """Shapes alone: it takes no memory, and draws no random weights."""
        with torch.device("meta"):
            if not self.is_vae:
                return FactorNetwork(len(self.head), self.rank)
            network = MultVaeNetwork(len(self.head), self.rank, self.hidden)
            if self.adversary_column:
                network.adversary = Adversary(self.rank, len(self.adversary_groups))
            return network

    def network(self, weights: Weights) -> Network:
        """On the CPU its parameters are `weights` themselves, so whoever trains it must pass a copy."""
        network = self.blank_network()
        tensors = {name: self._tensor(array) for name, array in self.turned(weights).items()}
        network.load_state_dict(tensors, assign=True)
        return network

    def model(self, weights: Weights, popularity: np.ndarray) -> Model:
        """What is published. It leaves out the variance layer and the adversary."""
        matrices = self.turned(weights)

        def layers(names: list[str]) -> list[list[np.ndarray]]:
            return [[matrices[f"{name}.weight"].T.copy(), weights[f"{name}.bias"].copy()] for name in names]

        encoder, decoder = layers(self.encoder_layers), layers(self.decoder_layers)
        if self.is_vae:
            return MultVae(popularity, self.head, encoder, decoder)
        factors = weights["scores.weight"].copy()
        bias = weights["scores.bias"] + factors @ weights["mean.bias"]
        return FactorModel(popularity, self.head, encoder=encoder[0][0], factors=factors, bias=bias)

    def losses(self, network: Network, users: Users) -> Tensor:
        """One loss a user, from that user's row and seed alone. With no item of the head, it is zero."""
        own = Users(users.histories[:, self.head], users.seeds, users.attributes)
        shown = self._tensor(own.set_aside(self.input_dropout).histories.toarray())
        targets = self._tensor(own.histories.toarray()) - shown

        def misfit(scores: Tensor) -> Tensor:
            return self._misfit(losses.without(scores, shown), targets, own.reseeded(1))

        if isinstance(network, FactorNetwork):
            values = misfit(self._factor_scores(network, shown, misfit, own))
        else:
            values = self._vae_losses(network, shown, misfit, own)
        return values * targets.any(1)

    def _vae_losses(self, network: MultVaeNetwork, shown: Tensor, misfit: Misfit, users: Users) -> Tensor:
        encoding = network.encode(shown)
        noise = self._tensor(ndtri(users.uniform(self.rank).clip(min=2.0**-54)))
        values = misfit(network.decode(encoding.sample(noise))) + self.beta * encoding.divergence()
        if not self.adversary_column:
            return values
        groups = self._tensor(memberships(users, self.adversary_column, self.adversary_groups))
        guesses = network.get_submodule("adversary")(encoding.mean, self.reversal)
        return values + losses.multinomial(guesses, groups)

    def _misfit(self, scores: Tensor, targets: Tensor, users: Users) -> Tensor:
        if self.loss == "bpr":
            draws = users.uniform(max(1, int(targets.sum(1).max())))
            values = losses.bpr(scores, targets, self._tensor(draws))
        else:
            values = (losses.multinomial if self.is_vae else losses.pointwise)(scores, targets)
        if self.popularity_penalty:
            excess = losses.popularity_excess(scores, targets, self._tensor(self.log_popularity))
            values = values + self.popularity_penalty * excess
        return values

    def _factor_scores(self, network: FactorNetwork, shown: Tensor, misfit: Misfit, users: Users) -> Tensor:
        """With `apr`, scores after the worst small change of the user's and the items' vectors.

        APR (He et al. 2018) adds the clean and the perturbed loss, which would call the layer twice. Tossing
        a coin between them for each user gives the same gradient on average.
        """
        vectors = network.encode(shown)
        if not self.apr:
            return network.scores(vectors)
        factors, fixed = network.scores.weight.detach(), vectors.detach()
        clean = torch.addmm(network.scores.bias.detach(), fixed, factors.T).requires_grad_()
        (slopes,) = torch.autograd.grad(misfit(clean).sum(), clean)
        size = self.apr * self._tensor(users.uniform(1) < 0.5)
        vectors = vectors + losses.worst_shift(fixed, slopes @ factors, size)
        # One user's gradient for any item's vector is a multiple of their own vector.
        along = (vectors * nn.functional.normalize(fixed)).sum(1, keepdim=True)
        return network.scores(vectors) + size * slopes.sign() * factors.norm(dim=1) * along

    def _tensor(self, values: np.ndarray) -> Tensor:
        return torch.as_tensor(values, dtype=torch.float32, device=self.device)
