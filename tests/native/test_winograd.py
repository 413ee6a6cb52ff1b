import math

import pytest
import torch
import torch.nn.functional as F

from fusion_backend import native
from tests.native.harness import Slots, assert_close, lay_out

OPEN = (-math.inf, math.inf)


def convolve(x, weight, padding, threads, bias=None, addend=None, bounds=OPEN):
    """Our result and eager's."""
    expected = F.conv2d(x, weight, bias, padding=padding) + (0 if addend is None else addend)
    width, slots = native.panel_width(), Slots()
    filters = torch.empty(36, math.ceil(len(weight) / width), weight.shape[1], width)
    filters = slots(filters, writable=True)
    operands = slots(lay_out(x, "channels_last")), slots(weight), filters, slots(bias)
    addend = None if addend is None else slots(lay_out(addend, "channels_last"))
    out = slots.out(expected.shape, layout="channels_last")
    actual = slots.run(
        native.winograd_filters(slots(weight), filters, threads),
        native.winograd(*operands, addend, *bounds, *padding, out, threads),
    )
    return actual, expected.clamp(*bounds)


@pytest.mark.parametrize("padding", [(0, 0), (1, 1), (2, 5)])
def test_sizes(threads, padding):
    for *image, outputs in [
        (0, 1, 5, 5, 1),
        (1, 3, 3, 3, 1),
        (2, 19, 7, 9, 53),
        (3, 16, 30, 33, 16),
    ]:
        weight, bias = torch.randn(outputs, image[1], 3, 3), torch.randn(outputs)
        assert_close(*convolve(torch.randn(image), weight, padding, threads, bias), atol=5e-4)


def test_addend_and_bounds(threads):
    x, weight, addend = torch.randn(2, 8, 6, 7), torch.randn(21, 8, 3, 3), torch.randn(2, 21, 6, 7)
    assert_close(*convolve(x, weight, (1, 1), threads, None, addend, (0, 6)), atol=2e-4)


def test_the_error_of_a_deep_layer_is_far_inside_the_tolerance(threads):
    x, weight = torch.randn(1, 256, 14, 14).relu(), torch.randn(48, 256, 3, 3)
    actual, expected = convolve(x, weight, (1, 1), threads)
    assert (actual - expected).abs().max() < 1e-5 * expected.abs().max()


@pytest.mark.parametrize("special", [math.nan, math.inf, -math.inf])
def test_nan_and_inf_reach_just_the_pixels_that_they_do_in_eager(threads, special):
    x = torch.randn(2, 5, 13, 10)
    x[0, 3, 4, 4] = x[1, 0, 12, 0] = special
    weight = torch.randn(19, 5, 3, 3)
    assert_close(*convolve(x, weight, (1, 1), threads, bounds=(0, math.inf)), atol=2e-4)


def test_channels_must_be_dense():
    slots, width = Slots(), native.panel_width()
    image, weight = slots(torch.zeros(1, 2, 4, 4)), slots(torch.zeros(2, 2, 3, 3))
    filters = slots(torch.zeros(36, 1, 2, width))
    with pytest.raises(ValueError, match="dense"):
        native.winograd(image, weight, filters, None, None, *OPEN, 1, 1, slots.out((1, 2, 4, 4)), 1)
