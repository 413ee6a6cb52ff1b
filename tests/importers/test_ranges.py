"""Torch's short cuts put no limit on sizes, and the limits that there are can be seen."""

import re

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fusion_backend as fb
from tests.eager import assert_like_eager, optimized
from tests.helpers import Lambda

SQUARE = torch.randn(8, 8)


@pytest.mark.sampled(2)
@pytest.mark.parametrize("example", [6, 8, 16])
@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.transpose(1, 2).reshape(x.shape[0], -1, 8),
        lambda x: (y := (x @ SQUARE).view(len(x), 8, -1)) / y.shape[-1],
        lambda x: torch.no_grad()(lambda: x.mT.reshape(len(x), -1, 8))(),
    ],
    ids=["transpose", "inferred size", "inside a block"],
)
def test_reshape_leaves_the_length_free(function, example):
    optimized(function, *(torch.randn(2, n, 8) for n in (example, 2, 8, 11, 12, 40)))


@pytest.mark.parametrize("counts", [(6, 26, 100), (40, 3, 25)])
def test_cdist_leaves_the_rows_free(counts):
    fast = optimized(lambda x: torch.cdist(x, SQUARE + 9), *(torch.randn(n, 8) for n in counts))
    assert fast.inputs[0].shape[1] == 8


@pytest.mark.parametrize(
    "pool",
    [
        nn.MaxPool2d(2, 2, 1, ceil_mode=True),
        nn.MaxPool2d(3, 3, 1, dilation=2, ceil_mode=True),
        nn.AvgPool2d(2, 3, ceil_mode=True),
        nn.AvgPool2d(3, 2, 1, ceil_mode=True, count_include_pad=False),
        nn.Sequential(nn.Flatten(2), nn.MaxPool1d(1, 2, ceil_mode=True)),
    ],
)
def test_ceil_mode_leaves_the_image_free(pool):
    images = [torch.randn(2, 3, n, 19 - n) for n in (12, 5, 6, 7, 8, 9, 10)]
    assert not optimized(pool.eval(), *images).report().torch_ops


@pytest.mark.sampled(3)
@pytest.mark.parametrize("mode", ["bicubic", "bilinear"])
@pytest.mark.parametrize("factor", [1.1, (1.05, 2.0)])
def test_resizing_where_a_side_keeps_its_size(mode, factor):
    sides = [(20, 20), (5, 30), (30, 5), (5, 5), (1, 9)]
    optimized(nn.Upsample(scale_factor=factor, mode=mode), *(torch.rand(1, 2, *x) for x in sides))


def test_a_nan_does_not_spread_along_a_side_that_keeps_its_size():
    images = [torch.rand(2, 2, height, 9) for height in (6, 4)]
    for image in images:
        image[:, :, 2, 3] = torch.nan
    optimized(nn.Upsample(size=(6, 20), mode="bilinear"), *images)


@pytest.mark.parametrize("backend", ["ONEDNN", "NONE"])
@pytest.mark.parametrize("indices", [False, True])
def test_integer_pool_after_a_permute(backend, indices):
    def pooled(x):
        return F.max_pool2d(x.permute(0, 3, 1, 2).contiguous(), 2, return_indices=indices)

    images = (torch.randint(256, (2, n, 20, 3), dtype=torch.uint8) for n in (20, 31))
    optimized(pooled, *images, backend=backend)


def ranges(fast):
    return [str(allowed) for allowed in fast.inputs[0].ranges.values()]


def test_inputs_show_their_ranges(caplog, tmp_path):
    model = Lambda(lambda x, table: x + table[: x.shape[1]], torch.randn(10))
    fast = fb.optimize(model, torch.randn(2, 4))
    assert "ranges={'d0': at least 0, 'd1': from 1 to 10}" in repr(fast.inputs)
    assert fast.inputs[0].ranges["d1"].highest == 10
    fast.save(tmp_path / "model.fused")
    assert ranges(fb.load(tmp_path / "model.fused")) == ranges(fast)

    fast = fb.optimize(nn.Conv1d(2, 2, 5, stride=2), torch.randn(2, 2, 9))
    assert ranges(fast) == ["at least 0", "at least 5"]
    fast = fb.optimize(lambda x: x.view(len(x), -1, 4), torch.randn(2, 8))
    assert fast.inputs[0].ranges["d1"].conditions
    assert "also runs" not in caplog.text  # the models have those limits in eager too


@pytest.mark.parametrize(
    ("function", "shape", "shown"),
    [
        (lambda x: x[:, -15:] * 2, (2, 6), "dimension 1 must be from 1 to 1[45]"),
        (lambda x: x[:, -15:] * 2, (2, 20), "dimension 1 must be at least 1[56]"),
        (lambda x: x * (x.shape[1] ** 2 < 90 or 2), (2, 6), "dimension 1 must be from 1 to 9"),
        (lambda x: torch.stack([row * 2 for row in x]), (3, 4), "dimension 0 must be 3"),
    ],
)
def test_range_that_is_narrower_than_the_models_is_warned_of(function, shape, shown, caplog):
    fb.capture(function, torch.randn(shape))
    assert re.search(f"input 'x', {shown}.*though the model also runs", caplog.text)
    caplog.clear()
    fb.capture(function, torch.randn(shape), dynamic_shapes={})
    assert "also runs" not in caplog.text


@pytest.mark.parametrize("is_exported", [False, True], ids=["module", "exported"])
@pytest.mark.parametrize(
    "function",
    [
        lambda y: y[:2].relu(),
        lambda y: y.softmax(-1).relu(),
        lambda y: y.roll(1, 0),
        lambda y: y.squeeze(0),
        lambda y: y.movedim(0, -1).flatten(1),
        lambda y: torch.ones_like(torch.ones_like(y) * 2) * 2,
    ],
    ids=["slice", "softmax", "roll", "squeeze", "flatten", "shape alone"],
)
def test_size_that_is_1_in_the_example_gives_eagers_answer_or_a_clear_error(function, is_exported):
    model, x = Lambda(lambda x: function(x[1::3])), torch.randn(2, 3, 4)
    if is_exported:
        shapes = (({0: torch.export.Dim.AUTO},),)
        fast = fb.optimize(torch.export.export(model, (x,), dynamic_shapes=shapes))
    else:
        fast = fb.optimize(model, x)
    assert_like_eager(fast, model, torch.randn(4, 3, 4))
    for batch in (0, 1, 5):
        try:
            assert_like_eager(fast, model, torch.randn(batch, 3, 4))
        except fb.InputError as error:
            assert f"dimension 0 has size {batch}; expected" in str(error)  # noqa: PT017


def test_slice_with_a_step_alone_leaves_the_batch_free():
    optimized(lambda x: x[1::3], *(torch.randn(batch, 4) for batch in (2, 0, 1, 5)))
