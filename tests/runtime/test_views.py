import math
import random

import numpy as np
import pytest

from fusion_backend.runtime.views import Reshaped, ShapeError, View, dense_strides


def whole(shape):
    return View(0, 0, "int64", shape, dense_strides(shape)), np.arange(math.prod(shape)).reshape(
        shape
    )


def read(view):
    grids = np.indices(view.shape)
    return view.offset + sum(
        grid * stride for grid, stride in zip(grids, view.strides, strict=True)
    )


def random_shape(generator, size):
    shape = []
    while size > 1 or generator.random() < 0.3 or not shape:
        shape.append(generator.choice([n for n in range(1, size + 1) if size % n == 0]))
        size //= shape[-1]
    return tuple(shape)


def test_random_views_show_what_numpy_shows():
    generator, reshaped, refused = random.Random(0), 0, 0
    for _ in range(1500):
        view, array = whole(random_shape(generator, 72))
        axes = generator.sample(range(array.ndim), array.ndim)
        view, array = view.permute(axes), array.transpose(axes)
        if array.shape[0] > 1:
            start, step = generator.choice([0, 1, -2]), generator.choice([1, 2])
            view, array = view.slice(0, start, None, step), array[start::step]
        assert np.array_equal(read(view), array)
        assert view.is_dense() == array.flags.c_contiguous

        shape = random_shape(generator, array.size)
        result, expected = view.reshape(shape), array.reshape(shape)
        assert (result is not None) == np.shares_memory(expected, array)
        if result:
            assert np.array_equal(read(result), expected)
            continue
        axes = generator.sample(range(len(shape)), len(shape))
        if lazy := Reshaped(view, shape).permute(axes):
            assert np.array_equal(read(lazy.source).reshape(lazy.shape), expected.transpose(axes))
        reshaped, refused = reshaped + bool(lazy), refused + (not lazy)
    assert reshaped > 50
    assert refused > 50


@pytest.mark.parametrize(
    "change",
    [
        lambda v: v.select(0, 2),
        lambda v: v.expand((3, 3)),
        lambda v: v.expand((3,)),
        lambda v: v.reshape((5,)),
    ],
)
def test_sizes_that_do_not_fit_are_refused(change):
    with pytest.raises(ShapeError):
        change(whole((2, 3))[0])
