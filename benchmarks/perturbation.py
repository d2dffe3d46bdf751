"""The perturbation test of He et al. (2018): how a factor model ranks after one step against it."""

from dataclasses import dataclass

import numpy as np
import torch
from scipy.sparse import csr_array
from torch import Tensor

from veilrec.models.factors import FactorModel
from veilrec.models.gradient.networks import pointwise, worst_shift


@dataclass(frozen=True, eq=False)
class _Perturbed(FactorModel):
    clean: FactorModel
    size: float

    def user_vectors(self, histories: csr_array) -> np.ndarray:
        vectors, slopes = _vectors_and_slopes(self.clean, histories)
        return (vectors + worst_shift(vectors, slopes @ torch.tensor(self.clean.factors), self.size)).numpy()


def perturbed(model: FactorModel, histories: csr_array, size: float) -> FactorModel:
    """`model` with every user's and item's vector moved by `size` of its norm, up the loss on `histories`.

    It reads the histories in the clear, so it is for experiments only.
    """
    vectors, slopes = _vectors_and_slopes(model, histories)
    factors = torch.tensor(model.factors)
    moved = factors + worst_shift(factors, slopes.T @ vectors, size)
    return _Perturbed(model.popularity, model.head, model.encoder, moved.numpy(), model.bias, model, size)


def _vectors_and_slopes(model: FactorModel, histories: csr_array) -> tuple[Tensor, Tensor]:
    """User vectors, and the loss's gradient for each score."""
    scores = torch.tensor(model.head_scores(histories), requires_grad=True)
    loss = pointwise(scores, torch.tensor(histories[:, model.head].toarray())).sum()
    return torch.tensor(model.user_vectors(histories)), torch.autograd.grad(loss, scores)[0]
