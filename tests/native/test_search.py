"""Top-k, retrieval, searching, scattering and sampling."""

import itertools
import math

import pytest
import torch
from torch.nn import functional as F

from fusion_backend import native
from fusion_backend.runtime.lowering import retrieval
from tests.native.harness import LAYOUTS, SPECIALS, Slots, assert_close, assert_equal, lay_out


def with_specials(x):
    x.view(-1)[torch.randperm(x.numel())[: len(SPECIALS)]] = torch.tensor(SPECIALS)
    return x


@pytest.mark.parametrize("layout", LAYOUTS)
def test_topk_gives_eagers_order_even_of_equals(threads, layout):
    x = with_specials((torch.randn(3, 1003) * 4).round())
    for k, largest, in_order in itertools.product((0, 1, 15, 16, 1003), *[(False, True)] * 2):
        slots = Slots()
        outs = slots.out((3, k), layout=layout), slots.out((3, k), torch.int64, layout)
        step = native.topk(slots(lay_out(x, layout)), 1, largest, in_order, *outs, threads)
        assert_equal(slots.run(step), list(x.topk(k, 1, largest, in_order)))


@pytest.mark.parametrize(("rows", "items", "depth", "k"), [(1, 5, 1, 5), (67, 1001, 19, 7)])
def test_linear_topk(threads, rows, items, depth, k):
    """Whole numbers make the scores exact, and many of them equal."""
    x, table = (torch.randint(-200, 200, (n, depth)).float() for n in (rows, items))
    table[items // 2 :] = table[: items - items // 2].clone()
    bias, mask = torch.randint(2, (items,)).float(), torch.rand(rows, items) < 0.3
    steps = retrieval._steps(table.numpy())
    panels = retrieval._rounded_panels(table.numpy(), steps, native.panel_width())
    slots = Slots()
    packed = (slots(torch.from_numpy(array)) for array in (panels, steps))
    scores = native.ItemScores(slots(table), *packed, slots(bias), 0.5, mask=slots(mask))
    outs = slots.out((rows, k), layout="padded"), slots.out((rows, k), torch.int64, "reversed")
    expected = ((x @ table.T + bias) / 2).masked_fill(mask, -math.inf)
    expected = [part[:, :k] for part in expected.sort(stable=True, descending=True)]
    assert_equal(slots.run(native.linear_topk(slots(x), scores, *outs, threads)), expected)


@pytest.mark.parametrize("right", [False, True])
def test_searchsorted(threads, right):
    x, lines = with_specials(torch.randn(4, 50).round()), torch.randn(4, 9).round().sort().values
    for layout in LAYOUTS:
        slots = Slots()
        operands = slots(lay_out(lines, layout)[:, None].expand(4, 50, 9)), slots(x)
        step = native.searchsorted(
            *operands, right, slots.out(x.shape, torch.int64, layout), threads
        )
        assert_equal(slots.run(step), torch.searchsorted(lines, x, right=right))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_scatter_lets_the_last_of_equal_indices_win(isa, layout):
    x, source, index = torch.randn(5, 4, 3), torch.randn(4, 9, 3), torch.randint(4, (4, 9, 3))
    slots = Slots()
    out = slots.out(x.shape, layout=layout)
    step = native.scatter(slots(lay_out(source, layout)), slots(index - 4), 1, True, None, out)
    assert_equal(slots.run(native.copy([(slots(x), out)], 1), step), x.scatter(1, index, source))


@pytest.mark.parametrize("order", [1, 2])
def test_distances(threads, order):
    a, b, slots = torch.randn(2, 3, 21), torch.randn(2, 130, 21), Slots()
    out = slots.out((2, 3, 130), layout="reversed")
    step = native.distances(f"norm{order}", slots(a), slots(b), out, threads)
    assert_close(slots.run(step), (a[:, :, None] - b[:, None]).norm(order, -1))


@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
@pytest.mark.parametrize("mode", ["bilinear", "nearest"])
def test_grid_sample_far_outside_and_at_nan(threads, mode, padding):
    grid = torch.randn(2, 5, 6, 2) * 2
    grid[0, 0, :3, 0] = torch.tensor([math.nan, math.inf, -math.inf])
    for image, aligned in itertools.product(
        (torch.randn(2, 4, 7, 19), torch.randn(2, 1, 1, 1)), (False, True)
    ):
        slots = Slots()
        out = slots.out((2, 5, 6, image.shape[3]), layout="padded")
        how = mode == "nearest", padding, aligned
        actual = slots.run(native.grid_sample(slots(image), slots(grid), *how, out, threads))
        expected = F.grid_sample(image.movedim(3, 1), grid, mode, padding, aligned)
        assert_close(actual, expected.movedim(1, 3), atol=1e-5)
