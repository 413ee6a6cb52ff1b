import itertools
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fusion_backend as fb
from tests.helpers import Lambda, randomise
from tests.runtime.lowering.layers.support import check, steps

Up1, Up2, Up3 = nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d
LAYERS = {
    "FCN": (lambda: Up2(21, 21, 16, 8), (28, 28)),
    "FCN, depthwise": (lambda: Up2(21, 21, 16, 8, 4, groups=21, bias=False), (9, 9)),
    "DCGAN, from a point": (lambda: Up2(100, 128, 4, bias=False), (1, 1)),
    "DCGAN": (lambda: Up2(512, 256, 4, 2, 1), (4, 4)),
    "DCGAN, to colours": (lambda: Up2(64, 3, 4, 2, 1), (32, 32)),
    "U-Net": (lambda: Up2(1024, 512, 2, 2), (6, 7)),
    "an odd window": (lambda: Up2(96, 48, 3, 2, 1, 1), (33, 9)),
    "vocoder": (lambda: Up1(512, 256, 16, 8, 4), (40,)),
    "vocoder, depthwise": (lambda: Up1(48, 48, 12, 2, groups=48), (50,)),
    "3-D decoder": (lambda: Up3(128, 64, 4, 2, 1), (4, 5, 3)),
    "3-D, depthwise times two": (lambda: Up3(16, 32, 5, 2, 2, groups=16), (4, 5, 3)),
    "grouped and dilated": (lambda: Up2(96, 66, 3, (2, 3), 2, 1, 3, dilation=(3, 6)), (7, 8)),
    "stride 1": (lambda: Up2(64, 64, 3, 1, 1), (14, 14)),
}


@pytest.mark.sampled(3)
@pytest.mark.parametrize("kind", LAYERS)
def test_real_layers_at_other_sizes_and_with_a_nan(kind):
    make, image = LAYERS[kind]
    layer = randomise(make())
    x = torch.randn(2, layer.in_channels, *image)
    other, spoiled = torch.randn(1, layer.in_channels, *(n + 2 * (n > 1) for n in image)), x.clone()
    spoiled.view(-1)[x.numel() // 3] = math.nan
    fast = check(nn.Sequential(layer, nn.ReLU()), x, others=[other, spoiled])
    assert "interleave" in steps(fast)


@pytest.mark.sampled(3)
@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
@pytest.mark.parametrize("kind", ["FCN", "DCGAN", "vocoder, depthwise", "3-D decoder"])
def test_sixteen_bits(kind, precision):
    make, image = LAYERS[kind]
    layer = randomise(make())
    x = torch.randn(1, layer.in_channels, *image)
    fast, expected = fb.optimize(layer, x, precision=precision), layer(x)
    assert not fast.report().torch_ops
    assert (fast(x) - expected).norm() < torch.finfo(
        getattr(torch, precision)
    ).eps * expected.norm()


@pytest.mark.parametrize("outputs", [2, 32], ids=["phases together", "phases apart"])
@pytest.mark.parametrize("stride", [1, 2, 3, 4])
def test_every_small_window(monkeypatch, stride, outputs):
    """A NaN must reach the outputs that its taps do and no other, so no filter may be padded."""
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
    layers = [
        Up1(3, outputs, kernel, stride, padding, max(stride, dilation) - 1, dilation=dilation)
        for kernel, dilation, padding in itertools.product((1, 2, 5), (1, 2, 3), (0, 3))
    ]
    model = Lambda(lambda x, *layers: [layer(x) for layer in layers], *layers)
    x = torch.randn(2, 3, 8)
    x[1, 0, 4] = math.nan
    check(model, x, dynamic_shapes={})


@pytest.mark.parametrize("groups", [1, 2, 4])
def test_a_weight_and_a_bias_that_are_computed_at_run_time(groups):
    model = Lambda(lambda x, w, b: F.conv_transpose2d(x, w.mT, b, (2, 3), 1, 1, groups))
    weight, bias = torch.randn(4, 8 // groups, 2, 5), torch.randn(8)
    check(model, torch.randn(2, 4, 6, 7), weight, bias, dynamic_shapes={})


def test_the_result_goes_straight_into_a_concat():
    def decoder(x, skip, up, conv):
        return conv(torch.cat([up(x), skip], 1))

    model = Lambda(decoder, Up2(16, 8, 2, 2), nn.Conv2d(16, 4, 3))
    fast = check(model, torch.randn(2, 16, 5, 5), torch.randn(2, 8, 10, 10))
    assert "concat; 1 of 2 parts were written in place" in steps(fast)
