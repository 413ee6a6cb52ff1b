import math

import pytest
import torch
import torch.nn.functional as F

from fusion_backend import native
from tests.native.harness import LAYOUTS, Slots, assert_close, assert_equal, lay_out


def sliding(size, kernel, stride, padding, dilation=1):
    span = dilation * (kernel - 1) + 1
    starts = range(-padding, size + padding - span + 1, stride)
    inside = [[i for i in range(at, at + span, dilation) if 0 <= i < size] for at in starts]
    return [(taps[0], len(taps), dilation, kernel) for taps in inside]


def pool(op, x, windows, threads, layout):
    slots = Slots()
    out = slots.out([*x.shape[:2], *map(len, windows)], layout=layout)
    return slots.run(native.pool(op, slots(lay_out(x, layout)), windows, out, threads))


@pytest.mark.parametrize("layout", [*LAYOUTS, "channels_last"])
@pytest.mark.parametrize("channels", [1, 3, 150])
def test_sliding_windows(threads, channels, layout):
    x = torch.randn(2, channels, 4, 7, 9)
    x[0, 0, 1, 3, 3], x[1, -1, :, :3] = math.nan, -math.inf
    windows = [sliding(size, 3, 2, 1) for size in x.shape[2:]]
    assert_equal(pool("max", x, windows, threads, layout), F.max_pool3d(x, 3, 2, 1))
    assert_close(pool("mean", x, windows, threads, layout), F.avg_pool3d(x, 3, 2, 1))
    dilated = [sliding(size, 2, 1, 1, 2) for size in x.shape[2:]]
    assert_equal(pool("max", x, dilated, threads, layout), F.max_pool3d(x, 2, 1, 1, 2))


@pytest.mark.parametrize("window", [(-1, 1, 1, 1), (4, 1, 1, 1), (1, 2, 3, 1), (0, 2**62, 4, 1)])
def test_window_outside_the_source(window):
    whole = [(0, 1, 1, 1)]
    with pytest.raises(ValueError, match="leaves the source"):
        pool("max", torch.ones(1, 2, 1, 1, 4), [whole, whole, [window]], 1, "contiguous")
