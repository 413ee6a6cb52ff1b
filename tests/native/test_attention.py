import math

import pytest
import torch
import torch.nn.functional as F

from fusion_backend import native
from fusion_backend.fallback.meanings import BY_ATTRS
from tests.native.harness import LAYOUTS, Slots, assert_close, lay_out

SCALE = 0.3
LOWEST = torch.finfo(torch.float32).min


def operands(queries, keys, depth=8, features=5):
    sizes = [(queries, depth), (keys, depth), (keys, features)]
    return [torch.randn(2, 3, *size) for size in sizes]


def attend(query, key, value, threads, masks=(), causal=False, fill=None, **options):
    """With a `fill` it is the hand-written form, and else SDPA."""
    slots = Slots()
    masks = [slots(mask[(None,) * (4 - mask.dim())]) for mask in masks]
    out = slots.out((*query.shape[:3], value.shape[3]), layout=options.pop("layout", "contiguous"))
    inputs = slots(query), slots(key), slots(value)
    scoring = SCALE, options.pop("cap", None), causal, fill, fill is None, True
    others = {name: slots(tensor) for name, tensor in options.items()}
    return slots.run(native.attention(*inputs, masks, scoring, out, threads, **others))


def eager(query, key, value, mask=None, causal=False):
    return F.scaled_dot_product_attention(query, key, value, mask, is_causal=causal, scale=SCALE)


def by_hand(query, key, value, adjust):
    return adjust(query @ key.mT * SCALE).softmax(-1) @ value


@pytest.mark.parametrize("causal", [False, True])
def test_lengths(threads, causal):
    for queries, keys in [(0, 3), (3, 0), (1, 1), (1, 40), (32, 32), (53, 7), (9, 700), (600, 600)]:
        inputs = operands(queries, keys)
        actual = attend(*inputs, threads, causal=causal)
        assert_close(actual, eager(*inputs, causal=causal), atol=1e-5)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_strides(threads, layout):
    inputs = [lay_out(tensor, layout) for tensor in operands(19, 23, 33, 17)]
    assert_close(attend(*inputs, threads, layout=layout), eager(*inputs), atol=1e-5)


def test_packed_heads_that_share_one_key(threads):
    query, key, value = torch.randn(2, 11, 3, 4, 16).permute(2, 0, 3, 1, 4)
    key = key[:, :1].expand_as(query)
    assert_close(attend(query, key, value, threads), eager(query, key, value), atol=1e-5)


@pytest.mark.parametrize("shape", [(2, 1, 1, 600), (2, 1, 29, 600), (1, 3, 29, 1)])
def test_masks_of_each_kind_and_shape(threads, shape):
    inputs = operands(29, 600)
    for mask in [torch.rand(shape) < 0.7, torch.randn(shape)]:
        whole = mask.expand(2, 3, 29, 600)
        for given in [mask, whole.contiguous(), lay_out(whole, "reversed")]:
            assert_close(attend(*inputs, threads, [given]), eager(*inputs, whole), atol=1e-5)


def test_position_bias_and_padding_that_hides_whole_blocks(threads):
    inputs, bias, padding = operands(10, 1100), torch.randn(3, 10, 1100), torch.arange(1100) > 1030
    expected = eager(*inputs, bias.masked_fill(~padding, -math.inf))
    assert_close(attend(*inputs, threads, [bias, padding]), expected, atol=1e-5)


def test_a_fully_masked_row_is_what_the_source_gives(threads):
    inputs, keep = operands(6, 9), torch.rand(6, 9) < 0.8
    keep[2] = False
    zeros = attend(*inputs, threads, [keep])
    assert (zeros[:, :, 2] == 0).all()
    assert_close(zeros, eager(*inputs, keep), atol=1e-5)
    for fill in [-math.inf, LOWEST]:
        mask = torch.zeros(6, 9).masked_fill(~keep, fill)
        expected = by_hand(*inputs, mask.add)
        assert expected[:, :, 2].isnan().all() == math.isinf(fill)
        assert_close(attend(*inputs, threads, [mask], fill=0), expected, atol=1e-5)
        assert_close(attend(*inputs, threads, [keep], fill=fill), expected, atol=1e-5)


@pytest.mark.parametrize("special", [math.nan, math.inf])
@pytest.mark.parametrize("which", range(3))
def test_nan_stays_nan(threads, which, special):
    inputs, keep = operands(6, 9), torch.arange(9) != 4
    inputs[which][0, 1, 4, 2] = special
    assert_close(attend(*inputs, threads), by_hand(*inputs, lambda scores: scores), atol=1e-5)
    assert_close(attend(*inputs, threads, [keep]), eager(*inputs, keep[None]), atol=1e-5)
    expected = by_hand(*inputs, lambda scores: scores.masked_fill(~keep, -math.inf))
    assert_close(attend(*inputs, threads, [keep], fill=-math.inf), expected, atol=1e-5)


def offsets(queries, keys):
    return torch.arange(queries)[:, None] - torch.arange(keys)


def additive(keep, hidden):
    return torch.zeros(keep.shape).masked_fill(~keep, hidden)


# Strips alone, strips that share copied blocks, and queries one by one.
SIZES = [(70, 70), (420, 450), (1, 300), (2, 140)]


@pytest.mark.parametrize(("queries", "keys"), SIZES)
def test_hidden_keys_and_queries_that_see_none(threads, queries, keys):
    inputs = [lay_out(x, "padded") for x in operands(queries, keys, features=16)]
    padding = torch.stack([torch.arange(keys) > keys - 9, torch.arange(keys) < 0])[:, None, None]
    window = (offsets(queries, keys) + 20).abs() <= 11
    for keep in [padding, window, window & padding, window | (torch.arange(keys) < 2)]:
        assert_close(attend(*inputs, threads, [keep]), eager(*inputs, keep), atol=1e-5)
        for hidden in [-math.inf, LOWEST, -3]:
            mask = additive(keep, hidden)
            expected = by_hand(*inputs, mask.add)
            assert_close(attend(*inputs, threads, [mask], fill=0), expected, atol=1e-5)
            expected = by_hand(*inputs, lambda s: s.where(keep, hidden))  # noqa: B023
            assert_close(attend(*inputs, threads, [keep], fill=hidden), expected, atol=1e-5)


@pytest.mark.parametrize(("queries", "keys"), SIZES)
def test_band_limits_the_first_mask(threads, queries, keys):
    inputs, keep = operands(queries, keys, features=16), torch.rand(2, 1, 1, keys) < 0.8
    each = torch.arange(1 - keys, queries)
    for band in [each >= 0, (each + 5).abs() < 9, (each % 3 == 0) & (each < 30), each > queries]:
        whole = keep & band[offsets(queries, keys) + keys - 1]
        assert_close(attend(*inputs, threads, [keep], band=band), eager(*inputs, whole), atol=1e-5)
        mask, limit = additive(keep, LOWEST), additive(band, LOWEST)
        expected = by_hand(*inputs, additive(whole, LOWEST).add)
        assert_close(attend(*inputs, threads, [mask], fill=0, band=limit), expected, atol=1e-5)


@pytest.mark.parametrize("special", [math.nan, math.inf, 1e20])
@pytest.mark.parametrize("which", [1, 2])
def test_what_shows_through_a_mask_is_not_skipped(threads, which, special):
    inputs, mask = operands(20, 200), additive(torch.arange(200) < 50, -1e9)
    inputs[which][0, 1, 190, 2] = special
    assert_close(attend(*inputs, threads, [mask], fill=0), by_hand(*inputs, mask.add), atol=1e-5)


@pytest.mark.parametrize("queries", [1, 20])
def test_one_mask_may_undo_the_other(threads, queries):
    inputs, keep = operands(queries, 200, features=16), torch.arange(200) < 50
    hiding, boost = additive(keep, -1e9), additive(torch.arange(200) != 150, 2e9)
    expected = by_hand(*inputs, lambda s: s + hiding + boost)
    assert_close(attend(*inputs, threads, [hiding, boost], fill=0), expected, atol=1e-5)
    expected = by_hand(*inputs, lambda s: (s + hiding).where(keep, 1))
    assert_close(attend(*inputs, threads, [hiding, keep], fill=1), expected, atol=1e-5)


def test_one_query_does_not_read_the_hidden_part_of_a_cache(threads):
    inputs, keep = operands(1, 300, features=16), torch.arange(300)[None] < 40
    expected = eager(*inputs, keep)
    inputs[2][:, :, 40:] = math.nan
    assert_close(attend(*inputs, threads, [keep]), expected, atol=1e-5)


@pytest.mark.parametrize(("queries", "keys"), SIZES)
@pytest.mark.parametrize("shared_by", [3, 12])
def test_grouped_heads_and_capped_scores(threads, queries, keys, shared_by):
    query, bias = torch.randn(1, 12, queries, 19), torch.randn(12, 1, keys)
    key, value = (torch.randn(1, 12 // shared_by, keys, width) for width in (19, 32))
    repeated = (x.repeat_interleave(shared_by, 1) for x in (key, value))
    expected = by_hand(query, *repeated, lambda scores: scores.tanh() * 5 + bias)
    assert_close(attend(query, key, value, threads, [bias], cap=5.0), expected, atol=1e-5)


def packed(tokens, threads, spans, masks=(), **options):
    by_head = (x.transpose(0, 1)[None] for x in tokens)
    return attend(*by_head, threads, masks, spans=torch.tensor(spans), **options)[0].transpose(0, 1)


@pytest.mark.parametrize("causal", [False, True])
def test_packed_tokens(threads, causal):
    spans = [[0, 3, 60], [60, 0, 0], [62, 0, 400], [462, 399, 1]]
    query, key, value = torch.randn(470, 3, 4, 8).unbind(1)
    tokens = query, key[:, :2], value[:, :2]
    attrs = {"scale": SCALE, "causal": causal, "fill": -math.inf, "masked_rows_zero": True}

    def meaning(*masks):
        return BY_ATTRS["packed_attention"](*tokens, torch.tensor(spans), *masks, **attrs)

    keep = torch.rand(4, 1, 1, 400) < 0.8
    for masks in [[], [keep], [torch.randn(4, 400, 400), keep]]:
        actual = packed(tokens, threads, spans, masks, causal=causal)
        assert_close(actual, meaning(*masks), atol=1e-5)
    actual = packed(tokens, threads, spans, [keep], causal=causal, band=torch.arange(-399, 400) < 7)
    assert_close(actual, meaning(keep & (offsets(400, 400) < 7)), atol=1e-5)


@pytest.mark.parametrize(
    "spans",
    [[-1, 0, 2], [3, 0, 4], [0, 0, 2], [4, 0, -1], [4, -1, 1], [4, 4, 2], [4, 2**63 - 1, 1]],
    ids=str,
)
def test_spans_outside_their_operands(spans):
    with pytest.raises(ValueError, match="span"):
        packed(torch.randn(3, 6, 2, 4), 1, [[0, 0, 1], spans], [torch.zeros(5)])


def test_operands_that_do_not_fit():
    query, key, value = operands(4, 5)
    with pytest.raises(ValueError, match="the value"):
        attend(query, key, value[:, :, :4], 1)
    with pytest.raises(ValueError, match="a mask"):
        attend(query, key, value, 1, [torch.zeros(5, dtype=torch.int64)])
