import itertools
import math

import pytest
import torch
import torch.nn.functional as F

from fusion_backend import native
from tests.native.harness import LAYOUTS, Slots, assert_close, lay_out


def normalize(x, residual, weight, bias, center, threads, layout="contiguous"):
    slots = Slots()
    operands = [slots(tensor) for tensor in (x, residual, weight, bias)]
    out = slots.out(x.shape, layout=layout)
    return slots.run(native.normalize(*operands, 1e-5, center, out, threads))


def group_norm(x, groups, weight, bias, threads, layout="contiguous"):
    slots = Slots()
    out = slots.out(x.shape, layout=layout)
    step = native.group_norm(slots(x), groups, slots(weight), slots(bias), 1e-5, out, threads)
    return slots.run(step)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    "shape", [(0, 4), (3, 0), (2, 1), (5, 7), (117, 36), (3, 384), (2, 2051)], ids=str
)
def test_layer_and_rms_norm(threads, shape, layout):
    x, residual, weight, bias = (
        lay_out(torch.randn(size), layout) for size in (shape, shape, shape[1:], shape[1:])
    )
    for r, w, b in itertools.product([residual, None], [weight, None], [bias, None]):
        total = x if r is None else x + r
        expected = F.layer_norm(total, shape[1:], w, b)
        assert_close(normalize(x, r, w, b, True, threads, layout), expected, atol=1e-4)
        expected = F.rms_norm(total, shape[1:], w, 1e-5) + (0 if b is None else b)
        assert_close(normalize(x, r, w, b, False, threads, layout), expected)


def test_many_short_rows_with_extreme_values(threads):
    x = torch.randn(40, 36) + 1e4
    x[1], x[2, 0], x[3, 5], x[4, 7] = -1234.567, 1e7, math.nan, math.inf
    expected = F.layer_norm(x.double(), [36]).float()
    assert_close(normalize(x, None, None, None, True, threads), expected, atol=2e-3)


def test_large_mean_does_not_cancel_the_variance(threads):
    x = torch.randn(4, 1001) + 1e4
    expected = F.layer_norm(x.double(), [1001]).float()
    assert_close(normalize(x, None, None, None, True, threads), expected, atol=2e-3)
    for layout in ("contiguous", "channels_last"):
        actual = group_norm(lay_out(x.view(4, 7, 143), layout), 1, None, None, threads, layout)
        assert_close(actual.flatten(1), expected, atol=2e-3)


@pytest.mark.parametrize("value", [0.1, -1234.567])
def test_constant_row_becomes_zero(threads, value):
    x = torch.full((2, 777), value)
    assert_close(normalize(x, None, None, None, True, threads), torch.zeros_like(x))
    for layout in ("contiguous", "channels_last"):
        actual = group_norm(lay_out(x.view(2, 7, 111), layout), 1, None, None, threads, layout)
        assert_close(actual.flatten(1), torch.zeros_like(x))


@pytest.mark.parametrize("special", [math.nan, math.inf])
def test_special_value_stays_in_its_row(threads, special):
    x = torch.randn(3, 21)
    x[1, 20] = special
    assert_close(normalize(x, None, None, None, True, threads), F.layer_norm(x, [21]))
    assert_close(normalize(x, None, None, None, False, threads), F.rms_norm(x, [21], eps=1e-5))
    assert_close(group_norm(x[None], 3, None, None, threads), F.group_norm(x[None], 3))


@pytest.mark.parametrize("layout", [*LAYOUTS, "channels_last"])
@pytest.mark.parametrize("groups", [1, 6, 42])
def test_group_norm(threads, groups, layout):
    weight, bias = lay_out(torch.randn(42), "spaced"), torch.randn(42)
    for shape, out_layout in itertools.product([(3, 42, 35), (0, 42, 5)], [layout, "contiguous"]):
        x = lay_out(torch.randn(shape), layout)
        actual = group_norm(x, groups, weight, bias, threads, out_layout)
        assert_close(actual, F.group_norm(x, groups, weight, bias), atol=1e-5)
