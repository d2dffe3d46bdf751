"""What gradient training asks of users."""

import copy
import logging
import math
from dataclasses import dataclass
from functools import partial
from typing import Annotated, Any

import numpy as np
import torch
from pydantic import Field

from veilrec.crypto.randomness import Randomness
from veilrec.errors import RefusedError
from veilrec.models.gradient.objective import Objective
from veilrec.models.gradient.plan import GRADIENT, IN_SILOS
from veilrec.models.gradient.private_sgd import GhostClipping, PrivateSgd, poisson_batch
from veilrec.privacy.accounting import Release
from veilrec.privacy.contribution import Contribution, Shape, Term
from veilrec.privacy.fields import (
    Allowed,
    Cap,
    Number,
    Reals,
    record,
    require,
)
from veilrec.privacy.query import Query, SiloTraining
from veilrec.privacy.users import Users

# The part of a report's norm that says whether it was clipped. It takes 1% of the round's budget.
CLIP_VOTE = 0.1


@dataclass(frozen=True, eq=False)
class _Broadcast(Query):
    objective: Annotated[dict[str, Any], record(Objective)]
    parameters: dict[str, Reals]
    gains: Annotated[dict[str, Annotated[Number, Field(ge=1e-6, le=1e6)]], Field(min_length=1)]
    """The parameters that are trained, in the order of the terms, and what multiplies each gradient."""
    clip: Annotated[Number, Field(ge=0, le=1e30)]

    def check_fields(self, allowed: Allowed) -> None:
        objective = Objective(**self.objective)
        blank = objective.turned(objective.blank_network().state_dict())
        expected, found = (
            {name: tuple(own.shape) for name, own in arrays.items()} for arrays in (blank, self.parameters)
        )
        require(found == expected and self.gains.keys() <= found.keys())

    @property
    def head(self) -> np.ndarray:
        """The catalogue position of each row of an item parameter."""
        return self.objective["head"]


@dataclass(frozen=True, eq=False)
class GradientStep(_Broadcast):
    """A user's clipped gradient, one term a parameter, and last a vote on whether the clip is too high."""

    name = GRADIENT
    wire_name = "gradient.step"

    cap: Cap | None

    @property
    def shape(self) -> Shape:
        arrays = [self.parameters[name] for name in self.gains]
        return Shape(terms=(*((len(array), array[0].size) for array in arrays), (1, 1)), cap=self.cap)

    def contribute(self, users: Users) -> Contribution:
        objective = Objective(**self.objective)
        network = objective.network(self.parameters)
        ghost = GhostClipping(network, self.gains)
        losses = objective.losses(network, users)
        gradients = ghost.gradients(losses, self.clip)
        terms = []
        for name in self.gains:
            left, right = gradients.scaled(name, turned=name == objective.input_matrix)
            terms.append(Term(left.cpu().numpy(), right.cpu().numpy() * math.sqrt(1 - CLIP_VOTE**2)))
        votes = CLIP_VOTE * torch.sign(self.clip - gradients.norms).nan_to_num() * (losses != 0)
        return [*terms, Term(votes.cpu().numpy()[:, None])]


@dataclass(frozen=True, eq=False)
class SiloSteps(SiloTraining, _Broadcast):
    """Local DP-SGD. A silo sends the sum of its noisy batch gradients, over `unit`.

    That is its change of weights times its number of users, so the sum over silos is federated averaging.
    """

    name = IN_SILOS
    wire_name = "gradient.silo_steps"

    step_size: Annotated[Number, Field(ge=0, le=1e6)]
    unit: Annotated[Number, Field(ge=1e-6, le=1e15)]

    @property
    def shape(self) -> Shape:
        return Shape(terms=tuple((self.parameters[name].size, 1) for name in self.gains))

    def train(self, users: Users, release: Release, randomness: Randomness) -> Contribution:
        if release.mechanism != "gaussian":
            raise RefusedError("DP-SGD inside a silo adds Gaussian noise only")
        objective = Objective(**self.objective)
        network = objective.network(copy.deepcopy(self.parameters))
        groups = [
            {"params": [network.get_parameter(name)], "lr": self.step_size * gain}
            for name, gain in self.gains.items()
        ]
        expected_batch = release.sampling_rate * len(users)
        optimizer = PrivateSgd(
            torch.optim.SGD(groups),
            network,
            self.gains,
            clip=self.clip,
            noise_multiplier=release.noise_multiplier,
            expected_batch=expected_batch,
            randomness=randomness,
        )

        def losses_of(batch: Users, rows: slice) -> torch.Tensor:
            return objective.losses(network, batch[rows])

        totals = {name: torch.zeros_like(network.get_parameter(name)) for name in self.gains}
        for step in range(release.steps):
            batch = users[poisson_batch(len(users), release.sampling_rate, randomness)].reseeded(step)
            taken = optimizer.step_on(len(batch), partial(losses_of, batch))
            for name, gradient in taken.items():
                totals[name] += gradient
        for cause, count in optimizer.failures.items():
            logging.getLogger(__name__).warning("DP-SGD left out %d users' gradients (%s)", count, cause)
        scale = expected_batch / self.unit
        return [
            Term(scale * total.cpu().numpy().reshape(1, -1)) for total in objective.turned(totals).values()
        ]
