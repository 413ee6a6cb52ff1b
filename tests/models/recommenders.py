"""Small recommenders. Each builder gives a model, and its inputs for a batch and a length."""

import itertools

import torch
from torch import nn
from torch_rechub.basic.features import DenseFeature, SequenceFeature, SparseFeature
from torch_rechub.models import matching, multi_task, ranking

ROWS, WIDTH = 50, 8


def mlp(*widths):
    pairs = itertools.pairwise(widths)
    return nn.Sequential(*[part for pair in pairs for part in (nn.Linear(*pair), nn.ReLU())][:-1])


class Dlrm(nn.Module):
    def __init__(self, fields=5, rows=ROWS, width=WIDTH):
        super().__init__()
        self.tables = nn.ModuleList(nn.Embedding(rows, width) for _ in range(fields))
        self.bottom = mlp(13, 32, width)
        self.top = mlp(width + (fields + 1) * fields // 2, 32, 1)

    def forward(self, dense, ids):
        dense = self.bottom(dense).relu()
        rows = [table(ids[:, column]) for column, table in enumerate(self.tables)]
        fields = torch.stack([dense, *rows], 1)
        first, second = torch.tril_indices(len(rows) + 1, len(rows) + 1, -1)
        return self.top(torch.cat([dense, (fields @ fields.mT)[:, first, second]], 1))


def dlrm():
    return Dlrm(), lambda batch, _: (torch.randn(batch, 13), torch.randint(ROWS, (batch, 5)))


class Logits(nn.Module):
    """A model that ends in a sigmoid, whose flat ends would hide a fault."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, columns):
        with _NoLastSigmoid():
            return self.model(columns)


class _NoLastSigmoid(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is torch.sigmoid and args[0].shape[1:] in ((), (1,)):
            return args[0]
        return function(*args, **(kwargs or {}))


def rechub(name):
    dense = [DenseFeature(f"number_{n}") for n in range(3)]
    sparse = [SparseFeature(f"id_{n}", ROWS, WIDTH) for n in range(4)]
    layers = {"dims": [32, 16], "dropout": 0.2, "activation": "relu"}

    def history(pooling):
        return [SequenceFeature("history", ROWS, WIDTH, pooling, "id_0", padding_idx=0)]

    model = {
        "WideDeep": lambda: ranking.WideDeep(dense, sparse, layers),
        "DeepFM": lambda: ranking.DeepFM(dense + sparse, sparse, layers),
        "DCN": lambda: ranking.DCN(dense + sparse, 3, {"dims": [32, 16]}),
        "DCNv2": lambda: ranking.DCNv2(dense + sparse, 2, layers),
        "AutoInt": lambda: ranking.AutoInt(sparse, dense, 2, mlp_params=layers),
        "FiBiNet": lambda: ranking.FiBiNet(sparse, layers),
        "AFM": lambda: ranking.AFM(sparse, WIDTH),
        "EDCN": lambda: ranking.EDCN(sparse, 2, layers),
        "DIN": lambda: ranking.DIN(
            sparse[1:], history("concat"), sparse[:1], {"dims": [16]}, {"dims": [16]}
        ),
        "DSSM": lambda: matching.DSSM(sparse[:2] + history("mean"), sparse[2:], layers, layers),
        "MMOE": lambda: multi_task.MMOE(
            dense + sparse + history("sum"), ["classification"] * 2, 3, layers, [{"dims": [8]}] * 2
        ),
    }[name]()

    def inputs(batch, length):
        columns = {feature.name: torch.randn(batch) for feature in dense}
        columns |= {feature.name: torch.randint(ROWS, (batch,)) for feature in sparse}
        padded = torch.randint(ROWS, (batch, length)) * (torch.rand(batch, length) > 0.3)
        return (columns | {"history": padded},)

    return Logits(model), inputs
