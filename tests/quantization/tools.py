"""What the tests of int8 share."""

import tempfile

import pytest
import torch

import fusion_backend as fb
from fusion_backend import native
from tests.helpers import Lambda, randomise

has_kernels = pytest.mark.skipif(native.isa() == "portable", reason="int8 is emulated here")


def error_of(actual, expected):
    return float((actual - expected).norm() / expected.norm())


class Case:
    """A model, captured once, and batches for it from `draw(batch)`."""

    def __init__(self, function, *parts, draw):
        torch.manual_seed(0)
        self.model = randomise(Lambda(function, *parts))
        self.draw = lambda batch: x if isinstance(x := draw(batch), tuple) else (x,)
        self.batches = [self.draw(64) for _ in range(3)]
        self.sym = fb.capture(self.model, self.draw(3)).get_backend_symbol("ONEDNN")

    def quantized(self, **settings):
        sym = fb.quantization.quantize_symbol(self.sym, self.batches, **settings)
        return sym.get_backend_symbol("ONEDNN_QUANTIZE")

    @torch.no_grad()
    def check(self, sym=None, tolerance=0.04, **settings):
        """It is near eager, and far nearer the same roundings in torch. Saving changes nothing."""
        sym = sym or self.quantized(**settings)
        fast, in_torch = sym.bind(), sym.bind(backend="NONE")
        for inputs in (self.draw(1), self.draw(37)):
            actual, expected = fast(*inputs), self.model(*inputs)
            error = error_of(actual, expected)
            assert 1e-5 < error < tolerance, error
            assert error_of(actual, in_torch(*inputs)) < error / 3
        with tempfile.TemporaryDirectory() as folder:
            fast.save(f"{folder}/model.fused")
            loaded = fb.load(f"{folder}/model.fused")
        assert torch.equal(loaded(*inputs), actual)
        assert loaded.report().kernels == fast.report().kernels
        assert not [x for x in fast.report().torch_ops if "oneDNN" not in x.reason]
        return fast


def dtypes_of(fast):
    return [(node.op, node.dtype) for node in fast.symbol.nodes if node.kind != "view"]


def steps_of(fast):
    return [(step.kernel.partition(":")[0], step.detail) for step in fast.report().kernels]


def reasons_of(fast):
    return [entry.reason for entry in fast.report().declined if entry.pattern == "int8"]
