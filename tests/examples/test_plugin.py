"""The example plugin's pattern. tests/install has it installed, and found by its entry point."""

import itertools

import torch
from torch import nn

from examples.plugin.fusion_merged_layers import register
from fusion_backend.testing import check_fusion
from tests.helpers import Lambda, randomise, reason_for


def test_layers_merge_where_that_is_less_work(monkeypatch):
    def stack(*widths):
        return nn.Sequential(*(nn.Linear(a, b, bias=a != 4) for a, b in itertools.pairwise(widths)))

    def forward(x, three, narrow, shared):
        return three(x), narrow(x), shared[1](y := shared[0](x)), y

    register()
    monkeypatch.setenv("FUSION_SUBGRAPH_BACKEND", "MERGE_LAYERS,ONEDNN")
    model = randomise(Lambda(forward, stack(4, 9, 6, 3), stack(4, 1, 8), stack(4, 9, 4)))
    expect = {"sg_merged_layers": 1, "sg_onednn_fully_connected": 5}
    fast = check_fusion(model, torch.randn(3, 4), expect=expect)
    reasons = reason_for(fast, "linear", "merged_layers")
    for reason in ("belongs to another match", "more work", "is an output"):
        assert reason in reasons
