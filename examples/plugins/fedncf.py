"""FedNCF: NeuMF whose user vectors stay on the device (Perifanis and Efraimidis 2022).

veilrec --plugin examples/plugins/fedncf.py train synthetic --model fedncf --out run
"""

import torch
from torch import nn
from torch.nn.functional import softplus

from veilrec.plugins import torch_model


@torch_model("fedncf", local=["user"])
class FedNCF(nn.Module):
    """A vector has one part for the factorization and one for the perceptron. An item's ends with a bias."""

    def __init__(self, items, options):
        super().__init__()
        rank = options.rank
        self.user = nn.Parameter(torch.zeros(1, 2 * rank))
        self.items = nn.Embedding(items, 2 * rank + 1)
        self.product = nn.Parameter(torch.ones(rank))
        # Together, these two are one layer on the user's and the item's vectors joined.
        self.from_user, self.from_item = nn.Linear(rank, rank), nn.Linear(rank, rank, bias=False)
        self.layers = nn.Sequential(nn.ReLU(), nn.Linear(rank, rank), nn.ReLU(), nn.Linear(rank, 1))
        nn.init.normal_(self.items.weight, std=0.01)
        # Items are numbered by their private counts, so the biases can start from popularity.
        self.items.weight.data[:, -1] = -0.3 * torch.linspace(1 / items, 1, items).log() - 1

    def logits(self, vectors):
        user, user_deep = self.user.chunk(2, -1)
        items, items_deep, bias = vectors.split([len(self.product)] * 2 + [1], -1)
        deep = self.layers(self.from_user(user_deep)[:, None] + self.from_item(items_deep))
        return (items @ (user * self.product)[..., None] + deep + bias).squeeze(-1)

    def loss(self, batch):
        """The logistic loss of each like and its negatives, as a mean over the user's likes."""
        items = torch.cat([batch.items[..., None], batch.negatives], 2)
        logits = self.logits(self.items(items.flatten(1))).view(items.shape)
        losses = softplus(-logits[..., 0]) + softplus(logits[..., 1:]).sum(2)
        return (losses * batch.mask).sum(1) / batch.mask.sum(1)

    def scores(self, batch):
        return self.logits(self.items.weight).expand(len(batch.items), -1)
