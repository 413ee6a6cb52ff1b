"""Functions that `module:function` can name."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import nn

from tests.helpers import randomise


class Ranker(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(10, 4)
        self.hidden = nn.Linear(11, 16)
        self.head = nn.Linear(16, 2)

    def forward(self, ids, numbers):
        rows = self.table(ids).reshape(ids.shape[0], 8)
        hidden = self.hidden(torch.cat([rows, numbers], 1)).relu()
        return {"score": self.head(hidden), "file": hidden}


def ranker():
    print("building")
    numbers = torch.arange(12.0).reshape(4, 3) / 8
    return randomise(Ranker()), (torch.tensor([[1, 2], [3, 4], [9, 0], [5, 5]]), numbers)


def columns():
    def forward(row, extra, *, scale):
        return (row["age"] - row["hours"] * extra[0] + extra[1]) * scale

    row = {name: torch.ones(2) for name in ("age", "hours")}
    return forward, (row, [torch.ones(2), torch.ones(2)]), {"scale": 2}


class Pair(NamedTuple):
    left: torch.Tensor
    right: torch.Tensor


@dataclass
class Row:
    age: torch.Tensor

    def scaled(self):
        return self.age / 100


def own_classes():
    def forward(pair, row):
        return pair.left * pair.right + row.scaled()

    same = torch.ones(2)
    return forward, (Pair(same, same), Row(torch.ones(2)))


def logarithm():
    return (lambda x: x.log()), torch.ones(2, 3)


def halves():
    return (lambda x: x + x), torch.ones(2, 3, dtype=torch.bfloat16)


def in_torch():
    """No matrix that is full of one number has an inverse."""
    return (lambda x: torch.linalg.inv(x @ torch.eye(3))), torch.eye(3)


def one_row_table():
    return nn.Embedding(1, 4).eval(), torch.zeros(2, dtype=torch.long)


def image():
    return randomise(nn.Conv2d(16, 32, 3)), torch.ones(4, 16, 20, 30)


def no_example():
    return Ranker()


def broken():
    return nn.Linear(2, 2).load_state_dict({})


def training():
    return nn.Dropout(), torch.ones(2)
