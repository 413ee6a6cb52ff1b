import itertools
import math

import pytest
import torch

from fusion_backend import native
from tests.native.harness import LAYOUTS, Slots, assert_close, assert_equal, lay_out

EAGER = {
    "sum": torch.sum,
    "mean": torch.mean,
    "max": torch.amax,
    "min": torch.amin,
    "norm1": lambda x, axes, keepdim: x.abs().sum(axes, keepdim),
    "norm2": lambda x, axes, keepdim: x.square().sum(axes, keepdim).sqrt(),
}
AXES = [(0,), (1,), (2,), (0, 1), (0, 2), (1, 2), (0, 1, 2)]


def reduce(op, x, axes, threads, wide=False):
    slots = Slots()
    shape = [1 if axis in axes else size for axis, size in enumerate(x.shape)]
    out = slots.out(shape, x.dtype, "padded")
    return slots.run(native.reduce(op, slots(x), axes, out, threads, wide))


@pytest.mark.parametrize("op", EAGER)
def test_any_axes_and_strides(threads, op):
    for shape, layout in itertools.product([(5, 70, 2), (37, 3, 75)], LAYOUTS):
        x = lay_out(torch.randn(shape), layout)
        for axes in AXES:
            expected = EAGER[op](x.double(), axes, True).float()
            assert_close(reduce(op, x, axes, threads), expected, atol=5e-5)


@pytest.mark.parametrize("special", [math.nan, math.inf, -math.inf])
@pytest.mark.parametrize("op", EAGER)
def test_special_value_at_each_position(threads, op, special):
    x = torch.randn(43, 43).fill_diagonal_(special)
    for axes in [(0,), (1,), (0, 1)]:
        assert_close(reduce(op, x, axes, threads), EAGER[op](x, axes, True))


@pytest.mark.parametrize("axis", [0, 1])
def test_long_sum_stays_accurate(threads, axis):
    x = torch.full((1_000_003, 2), 0.1).movedim(0, axis).contiguous()
    expected = x.double().sum(axis, True).float()
    assert_close(reduce("sum", x, (axis,), threads), expected, rtol=1e-6)
    assert_close(reduce("sum", x[:, :1], (0,), threads), x[:, :1].double().sum(0, True).float())


@pytest.mark.parametrize("op", ["sum", "mean", "norm1", "norm2"])
def test_wide_result_is_rounded_once(threads, op):
    for shape, layout in itertools.product([(5, 70, 2), (37, 3, 75), (2, 0, 3)], LAYOUTS):
        x = torch.randn(shape) * 1e25
        x[0, :1, 0], x[1, :1, 1] = math.nan, math.inf
        for source, axes in itertools.product([x, x[2:]], AXES):
            actual = reduce(op, lay_out(source, layout), axes, threads, wide=True)
            assert_close(actual, EAGER[op](source.double(), axes, True).float(), rtol=1.2e-7)


def test_integers_and_bools(threads):
    x = torch.randint(-(2**62), 2**62, (4, 50, 3))
    for axes in AXES:
        for op in ("sum", "max", "min"):
            assert_equal(reduce(op, x, axes, threads), EAGER[op](x, axes, True))
        assert_equal(reduce("max", x > 2**61, axes, threads), (x > 2**61).any(axes, True))
        assert_equal(reduce("min", x < 2**61, axes, threads), (x < 2**61).all(axes, True))


def test_empty_and_broadcast(threads):
    for x in (torch.empty(3, 0), torch.empty(0, 3), torch.randn(1, 9).expand(40, 9)):
        for op, axes in itertools.product(["sum", "mean", "norm2"], [(0,), (1,), (0, 1)]):
            assert_close(reduce(op, x, axes, threads), EAGER[op](x, axes, True), atol=1e-5)
    assert_equal(reduce("norm1", torch.tensor(-2.0), (), threads), torch.tensor(2.0))
    with pytest.raises(ValueError, match="no elements"):
        reduce("max", torch.empty(3, 0), (1,), threads)
