import itertools
import math

import pytest
import torch

from fusion_backend import native
from tests.native.harness import LAYOUTS, Slots, assert_close, assert_equal, lay_out

SHAPES = [(1, 2), (2100, 2), (0, 3), (3, 1), (5, 37, 67), (2, 2500)]


def softmax(x, axis, log, threads, layout="contiguous", wide=False):
    slots = Slots()
    out = slots.out(x.shape, layout=layout)
    return slots.run(native.softmax(slots(x), axis, log, out, threads, wide))


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("log", [False, True])
@pytest.mark.parametrize("wide", [False, True])
def test_softmax_on_any_axis(threads, log, layout, wide):
    for shape, out_layout in itertools.product(SHAPES, {layout, "contiguous"}):
        x = lay_out(torch.randn(shape) * 3 + 100, layout)
        for axis in range(x.dim()):
            expected = (x.double().log_softmax if log else x.double().softmax)(axis).float()
            actual = softmax(x, axis, log, threads, out_layout, wide)
            assert_close(actual, expected, rtol=2e-6, atol=1e-6 if log else 0)


@pytest.mark.parametrize("length", [2, 9, 70])
@pytest.mark.parametrize("log", [False, True])
def test_softmax_of_masked_and_broken_rows(threads, log, length):
    specials = [math.nan, math.inf, -math.inf, torch.finfo().min]
    blocks = [torch.randn(length, length).fill_diagonal_(value) for value in specials]
    x = torch.cat(blocks + [torch.full((1, length), value) for value in specials])
    expected = x.log_softmax(1) if log else x.softmax(1)
    for wide in (False, True):
        assert_close(softmax(x, 1, log, threads, wide=wide), expected)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_cumsum(threads, layout):
    for shape in SHAPES:
        for x in (torch.randn(shape), torch.randint(2**62, shape)):
            for axis in range(x.dim()):
                slots = Slots()
                out = slots.out(shape, x.dtype, layout)
                step = native.cumsum(slots(lay_out(x, layout)), axis, out, threads)
                assert_equal(slots.run(step), x.cumsum(axis))
