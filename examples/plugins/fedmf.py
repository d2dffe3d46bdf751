"""FedMF: matrix factorization whose user vector stays on the device, with local epochs (Chai et al. 2020).

veilrec --plugin examples/plugins/fedmf.py train synthetic --model fedmf --out run
"""

import torch
from torch import nn
from torch.nn.functional import softplus

from veilrec.plugins import torch_model


@torch_model("fedmf", local=["user"], local_epochs=2, train_negatives=2)
class FedMF(nn.Module):
    def __init__(self, items, options):
        super().__init__()
        self.user = nn.Parameter(torch.zeros(1, options.rank))
        self.items = nn.Embedding(items, options.rank + 1)
        nn.init.normal_(self.items.weight, std=0.01)
        # Items are numbered by their private counts, so the biases can start from popularity.
        self.items.weight.data[:, -1] = -0.3 * torch.linspace(1 / items, 1, items).log() - 1

    def logits(self, vectors):
        """An item's last entry is its bias."""
        user = nn.functional.pad(self.user, (0, 1), value=1.0)
        return (vectors @ user[..., None]).squeeze(-1)

    def loss(self, batch):
        """The logistic loss of each like and its negatives, as a mean over the user's likes."""
        items = torch.cat([batch.items[..., None], batch.negatives], 2)
        logits = self.logits(self.items(items.flatten(1))).view(items.shape)
        losses = softplus(-logits[..., 0]) + softplus(logits[..., 1:]).sum(2)
        return (losses * batch.mask).sum(1) / batch.mask.sum(1)

    def scores(self, batch):
        return self.logits(self.items.weight).expand(len(batch.items), -1)
