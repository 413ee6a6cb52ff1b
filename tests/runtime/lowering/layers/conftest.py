from dataclasses import replace

import pytest
import torch

from fusion_backend.runtime.lowering.layers.kernels import KERNELS
from tests.helpers import LIBRARY


@pytest.fixture(autouse=True)
def library():
    torch.manual_seed(0)
    return LIBRARY or pytest.skip("needs oneDNN")


@pytest.fixture
def prefer(monkeypatch):
    """Overrules the rules, which differ from CPU to CPU."""

    def overrule(name):
        for op, kernels in KERNELS.items():
            wanted = (name, "direct")
            ruled = [replace(x, pays=lambda *_, wins=x.name in wanted: wins) for x in kernels]
            monkeypatch.setitem(KERNELS, op, ruled)

    return overrule
