"""A small model with much that a file must keep. version-1.fused holds it."""

from dataclasses import dataclass

import torch
from torch import nn


@dataclass
class Ranking:
    score: torch.Tensor
    hidden: torch.Tensor


class Ranker(nn.Module):
    def __init__(self):
        super().__init__()
        self.users, self.items = nn.Embedding(7, 8), nn.Embedding(5, 8)
        self.layer, self.norm, self.head = nn.Linear(19, 16), nn.BatchNorm1d(16), nn.Linear(16, 1)
        self.width = 16

    def forward(self, columns, temperature=2.0):
        ids = columns["ids"]
        rows = torch.cat([self.users(ids[:, 0]), self.items(ids[:, 1]), columns["dense"]], 1)
        hidden = self.norm(self.layer(rows)).relu()
        return Ranking(self.head(hidden) / temperature, hidden.softmax(1))


def columns(batch):
    places = torch.arange(batch)[:, None]
    return {"ids": (places + torch.tensor([0, 2])) % 5, "dense": (places + torch.arange(3)).sin()}
