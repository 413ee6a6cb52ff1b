"""version-2-shared.fused holds `model`, optimized with `shared_inputs=["history"]`."""

from pathlib import Path

import torch

import fusion_backend as fb


def model(history, item):
    scores = (item[:, None] @ history.mT / 2).tanh() * 5
    return (scores.softmax(-1) @ history)[:, 0]


def test_a_file_with_a_shared_input_and_capped_attention_loads():
    loaded = fb.load(Path(__file__).with_name("version-2-shared.fused"))
    assert loaded.symbol.op_counts()["sg_onednn_attention"] == 1
    history, item = torch.randn(1, 6, 4), torch.randn(9, 4)
    torch.testing.assert_close(loaded(history, item), model(history.expand(9, -1, -1), item))
