"""SASRec: self-attention over a history, which predicts each next item (Kang and McAuley 2018).

veilrec --plugin examples/plugins/sasrec.py train ml-100k --model sasrec --split last --out run
"""

import torch
from pydantic import BaseModel, Field
from torch import nn
from torch.nn.functional import softplus

from veilrec.plugins import torch_model


class Options(BaseModel):
    blocks: int = Field(default=1, ge=1, le=8, description="SASRec's layers of attention.")
    drop_rate: float = Field(default=0.2, ge=0, lt=1, description="SASRec's dropout.")


@torch_model("sasrec", options=Options, longest=50, train_negatives=1)
class SASRec(nn.Module):
    def __init__(self, items, options):
        super().__init__()
        rank, rate = options.rank, options.drop_rate
        self.items = nn.Embedding(items, rank)
        self.places = nn.Embedding(options.longest, rank)
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(rank, 1, rank, rate, batch_first=True, norm_first=True)
            for _ in range(options.blocks)
        )
        self.dropout, self.norm = nn.Dropout(rate), nn.LayerNorm(rank)
        for table in (self.items, self.places):
            nn.init.normal_(table.weight, std=0.02)

    def forward(self, batch):
        """The user's state after each like. Places count back from the latest."""
        back = torch.arange(batch.items.shape[1]).flip(0)
        states = self.dropout(self.items(batch.items) * self.items.embedding_dim**0.5 + self.places(back))
        # A like attends to itself and to earlier likes, and padding to itself alone.
        visible = (back > back[:, None]) & batch.mask[:, None] | (back == back[:, None])
        for block in self.blocks:
            states = block(states, ~visible)
        return self.norm(states)

    def loss(self, batch):
        states, known = self(batch)[:, :-1], batch.mask[:, :-1]
        items = torch.cat([batch.items[:, 1:, None], batch.negatives[:, 1:]], 2)
        logits = (self.items(items) * states[:, :, None]).sum(3)
        losses = softplus(-logits[..., 0]) + softplus(logits[..., 1:]).sum(2)
        return (losses * known).sum(1) / known.sum(1).clamp(min=1)

    def scores(self, batch):
        return self(batch)[:, -1] @ self.items.weight.T
