import itertools

import pytest
import torch

from fusion_backend import native
from tests.native.harness import LAYOUTS, Slots, assert_equal, lay_out, name_of


@pytest.mark.parametrize(
    "dtype", [torch.uint8, torch.bfloat16, torch.float32, torch.int64], ids=name_of
)
def test_between_any_strides(threads, dtype):
    shapes = [(), (2, 0), (300, 1), (301, 3), (67, 131), (2, 19, 5, 7)]
    for shape, source, target in itertools.product(shapes, LAYOUTS, LAYOUTS):
        x, slots = lay_out(torch.randint(100, shape).to(dtype), source), Slots()
        step = native.copy([(slots(x), slots.out(shape, dtype, target))], threads)
        assert_equal(slots.run(step), x)


@pytest.mark.parametrize("channels", [3, 4, 37])
def test_to_and_from_channels_last(threads, channels):
    x = torch.randn(2, channels, 13, 11)
    for source, target in itertools.permutations(["contiguous", "channels_last"]):
        slots = Slots()
        pair = slots(lay_out(x, source)), slots.out(x.shape, layout=target)
        assert_equal(slots.run(native.copy([pair], threads)), x)


@pytest.mark.parametrize("rows", [1, 3, 1001])
def test_concatenation_of_narrow_and_broadcast_parts(threads, rows):
    parts = [torch.randn(rows, width) for width in [1, 2, 3, 0, 7, 8, 9, 32, 33, 200]]
    parts += [torch.randn(5).expand(rows, 5), torch.randn(rows, 1).expand(rows, 11)]
    expected = torch.cat(parts, 1)
    actual, slots = torch.zeros_like(expected), Slots()
    windows = actual.split([part.shape[1] for part in parts], 1)
    pairs = [(slots(x), slots(y, writable=True)) for x, y in zip(parts, windows, strict=True)]
    slots.run(native.copy(pairs, threads))
    assert_equal(actual, expected)
