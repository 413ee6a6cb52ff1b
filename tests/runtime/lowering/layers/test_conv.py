import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fusion_backend as fb
from tests.helpers import Lambda
from tests.runtime.lowering.layers.support import check, kernels, steps

LAYERS = {
    "1-D": lambda: nn.Conv1d(6, 10, 3, stride=2, padding=1),
    "3-D": lambda: nn.Conv3d(6, 5, (2, 3, 1), padding=(1, 0, 0), bias=False),
    "grouped": lambda: nn.Conv2d(6, 9, 3, groups=3),
    "depthwise": lambda: nn.Conv2d(6, 6, 3, 2, 1, groups=6),
    "depthwise times two": lambda: nn.Conv2d(6, 12, 3, groups=6),
    "dilated": lambda: nn.Conv2d(6, 7, 3, (1, 2), 2, dilation=(2, 3)),
    "uneven padding": lambda: nn.Conv2d(6, 7, (2, 4), padding="same"),
    "wide padding": lambda: nn.Conv2d(6, 7, 1, padding=3),
    "one channel": lambda: nn.Conv2d(6, 1, 3),
    "depthwise 1-D": lambda: nn.Conv1d(6, 6, 9, 2, 4, groups=6),
    "depthwise 3-D": lambda: nn.Conv3d(6, 6, 3, (1, 2, 1), 2, (2, 1, 1), groups=6, bias=False),
    "transposed 1-D": lambda: nn.ConvTranspose1d(6, 4, 4, 2, 1),
    "transposed": lambda: nn.ConvTranspose2d(6, 4, 2, 3, output_padding=(1, 2)),
    "transposed grouped": lambda: nn.ConvTranspose2d(6, 4, 3, 2, 1, 1, groups=2, dilation=2),
    "transposed and extended": lambda: nn.ConvTranspose2d(6, 2, (3, 2), 1, 0, 1, dilation=2),
    "transposed 3-D": lambda: nn.ConvTranspose3d(6, 3, 2, 2, bias=False),
}


@pytest.mark.sampled(3)
@pytest.mark.parametrize("kind", LAYERS)
@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_each_kind_at_other_sizes_and_with_a_nan(kind):
    layer = LAYERS[kind]()
    rank = layer.weight.dim() - 2
    x, other = torch.randn(2, 6, *[9, 8, 7][:rank]), torch.randn(1, 6, *[12, 15, 5][:rank])
    spoiled = x.clone()
    spoiled.view(-1)[100] = math.nan
    check(nn.Sequential(layer, nn.ReLU()), x, others=[other, spoiled])


@pytest.mark.parametrize("groups", [1, 2])
@pytest.mark.parametrize("channels", [4, 32])
def test_a_weight_that_a_convolution_and_its_transpose_share(channels, groups):
    def tied(x, layer):
        return F.conv_transpose2d(layer(x).relu(), layer.weight, None, 2, 1, 1, groups)

    layer = nn.Conv2d(channels, channels, 3, 2, 1, groups=groups)
    check(Lambda(tied, layer), torch.randn(2, channels, 8, 8))


def test_a_layer_that_falls_to_a_plain_gemm_keeps_nan_through_a_sigmoid():
    x = torch.randn(1, 2, 8)
    x[0, 1, 3] = math.nan
    check(nn.Sequential(nn.Conv1d(2, 6, 3, 2, 4, groups=2), nn.Sigmoid()), x)


@pytest.mark.parametrize("stride", [1, 2])
def test_pointwise_on_our_kernel(prefer, stride):
    prefer("own")
    model = nn.Sequential(nn.Conv2d(5, 30, 1, stride), nn.ReLU6())
    fast = check(model, torch.randn(2, 5, 7, 6) * 9, others=[torch.randn(1, 5, 2, 9)])
    assert "fully_connected" in kernels(fast)
    assert "conv + clamp" in steps(fast)


@pytest.mark.parametrize("kernel", ["direct", "own", "winograd"])
def test_a_residual_block_stays_channels_last(prefer, kernel):
    def block(x, stem, a, b, c):
        x = stem(x).relu()
        x = (b(a(x).relu()) + x).relu()
        return (c(x) + x).relu()

    prefer(kernel)
    layers = [
        nn.Conv2d(*sizes, padding="same")
        for sizes in [(3, 32, 3), (32, 32, 1), (32, 32, 3), (32, 32, 1)]
    ]
    fast = check(
        Lambda(block, *layers), torch.randn(2, 3, 9, 10), others=[torch.randn(1, 3, 21, 6)]
    )
    # oneDNN takes the addend and leaves ReLU to a pass. Our kernels take both.
    theirs = ["convolution", "relu"], ["convolution + add", "relu"]
    ours = ["conv + relu"], ["conv + add + relu"]
    pointwise, spatial = (ours if kernel == name else theirs for name in ("own", "winograd"))
    # The image is reordered on the way in, and on the way out unless a pass writes it.
    inside = steps(fast)[1 : -1 if kernel == "own" else None]
    assert inside == [*theirs[0], *pointwise[0], *spatial[1], *pointwise[1]]
    assert ("winograd" in kernels(fast)) == (kernel == "winograd")


@pytest.mark.sampled(2)
@pytest.mark.parametrize("kernel", ["direct", "winograd"])
@pytest.mark.parametrize("shape", [(1, 16, 1, 1), (2, 16, 1, 1), (2, 1, 5, 6), (2, 16, 5, 6)])
def test_operands_of_every_broadcast(prefer, kernel, shape):
    prefer(kernel)
    layers = [nn.Conv2d(16, 16, 3, padding=1) for _ in range(2)]
    model = Lambda(lambda x, z, a, b: ((a(x) + z).relu(), b(x) * z), *layers)
    check(model, torch.randn(2, 16, 5, 6), torch.randn(shape))


def test_winograd_is_for_finite_weights_and_images_that_fill_its_tiles():
    layer, x = nn.Conv2d(32, 32, 3, padding=1), torch.randn(1, 32, 12, 12)
    assert "winograd" in kernels(check(layer, x))
    assert "winograd" not in kernels(check(layer, x[:, :, :4, :4]))
    assert "winograd" not in kernels(check(layer, x, safe_accumulation=True))
    layer.weight.data[3, 4, 1, 1] = math.inf
    assert "winograd" not in kernels(check(layer, x))


@pytest.mark.parametrize("function", [F.conv2d, F.conv_transpose2d])
def test_a_weight_that_is_computed_at_run_time(function):
    model = Lambda(lambda x, weight: function(x, weight.view(4, 2, 3, 3).tanh(), groups=2))
    check(model, torch.randn(2, 4, 7, 7), torch.randn(72))


@pytest.mark.parametrize("precision", ["float32", "bfloat16", "int8"])
def test_an_empty_image_that_is_padded_gives_the_bias(precision):
    crop, pad = nn.ZeroPad2d((0, 0, -1, 0)), nn.ZeroPad2d((1, 1, 2, 2))
    model, x = nn.Sequential(crop, pad, nn.Conv2d(8, 8, 3)).eval(), torch.randn(2, 8, 5, 7)
    data = [(x,)] if precision == "int8" else None
    fast = fb.optimize(model, x, precision=precision, calib_data=data)
    assert fast.symbol.op_counts()["pad"] == 1
    tolerance = 1e-6 if precision == "float32" else 0.01
    torch.testing.assert_close(fast(x[:, :, :1]), model(x[:, :, :1]), rtol=0, atol=tolerance)


def test_a_transposed_convolution_may_crop_all_of_its_result(monkeypatch):
    layer, x = nn.ConvTranspose2d(4, 6, 2, padding=1, groups=2).eval(), torch.randn(8, 4, 1, 3)
    symbol = fb.capture(layer, x, dynamic_shapes={})
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)  # torch's other kernel refuses
    for backend in ("ONEDNN", "NONE"):
        assert symbol.bind(backend=backend)(x).shape == (8, 6, 0, 2)
