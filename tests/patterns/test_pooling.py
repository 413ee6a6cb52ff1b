import math

import pytest
import torch
from torch import nn

import fusion_backend as fb
from fusion_backend.testing import check_fusion
from tests.helpers import Lambda, reason_for
from tests.patterns.tools import check, each

POOLING, BAG = "sg_masked_pooling", "sg_padded_embedding_bag"
SIZES = [(2, 5), (1, 1), (9, 12)]


def hidden_and_mask(batch, length):
    mask = (torch.rand(batch, length) > 0.4).long()
    mask[0] = 0
    return torch.randn(batch, length, 6), mask


def expanded_mean(hidden, mask):
    mask = mask.unsqueeze(-1).expand(hidden.size()).float()
    return (hidden * mask).sum(1) / mask.sum(1).clamp(min=1e-9)


POOLINGS = {
    "an expanded mask": expanded_mean,
    "a broadcast mask": lambda h, m: (m[..., None] * h).sum(1) / m.sum(1, keepdim=True),
    "with its axis kept": lambda h, m: (h * m[..., None]).sum(-2, keepdim=True),
    "weights made from the rows": lambda h, m: (h * h[..., :1].tanh()).sum(1),
}


@pytest.mark.parametrize("model", **each(POOLINGS))
def test_masked_pooling(model):
    check(model, inputs=hidden_and_mask, sizes=SIZES, expect={POOLING: 1, "mul": 0})


# All sizes are equal here, so that shapes tell nothing.
LOOKALIKES = {
    "summed over the batch": lambda h, m: (h * m[..., None]).sum(0),
    "summed over the features": lambda h, m: (h * m[..., None]).sum(2),
    "summed over two axes": lambda h, m: (h * m[..., None]).sum((0, 1)),
    "weights of the features": lambda h, m: (h * m[:, None]).sum(1),
    "weights that broadcast from the right": lambda h, m: (h * m).sum(1),
}


@pytest.mark.parametrize("model", **each(LOOKALIKES))
def test_lookalike(model):
    check_fusion(model, (torch.randn(4, 4, 4), torch.randn(4, 4)), expect={POOLING: 0})


def test_product_that_is_returned_is_declined():
    def model(hidden, mask):
        return (product := hidden * mask[..., None]), product.sum(1)

    fast = check(model, inputs=hidden_and_mask, sizes=SIZES, expect={POOLING: 0})
    assert "is an output" in reason_for(fast, "sum")


def padded_ids(batch, length):
    ids = torch.randint(10, (batch, length))
    ids[0] = 0
    return ids


COLUMNS = {
    "sum": lambda ids, table: (table(ids) * (ids != 0)[..., None]).sum(1),
    "mean": lambda ids, table: (table(ids) * (m := (ids != 0)[..., None])).sum(1) / m.sum(1),
    "bmm": lambda ids, table: torch.bmm((ids != 0)[:, None].float(), table(ids)),
    "several columns": lambda ids, table: (
        table(both := torch.stack([ids, 9 - ids], 1)) * both[..., None]
    ).sum(2),
}


@pytest.mark.parametrize("model", **each(COLUMNS))
def test_padded_column(model):
    check(model, nn.Embedding(10, 6), inputs=padded_ids, sizes=SIZES, expect={BAG: 1})


def test_masked_row_counts_as_in_eager():
    table = nn.Embedding(10, 6)
    table.weight.data[0, 0] = math.inf  # times its weight of 0, a NaN
    fast = check_fusion(Lambda(COLUMNS["sum"], table), padded_ids(3, 4), expect={BAG: 1})
    for bad in (-2, 10):
        with pytest.raises(IndexError):
            fast(torch.full((3, 4), bad))


def test_rows_that_others_read_are_looked_up_once():
    def model(ids, table):
        return COLUMNS["sum"](ids, table), table(ids)

    expect = {BAG: 0, POOLING: 1}
    fast = check(model, nn.Embedding(10, 6), inputs=padded_ids, sizes=SIZES, expect=expect)
    assert "is an output" in reason_for(fast, "sum", "padded_embedding_bag")


@pytest.mark.parametrize("padding_idx", [None, 0, -1])
@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
def test_bags_of_equal_length(mode, padding_idx):
    bag = nn.EmbeddingBag(10, 6, mode=mode, padding_idx=padding_idx)
    check(lambda ids, bag: bag(ids), bag, inputs=padded_ids, sizes=SIZES, expect={"arange": 0})


@pytest.mark.parametrize("closed", [False, True])
@pytest.mark.parametrize("mode", ["sum", "mean", "max", "weighted"])
def test_ragged_bags(mode, closed):
    def inputs(bags, count):
        starts = torch.randint(count, (bags,)).sort().values
        starts[:2] = 0  # so the first bag is empty
        offsets = torch.cat([starts, torch.tensor([count])]) if closed else starts
        return torch.randint(10, (count,)), offsets, torch.randn(count)

    def model(ids, offsets, weights, bag):
        return bag(ids, offsets, weights if mode == "weighted" else None)

    options = {"mode": mode.replace("weighted", "sum"), "include_last_offset": closed}
    bag, sizes = nn.EmbeddingBag(10, 6, padding_idx=3, **options), [(3, 7), (2, 1), (9, 40)]
    fast = check(model, bag, inputs=inputs, sizes=sizes, expect={"ragged_embedding_bag": 1})
    ids, *others = inputs(3, 7)
    for bad in (-2, 10):
        with pytest.raises(IndexError):
            fast(torch.full_like(ids, bad), *others)


def test_bags_with_weights_and_max_norm():
    bag = nn.EmbeddingBag(10, 6, mode="sum", max_norm=1.0)
    check(lambda i, bag: bag(i, None, i / 3), bag, inputs=padded_ids, sizes=SIZES, expect={})


@pytest.mark.parametrize("backend", ["ONEDNN", "NONE"])
@pytest.mark.parametrize(
    "table",
    [nn.EmbeddingBag(10, 6, padding_idx=0), nn.Embedding(10, 0)],
    ids=["bags with padding", "no columns"],
)
def test_a_bad_id_is_one_error_wherever_the_lookup_runs(table, backend):
    fast = fb.optimize(table, torch.tensor([[1, 2]]), backend=backend, dynamic_shapes={})
    with pytest.raises(fb.IdOutOfRangeError):
        fast(torch.tensor([[1, -2]]))


@pytest.mark.parametrize(("axis", "parts", "count"), [(2, 3, 1), (2, 1, 1), (1, 3, 0), (2, 17, 0)])
def test_a_weighted_stack_is_one_pass(axis, parts, count):
    def model(x, gates):
        return torch.stack([(x + part).sin() for part in range(parts)], axis) @ gates

    def inputs(batch):
        return torch.randn(batch, 3), torch.randn(batch, parts, 1)

    check(model, inputs=inputs, expect={"sg_weighted_stack": count, "sg_batched_matmul": 1 - count})
