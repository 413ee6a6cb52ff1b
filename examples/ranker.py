"""A small click model, with random weights, for trying the command line and the server.

fusion-backend optimize examples/ranker.py:build -o ranker.fused
"""

import torch
from torch import Tensor, nn


class Ranker(nn.Module):
    """Each row has a user's id and an item's, both under 1,000, and three numbers."""

    def __init__(self) -> None:
        super().__init__()
        self.users, self.items = nn.Embedding(1000, 16), nn.Embedding(1000, 16)
        self.mlp = nn.Sequential(nn.Linear(35, 64), nn.ReLU(), nn.Linear(64, 1), nn.Sigmoid())

    def forward(self, ids: Tensor, numbers: Tensor) -> dict[str, Tensor]:
        user, item = ids.unbind(1)
        features = torch.cat([self.users(user), self.items(item), numbers], dim=1)
        return {"score": self.mlp(features)}


def build() -> tuple[nn.Module, tuple[Tensor, Tensor]]:
    """The model, and an example of its arguments."""
    torch.manual_seed(0)
    return Ranker().eval(), (torch.randint(1000, (8, 2)), torch.randn(8, 3))
