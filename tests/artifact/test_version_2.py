"""version-2.fused has an op of version 2, recipes of each kind, and a delta written into it."""

from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fusion_backend as fb

SAMPLE, IDS = Path(__file__).with_name("version-2.fused"), torch.tensor([0, 3])


class Retriever(nn.Module):
    def __init__(self, phase):
        super().__init__()
        self.users, self.items = nn.Embedding(5, 8), nn.Embedding(6, 4)
        self.layer, self.norm = nn.Linear(8, 4), nn.BatchNorm1d(4)
        self.register_buffer("count", torch.tensor(2))
        for number, weight in enumerate(self.parameters()):
            weight.data.view(-1).copy_((phase + number + torch.arange(weight.numel()) ** 2).sin())
        self.eval()

    def forward(self, ids):
        query = self.norm(self.layer(self.users(ids)))
        return (query @ F.normalize(self.items.weight).T).topk(int(self.count))


def optimized(model):
    settings = {"calib_mode": "none", "quantize_embeddings": True}
    return fb.quantization.quantize_symbol(fb.capture(model, IDS), **settings).bind()


def test_it_answers_as_when_it_was_saved():
    scores, items = (loaded := fb.load(SAMPLE))(IDS)
    assert items.tolist() == [[5, 3], [5, 2]]
    assert scores.flatten().tolist() == pytest.approx(
        [1.765714, 1.269707, 0.62213, -1.168687], abs=1e-5
    )
    assert loaded.symbol._lineage.sequence == 1


def test_it_takes_updates():
    loaded, model = fb.load(SAMPLE), Retriever(phase=1)
    loaded.update_weights(model.state_dict())
    for name in ("users.weight", "items.weight"):
        loaded.update_rows(name, [3], model.state_dict()[name][3:4].neg_())
    torch.testing.assert_close(tuple(loaded(IDS)), tuple(optimized(model)(IDS)))
    with pytest.raises(fb.InputError, match="'count' cannot change"):
        loaded.update_weights({"count": torch.tensor(3)})
