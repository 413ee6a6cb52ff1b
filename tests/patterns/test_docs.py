import re
from pathlib import Path

import torch
from torch import nn

import fusion_backend as fb
from fusion_backend.subgraph.registry import find_backend
from fusion_backend.testing import check_fusion
from tests.helpers import randomise, reason_for

PAGE = (Path(__file__).parents[2] / "docs/patterns.md").read_text(encoding="utf-8")


def test_table_lists_the_patterns_in_their_order():
    _, patterns = find_backend("ONEDNN")
    assert re.findall(r"^\| `(\w+)`", PAGE, re.MULTILINE) == [x.name for x in patterns]


def test_example_declines_with_its_reason():
    pattern, use, _ = re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)
    assert len((pattern + use).splitlines()) < 16
    exec(pattern, names := {})
    fb.register_property("ONEDNN", names["Complement"]())
    options = {"expect": {"sg_complement": 0}, "disable_patterns": ["elementwise"]}
    fast = check_fusion(lambda x: 2 - x.sigmoid(), torch.randn(4), **options)
    assert "not taken from 1" in reason_for(fast, "sub", "complement")
    fast = check_fusion(lambda x: (1 - (y := x.sigmoid()), y), torch.randn(4), **options)
    assert "sigmoid_0 is an output" in reason_for(fast, "sub", "complement")


def test_example_of_a_chain_takes_post_ops_and_declines():
    first, _, chain = re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)
    exec(first + chain, names := {})
    fb.register_property("ONEDNN", names["NarrowLayer"]())
    model = nn.Sequential(nn.Linear(4, 3), nn.ReLU(), nn.Linear(3, 1), nn.Tanh())
    expect = {"sg_narrow_layer": 1, "sg_onednn_fully_connected": 1, "tanh": 0}
    fast = check_fusion(randomise(model), torch.randn(5, 4), expect=expect)
    assert fast.symbol.nodes[-1].attrs == {"post_ops": ("tanh",)}
    assert "more than one output" in reason_for(fast, "linear", "narrow_layer")
