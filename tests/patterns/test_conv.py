import pytest
import torch
from torch import nn
from torch.nn import functional as F

import fusion_backend as fb
from fusion_backend.testing import check_fusion
from tests.helpers import Lambda, randomise, reason_for
from tests.patterns.tools import CONV, assert_one_node, check, each, only, rows

SIZES = [(2, 9), (1, 12), (4, 7)]


def images(rank=2, channels=8):
    return lambda batch, side: torch.randn(batch, channels, *range(side, side + rank))


LAYERS = {
    "1-D": (1, nn.Conv1d(8, 8, 3, 2, 1)),
    "2-D": (2, nn.Conv2d(8, 8, (3, 2), (1, 2), (1, 0))),
    "3-D": (3, nn.Conv3d(8, 8, 3, padding=1, bias=False)),
    "1x1": (2, nn.Conv2d(8, 8, 1)),
    "3x3": (2, nn.Conv2d(8, 8, 3, padding=1)),
    "grouped": (2, nn.Conv2d(8, 8, 3, groups=2)),
    "depthwise": (2, nn.Conv2d(8, 8, 3, 2, 1, groups=8, bias=False)),
    "dilated": (2, nn.Conv2d(8, 8, 3, padding="same", dilation=2)),
    "transposed": (2, nn.ConvTranspose2d(8, 8, 3, 2, 1, 1)),
    "transposed 1-D": (1, nn.ConvTranspose1d(8, 8, 4, 2, dilation=2, bias=False)),
    "transposed and grouped": (2, nn.ConvTranspose2d(8, 8, 2, 2, groups=2)),
}


@pytest.mark.sampled(2)
@pytest.mark.parametrize(("rank", "conv"), **each(LAYERS))
def test_batch_norm_and_activation_fold_into(rank, conv):
    norm = getattr(nn, f"BatchNorm{rank}d")(8)
    model, inputs = nn.Sequential(conv, norm, nn.ReLU()), images(rank)
    fast = check(lambda x, m: m(x), model, inputs=inputs, sizes=SIZES, expect={CONV: 1})
    assert_one_node(fast)
    assert only(fast, CONV).attrs["post_ops"] == ("relu",)


@pytest.mark.parametrize("activation", [F.relu6, F.hardswish, F.silu, F.hardsigmoid, torch.exp])
def test_activation(activation):
    def model(x, conv):
        return activation(conv(x))

    conv = nn.Conv2d(8, 5, 3)
    assert_one_node(check(model, conv, inputs=images(), sizes=SIZES, expect={CONV: 1}))


def test_each_call_of_one_conv_has_its_own_weights():
    def model(x, conv, norm):
        return norm(conv(x)), conv(x.flip(1))

    parts = nn.Conv2d(8, 8, 3), nn.BatchNorm2d(8)
    check(model, *parts, inputs=images(), sizes=SIZES, expect={CONV: 2, "sg_batch_norm": 0})


def test_batch_norm_stays_out_where_the_plain_result_is_needed_too():
    parts, expect = (nn.Conv2d(8, 8, 3), nn.BatchNorm2d(8)), {CONV: 1, "sg_batch_norm": 1}
    fast = check(lambda x, c, n: (n(c(x)), c(x)), *parts, inputs=rows([8, 5, 5]), expect=expect)
    assert "is an output" in reason_for(fast, "batch_norm")


RESIDUALS = {
    "an input": lambda x, f, g: (g(f(x)) + x).relu(),
    "its own input": lambda x, f, g: g(a := f(x)) + a,
    "read again": lambda x, f, g: (g(x) + (a := f(x))).relu() * a.mean(),
    "an output": lambda x, f, g: (a := f(x), g(x) + a),
    "behind a live view": lambda x, f, g: ((a := f(x))[:, :2], g(x) + a),
    "transposed": lambda x, f, g: g(x) + f(x).mT,
    "another conv": lambda x, f, g: (f(x) - g(x)).relu(),
}


@pytest.mark.parametrize("model", **each(RESIDUALS))
def test_residual_overwrites_nothing_that_is_needed(model):
    convs, sizes = [nn.Conv2d(8, 8, 3, padding=1) for _ in range(2)], [(2,), (2,), (1,), (4,)]
    expect = {CONV: 2, "add": 0, "sub": 0}
    check(model, *convs, inputs=rows([8, 6, 6]), sizes=sizes, expect=expect)


@pytest.mark.parametrize("shape", [(1, 8, 1, 1), (8,), (8, 1), (8, 1, 1, 1), (8, 8, 1, 1)], ids=str)
@pytest.mark.parametrize("is_constant", [False, True])
def test_addend_broadcasts_along_its_own_axes(shape, is_constant):
    x, z, conv = torch.randn(8, 8, 8, 8), torch.randn(shape), nn.Conv2d(8, 8, 1)
    model = Lambda(lambda x, z, conv: (conv(x) + z).relu(), *[z][:is_constant], conv)
    assert_one_node(check_fusion(model, x if is_constant else (x, z), expect={CONV: 1}))


def test_addend_larger_than_the_result_stays_out():
    inputs = torch.randn(1, 8, 1, 1), torch.randn(2, 8, 5, 5)
    model = Lambda(lambda x, z, conv: conv(x) + z, nn.Conv2d(8, 8, 1))
    fast = check_fusion(model, inputs, expect={CONV: 1, "add": 1}, dynamic_shapes={})
    assert "larger than" in reason_for(fast, "add")


def test_zero_padding_joins_the_conv():
    def model(x, conv):
        return conv(F.pad(x, (0, 1, 4, 2)))

    conv = nn.Conv2d(8, 4, 3, 2, 1)
    assert_one_node(check(model, conv, inputs=images(), sizes=SIZES, expect={CONV: 1}))


PADDINGS = {
    "of ones": (lambda x: F.pad(x, (1, 1), value=1), "other than 0"),
    "that crops": (lambda x: F.pad(x, (-1, 1)), "crops"),
    "of the channels": (lambda x: F.pad(x[:, :6], (0, 0, 0, 0, 1, 1)), "the channels"),
}


@pytest.mark.parametrize(("pad", "reason"), **each(PADDINGS))
def test_other_padding_stays_out(pad, reason):
    conv, expect = nn.Conv2d(8, 4, 3), {CONV: 1, "pad": 1}
    fast = check(lambda x, conv: conv(pad(x)), conv, inputs=images(), sizes=SIZES, expect=expect)
    assert reason in reason_for(fast, "pad")


def test_weight_that_is_an_input_is_declined():
    inputs = torch.randn(2, 3, 6, 6), torch.randn(4, 3, 3, 3)
    fast = check_fusion(F.conv2d, inputs, expect={CONV: 0}, dynamic_shapes={})
    assert "weight is computed at run time" in reason_for(fast, "conv")


def test_input_and_weight_of_any_strides():
    model = randomise(nn.Sequential(nn.Conv2d(8, 5, 3, padding=1), nn.ReLU(), nn.MaxPool2d(1)))
    others = [
        torch.randn(2, 8, 5, 6).to(memory_format=torch.channels_last),
        torch.randn(2, 8, 6, 5).mT,
        torch.randn(2, 16, 5, 12)[:, ::2, :, ::2],
        torch.randn(8, 1, 1).expand(2, 8, 5, 6),
        torch.randn(64).as_strided((1, 8, 1, 1), (5, 1, 3, 7)),
        torch.randn(0, 8, 5, 6),
    ]
    model = model.to(memory_format=torch.channels_last)
    check_fusion(model, torch.randn(2, 8, 4, 7), other_inputs=others, expect={CONV: 1})


def test_batch_norm_alone_takes_its_activation():
    model, expect = nn.Sequential(nn.BatchNorm2d(8), nn.ReLU()), {"sg_batch_norm": 1}
    assert_one_node(check(lambda x, m: m(x), model, inputs=images(), sizes=SIZES, expect=expect))


@torch.no_grad()
def test_a_free_size_that_export_knows_to_be_one_is_no_error():
    convs = nn.Conv1d(4, 4, 1, stride=3, padding=1), nn.Conv1d(4, 4, 3, padding=1, dilation=2)
    model, x = randomise(nn.Sequential(*convs, nn.BatchNorm1d(4))), torch.randn(2, 4, 6)
    fast = fb.optimize(
        model, x, dynamic_shapes={"input": dict.fromkeys((0, 2), torch.export.Dim.AUTO)}
    )
    torch.testing.assert_close(fast(x), model(x))
    assert not fast.report().torch_ops
    assert "spells a free size otherwise" in str(fast.report())
