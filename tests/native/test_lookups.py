import math

import pytest
import torch
import torch.nn.functional as F

from fusion_backend import native
from tests.native.harness import LAYOUTS, Slots, assert_close, assert_equal, lay_out, name_of


def term(slots, table, ids, offsets=None, weights=None, skip=None, scales=None):
    return slots(table), slots(ids), slots(offsets), slots(weights), skip, slots(scales)


def id_error(slots, step):
    with pytest.raises(native.IdError) as caught:
        slots.run(step)
    return caught.value


@pytest.mark.parametrize("batch", [0, 1, 3, 300])
def test_wide_and_deep(threads, batch):
    tables, wide, offsets = torch.randn(26, 50, 32), torch.randn(1300, 2), torch.arange(26) * 50
    x = torch.cat([torch.randint(50, (batch, 26)) + 0.5, torch.randn(batch, 13)], 1)
    ids, slots = x[:, :26].long(), Slots()
    deep = torch.zeros(batch, 1, 13 + 26 * 32)
    dense, *windows = (slots(part, writable=True) for part in deep.split([13] + [32] * 26, 2))
    fields = [
        ([term(slots, tables[k], x[:, k, None, None])], "sum", window)
        for k, window in enumerate(windows)
    ]
    summed = term(slots, wide, x[:, None, :26], offsets[None])
    fields.append(([summed], "sum", slots.out((batch, 1, 2))))
    actual = slots.run(native.lookups(fields, [(slots(x[:, None, 26:]), dense)], threads))
    assert_close(actual[:, 0], wide[ids + offsets].sum(1), atol=1e-5)
    assert_equal(deep[:, 0], torch.cat([x[:, 26:], *(tables[k][ids[:, k]] for k in range(26))], 1))


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("reduction", ["sum", "mean", "max"])
@pytest.mark.parametrize("wide", [False, True])
def test_reduction_over_terms(threads, reduction, layout, wide):
    for rows, columns, width in [(1, 1, 1030), (3, 1, 200), (70, 3, 7), (2, 90, 33), (4, 2, 0)]:
        slots, terms, gathered = Slots(), [], []
        for length in (3, 0, 1):
            table = lay_out(torch.randn(9, width), layout)
            table[8, :1] = -math.inf if reduction == "max" else math.nan
            ids = lay_out(torch.randint(5, (rows, columns, length)), layout)
            offsets = torch.randint(5, (columns, length))
            terms.append(term(slots, table, ids, offsets))
            gathered.append(table[ids + offsets])
        out = slots.out((rows, columns, width), layout=layout)
        actual = slots.run(native.lookups([(terms, reduction, out)], [], threads, wide))
        expected = getattr(torch.cat(gathered, 2), reduction.replace("max", "amax"))(2)
        assert_close(actual, expected)


@pytest.mark.parametrize("length", [1, 2, 9, 26, 300])
@pytest.mark.parametrize("reduction", ["sum", "mean", "max"])
def test_skipped_ids_do_not_count(threads, reduction, length):
    table = torch.randint(-999, 999, (3, 270)).float()  # whose sums are exact in any order
    ids, slots = torch.randint(3, (40, length)), Slots()
    field = [term(slots, table, ids[:, None], skip=1)], reduction, slots.out((40, 1, 270))
    expected = F.embedding_bag(ids, table, mode=reduction, padding_idx=1)
    assert_close(slots.run(native.lookups([field], [], threads))[:, 0], expected)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_terms_with_and_without_weights(threads, layout):
    table, ids = lay_out(torch.randn(9, 19), layout), torch.randint(9, (5, 2, 3))
    weights, slots = lay_out(torch.randn(5, 2, 3), layout), Slots()
    terms = [term(slots, table, ids, weights=weights), term(slots, table, ids[..., :1])]
    actual = slots.run(native.lookups([(terms, "sum", slots.out((5, 2, 19)))], [], threads))
    assert_close(actual, (table[ids] * weights[..., None]).sum(2) + table[ids[..., 0]])


@pytest.mark.parametrize("layout", ["contiguous", "spaced"])
def test_max_keeps_a_nan_only_from_its_first_row(threads, layout):
    table, slots = lay_out(torch.randn(4, 270), layout), Slots()
    table[2, ::3], table[3, ::2] = math.nan, -math.inf
    ids = torch.randint(4, (60, 20))
    ids[:3, :2] = torch.tensor([[2, 0], [0, 2], [1, 2]])
    field = [term(slots, table, ids[:, None], skip=1)], "max", slots.out((60, 1, 270))
    expected = F.embedding_bag(ids, table, mode="max", padding_idx=1)
    assert expected[:3, 0].isnan().tolist() == [True, False, True]
    assert_equal(slots.run(native.lookups([field], [], threads))[:, 0], expected)


def test_max_takes_no_weights():
    slots, ids = Slots(), torch.zeros(1, 1, 2)
    field = [term(slots, torch.ones(3, 4), ids, weights=ids)], "max", slots.out((1, 1, 4))
    with pytest.raises(ValueError, match="takes no weights"):
        native.lookups([field], [], 1)


def test_wide_sum_with_weights_and_skipped_ids(threads):
    table, ids, weights = torch.randn(3, 300), torch.randint(3, (40, 4)), torch.randn(40, 4)
    ids[0], slots = 1, Slots()
    terms = [term(slots, table, ids[:, None], weights=weights[:, None], skip=1)]
    step = native.lookups([(terms, "sum", slots.out((40, 1, 300)))], [], threads, wide=True)
    exact = (table.double()[ids] * (weights * (ids != 1))[..., None]).sum(1)
    assert_close(slots.run(step)[:, 0], exact.float(), rtol=1.2e-7, atol=0)


def test_field_without_terms_is_zero(threads):
    slots = Slots()
    step = native.lookups([([], "max", slots.out((3, 2, 80)))], [], threads)
    assert_equal(slots.run(step), torch.zeros(3, 2, 80))


@pytest.mark.parametrize(
    "dtype", [torch.bool, torch.uint8, torch.int32, torch.float16, torch.float64], ids=name_of
)
def test_ids_and_dense_sources_of_any_dtype(threads, dtype):
    table, x, slots = torch.randn(9, 4), (torch.rand(7, 3, 1) * 9).to(dtype), Slots()
    field = [term(slots, table, x)], "sum", slots.out((7, 3, 4))
    rows, dense = slots.run(native.lookups([field], [(slots(x), slots.out(x.shape))], threads))
    assert_equal(rows, table[x[..., 0].long()])
    assert_equal(dense, x.float())


@pytest.mark.parametrize("width", [0, 4])
@pytest.mark.parametrize(
    ("stored", "value"),
    [(-3, -2), (8, 9), (2**63 - 1, -(2**63)), (8.5, 9), (1e30, 1e30), (-math.inf, -math.inf)],
)
def test_id_out_of_range(threads, stored, value, width):
    ids = torch.zeros(20, 2, 3, dtype=torch.float64 if isinstance(stored, float) else torch.int64)
    ids[17, 1, 2] = stored
    slots = Slots()
    bad = term(slots, torch.randn(9, width), ids[1:], torch.ones(2, 3).long(), skip=-2)
    step = native.lookups([([bad], "sum", slots.out((19, 2, width)))], [], threads)
    error = id_error(slots, step)
    assert (error.slot, error.element, error.value) == (bad[1][0], 17 * 6 + 5, value)
    assert type(error.value) is type(value)


def test_first_bad_row_is_reported_whatever_its_field(threads):
    ids, slots = torch.zeros(3, 100, 1, 1), Slots()
    ids[0, 90] = ids[1, 7] = ids[2, 7] = math.nan
    fields = [([term(slots, torch.randn(2, 4), x)], "sum", slots.out((100, 1, 4))) for x in ids]
    error = id_error(slots, native.lookups(fields, [], threads))
    assert (error.source, error.element) == (1, 107)
    assert math.isnan(error.value)


def bags(slots, table, ids, starts, count, reduction="sum", weights=None, skip=None, threads=1):
    operands = slots(table), slots(ids), slots(starts), slots(weights)
    out = slots.out((count, table.shape[1]))
    return native.embedding_bag(*operands, skip, reduction, out, threads)


@pytest.mark.parametrize("layout", ["contiguous", "spaced"])
@pytest.mark.parametrize("last", [False, True])
@pytest.mark.parametrize("reduction", ["sum", "mean", "max"])
def test_embedding_bag(threads, reduction, last, layout):
    table, ids = lay_out(torch.randn(30, 275), layout), lay_out(torch.randint(30, (400,)), layout)
    starts, slots = lay_out(torch.tensor([0, 0, 1, 4, 4, 200, 210, 399, 400]), layout), Slots()
    weights = torch.randn(400) if reduction == "sum" else None
    expected = F.embedding_bag(
        ids,
        table,
        starts,
        mode=reduction,
        per_sample_weights=weights,
        include_last_offset=last,
        padding_idx=3,
    )
    step = bags(slots, table, ids, starts.int(), 9 - last, reduction, weights, 3, threads)
    assert_close(slots.run(step), expected, atol=2e-5)


@pytest.mark.parametrize(
    ("ids", "starts", "found"),
    [
        ([0, 1, 5], [0, 1], (0, 2, 5)),
        ([0, -1, 5], [0, 2], (0, 1, -1)),
        ([0, 1, 2], [1, 2], (1, 0, 1)),
        ([0, 1, 2], [0, 4], (1, 1, 4)),
        ([0, 1, 2], [0, 2, 1], (1, 2, 1)),
    ],
)
def test_bad_id_or_start_of_a_bag(threads, ids, starts, found):
    slots = Slots()
    step = bags(
        slots, torch.ones(5, 3), torch.tensor(ids), torch.tensor(starts), 2, threads=threads
    )
    error = id_error(slots, step)
    assert (error.source, error.element, error.value) == found
