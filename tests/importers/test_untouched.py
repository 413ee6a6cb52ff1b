"""Whether capture succeeds or fails, the model then behaves as an untouched copy does."""

import collections
import contextlib
import copy
import types

import numpy as np
import pytest
import torch
from torch import nn

import fusion_backend as fb
from tests.eager import assert_like_eager, assert_same


class Tally:
    def __init__(self):
        self.calls, self.seen = 0, [torch.zeros(4)]


class Changing(nn.Module):
    def __init__(self, change):
        super().__init__()
        self.change, self.fc, self.large = change, nn.Linear(4, 4), nn.Linear(4, 5000)
        self.tally, self.settings = Tally(), types.SimpleNamespace(nested={"scale": [1.0]})
        self.recent, self.counts = collections.deque([0.0], 3), collections.Counter(a=1)
        self.array = np.zeros(1, np.float32)
        self.eval()

    def forward(self, x):
        self.change(self)
        numbers = (self.tally.calls, *self.settings.nested["scale"], *self.recent, self.counts["a"])
        state = sum(numbers) + float(self.array[0]) + len(self._parameters) + self.training
        return self.fc(x) + self.large(x).mean() + self.tally.seen[0] + state


def assign_data(model):
    model.large.weight.data = model.large.weight.data * 2


CHANGES = {
    "forward hook": lambda m: m.fc.register_forward_hook(lambda _, __, y: y + 1),
    "pre-hook": lambda m: m.fc.register_forward_pre_hook(lambda _, x: x[0] * 2),
    "parameter": lambda m: m.register_parameter(f"p{len(m._parameters)}", None),
    "mode": lambda m: m.train(not m.training),
    "object": lambda m: setattr(m.tally, "calls", m.tally.calls + 1),
    "nested list": lambda m: m.settings.nested["scale"].append(1.0),
    "nested tensor": lambda m: m.tally.seen[0].add_(1),
    "deque": lambda m: m.recent.append(m.recent[-1] + 1),
    "counter": lambda m: m.counts.update("a"),
    "array": lambda m: np.add(m.array, 1, out=m.array),
    "data": lambda m: m.large.weight.data.mul_(2),
    "assigned data": assign_data,
    "gradients": lambda m: m.fc.weight.requires_grad_(False),
}


@pytest.mark.sampled(2)
@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_model_that_changes_itself(change):
    model, x = Changing(change), torch.randn(2, 4)
    twin, fast = copy.deepcopy(model), None
    with contextlib.suppress(fb.CaptureError):
        fast = fb.optimize(model, x)
    assert all(weight.requires_grad for weight in model.parameters())
    for _ in range(2):
        with torch.no_grad():
            expected = twin(x)
            assert_same(model(x), expected)
        if fast:
            assert_same(fast(x), expected)


def bert():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = transformers.BertConfig(vocab_size=99, num_hidden_layers=2, **sizes)
    call = {"input_ids": torch.randint(99, (2, 5)), "output_hidden_states": True}
    return transformers.BertModel(config), call


def segformer():
    transformers = pytest.importorskip("transformers")
    blocks = {"depths": [1, 1], "sr_ratios": [2, 1], "hidden_sizes": [8, 16], "strides": [4, 2]}
    blocks |= {"patch_sizes": [7, 3], "num_attention_heads": [1, 2], "mlp_ratios": [2, 2]}
    config = transformers.SegformerConfig(num_encoder_blocks=2, decoder_hidden_size=8, **blocks)
    call = {"pixel_values": torch.randn(2, 3, 32, 32)}
    return transformers.SegformerForSemanticSegmentation(config), call


@pytest.mark.slow
@pytest.mark.parametrize("make", [bert, segformer])
def test_model_that_installs_hooks_in_its_first_call(make):
    model, call = make()
    twin = copy.deepcopy(model.eval())
    fast = fb.optimize(model, (), call)
    assert not any(module._forward_hooks for module in model.modules())
    assert_like_eager(model, twin, **call)
    assert_like_eager(fast, twin, **call)
