"""oneDNN's int8 products, which are the default on AMX, forced on the CPU at hand."""

import math

import pytest
import torch
from torch import nn

import fusion_backend as fb
from fusion_backend import native
from tests.helpers import Lambda, randomise
from tests.runtime.lowering.layers.support import steps


@pytest.fixture
def both(library, monkeypatch):
    """Checks a model's answers under the rules for AMX against those of our own kernel."""
    if native.isa() != "avx512" or library.isa in ("avx512_core", "avx2", "sse41"):
        pytest.skip("it needs AVX-512 with VNNI")

    def both(model, calls, **settings):
        captured = fb.capture(model, calls[0]).get_backend_symbol()
        symbol = fb.quantization.quantize_symbol(captured, calls[:1], **settings)
        symbol, answers, details = symbol.get_backend_symbol("ONEDNN_QUANTIZE"), [], []
        for isa in ("avx512_core_vnni", "avx512_core_amx"):
            monkeypatch.setattr(library, "isa", isa)
            fast = symbol.bind()
            fast(calls[0])
            details.append([step for step in steps(fast) if step.startswith("int8 ")])
            answers.append([fast(x) for x in calls])
        torch.testing.assert_close(*answers, rtol=0, atol=0, equal_nan=True)
        assert not details[0]
        return details[1]

    return both


@pytest.mark.parametrize("mode", ["naive", "none"])
def test_fully_connected_layers_give_the_same_bits(both, mode):
    def block(x, up, down, head):
        return head((down(nn.functional.gelu(up(x))) + x).relu())

    model = randomise(Lambda(block, nn.Linear(259, 300), nn.Linear(300, 259), nn.Linear(259, 20)))
    calls = [torch.randn(rows, 259) * torch.logspace(-1, 1, 259) for rows in (70, 1, 33, 1100, 40)]
    calls[-1][3, 5] = math.nan
    assert both(model, calls, calib_mode=mode) == ["int8 inner_product"] * 2


def test_convolutions_give_the_same_bits(both):
    def block(x, first, second, third):
        return third((second(y := first(x).relu()) + y).relu())

    layers = nn.Conv2d(35, 64, 3, 2, 1), nn.Conv2d(64, 64, 3, 1, 2, 2), nn.Conv2d(64, 40, (4, 1))
    calls = [torch.randn(shape) for shape in ((2, 35, 14, 15), (5, 35, 14, 15), (1, 35, 23, 20))]
    assert both(randomise(Lambda(block, *layers)), calls) == ["int8 convolution"] * 3


def test_grouped_convolutions_give_the_same_bits(both):
    layers = nn.Conv2d(128, 128, 3, 1, 1, groups=2), nn.ReLU(), nn.Conv2d(128, 256, 3, 2, groups=4)
    calls = [torch.randn(shape) for shape in ((2, 128, 14, 15), (5, 128, 14, 15))]
    assert both(randomise(nn.Sequential(*layers)), calls) == ["int8 convolution"] * 2


@pytest.mark.parametrize(
    ("layer", "shape"), [(nn.Linear(9000, 32), (9000,)), (nn.Conv2d(1000, 32, 3), (1000, 3, 3))]
)
def test_sums_that_no_float32_holds_stay_exact(both, layer, shape):
    """The zero point takes most of each raw sum back, so any rounding of it would show."""
    layer.weight.data.uniform_(0.9, 1)
    assert len(both(layer.eval(), [torch.rand(40, *shape) * 2 - 1])) == 1
