"""No long sum is less exact than eager's. Equal terms are the hard case, as errors pile up."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fusion_backend as fb
from tests.helpers import Lambda

LONG = 100_000
DATA = {"equal": lambda *shape: torch.full(shape, 0.7), "random": torch.rand}
# What a short sum may be off by in any order, ours or eager's. A product's is 256 terms long.
ROUNDING, PRODUCT_ROUNDING = 4e-7, 2.5e-6


def channels_last(function):
    return Lambda(lambda x: function(x.movedim(-1, 1)))


def with_outlier(x, axis, value=1000.0):
    return x.index_fill(axis, torch.tensor(0), value)


def ids(*shape):
    return torch.randint(50, shape)


def summed_rows(table):
    return Lambda(lambda x, rows: rows(x).sum(1), nn.Embedding.from_pretrained(table))


SUMS = {
    "global pool": lambda data: (nn.AdaptiveAvgPool2d(1), data(1, 2, 400, 400)),
    "global pool, channels last": lambda data: (
        channels_last(nn.AdaptiveAvgPool2d(1)),
        data(1, 200, 200, 19),
    ),
    "global pool, 1-D": lambda data: (nn.AdaptiveAvgPool1d(1), data(1, 2, LONG)),
    "global pool, 3-D": lambda data: (nn.AdaptiveAvgPool3d(1), data(1, 2, 50, 41, 50)),
    "sum": lambda data: (Lambda(torch.sum), data(3, LONG)),
    "mean of columns": lambda data: (Lambda(lambda x: x.mean(0)), data(LONG, 9)),
    "cumsum": lambda data: (Lambda(lambda x: x.cumsum(1)), data(2, LONG)),
    "softmax": lambda data: (nn.Softmax(0), with_outlier(data(LONG, 3), 0, 1.0)),
    "layer norm": lambda data: (nn.LayerNorm(LONG), with_outlier(data(2, LONG), 1)),
    "group norm": lambda data: (nn.GroupNorm(2, 4), with_outlier(data(1, 4, LONG), 2)),
    "group norm, channels last": lambda data: (
        channels_last(lambda x: F.group_norm(x.contiguous(), 2)),
        with_outlier(data(1, LONG, 4), 1),
    ),
    "500 rows": lambda data: (summed_rows(data(50, 19)), ids(2, 500)),
    "many rows": lambda data: (summed_rows(data(50, 19)), ids(2, LONG)),
    "many wide rows": lambda data: (summed_rows(data(50, 300)), ids(2, 5000)),
}
PRODUCTS = {
    "matmul": lambda data: (Lambda(torch.matmul), data(40, 30_000), data(30_000, 27)),
    "weighted sum": lambda data: (
        Lambda(lambda x, weights: (x * weights[..., None]).sum(1)),
        data(2, LONG, 8),
        data(2, LONG),
    ),
    "linear": lambda data: (Lambda(F.linear, data(32, 4096)), data(100, 4096)),
    "attention": lambda data: (
        Lambda(F.scaled_dot_product_attention),
        data(1, 2, 8, 16),
        with_outlier(data(1, 2, LONG, 16), 2, 1.0),
        data(1, 2, LONG, 16),
    ),
}


def errors(model, *inputs):
    """Ours and eager's, relative to the answer in float64."""
    model = model.eval().requires_grad_(False)
    exact = copy.deepcopy(model).double()(
        *(x.double() if x.is_floating_point() else x for x in inputs)
    )
    fast = fb.optimize(model, inputs, dynamic_shapes={})
    return [(run(*inputs) - exact).norm() / exact.norm() for run in (fast, model)]


@pytest.mark.sampled(2)
@pytest.mark.parametrize("data", DATA)
@pytest.mark.parametrize("kind", SUMS | PRODUCTS)
def test_as_exact_as_eager(kind, data):
    ours, eagers = errors(*(SUMS | PRODUCTS)[kind](DATA[data]))
    assert ours <= max(eagers, PRODUCT_ROUNDING if kind in PRODUCTS else ROUNDING)


def test_a_large_window_with_padding_and_a_part_that_hangs_over():
    pool = nn.AvgPool2d((21, 30), 17, 9, ceil_mode=True, count_include_pad=False)
    assert errors(pool, torch.rand(2, 3, 50, 61))[0] < ROUNDING


@pytest.mark.parametrize("mode", ["sum", "mean"])
def test_long_bags_with_padding_weights_and_an_empty_one(mode):
    bags = nn.EmbeddingBag.from_pretrained(torch.rand(50, 70), mode=mode, padding_idx=3)
    weights = [torch.rand(5000)] if mode == "sum" else []
    assert errors(bags, ids(5000), torch.tensor([0, 600, 600]), *weights)[0] < ROUNDING
