import math

import pytest
import torch
import torch.nn.functional as F

from fusion_backend import native
from tests.native.harness import LAYOUTS, Slots, assert_close, lay_out

SCALE = 0.3


def operands(queries, keys, depth=8, features=5):
    sizes = [(queries, depth), (keys, depth), (keys, features)]
    return [torch.randn(2, 3, *size) for size in sizes]


def attend(query, key, value, threads, masks=(), causal=False, fill=None, layout="contiguous"):
    """With a `fill` it is the hand-written form, and else SDPA."""
    slots = Slots()
    masks = [slots(mask.expand(*query.shape[:3], key.shape[2])) for mask in masks]
    out = slots.out((*query.shape[:3], value.shape[3]), layout=layout)
    inputs = slots(query), slots(key), slots(value)
    return slots.run(
        native.attention(*inputs, masks, SCALE, causal, fill, fill is None, out, threads)
    )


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
    for fill in [-math.inf, torch.finfo(torch.float32).min]:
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


def test_operands_that_do_not_fit():
    query, key, value = operands(4, 5)
    with pytest.raises(ValueError, match="the value"):
        attend(query, key, value[:, :, :4], 1)
    with pytest.raises(ValueError, match="a mask"):
        attend(query, key, value, 1, [torch.zeros(5, dtype=torch.int64)])
