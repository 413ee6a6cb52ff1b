"""The paired product: as exact as the plain one where it is taken, and the plain one elsewhere."""

import itertools
import math

import pytest
import torch
import torch.nn.functional as F

from fusion_backend import native
from fusion_backend.runtime.lowering.layers.paired import summarize
from tests.native.harness import Slots, assert_close, assert_equal, lay_out
from tests.native.test_fully_connected import OPEN, panels_of

ROWS, DEPTH, COLUMNS = 96, 384, 96


def product(x, weight, *, paired=True, threads=1, parts=(None, None, *OPEN), activation=None):
    slots, (bias, addend, *bounds) = Slots(), parts
    summaries = torch.from_numpy(summarize(weight.numpy()))
    pairing = (slots(summaries), summaries[..., 1].nanmedian().item()) if paired else None
    operands = slots(x), slots(panels_of(weight, native.panel_width())), slots(bias), slots(addend)
    out = slots.out((len(x), len(weight)), layout="padded")
    return slots.run(native.fully_connected(*operands, *bounds, out, threads, activation, pairing))


def is_paired(x, weight):
    """For each result, whether its bits differ from the plain product's."""
    return ~product(x, weight).isclose(product(x, weight, paired=False), 0, 0, equal_nan=True)


def errors(x, weight, paired):
    """In units of what a rounding of each term would add up to."""
    x, weight, result = x.double(), weight.double(), product(x, weight, paired=paired)
    return ((result - x @ weight.T) / (x**2 @ weight.T**2).sqrt()).abs()


@pytest.mark.parametrize("sizes", [(96, 48, 48), (101, 432, 110), (301, 1536, 96), (7, 384, 48)])
def test_each_part_of_the_layer_comes_once(threads, sizes):
    rows, depth, columns = sizes
    x, weight = lay_out(torch.randn(rows, depth), "padded"), torch.randn(columns, depth) / 30
    x[5, 3], x[rows // 2, -1], x[-1] = math.nan, math.inf, 0
    bias, addend, gelu = (
        torch.randn(columns),
        torch.randn(rows, columns),
        ("gelu", "float32", (0,), ()),
    )
    result = product(x, weight, threads=threads, parts=(bias, addend, -1, 2), activation=gelu)
    assert_close(result, F.gelu((F.linear(x, weight, bias) + addend).clamp(-1, 2)), atol=1e-5)


ORDINARY = {
    "normal": lambda x: x,
    "tiny": lambda x: x * 1e-6,
    "huge": lambda x: x * 1e6,
    "after ReLU": lambda x: (x + 0.2).relu(),
    "all alike": lambda x: 1 + x / 100,
    "with outliers": lambda x: x * torch.ones(DEPTH).index_fill(0, torch.tensor([7, 300]), 12),
}


@pytest.mark.parametrize("draw", ORDINARY.values(), ids=ORDINARY)
def test_errors_are_like_the_plain_products(draw):
    x, weight = draw(torch.randn(ROWS, DEPTH)), torch.randn(COLUMNS, DEPTH) / 20
    assert is_paired(x, weight).float().mean() > 0.5
    ours, plain = errors(x, weight, True), errors(x, weight, False)
    assert ours.square().mean().sqrt() < 4 * plain.square().mean().sqrt()
    assert ours.max() < 2e-5


def test_the_worst_that_the_guards_let_through_is_within_the_plain_products_bound():
    """The row is large where the column is 0, and the column is large where the row is 0."""
    worst, tried = 0, 0
    for small, low, high in itertools.product(
        (0.2, 0.3, 0.5), (0.07, 0.15, 0.4, 0.8), (1, 2, 4, 7)
    ):
        x, weight = torch.zeros(ROWS, DEPTH), torch.randn(COLUMNS, DEPTH)
        x[:, :95], x[:, 95:190] = 1 + torch.rand(ROWS, 95) / 9, small + torch.rand(ROWS, 95) / 99
        weight[0, :95], weight[0, 95:190] = 0, low + torch.rand(95) / 99
        weight[0, 190:] = high + torch.rand(194) / 9
        x, weight = x * torch.randn_like(x).sign(), weight * torch.randn_like(weight).sign()
        error = product(x, weight) - x.double() @ weight.double().T
        worst = max(worst, (error.abs() / (x.abs() @ weight.abs().T)).max())
        tried += bool(is_paired(x, weight)[:, 0].any())
    assert tried >= 10
    assert worst < 256 * 2**-24


def with_first(values, *first):
    return torch.cat([torch.tensor(first), values[len(first) :]])


UNSAFE_ROWS = {
    "a raw column": lambda x: with_first(x, 1e6),
    "a large pair": lambda x: with_first(x, 20, 20),
    "a few of each size": lambda x: x * torch.logspace(-8, 0, DEPTH),
    "pairs that pile up": lambda x: torch.tensor([1.0, 1, 1, 1, -1, 1]).repeat(DEPTH // 6),
    "sparse": lambda x: (x - 1).relu(),
    "zeros": lambda x: x * 0,
    "infinity": lambda x: with_first(x, math.inf),
    "NaN": lambda x: with_first(x, math.nan),
    "near overflow": lambda x: x * 1e30,
    "near underflow": lambda x: x * 1e-30,
}


@pytest.mark.parametrize("spoil", UNSAFE_ROWS.values(), ids=UNSAFE_ROWS)
def test_a_row_that_is_not_safe_takes_its_tile_the_plain_way(spoil):
    x, weight = torch.randn(ROWS, DEPTH), torch.randn(COLUMNS, DEPTH) / 20
    x[8] = spoil(x[8])
    assert (~is_paired(x, weight).any(1)).nonzero().ravel().tolist() == [*range(6, 12)]


UNSAFE_COLUMNS = {
    "pruned": lambda w: w * (torch.rand(DEPTH) < 0.5),
    "small": lambda w: w / 100,
    "large": lambda w: w * 100,
    "infinity": lambda w: with_first(w, math.inf),
    "NaN": lambda w: with_first(w, math.nan),
}


@pytest.mark.parametrize("spoil", UNSAFE_COLUMNS.values(), ids=UNSAFE_COLUMNS)
def test_a_column_that_is_not_safe_takes_its_panel_the_plain_way(spoil):
    x, weight = torch.randn(ROWS, DEPTH), torch.randn(COLUMNS, DEPTH) / 20
    weight[1] = spoil(weight[1])
    plain = (~is_paired(x, weight).any(0)).nonzero().ravel().tolist()
    assert plain == [*range(native.panel_width())]


@pytest.mark.parametrize(("inputs", "weights", "step"), [(9999, 2, 1 / 4), (4, 2000, 1)])
def test_sums_of_whole_numbers_stay_exact(inputs, weights, step):
    x = torch.randint(1, inputs, (ROWS, DEPTH))
    weight = torch.randint(weights, (COLUMNS, DEPTH)) * 2 - weights + 1
    assert_equal(product(x.float(), weight.float() * step), (x @ weight.T).float() * step)


@pytest.mark.parametrize(
    ("depth", "summaries", "message"),
    [
        (48, (16, 2, 3), "the summaries"),
        (48, (15, 1, 3), "the summaries"),
        (50, (16, 1, 3), "units"),
    ],
)
def test_summaries_that_do_not_fit(depth, summaries, message):
    slots = Slots()
    operands = slots(torch.zeros(ROWS, depth)), slots(torch.zeros(1, depth, 16)), None, None
    pairing = slots(torch.zeros(summaries)), 1.0
    with pytest.raises(ValueError, match=message):
        native.fully_connected(*operands, *OPEN, slots.out((ROWS, 16)), 1, None, pairing)
