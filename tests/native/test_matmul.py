import itertools
import math

import pytest
import torch

from fusion_backend import native
from tests.native.harness import LAYOUTS, Slots, assert_close, lay_out


def check(a, b, threads, scale=1.0, layout="contiguous"):
    expected, slots = a @ b * scale, Slots()
    step = native.matmul(
        slots(a), slots(b), scale, slots.out(expected.shape, layout=layout), threads
    )
    assert_close(slots.run(step), expected, atol=1e-4)


def test_sizes(threads):
    for rows, depth, columns in itertools.product([0, 1, 5, 27, 300], [0, 1, 16], [0, 1, 27, 64]):
        check(torch.randn(3, rows, depth), torch.randn(3, depth, columns), threads)


@pytest.mark.parametrize("rows", [1, 13])
def test_strides(threads, rows):
    for left, right, out in itertools.product(LAYOUTS, repeat=3):
        a, b = lay_out(torch.randn(rows, 9), left), lay_out(torch.randn(9, 53), right)
        check(a, b, threads, 0.3, out)


def test_broadcast_batch_axes(threads):
    a, b = torch.randn(2, 1, 4, 5, 6), torch.randn(1, 3, 4, 6, 7)
    check(a.expand(2, 3, 4, 5, 6), b.expand(2, 3, 4, 6, 7), threads)


def test_a_matrix_by_its_own_transpose_with_nan_and_inf(threads):
    a = torch.randn(4, 27, 16)
    a[1, 3, 2], a[2, 26, 0] = math.nan, math.inf
    check(a, a.transpose(1, 2), threads)


@pytest.mark.parametrize("right", [(2, 5, 6), (3, 4, 6), (2, 4, 7), (4, 6)])
def test_shapes_that_do_not_fit(right):
    slots = Slots()
    with pytest.raises(ValueError, match="the right factor"):
        native.matmul(
            slots(torch.zeros(2, 3, 4)), slots(torch.zeros(right)), 1, slots.out((2, 3, 6)), 1
        )
