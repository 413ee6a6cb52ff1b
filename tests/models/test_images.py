import pytest
import torch
import transformers as hf
from torch import nn
from torch.nn import functional as F

from tests.helpers import Lambda
from tests.models.mobilenet import STAGES, mobilenet_v2
from tests.models.tools import ATTENTION, CONV, FC, check_model, images

SMALL = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 4}
ALL_FOLDED = {"conv": 0, "batch_norm": 0, "sg_batch_norm": 0, "relu": 0, "clamp": 0, "add": 0}


def bare_images(*size):
    return (images()(*size)["pixel_values"],)


def test_resnet():
    config = hf.ResNetConfig(embedding_size=8, hidden_sizes=[16, 32], depths=[2, 1], num_labels=7)
    check_model(hf.ResNetForImageClassification(config), images(), {**ALL_FOLDED, CONV: 12, FC: 1})


def test_mobilenet():
    check_model(mobilenet_v2(STAGES[:3], 64, 7), bare_images, {**ALL_FOLDED, CONV: 19, FC: 1})


# Its TensorFlow padding calls int() on the image's size, which fixes that.
@pytest.mark.slow
@pytest.mark.parametrize(("tf_padding", "side"), [(False, None), (True, 64)])
def test_mobilenet_of_transformers(tf_padding, side):
    config = hf.MobileNetV2Config(depth_multiplier=0.25, tf_padding=tf_padding)
    model = hf.MobileNetV2Model(config)
    del model.layer[2:]
    model.conv_1x1 = nn.Identity()
    check_model(model, images(side), {**ALL_FOLDED, CONV: 9, "pad": 0})


def test_vit():
    config = hf.ViTConfig(**SMALL, intermediate_size=64, image_size=32, patch_size=8)
    expect = {CONV: 1, ATTENTION: 1, FC: 7, "gelu": 0}
    check_model(hf.ViTForImageClassification(config), images(32), expect)


def test_unet():
    def model(x, down, norm, middle, up):
        skip = F.silu(norm(down(F.pad(x, (1, 1, 1, 1), "reflect"))))
        coarse = F.interpolate(middle(F.avg_pool2d(skip, 2)), skip.shape[2:], mode="bilinear")
        return F.pixel_shuffle(up(torch.cat([skip, coarse], 1)), 2)

    parts = nn.Conv2d(3, 8, 3), nn.GroupNorm(2, 8), nn.Conv2d(8, 8, 3), nn.Conv2d(16, 12, 1)
    check_model(Lambda(model, *parts), bare_images, {CONV: 3})


def test_swin():
    config = hf.SwinConfig(image_size=56, embed_dim=16, depths=[2, 1], num_heads=[2, 2])
    # With a free image size, export takes minutes over the padding of the windows.
    free = {"pixel_values": {0: torch.export.Dim.AUTO}}
    check_model(hf.SwinModel(config), images(56), {ATTENTION: 3}, dynamic_shapes=free)


EFFICIENT = {
    "kernel_sizes": [3, 5],
    "in_channels": [32, 16],
    "out_channels": [16, 24],
    "strides": [1, 2],
    "num_block_repeats": [1, 2],
    "expand_ratios": [1, 6],
    "width_coefficient": 0.25,
    "depth_coefficient": 1.0,
    "hidden_dim": 320,
}

OTHERS = {
    "DINOv2": (
        lambda: hf.Dinov2Model(hf.Dinov2Config(**SMALL, image_size=28, patch_size=14)),
        images(),
        {ATTENTION: 1, "gelu": 0},
    ),
    "ConvNeXt": (
        lambda: hf.ConvNextModel(
            hf.ConvNextConfig(num_stages=2, hidden_sizes=[8, 16], depths=[1, 1])
        ),
        images(),
        {CONV: 4, FC: 4, "gelu": 0},
    ),
    "RegNet": (
        lambda: hf.RegNetModel(
            hf.RegNetConfig(hidden_sizes=[16, 32], depths=[1, 1], groups_width=8)
        ),
        images(),
        ALL_FOLDED,
    ),
    "EfficientNet": (
        lambda: hf.EfficientNetModel(hf.EfficientNetConfig(**EFFICIENT)),
        images(),
        {**ALL_FOLDED, "pad": 0, "silu": 0},
    ),
}


@pytest.mark.sampled(3)
@pytest.mark.parametrize("name", OTHERS)
def test_other_family(name):
    build, inputs, expect = OTHERS[name]
    check_model(build(), inputs, expect)
