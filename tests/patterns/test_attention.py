import math

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from fusion_backend.testing import check_fusion
from tests.helpers import Lambda, reason_for
from tests.patterns.tools import FC, assert_one_node, check, each, only

ATTENTION, MASK = "sg_onednn_attention", "sg_attention_mask"
HEADS, WIDTH = 3, 8
LOWEST = torch.finfo(torch.float32).min
SIZES = [(2, 5, 7), (1, 1, 1), (3, 70, 33), (4, 6, 9)]


def operands(batch, queries, keys):
    """Q, K, V, which keys to keep, and a bias. The last sample's keys are all masked."""
    q, k, v = (torch.randn(batch, HEADS, length, WIDTH) for length in (queries, keys, keys))
    keep = torch.rand(batch, 1, 1, keys) > 0.3
    keep[-1] = False
    return q, k, v, keep, torch.randn(1, HEADS, queries, keys)


def additive(keep, fill):
    return torch.zeros_like(keep, dtype=torch.float32).masked_fill(~keep, fill)


def merged(x):
    return x.flatten(0, 1)


def split(x):
    return x.unflatten(0, (-1, HEADS))


def check_attention(function, count=1, **arguments):
    expect = {ATTENTION: count, "softmax": 1 - count}
    return check(function, inputs=operands, sizes=SIZES, expect=expect, **arguments)


SDPA = {
    "plain": lambda keep, bias: {},
    "its own scale": lambda keep, bias: {"scale": 0.9},
    "causal": lambda keep, bias: {"is_causal": True},
    "boolean mask": lambda keep, bias: {"attn_mask": keep},
    "mask of -inf": lambda keep, bias: {"attn_mask": additive(keep, -math.inf)},
    "mask of the lowest float": lambda keep, bias: {"attn_mask": additive(keep, LOWEST)},
    "position bias": lambda keep, bias: {"attn_mask": bias[0, 0]},
}


@pytest.mark.sampled(3)
@pytest.mark.parametrize("options", **each(SDPA))
def test_scaled_dot_product_attention(options):
    def model(q, k, v, keep, bias):
        return F.scaled_dot_product_attention(q, k, v, **options(keep, bias))

    # On a row with no finite score, torch's own kernels disagree.
    check_attention(model, special=())


SCALES = {
    "none": (lambda q, k: q @ k.mT, 1),
    "a quotient": (lambda q, k: q @ k.mT / 4, 0.25),
    "a product": (lambda q, k: 0.75 * (q @ k.mT), 0.75),
    "negative": (lambda q, k: q @ k.mT * -0.5, -0.5),
    "of the query": (lambda q, k: (q / 4) @ k.mT, 0.25),
    "of all three": (lambda q, k: (q * 0.5) @ (k.mT / 4) * 3, 0.375),
    "a tensor of one number": (lambda q, k: q @ k.mT / torch.tensor([4.0]), 0.25),
    "for each head": (lambda q, k: q @ k.mT * torch.tensor([1.0, 2, 3]).view(3, 1, 1), 1),
    "from a free size": (lambda q, k: q @ k.mT / k.shape[2] ** 0.5, 1),
    "einsum": (lambda q, k: torch.einsum("bhqd,bhkd->bhqk", q, k) / 2, 0.5),
    "less each row's largest": (lambda q, k: (s := q @ k.mT / 2) - s.amax(-1, keepdim=True), 0.5),
}


@pytest.mark.sampled(4)
@pytest.mark.parametrize(("scores", "scale"), **each(SCALES))
def test_scale_is_the_graphs_own(scores, scale):
    fast = check_attention(lambda q, k, v, *_: scores(q, k).softmax(-1) @ v)
    assert only(fast, ATTENTION).attrs["scale"] == scale


MASKS = {
    "scores + mask": lambda s, keep, bias: s + additive(keep, -math.inf),
    "mask + scores": lambda s, keep, bias: additive(keep, LOWEST) + s,
    "scores - penalty": lambda s, keep, bias: s - bias,
    "filled with -inf": lambda s, keep, bias: s.masked_fill(~keep, -math.inf),
    "filled with the lowest float": lambda s, keep, bias: s.masked_fill(keep == 0, LOWEST),
    "filled with a small number": lambda s, keep, bias: s.masked_fill(keep, 0.5),
    "filled in place": lambda s, keep, bias: s.masked_fill_(~keep, -1e9),
    "where": lambda s, keep, bias: torch.where(keep, s, torch.full_like(s, -1e4)),
    "bias, then fill": lambda s, keep, bias: (s + bias).masked_fill(keep, -1),
    "fill, then bias": lambda s, keep, bias: s.masked_fill(keep, -1) + bias,
    "two fills": lambda s, keep, bias: s.where(keep, -math.inf).where(bias < 1, -math.inf),
    "two addends": lambda s, keep, bias: s + bias + additive(keep, -math.inf),
    "three addends": lambda s, keep, bias: (s + bias + bias.cos()) / 2 - 1e30 * keep,
    "scaled after both": lambda s, keep, bias: (s + bias).masked_fill(keep, -1) / 3,
    "causal": lambda s, keep, bias: s.where(torch.ones(s.shape[-2:]).tril() > 0, -math.inf),
}


@pytest.mark.sampled(4)
@pytest.mark.parametrize("masked", **each(MASKS))
def test_mask(masked):
    check_attention(lambda q, k, v, *masks: masked(q @ k.mT / 2, *masks).softmax(-1) @ v)


CAPS = {
    "as in Gemma 2": lambda s, keep: (s * 0.7 / 3).tanh() * 3 + additive(keep, LOWEST),
    "a bare tanh": lambda s, keep: s.tanh(),
    "scaled after a mask": lambda s, keep: s.tanh().masked_fill(~keep, -1e9) * 2,
}


@pytest.mark.sampled(3)
@pytest.mark.parametrize("safe", [False, True])
@pytest.mark.parametrize("capped", **each(CAPS))
def test_capped_scores(capped, safe):
    def model(q, k, v, keep, bias):
        return capped(q @ k.mT, keep).softmax(-1) @ v

    check_attention(model, safe_accumulation=safe)


def view_for_the_mask(q, k, v, keep, bias):
    scores = split(merged(q).bmm(merged(k).mT)).masked_fill(~keep, LOWEST)
    return merged(scores).softmax(-1).bmm(merged(v))


def view_after_the_softmax(q, k, v, keep, bias):
    return merged((q @ k.mT + bias).softmax(-1)).bmm(merged(v))


def masks_in_two_views(q, k, v, keep, bias):
    scores = split(merged(q).bmm(merged(k).mT) + bias[0, 0]) + additive(keep, -math.inf)
    return scores.softmax(-1) @ v


def baddbmm(q, k, v, keep, bias):
    scores = torch.baddbmm(bias[:, 0], merged(q), merged(k).mT, beta=2, alpha=0.5)
    return scores.softmax(-1).bmm(merged(v))


def einsum_with_heads_inside(q, k, v, keep, bias):
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    weights = torch.einsum("bqhd,bkhd->bhqk", q, k).softmax(3)
    return torch.einsum("bhqk,bkhd->bqhd", weights, v)


def shared_keys(q, k, v, keep, bias):
    return (q @ k[:, :1].mT + bias).softmax(-1) @ v[:1, :, :, :5]


def more_values_than_scores(q, k, v, keep, bias):
    return (q[-1, 0] @ k[-1, 0].mT).softmax(-1) @ v


@pytest.mark.sampled(4)
@pytest.mark.parametrize(
    "model",
    [
        view_for_the_mask,
        view_after_the_softmax,
        masks_in_two_views,
        baddbmm,
        einsum_with_heads_inside,
        shared_keys,
        more_values_than_scores,
    ],
)
def test_spelling(model):
    check_attention(model)


@pytest.mark.sampled(2)
@pytest.mark.parametrize("axes", [(0, 1, 2, 3), (0, 2, 3, 1), (1, 0, 3, 2)], ids=str)
def test_keys_are_read_by_their_axes_where_all_sizes_are_equal(axes):
    model = Lambda(lambda q, k, v: (q @ k.permute(axes)).softmax(-1) @ v)
    assert_one_node(check_fusion(model, tuple(torch.randn(3, 4, 4, 4, 4)), expect={ATTENTION: 1}))


def test_masks_in_views_that_split_the_batch_differently():
    def model(q, k, v, m):
        scores = (q @ k.mT + m[:, :1]).view(2, 8, 4, 4) + m[:2, :1]
        return scores.view(4, 4, 4, 4).softmax(-1) @ v

    check_fusion(model, tuple(torch.randn(4, 4, 4, 4, 4)), expect={ATTENTION: 1}, dynamic_shapes={})


NEAR_MISSES = {
    "softmax over the queries": (lambda s, m: s.softmax(-2), "not over the keys"),
    "a mask that adds an axis": (lambda s, m: (s + m[:, None]).softmax(-1), "larger than"),
    "three masks": (lambda s, m: ((s + m).where(m > 0, -1) - m).softmax(-1), "more than two"),
    "two fills": (lambda s, m: s.where(m > 0, -1).where(m < 1, -2).softmax(-1), "different values"),
    "a factor of a mask": (lambda s, m: ((s + m) * m[..., :1]).softmax(-1), "after they are"),
    "a view of scores that broadcast": (lambda s, m: s.softmax(-1).view(4, 4, 1, 4, 4), "regroups"),
    "a cap after a mask": (lambda s, m: (s + m).tanh().softmax(-1), "capped after"),
    "two caps": (lambda s, m: s.tanh().tanh().softmax(-1), "capped twice"),
    "a factor of capped scores": (lambda s, m: (s.tanh() * m[..., :1]).softmax(-1), "by a tensor"),
    "a mask made from the scores": (lambda s, m: s.where(s > 0, -9).softmax(-1), "has 2 readers"),
}


@pytest.mark.parametrize(("weights", "reason"), **each(NEAR_MISSES))
def test_near_miss_is_declined(weights, reason):
    model = Lambda(lambda q, k, v, m: weights(q @ k.mT, m) @ v)
    inputs = tuple(torch.randn(4, 4, 4, 4, 4))
    fast = check_fusion(model, inputs, expect={ATTENTION: 0}, dynamic_shapes={})
    assert reason in reason_for(fast, "matmul", "attention")


OTHER_THINGS = {
    "a factor for each key": lambda s, m: (s * m[..., :1, :]).softmax(-1),
    "mask - scores": lambda s, m: (m - s).softmax(-1),
    "transposed scores": lambda s, m: s.mT.softmax(-1),
    "rows cut anew": lambda s, m: s.view(4, 4, 2, 8).softmax(-1).view(4, 4, 4, 4),
    "weights that are masked": lambda s, m: s.softmax(-1) * m,
}


@pytest.mark.parametrize("weights", **each(OTHER_THINGS))
def test_what_only_looks_like_attention_is_left(weights):
    model = Lambda(lambda q, k, v, m: weights(q @ k.mT, m) @ v)
    check_fusion(model, tuple(torch.randn(4, 4, 4, 4, 4)), expect={ATTENTION: 0}, dynamic_shapes={})


def test_weights_that_are_returned_are_declined():
    fast = check_attention(lambda q, k, v, *_: (w := (q @ k.mT).softmax(-1), w @ v), count=0)
    assert "is an output" in reason_for(fast, "matmul", "attention")


@pytest.mark.sampled(3)
@pytest.mark.parametrize("need_weights", [False, True])
@pytest.mark.parametrize("is_cross", [False, True])
def test_multihead_attention(is_cross, need_weights):
    def inputs(batch, queries, keys):
        padding = torch.rand(batch, keys if is_cross else queries) > 0.7
        padding[:, 0] = False
        return torch.randn(batch, queries, 12), torch.randn(batch, keys, 12), padding

    def model(x, memory, padding, layer):
        memory = memory if is_cross else x
        return layer(x, memory, memory, padding, need_weights)[0]

    layer, sizes = nn.MultiheadAttention(12, HEADS, batch_first=True), [SIZES[0], *SIZES[2:]]
    expect = {ATTENTION: 1, FC: 3 if is_cross else 2}
    check(model, layer, inputs=inputs, sizes=sizes, special=(), expect=expect)


def test_mask_is_built_once_for_all_layers():
    def model(q, k, v, keep, bias):
        every_query = (torch.arange(q.shape[2]) >= 0)[:, None]
        mask = additive(keep.expand(-1, 1, q.shape[2], -1) & every_query, LOWEST)
        for _ in range(2):
            q = F.scaled_dot_product_attention(q, k, v, mask)
        return q

    expect = {ATTENTION: 2, MASK: 1, "where": 0, "and": 0}
    check(model, inputs=operands, sizes=SIZES, special=(), expect=expect)


@pytest.mark.parametrize(
    "term",
    [lambda n: torch.arange(n) >= 1, lambda n: torch.arange(-1, n - 1) >= 0],
    ids=["from 1", "counted from -1"],
)
def test_mask_keeps_a_term_that_is_not_always_true(term):
    def model(q, k, v, keep, bias):
        return F.scaled_dot_product_attention(q, k, v, keep & term(k.shape[2]))

    check(model, inputs=operands, sizes=SIZES, special=(), expect={MASK: 1})


def test_mask_leaves_out_what_others_read():
    def model(q, k, v, keep, bias):
        shared = bias.tanh()
        return F.scaled_dot_product_attention(q, k, v, shared * 2 + 1), shared

    check(model, inputs=operands, sizes=SIZES, special=(), expect={MASK: 1, "tanh": 1})


def test_batched_matmul_takes_its_scale():
    def model(q, k, *_):
        return (q @ k.mT / 3).relu()

    assert_one_node(check(model, inputs=operands, sizes=SIZES, expect={"sg_batched_matmul": 1}))
