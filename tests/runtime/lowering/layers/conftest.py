import pytest
import torch

from fusion_backend.runtime.lowering.layers import conv, linear, matmul
from fusion_backend.runtime.lowering.layers.choice import emit_best
from tests.helpers import LIBRARY


@pytest.fixture(autouse=True)
def library():
    torch.manual_seed(0)
    return LIBRARY or pytest.skip("needs oneDNN")


@pytest.fixture
def prefer(monkeypatch):
    """Overrules the rules, which differ from CPU to CPU."""

    def overrule(name):
        def emit(*args, prefer, **kwargs):
            emit_best(*args, prefer=name, **kwargs)

        # Where the rule prefers our kernel, oneDNN's is not even a candidate.
        monkeypatch.setattr(linear, "prefers_own_kernel", lambda *sizes: name == "own")
        for module in (conv, linear, matmul):
            monkeypatch.setattr(module, "emit_best", emit)

    return overrule
