"""Branches whose ranges differ, and weights that make up for it, as training leaves them."""

import pytest
import torch
from torch import nn
from torch.nn import functional

import fusion_backend as fb
from fusion_backend.quantization import quantize_symbol
from tests.helpers import Lambda, randomise
from tests.patterns.tools import each
from tests.quantization.tools import error_of, has_kernels, reasons_of

pytestmark = has_kernels
UNLIKE = "the ranges of its branches or channels are too unlike for one scale"


@pytest.fixture(autouse=True)
def _no_grad():
    with torch.no_grad():
        yield


class Loud(nn.Module):
    """A layer whose results are `gain` times as large."""

    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x):
        return self.layer(x)

    def scale(self, gain):
        self.layer.weight *= gain
        self.layer.bias *= gain


class Reader(Loud):
    """A layer that expects the second half of its channels to be loud."""

    def scale(self, gain):
        self.layer.weight[:, self.layer.weight.shape[1] // 2 :] /= gain


class Norm(Loud):
    def scale(self, gain):
        self.layer.running_mean[8:] *= gain
        self.layer.running_var[8:] *= gain**2


def conv(inputs=8):
    return nn.Conv2d(inputs, 8, 3, padding=1)


def both(x, a, b):
    return torch.cat([a(x).relu(), b(x).relu()], 1)


def pooled(pool):
    return lambda x, a, b, c: c(pool(both(x, a, b), 2))


def flattened(pool):
    return lambda x, a, b, c: c(pool(both(x, a, b), 2).flatten(1))


def inception(x, a, b, c, d, e):
    y = both(x, a, b)
    return c(y) + d(functional.max_pool2d(y, 3, 1, 1)) + e(functional.avg_pool2d(y, 3, 1, 1))


def dense(x, a, b, norm, c):
    return c(norm(both(x, a, b)).relu())


def skip(x, a, b, c):
    """The quiet branch has a reader of its own, whose channels are all alike."""
    y = a(x).relu()
    return c(torch.cat([y, b(functional.max_pool2d(y, 3, 1, 1))], 1))


def summed(x, a, b, c, d, e):
    return e(functional.max_pool2d(both(x, a, b), 2) + functional.avg_pool2d(both(x, c, d), 2))


def residual(x, a, b, c, d, e):
    return e((d(c(x).relu()) + both(x, a, b)).relu())


def pair():
    return conv(), Loud(conv())


def head():
    return Reader(conv(16))


IMAGES = {
    "concat": (lambda x, a, b, c: c(both(x, a, b)), *pair(), head()),
    "max pool": (pooled(functional.max_pool2d), *pair(), head()),
    "average pool": (pooled(functional.avg_pool2d), *pair(), head()),
    "flat max pool": (flattened(functional.adaptive_max_pool2d), *pair(), Reader(nn.Linear(64, 8))),
    "flat average": (flattened(functional.adaptive_avg_pool2d), *pair(), Reader(nn.Linear(64, 8))),
    "inception": (inception, *pair(), head(), head(), head()),
    "dense": (dense, *pair(), Norm(nn.BatchNorm2d(16)), conv(16)),
    "skip": (skip, *pair(), head()),
    "sum": (summed, *pair(), *pair(), head()),
    "residual": (residual, *pair(), conv(), nn.Conv2d(8, 16, 1), head()),
}
LINEAR = nn.Linear(8, 16), Loud(nn.Linear(8, 16)), Reader(nn.Linear(32, 8))
ROWS = {
    "linear": (lambda x, a, b, c: c(torch.cat([a(x), b(x)], -1)), *LINEAR),
    "stack": (lambda x, a, b, c: c(torch.stack([a(x), b(x)], -2).flatten(-2)), *LINEAR),
}


def captured(parts, gain):
    model, (calibration, x) = randomise(Lambda(*parts)), torch.randn(2, 64, 8, 8, 8)
    for module in model.modules():
        if isinstance(module, Loud):
            module.scale(gain)
    return fb.capture(model, x, dynamic_shapes={}).get_backend_symbol(), calibration, x, model(x)


@pytest.mark.sampled(2)
@pytest.mark.parametrize("parts", **each(IMAGES | ROWS))
@pytest.mark.parametrize("gain", [20, pytest.param(0.001, marks=pytest.mark.slow)])
def test_a_quiet_branch_keeps_its_precision(parts, gain):
    symbol, calibration, x, expected = captured(parts, gain)
    for mode in ("smart", "full"):
        quantized = quantize_symbol(symbol, iter([calibration]), quantize_mode=mode)
        fast = quantized.bind(backend="ONEDNN_QUANTIZE")
        assert 1e-3 < error_of(fast(x), expected) < 0.04, mode
        assert set(reasons_of(fast)) <= {UNLIKE}  # every layer is int8


@pytest.mark.parametrize("parts", **each(IMAGES | ROWS))
def test_branches_of_like_ranges_stay_bytes(parts):
    symbol, calibration, _, _ = captured(parts, 1.5)
    quantized = quantize_symbol(symbol, [calibration], quantize_mode="full")
    assert not reasons_of(quantized)
    assert {x.dtype for x in quantized.nodes if x.op == "sg_onednn_concat"} == {"uint8"}


@pytest.mark.parametrize("setting", [{"calib_mode": "percentile"}, {"quantized_dtype": "int8"}])
def test_the_report_names_the_concat(setting):
    symbol, calibration, x, expected = captured(IMAGES["concat"], 100)
    fast = quantize_symbol(symbol, [calibration], **setting).bind()
    assert error_of(fast(x), expected) < 0.05
    declined = [(x.node, x.reason) for x in fast.report().declined if x.pattern == "int8"]
    assert declined == [("sg_onednn_concat_0", UNLIKE)]
