"""ReLU after a layer is eager's, bit for bit, whichever kernel runs the layer."""

import math

import pytest
import torch
from torch import nn

import fusion_backend as fb
from tests.helpers import Lambda

SPECIALS = torch.tensor([-math.inf, math.inf, math.nan, -0.0, 0.0, -1.0, 1.0, -3e38])
LAYERS = {
    "linear": (lambda: nn.Linear(32, 32), (80, 32)),
    "matmul": (lambda: Lambda(lambda x: x @ x), (32, 32)),
    "pointwise": (lambda: nn.Conv2d(32, 32, 1), (1, 32, 8, 8)),
    "3x3": (lambda: nn.Conv2d(32, 32, 3, padding=1), (1, 32, 16, 16)),
    "depthwise": (lambda: nn.Conv2d(32, 32, 3, groups=32), (1, 32, 10, 10)),
    "transposed": (lambda: nn.ConvTranspose2d(32, 32, 2, 2), (1, 32, 4, 4)),
}


def assert_same_zeros_and_non_numbers(actual, expected):
    is_special = (expected == 0) | ~expected.isfinite()
    torch.testing.assert_close(actual[is_special], expected[is_special], equal_nan=True)
    assert torch.equal(actual[expected == 0].signbit(), expected[expected == 0].signbit())


@pytest.mark.sampled(4)
@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
@pytest.mark.parametrize("kernels", ["oneDNN's", "ours"])
@pytest.mark.parametrize("kind", LAYERS)
def test_infinities_nan_and_the_sign_of_zero(prefer, kind, kernels, precision):
    theirs = {"linear": "inner_product", "matmul": "onednn"}.get(kind, "direct")
    prefer(theirs if kernels == "oneDNN's" else "winograd" if kind == "3x3" else "own")
    make, shape = LAYERS[kind]
    layer, x = make().requires_grad_(False), torch.rand(shape)
    for weight in layer.parameters():
        weight.abs_()  # each result is then positive, so the operand alone decides what ReLU sees
    operand = SPECIALS.repeat(layer(x).numel() // 8).view(layer(x).shape)
    operand = operand.movedim(1, -1).contiguous() if x.dim() == 4 else operand

    def function(x, operand, layer):
        operand = operand.movedim(-1, 1) if x.dim() == 4 else operand
        return (layer(x) * operand).relu(), (layer(x + 1) + operand).relu(), layer(x.log()).relu()

    x.view(-1)[0] = 0  # whose logarithm is -inf
    model = Lambda(function, layer)
    fast = fb.optimize(model, (x + 1, operand.nan_to_num(1, 1, 1)), precision=precision)
    (product, total, plain), expected = fast(x, operand), model(x, operand)
    assert_same_zeros_and_non_numbers(product, expected[0])
    assert_same_zeros_and_non_numbers(total, expected[1])
    assert_same_zeros_and_non_numbers(plain, expected[2])
