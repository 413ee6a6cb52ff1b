"""A product with a table of items, and then `topk`."""

import math

import pytest
import torch
from torch import nn

import fusion_backend as fb
from fusion_backend.graph.rows import why_rows_interact
from fusion_backend.testing import check_fusion
from tests.helpers import Lambda, randomise

ITEMS, WIDTH, K = 9001, 24, 10


def kernels(fast):
    return [step.kernel.partition(":")[0] for step in fast.report().kernels]


def queries(rows):
    return torch.randn(rows, WIDTH)


def with_seen(rows, table):
    """Half of the ids are among each query's best, so that to forget one would show."""
    x = queries(rows)
    best = (x @ table.T).topk(4).indices
    return x, torch.cat([best, torch.randint(ITEMS, (rows, 4))], 1)


def as_mask(seen):
    return torch.zeros(seen.shape[0], ITEMS, dtype=torch.bool).scatter(1, seen, True)


def assigned(scores, seen):
    scores[torch.arange(scores.shape[0])[:, None], seen - ITEMS] = -math.inf
    return scores


SCORES = {
    "plain": lambda s, seen: s,
    "temperature": lambda s, seen: s / 0.05,
    "scatter": lambda s, seen: (2 * s).scatter_(1, seen, -math.inf),
    "assignment": assigned,
    "mask": lambda s, seen: s.masked_fill(as_mask(seen), -1e9),
    "mask of what is kept": lambda s, seen: torch.where(~as_mask(seen), s, -math.inf),
    "added mask": lambda s, seen: as_mask(seen) * -1e4 + s,
    "mask of all rows, and ids": lambda s, seen: s.masked_fill(
        torch.arange(ITEMS) % 3 > 0, -math.inf
    ).scatter(1, seen, -math.inf),
    "ids for one row": lambda s, seen: s.scatter(1, seen[:1], -math.inf),
    "a fill that wins": lambda s, seen: s.scatter(1, seen[:, -1:], 99.0),
}
NEAR_MISSES = {
    "negative factor": lambda s, seen: (s * -2).topk(K),
    "smallest": lambda s, seen: s.topk(K, largest=False),
    "along the queries": lambda s, seen: s.topk(1, dim=0).values,
    "scores are returned": lambda s, seen: (s, s.topk(K)),
    "too many wanted": lambda s, seen: s.topk(ITEMS // 8).values,
    "two fills": lambda s, seen: s.masked_fill(s > 9, 0).scatter(1, seen, -1.0).topk(K),
    "a scatter that adds": lambda s, seen: s.scatter(1, seen, -1.0, reduce="add").topk(K),
    "scaled after the fill": lambda s, seen: (s.scatter(1, seen[:, :1], 30.0) * 2).topk(K),
}


def check(function, count):
    table = torch.randn(ITEMS, WIDTH)
    model = Lambda(lambda x, seen, table: function(x @ table.T, seen), table)
    example, *others = (with_seen(rows, table) for rows in (3, 1, 70))
    fast = check_fusion(model, example, expect={}, other_inputs=others, threads=2)
    assert kernels(fast).count("linear_topk") == count
    return fast


@pytest.mark.sampled(2)
@pytest.mark.parametrize("name", SCORES)
def test_scores_are_never_stored(name):
    fast = check(lambda s, seen: SCORES[name](s, seen).topk(K), 1)
    assert "topk" not in kernels(fast)


@pytest.mark.slow
@pytest.mark.parametrize("name", NEAR_MISSES)
def test_near_miss_is_a_layer_and_a_topk(name):
    check(NEAR_MISSES[name], 0)


def test_layer_with_a_bias_over_a_sequence():
    model = Lambda(lambda x, head: head(x).topk(K), randomise(nn.Linear(WIDTH, ITEMS)))
    others = [torch.randn(0, 2, WIDTH), torch.randn(5, 2, WIDTH)]
    fast = check_fusion(model, torch.randn(2, 3, WIDTH), expect={}, other_inputs=others)
    assert kernels(fast) == ["linear_topk"]


def test_items_that_bytes_cannot_tell_apart():
    """A large first column leaves the others, which decide, under half a step."""
    table, x = torch.rand(ITEMS, WIDTH) * 0.49, queries(4).abs()
    table[:, 0], x[:, 0] = 127, 0
    fast = check_fusion(Lambda(lambda x, table: (x @ table.T).topk(K), table), x, expect={})
    assert kernels(fast) == ["linear_topk"]


def test_special_values_rank_as_in_eager():
    table, x = torch.randn(ITEMS, WIDTH), queries(5)
    table[7000, 0], table[8000, 1], table[8500, 2], table[5] = math.nan, math.inf, 1e20, 0
    x[1], x[2, 3], x[3], x[4] = 0, math.nan, x[3] * 1e-30, x[4] * 1e17
    model = Lambda(lambda x, table: (x @ table.T).topk(K), table)
    values, indices = fb.optimize(model, queries(2))(x)
    for found in (values, (x @ table.T).gather(1, indices)):
        torch.testing.assert_close(found, model(x).values, rtol=1e-5, atol=0, equal_nan=True)
    assert indices[2].tolist() == list(range(K))  # of equal scores, the first items


@pytest.mark.parametrize("bad", [-1, ITEMS])
def test_seen_id_outside_the_table(bad):
    fast = check(lambda s, seen: s.scatter(1, seen, -math.inf).topk(K), 1)
    seen = torch.tensor([[1, 2, 3], [4, 5, bad]])
    with pytest.raises(IndexError, match=f"row 1, column 2: index {bad} is outside axis 1 of size"):
        fast(queries(2), seen)


def test_equal_scores_do_not_bound_the_length_of_a_sort():
    fast, scores = (
        fb.optimize(lambda x: x.argsort(1, True), queries(2)),
        torch.randn(3, 500).round(),
    )
    assert torch.equal(fast(scores), scores.argsort(dim=1, descending=True, stable=True))


@pytest.mark.parametrize(
    ("model", "ids", "message"),
    [
        (lambda x, i: x.repeat_interleave(i, 0), [4, -1], "repeats -1 is negative"),
        (
            lambda x, i: x.repeat_interleave(i, 0, output_size=2),
            [2, 1],
            "sum 3 is not the output's",
        ),
        (lambda x, i: x.index_add(0, i, x), [0, 2], "index 2 is outside axis 0 of size 2"),
        (
            lambda x, i: x.index_put((i, i), x[:, 0]),
            [0, -3],
            "index -3 is outside axis 0 of size 2",
        ),
    ],
)
def test_bad_index_of_a_feature_op(model, ids, message):
    fast = fb.optimize(model, (queries(2), torch.tensor([1, 1])), dynamic_shapes={})
    with pytest.raises(fb.InputError, match=message):
        fast(queries(2), torch.tensor(ids))


@pytest.mark.parametrize("rows", [slice(None), slice(1)])
def test_requests_share_a_call_if_each_row_has_its_ids(rows):
    table = torch.randn(ITEMS, WIDTH)
    model = Lambda(lambda x, seen, table: (x @ table.T).scatter(1, seen[rows], -9).topk(K), table)
    graph = fb.capture(model, with_seen(3, table))._graph
    assert (why_rows_interact(graph) is None) == (rows == slice(None))
