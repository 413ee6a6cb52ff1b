"""What stays free, what export would fix silently, and `dynamic_shapes`."""

from dataclasses import dataclass

import pytest
import torch
from torch import nn
from torch.export import AdditionalInputs, Dim, ShapesCollection

import fusion_backend as fb
from tests.eager import optimized, rows
from tests.helpers import Lambda, randomise


def test_batch_of_one_stays_free_down_to_none():
    fast = optimized(randomise(nn.Linear(4, 3)), *rows(1, 7, 0))
    assert [str(size) for size in fast.outputs[0].shape] == ["d0", "3"]


def test_transformer_encoder_is_not_pinned_by_a_batch_of_one():
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    model = randomise(nn.TransformerEncoder(layer, 1))
    optimized(model, torch.randn(1, 5, 8), torch.randn(3, 7, 8), torch.randn(2, 1, 8))


def test_image_size_stays_free_down_to_the_window():
    model = randomise(nn.Sequential(nn.Conv2d(1, 2, 3), nn.MaxPool2d(2)))
    fast = optimized(model, *(torch.randn(n, 1, h, w) for n, h, w in [(1, 8, 8), (2, 11, 6)]))
    with pytest.raises(fb.InputError, match="dimension 2 has size 2"):
        fast(torch.randn(1, 1, 2, 8))


def test_length_stays_free_under_max_pooling():
    optimized(nn.MaxPool1d(3, 2), torch.randn(1, 2, 9), torch.randn(2, 2, 14))


def test_batch_of_one_on_the_second_axis():
    model = nn.GRU(4, 3).eval()
    calls = [(torch.randn(5, batch, 4), torch.randn(1, batch, 3)) for batch in (1, 3)]
    optimized(model, *calls)


def test_second_input_of_one_row_need_not_be_a_batch():
    def shifted(x, shift):
        return x + shift.view(4)

    optimized(shifted, *((x, torch.randn(1, 4)) for x in rows(1, 3)))
    optimized(torch.add, *((x, torch.randn(1, 4)) for x in rows(2, 3, 1)))


def alone_is_special(x):
    return x * 2 if x.shape[0] == 1 else x + 1


def test_branch_for_one_row_is_never_taken_wrongly():
    with pytest.raises(fb.InputError, match=r"size 3; expected 1.*1 row as for more"):
        optimized(alone_is_special, *rows(1))(torch.randn(3, 4))
    with pytest.raises(fb.InputError, match=r"size 1; expected at least 2.*capture again"):
        optimized(alone_is_special, *rows(3, 2))(torch.randn(1, 4))


def test_branch_for_one_row_is_found_where_the_example_hides_it():
    def scaled(x):
        return x * 2 if x.shape[0] == 1 else x

    with pytest.raises(fb.InputError, match="expected at least 2"):
        fb.optimize(scaled, torch.zeros(3, 4))(torch.ones(1, 4))
    with pytest.raises(fb.InputError, match="expected 1"):
        fb.optimize(scaled, torch.zeros(1, 4))(torch.ones(3, 4))


@pytest.mark.parametrize(
    ("condition", "allowed", "refused", "message"),
    [
        (lambda n: n > 4, (6, 5, 90), 4, "at least 5"),
        (lambda n: n > 2, (6, 3), 2, "3"),
        (lambda n: n <= 4, (3, 1, 4), 5, "from 0 to 4"),
        (lambda n: n % 2 == 0, (4, 2, 10), 7, "such as 6 or 8"),
        (lambda n: n != 5, (3, 6), 5, "such as 4 or 6"),
        (lambda n: n > 0, (3, 1), 0, "at least 1"),
    ],
)
def test_branch_on_a_size_limits_the_calls(condition, allowed, refused, message):
    fast = optimized(lambda x: x + 1 if condition(x.shape[0]) else x[:, :2], *rows(*allowed))
    with pytest.raises(fb.InputError, match=f"'x', dimension 0 has size {refused}.*{message}"):
        fast(torch.randn(refused, 4))


@pytest.mark.parametrize("batch", [1, 3])
def test_len_leaves_the_batch_free(batch):
    optimized(lambda x: x.view(len(x), 2, 2) / len(x), *rows(batch, 5))
    assert "len" not in globals()


@pytest.mark.parametrize("batch", [1, 3])
def test_loop_over_rows_fixes_the_batch_and_the_error_says_so(batch):
    fast = optimized(lambda x: torch.stack([row * 2 for row in x]), *rows(batch))
    with pytest.raises(fb.InputError, match=f"size 5; expected {batch}.*loop over rows"):
        fast(torch.randn(5, 4))


def test_code_that_needs_plain_sizes_fixes_no_more_than_it_must():
    optimized(lambda x: x * {4: 2, 8: 3}[x.shape[1]], *rows(1, 5))
    fast = optimized(lambda x: x * {3: 2, 5: 3}[x.shape[0]], *rows(3))
    with pytest.raises(fb.InputError, match=r"size 5; expected 3.*cannot be traced with it free"):
        fast(torch.randn(5, 4))


@pytest.mark.parametrize("batch", [1, 3])
def test_bare_squeeze_gives_eagers_rank(batch):
    model = randomise(Lambda(lambda x, fc: fc(x).squeeze().sigmoid(), nn.Linear(4, 1)))
    optimized(model, *rows(batch, 1, 4))


def test_squeeze_of_a_computed_size_is_not_guessed():
    fast = optimized(lambda x: x[::4].squeeze(0), *rows(9, 5))
    with pytest.raises(fb.InputError, match="dimension 0 has size 3"):
        fast(torch.randn(3, 4))


def test_free_batch_is_preferred_to_other_free_sizes():
    def either(x):
        return x + 1 if isinstance(x.shape[1], int) else x

    optimized(either, *rows(1, 5))


def test_closed_offsets_may_hold_one_bag():
    model = randomise(nn.EmbeddingBag(9, 4, include_last_offset=True))
    ids = torch.arange(6)
    optimized(model, (ids, torch.tensor([0, 2, 3, 6])), (ids, torch.tensor([0, 6])))


def test_position_table_limits_the_length():
    model = Lambda(lambda x, table: x + table[: x.shape[1]], torch.randn(10))
    fast = optimized(model, *(torch.randn(2, n) for n in (4, 10, 1)))
    with pytest.raises(fb.InputError, match=r"dimension 1 has size 11.*10"):
        fast(torch.randn(2, 11))


def test_slice_that_export_takes_to_be_whole_is_refused_where_it_is_not():
    fast = optimized(lambda x: (x[1:] * 2, x[-2:] + 1), *rows(6, 9, 3, 2))
    with pytest.raises(fb.InputError, match=r"\bx\b"):
        fast(torch.randn(1, 4))


def add(x, extras):
    return x + extras["y"]


def collection(x, extras):
    shapes = ShapesCollection()
    shapes[x] = shapes[extras["y"]] = {0: Dim("batch")}
    return shapes


def additional(x, extras):
    inputs = AdditionalInputs()
    inputs.add((x, extras))
    inputs.add((torch.randn(7, 4), {"y": torch.randn(7, 4)}))
    return inputs


BATCH = Dim("batch")


@pytest.mark.parametrize(
    "shapes",
    [
        {"x": {0: BATCH}, "extras": {"y": {0: BATCH}}},
        ((BATCH, None), {"y": [BATCH, 4]}),
        [{0: Dim.DYNAMIC, 1: Dim.STATIC}, {"y": {0: Dim.AUTO}}],
        collection,
        additional,
    ],
    ids=["by name", "by position", "hints", "collection", "additional inputs"],
)
def test_dynamic_shapes_in_each_form(shapes):
    calls = [(x, {"y": x * 2}) for x in rows(3 if shapes is additional else 1, 5)]
    fast = optimized(add, *calls, dynamic_shapes=shapes(*calls[0]) if callable(shapes) else shapes)
    assert [str(size) for size in fast.inputs[1].shape] == ["d0", "4"]


@dataclass
class Pair:
    left: torch.Tensor
    right: torch.Tensor


def test_dynamic_shapes_for_a_dataclass_and_for_starred_arguments():
    calls = [Pair(x, torch.randn(4)) for x in rows(2, 5)]
    optimized(lambda pair: pair.left + pair.right, *calls, dynamic_shapes=([{0: BATCH}, None],))
    calls = [(x, torch.randn(4)) for x in rows(2, 5)]
    optimized(lambda *xs: xs[0] + xs[1], *calls, dynamic_shapes=(({0: BATCH}, None),))
    optimized(lambda *xs: xs[0] + xs[1], *calls, dynamic_shapes={"xs": ({0: BATCH}, None)})


def test_bounds_and_derived_dimensions_are_enforced():
    half = Dim("half", min=3, max=8)
    calls = [(torch.randn(n), torch.randn(2 * n)) for n in (4, 3, 8)]
    fast = optimized(lambda x, y: x + y[::2], *calls, dynamic_shapes=({0: half}, {0: 2 * half}))
    with pytest.raises(fb.InputError, match="size 9; expected from 3 to 8"):
        fast(torch.randn(9), torch.randn(18))
    with pytest.raises(fb.InputError, match="'y', dimension 0 has size 7; expected 8"):
        fast(torch.randn(4), torch.randn(7))


def test_empty_dynamic_shapes_fixes_everything():
    assert fb.optimize(torch.relu, torch.randn(3, 4), dynamic_shapes={}).inputs[0].shape == (3, 4)


@pytest.mark.parametrize(
    ("shapes", "error", "message"),
    [
        ({"y": {0: BATCH}}, fb.InputError, "names 'y'"),
        ({"input": {2: BATCH}}, fb.InputError, "does not fit the input 'input'"),
        (({0: BATCH}, None), fb.InputError, "has 2 entries"),
        (True, fb.InputError, "must be a dict"),
        ({"input": {1: BATCH}}, fb.CaptureError, "batch"),
    ],
)
def test_wrong_dynamic_shapes(shapes, error, message):
    with pytest.raises(error, match=message):
        fb.capture(nn.Linear(4, 3), torch.randn(2, 4), dynamic_shapes=shapes)


def test_cross_attention_that_gives_its_weights_takes_a_single_query():
    attention = nn.MultiheadAttention(8, 2, batch_first=True)
    model = Lambda(lambda query, keys, attend: attend(query, keys, keys), attention)
    sizes = [(3, 4, 5), (2, 1, 6), (1, 1, 1)]
    example, *others = ((torch.randn(b, q, 8), torch.randn(b, k, 8)) for b, q, k in sizes)
    fb.testing.check_fusion(model, example, expect={}, other_inputs=others)


@pytest.mark.parametrize("function", [lambda x: x[:2] * 2, lambda x: x[-2:] * 2])
def test_a_slice_that_a_short_axis_cuts_short(function):
    row = torch.randn(1, 3)
    torch.testing.assert_close(fb.optimize(function, row)(row), function(row))
    with pytest.raises(fb.InputError, match="a slice is cut short; capture again at that size"):
        fb.optimize(function, torch.randn(5, 3))(row)
