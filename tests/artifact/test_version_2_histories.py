"""version-2-histories.fused is `Sample`, captured with a KeyedJaggedTensor of the keys a and b."""

from pathlib import Path

import torch
from torch import nn

import fusion_backend as fb


class Sample(nn.Module):
    def __init__(self):
        super().__init__()
        self.bags, self.gru = nn.EmbeddingBag(9, 4, include_last_offset=True), nn.GRU(4, 5)
        for weight in self.parameters():
            weight.data = torch.arange(weight.numel()).sin().view_as(weight)

    def forward(self, features, seen):
        return self.best([(features[key].values(), features[key].offsets()) for key in "ab"], seen)

    def best(self, bags, seen):
        _, last = self.gru(torch.stack([self.bags(*bag) for bag in bags]))
        scores, items = last[0].scatter(1, seen, -9.0).topk(2)
        return scores, items, torch.bucketize(scores, torch.tensor([-0.5, 0.0, 0.5]))


def test_sample_opens():
    loaded = fb.load(Path(__file__).with_name("version-2-histories.fused"))
    ids, seen = torch.tensor([1, 2, 3, 8, 0]), torch.tensor([[0, 1], [4, 2]])
    bags = (ids[:3], torch.tensor([0, 1, 3])), (ids[3:], torch.tensor([0, 2, 2]))
    answer = loaded({"values": ids, "lengths": torch.tensor([1, 2, 2, 0])}, seen)
    torch.testing.assert_close(answer, Sample().best(bags, seen))
