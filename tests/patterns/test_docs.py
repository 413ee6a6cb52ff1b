import re
from pathlib import Path

import torch

import fusion_backend as fb
from fusion_backend.subgraph.registry import find_backend
from fusion_backend.testing import check_fusion
from tests.helpers import reason_for

PAGE = (Path(__file__).parents[2] / "docs/patterns.md").read_text(encoding="utf-8")


def test_table_lists_the_patterns_in_their_order():
    _, patterns = find_backend("ONEDNN")
    assert re.findall(r"^\| `(\w+)`", PAGE, re.MULTILINE) == [x.name for x in patterns]


def test_example_declines_with_its_reason():
    pattern, use = re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)
    assert len((pattern + use).splitlines()) < 30
    exec(pattern, names := {})
    fb.register_property("ONEDNN", names["Complement"]())
    options = {"expect": {"sg_complement": 0}, "disable_patterns": ["elementwise"]}
    fast = check_fusion(lambda x: 2 - x.sigmoid(), torch.randn(4), **options)
    assert "not taken from 1" in reason_for(fast, "sub", "complement")
