"""Mult-VAE trained in one place, with no clipping and no noise."""

import copy
import math

import numpy as np
import torch
from scipy.sparse import csr_array

from veilrec.data.dataset import Dataset
from veilrec.models.gradient.networks import MultVaeNetwork, multinomial
from veilrec.models.references.base import Fit, Reference, item_counts
from veilrec.models.references.methods import MOST_NETWORK_ITEMS

_LATENT = 96
_BATCH = 256
_DROPOUT = 0.5
_LEARNING_RATE = 5e-3
_BETA = 0.7
_ANNEALING_STEPS = 100


def mult_vae(data: Dataset, seed: int) -> Fit:
    """The epochs must rise from call to call."""
    counts, rng = item_counts(data), np.random.default_rng(seed)
    head = np.sort(np.argsort(-counts, kind="stable")[: min(np.count_nonzero(counts), MOST_NETWORK_ITEMS)])
    matrix = data.matrix[:, head]
    users, items = matrix.shape
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(int(rng.integers(2**63)))
        network = MultVaeNetwork(items, _LATENT)
    with torch.no_grad():
        network.scores.bias.copy_(torch.from_numpy(np.log(matrix.sum(0))))
    optimizer = torch.optim.Adam(network.parameters(), _LEARNING_RATE, fused=True)
    batches, steps = math.ceil(users / _BATCH), 0

    def step(histories: csr_array) -> None:
        mask = histories.copy()
        mask.data = (rng.random(mask.nnz, np.float32) >= _DROPOUT) / np.float32(1 - _DROPOUT)
        noise = torch.from_numpy(rng.standard_normal((histories.shape[0], _LATENT), np.float32))
        targets, beta = _dense(histories), _BETA * min(1, steps / _ANNEALING_STEPS)
        encoding = network.encode(targets, _dense(mask))
        misfit = multinomial(network.decode(encoding.sample(noise)), targets)
        optimizer.zero_grad()
        (misfit + beta * encoding.divergence()).mean().backward()
        optimizer.step()

    def fit(epochs: float) -> Reference:
        nonlocal steps
        while steps < epochs * batches:
            for rows in np.array_split(rng.permutation(users), batches):
                step(matrix[rows])
                steps += 1
        frozen = copy.deepcopy(network).requires_grad_(False)
        return Reference(counts, head, lambda rows: frozen(_dense(rows)).numpy())

    return fit


def _dense(rows: csr_array) -> torch.Tensor:
    return torch.from_numpy(rows.toarray())
