"""Numbers at the edge of what bytes and their sums can hold."""

import subprocess
import sys

import numpy as np
import pytest
import torch
from torch import nn

import fusion_backend as fb
from fusion_backend.graph import int8
from fusion_backend.quantization import quantize_symbol
from tests.quantization.tools import error_of, has_kernels, reasons_of

LAYERS = {"linear": lambda: nn.Linear(64, 8), "conv": lambda: nn.Conv1d(16, 8, 4)}


def inputs_for(kind, batch=4):
    return torch.rand(batch, 64) if kind == "linear" else torch.rand(batch, 16, 9)


@pytest.fixture(params=LAYERS)
def kind(request):
    return request.param


def int8_of(layer, batches, **settings):
    return quantize_symbol(fb.capture(layer.eval(), batches[0]), batches, **settings).bind()


@torch.no_grad()
def saturating(kind):
    """Every activation becomes 255, and every weight the largest of its row."""
    layer, ones = LAYERS[kind](), torch.ones_like(inputs_for(kind))
    layer.weight.fill_(1)[::2].neg_()
    layer.weight[0].view(-1)[2:] = 0
    return layer, ones, int8_of(layer, [ones, 0 * ones])


@torch.no_grad()
def test_the_largest_activations_and_weights_do_not_saturate(kind):
    layer, ones, fast = saturating(kind)
    torch.testing.assert_close(fast(ones), layer(ones), rtol=0.01, atol=0)


@pytest.mark.parametrize("cap", ["AVX2", "SSE41"])
def test_a_saved_model_is_the_same_under_an_isa_cap(kind, cap, tmp_path, monkeypatch):
    _, ones, fast = saturating(kind)
    x = torch.cat([ones, inputs_for(kind)]).numpy()
    fast.save(tmp_path / "model.fused")
    np.save(tmp_path / "x.npy", x)
    code = "import numpy, fusion_backend as fb; numpy.save('y', fb.load('model.fused')(numpy.load('x.npy')))"  # noqa: E501
    monkeypatch.setenv("ONEDNN_MAX_CPU_ISA", cap)
    done = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True)
    assert done.returncode == 0, done.stderr
    np.testing.assert_allclose(np.load(tmp_path / "y.npy"), fast(x), rtol=1e-5)
    assert cap != "SSE41" or b"int8 is emulated" in done.stderr


@torch.no_grad()
@pytest.mark.parametrize("granularity", ["channel-wise", "tensor-wise"])
def test_tiny_weights_beside_a_large_bias_and_a_channel_of_zeros(kind, granularity):
    layer, x = LAYERS[kind](), inputs_for(kind, 50)
    layer.weight.normal_(std=1e-6)[3] = 0
    layer.bias.fill_(1)
    actual = int8_of(layer, [x], quantize_granularity=granularity)(x)
    assert error_of(actual - 1, layer(x) - 1) < 0.05
    assert (actual[:, 3] == 1).all()


@torch.no_grad()
@pytest.mark.parametrize("mode", ["naive", "entropy", "percentile"])
def test_a_constant_calibration_batch(mode):
    layer = LAYERS["linear"]().eval()
    sym = fb.capture(layer, torch.zeros(50, 64))
    for value in (0.0, -3.0, 1e-38, 1e30):
        x = torch.full((50, 64), value)
        actual = quantize_symbol(sym, [x], calib_mode=mode).bind()(x)
        assert error_of(actual.double(), layer(x).double()) < 0.01


@pytest.mark.slow
def test_layers_that_bytes_cannot_hold_keep_float32():
    deep, broken = nn.Linear(70_000, 1), nn.Linear(4, 4)
    broken.weight.data[1, 1] = torch.inf
    assert "overflow 32 bits" in reasons_of(int8_of(deep, [torch.ones(2, 70_000)]))[0]
    assert reasons_of(int8_of(broken, [torch.ones(2, 4)])) == ["its weights hold NaN or inf"]


def test_group_peaks_count_each_sign_apart():
    rows = np.int8([[100, -127, 1, 1, 20, 9, 1, 1], [0, 0, -127, -127, 0, 0, -127, -127]])
    assert int8.group_peaks(rows).tolist() == [129, 508]


@has_kernels
@torch.no_grad()
def test_weights_that_could_saturate_never_reach_the_kernel(monkeypatch):
    monkeypatch.setattr("fusion_backend.quantization.weights._GROUP_STEPS", 250)
    layer, ones, fast = saturating("linear")
    torch.testing.assert_close(fast(ones), layer(ones), rtol=0.01, atol=0)
    assert not any("int8_layer" in step.kernel for step in fast.report().kernels)
