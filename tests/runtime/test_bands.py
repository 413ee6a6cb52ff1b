import math

import pytest
import torch
from torch.nn import functional as F

import fusion_backend as fb
from fusion_backend import config
from fusion_backend.graph import Graph
from fusion_backend.graph.build import apply, placeholder, reshape
from fusion_backend.runtime.context import Context
from fusion_backend.runtime.program import Program
from fusion_backend.testing import check_fusion
from tests.helpers import Lambda
from tests.patterns.tools import each

LOWEST = torch.finfo(torch.float32).min


def operands(batch, queries, keys):
    q, k, v = (torch.randn(batch, 2, length, 16) for length in (queries, keys, keys))
    keep = torch.arange(keys) < torch.randint(keys, (batch, 1))
    return q, k, v, keep


def sdpa(mask):
    def model(q, k, v, keep):
        i, j = torch.arange(q.shape[2])[:, None], torch.arange(k.shape[2])
        return F.scaled_dot_product_attention(q, k, v, mask(i, j, keep[:, None, None]))

    return Lambda(model)


def check(model, **options):
    others = [operands(*sizes) for sizes in [(1, 1, 200), (3, 130, 130), (2, 50, 7)]]
    return check_fusion(model, operands(2, 5, 9), other_inputs=others, expect={}, **options)


def attention_of(fast):
    (step,) = (x for x in fast.report().kernels if x.kernel.startswith("attention"))
    return step.detail


def same_text(positions):
    """As transformers finds texts that are packed into one row."""
    texts = (positions.diff(prepend=positions[:1] - 1) != 1).cumsum(0)
    return texts[:, None] == texts


BANDS = {
    "causal": lambda i, j, keep: j <= i,
    "causal after a cache": lambda i, j, keep: j <= i + (j.shape[0] - i.shape[0]),
    "a window with padding": lambda i, j, keep: ((i - j).abs() <= 3) & keep,
    "causal in a window": lambda i, j, keep: (j <= i) & keep & (j > i - 4),
    "dilated": lambda i, j, keep: (i - j) % 2 == 0,
    "what is hidden, negated": lambda i, j, keep: ~((j > i) | ~keep),
    "tril": lambda i, j, keep: torch.ones(i.shape[0], j.shape[0]).tril(1).bool(),
    "additive": lambda i, j, keep: torch.where((j <= i) & keep, 0, LOWEST),
    "triu of -inf": lambda i, j, keep: torch.full((i.shape[0], j.shape[0]), -math.inf).triu(1),
    "heads added last": lambda i, j, keep: ((j <= i) & keep[:, 0])[:, None],
}


@pytest.mark.sampled(3)
@pytest.mark.parametrize("mask", **each(BANDS))
def test_band_is_not_built(mask):
    fast = check(sdpa(mask))
    assert "band mask" in attention_of(fast)
    assert any("the mask is a band" in note for note in fast.report().notes)


NO_BANDS = {
    "a sum of positions": lambda i, j, keep: i + j < 7,
    "positions at two rates": lambda i, j, keep: j <= 2 * i,
    "chunks": lambda i, j, keep: i // 4 == j // 4,
    "a window or a global key": lambda i, j, keep: ((i - j).abs() < 3) | (j == 0),
    "a window or the padding": lambda i, j, keep: ((i - j).abs() < 3) | keep,
    "positions that wrap around": lambda i, j, keep: j.to(torch.int8) <= i.to(torch.int8),
    "a bonus": lambda i, j, keep: torch.where((j <= i) & keep, 0, 2.0),
}


@pytest.mark.sampled(3)
@pytest.mark.parametrize("mask", **each(NO_BANDS))
def test_other_mask_is_built(mask):
    assert "band mask" not in attention_of(check(sdpa(mask)))


@pytest.mark.parametrize(("step", "is_one_text"), [(1, True), (2, False)])
def test_boundaries_of_texts_that_positions_rule_out(step, is_one_text):
    def model(q):
        positions = torch.arange(q.shape[2]) if step == 1 else torch.arange(0, 2 * q.shape[2], 2)
        causal = positions <= positions[:, None]
        return F.scaled_dot_product_attention(q, q, q, same_text(positions) & causal)

    queries = torch.randn(1, 2, 9, 4), torch.randn(2, 2, 70, 4)
    fast = check_fusion(Lambda(model), queries[0], other_inputs=queries[1:], expect={})
    assert "band mask" in attention_of(fast)
    assert is_one_text == ("cumsum" not in fast._program._graph.op_counts())


def test_turned_off_by_name(caplog):
    fast = check(sdpa(BANDS["causal"]), disable_patterns=["masked_blocks"])
    assert "band mask" not in attention_of(fast)
    assert not fast.report().notes
    assert "names no pattern" not in caplog.text


def test_mild_fill_hides_nothing_and_the_report_says_so():
    def model(q, k, v, keep):
        is_later = torch.arange(k.shape[2]) > torch.arange(q.shape[2])[:, None]
        return (q @ k.mT).masked_fill(is_later, -2).softmax(-1) @ v

    (note,) = check(Lambda(model)).report().notes
    assert "no key is skipped, since a score of -2" in note


def test_memory_does_not_grow_with_the_square_of_the_length():
    """The mask of this call would take 40 GB."""
    fast = fb.optimize(sdpa(BANDS["a window with padding"]), operands(2, 5, 9))
    q, k, v, keep = operands(1, 200_000, 200_000)
    keep[:] = True
    expected = F.scaled_dot_product_attention(q[:, :, -1:], k[:, :, -4:], v[:, :, -4:])
    torch.testing.assert_close(fast(q, k, v, keep)[:, :, -1:], expected)


def test_grouped_heads_are_not_copied():
    def model(q, k, v, keep):
        q, k, v = (x.unflatten(1, (2, 1)).squeeze(2) for x in (q, k, v))  # which fixes the heads
        return F.scaled_dot_product_attention(q.repeat(1, 3, 1, 1), k, v, enable_gqa=True)

    assert "grouped heads" in attention_of(check(Lambda(model)))


@pytest.mark.parametrize("is_causal", [False, True])
def test_packed_tokens_are_lowered(is_causal):
    tokens, spans = torch.randn(9, 2, 4), torch.tensor([[0, 1, 4], [4, 0, 5]])
    x, given = placeholder("x", "float32", (9, 2, 4)), placeholder("spans", "int64", (2, 3))
    positions = apply("arange", dtype="int64", shape=(5,), start=0, step=1)
    mask = apply("le", positions, reshape(positions, (5, 1))) if is_causal else None
    attrs = {"scale": 0.5, "cap": None, "causal": False, "fill": -math.inf}
    node = apply("packed_attention", x, x, x, given, mask, masked_rows_zero=True, **attrs)
    program = Program(Graph([x, given], [node]), Context(config.resolve({})), native=True)

    texts = [text.transpose(0, 1) for text in tokens.split([4, 5])]
    expected = [F.scaled_dot_product_attention(t, t, t, is_causal=is_causal) for t in texts]
    (actual,) = program.run([tokens, spans], {}, True)
    torch.testing.assert_close(actual, torch.cat(expected, 1).transpose(0, 1))
    assert program.kernels()[-1].detail == "packed tokens" + "; band mask" * is_causal


@pytest.mark.slow
@pytest.mark.parametrize("is_padded", [False, True])
def test_masks_as_transformers_builds_them(is_padded):
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": 50, "hidden_size": 16, "intermediate_size": 8, "head_dim": 4}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "num_hidden_layers": 1}
    decoder = transformers.Qwen3Model(transformers.Qwen3Config(use_cache=False, **sizes, **heads))

    def model(ids, mask, decoder):
        return decoder(ids, attention_mask=mask if is_padded else None)[0]

    def inputs(batch, length):
        mask = torch.arange(length) < torch.randint(1, length, (batch, 1))
        return torch.randint(50, (batch, length)), mask.long()

    example, other = inputs(2, 9), inputs(3, 70)
    fast = check_fusion(Lambda(model, decoder), example, other_inputs=[other], expect={})
    assert attention_of(fast) == "band mask; grouped heads"
