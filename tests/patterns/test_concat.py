import pytest
import torch
from torch import nn

from fusion_backend.testing import check_fusion
from tests.helpers import Lambda, reason_for

CONCAT = "sg_onednn_concat"


def details(fast):
    return [kernel.detail for kernel in fast.report().kernels if kernel.node.startswith(CONCAT)]


@pytest.mark.parametrize("join", [torch.cat, torch.stack])
@pytest.mark.parametrize("axis", [0, 1, 2, -1])
def test_producers_write_into_the_buffer_on_any_axis(join, axis):
    fast = check_fusion(
        lambda x: join([x.exp(), x.softmax(1), x.sin()], axis),
        torch.randn(2, 3, 5),
        expect={CONCAT: 1, "concat": 0, "stack": 0},
        other_inputs=[torch.randn(0, 3, 5), torch.randn(1, 1, 1), torch.randn(7, 2, 9)],
    )
    assert len(fast.report().kernels) == 3
    assert details(fast) == []


def test_inputs_constants_and_repeats_are_copied_in_order():
    def model(x, fc):
        y = x.exp()
        return torch.cat([y, x, y, fc.bias.expand(x.shape[0], 4), x[:, ::2].long(), fc(x)], 1), y

    model = Lambda(model, nn.Linear(6, 4))
    check_fusion(model, torch.randn(3, 6), expect={CONCAT: 1}, other_inputs=[torch.randn(1, 6)])


def test_nested_concats_on_one_axis_are_one_node_and_one_copy():
    def model(a, b, c):
        return torch.cat([torch.cat([a, torch.cat([b, a], 1)], 1), c, torch.cat([c, b], -1)], 1)

    inputs = tuple(torch.randn(3, width) for width in (1, 2, 5))
    fast = check_fusion(model, inputs, expect={CONCAT: 1, "concat": 0})
    assert details(fast) == ["concat; 0 of 6 parts were written in place"]


def test_concats_on_different_axes_stay_apart_and_still_share_a_buffer():
    def model(x):
        return torch.cat([torch.cat([x.exp(), x.sin()], 1), torch.cat([x.cos(), x.abs()], 1)], 0)

    assert details(check_fusion(model, torch.randn(3, 4), expect={CONCAT: 3})) == []


def test_an_inner_concat_that_is_read_again_stays_apart():
    def model(x):
        inner = torch.cat([x, x.exp()], 1)
        return torch.cat([inner, x], 1), inner.sum(1), torch.cat([x, inner], 1)

    fast = check_fusion(model, torch.randn(3, 4), expect={CONCAT: 3})
    assert "has 3 readers" in reason_for(fast, "concat")


@pytest.mark.parametrize("dtype", [torch.bool, torch.int16, torch.float64, torch.bfloat16])
def test_any_dtype_joins_natively(dtype):
    x = (torch.rand(3, 4) * 2).floor().to(dtype)
    check_fusion(lambda x: torch.cat([x, x[:, 1:]], 1), x, expect={CONCAT: 1})


def test_a_part_in_the_buffer_survives_a_layer_that_adds_to_the_whole():
    def model(x, conv):
        part = x.exp()
        return conv(torch.cat([x, x], 1)) + torch.cat([part, x.sin()], 1), part.sum(1)

    model = Lambda(model, nn.Conv2d(16, 16, 1))
    check_fusion(model, torch.randn(2, 8, 5, 5), expect={CONCAT: 2, "sg_onednn_conv": 1})
