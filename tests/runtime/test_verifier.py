"""The verifier catches a rewrite that breaks the lowered graph."""

import pytest
import torch
from torch import nn

import fusion_backend as fb
from fusion_backend.graph.build import apply
from fusion_backend.graph.consistency import Inconsistent
from fusion_backend.runtime import rewrites

FAULTS = {
    "gives the shape": lambda x: x.replace(shape=(x.shape[0] + 1, x.shape[1])),
    "cannot make int64 of float32": lambda x: x.replace(dtype="int64"),
    "takes the attributes": lambda x: x.replace(attrs={"hidden": x.inputs[0]}),
    "no such op": lambda x: x.replace(op="undeclared"),
    "is in no group": lambda x: apply("neg", x),
}


@pytest.mark.parametrize("complaint", FAULTS)
def test_a_planted_fault_is_named(complaint, monkeypatch):
    def faulty(graph):
        return graph.rewrite(lambda node, _: FAULTS[complaint](node) if node.op == "tanh" else None)

    monkeypatch.setattr(rewrites, "decompose_batch_norms", faulty)
    with pytest.raises(Inconsistent, match=complaint):
        fb.optimize(nn.Tanh().eval(), torch.randn(3, 4))
