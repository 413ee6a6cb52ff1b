"""Padded positions and unread rows are skipped where no answer depends on them, and only there."""

import math

import pytest
import torch
from torch import nn
from torch.nn import functional

import fusion_backend as fb
from fusion_backend.runtime.rewrites import padding
from tests.helpers import Lambda, randomise

WIDTH, HEADS = 16, 2
# On the right, on the left, with holes, none, all, and one token that is not the first.
MASKS = torch.tensor(
    [
        [1, 1, 1, 0, 0, 0, 0],
        [0, 0, 0, 1, 1, 1, 1],
        [0, 1, 0, 0, 1, 0, 0],
        [1, 1, 1, 1, 1, 1, 1],
        [0, 0, 0, 0, 0, 0, 0],
        [0, 0, 1, 0, 0, 0, 0],
    ]
)


@pytest.fixture(autouse=True)
def small_layers_count(monkeypatch):
    monkeypatch.setattr(padding, "MIN_WORK", 0)


def by_sdpa(q, k, v, mask):
    return functional.scaled_dot_product_attention(q, k, v, mask[:, None, None].bool())


def adding(fill, bias=lambda positions: 0):
    def attend(q, k, v, mask):
        positions = torch.arange(mask.shape[1])
        added = (1 - mask[:, None, None].float()) * fill + bias(positions)
        return (q @ k.mT / 3 + added).softmax(-1) @ v

    return attend


def filling(fill, allows=lambda distance: True):
    def attend(q, k, v, mask):
        positions = torch.arange(mask.shape[1])
        seen = mask[:, None, None].bool() & allows(positions[:, None] - positions)
        return (q @ k.mT / 3).masked_fill(~seen, fill).softmax(-1) @ v

    return attend


def rotary(q, k, v, mask):
    angles = (mask.cumsum(1)[..., None] * torch.linspace(0.1, 1, q.shape[-1]))[:, None]
    q, k = (x * angles.cos() + x.roll(1, -1) * angles.sin() for x in (q, k))
    return by_sdpa(q, k, v, mask)


LEAST = torch.finfo(torch.float32).min
ATTENTIONS = {
    "sdpa": by_sdpa,
    "added": adding(LEAST),
    "relative": adding(LEAST, lambda at: (at[:, None] - at).abs() * -0.3),
    "causal": filling(LEAST, lambda distance: distance >= 0),
    "window": filling(-1e9, lambda distance: distance.abs() <= 1),
    "rotary": rotary,
}
READERS = {
    "mean": lambda x, mask: (x * mask[..., None]).sum(1) / mask.sum(1, True).clamp(min=1),
    "max": lambda x, mask: x.masked_fill(mask[..., None] == 0, -9).amax(1),
    "first": lambda x, mask: x[:, 0],
    "end": lambda x, mask: x[:, -1],
    "last": lambda x, mask: x[torch.arange(x.shape[0]), mask.sum(1) - 1],
    "gather": lambda x, mask: x.gather(1, mask.argmax(1)[:, None, None].expand(-1, 1, WIDTH)),
    "all": lambda x, mask: x,
    "unmasked": lambda x, mask: x.mean(1),
}


class Encoder(nn.Module):
    def __init__(self, attend=by_sdpa, read=READERS["mean"], between=None, width=WIDTH):
        super().__init__()
        self.attend, self.read, self.between = attend, read, between
        self.words, self.places = nn.Embedding(30, width), nn.Embedding(300, width)
        self.layers = nn.ModuleList(
            nn.ModuleList([*(nn.Linear(width, width) for _ in range(4)), nn.LayerNorm(width)])
            for _ in range(2)
        )
        randomise(self)

    def forward(self, ids, mask):
        x = self.words(ids) + self.places(torch.arange(ids.shape[1]))
        for index, (*projections, out, norm) in enumerate(self.layers):
            if index and self.between:
                x = self.between(x.mT).mT
            heads = (fc(x).unflatten(-1, (HEADS, -1)).transpose(1, 2) for fc in projections)
            x = norm(x + functional.gelu(out(self.attend(*heads, mask).transpose(1, 2).flatten(2))))
        return self.read(x, mask)


def call(mask=MASKS):
    return torch.randint(30, mask.shape), mask


def fused(model, **options):
    return fb.optimize(model, call(MASKS[:4, :6]), **options)


def agree(fast, model, mask=MASKS, tolerance=1e-4):
    inputs = call(mask)
    with torch.no_grad():
        expected = model(*inputs)
    torch.testing.assert_close(fast(*inputs), expected, rtol=tolerance, atol=tolerance)


def tokens_computed(fast):
    """In the last call. None if no padding was skipped."""
    others = fast._program.whole.segments[1:]
    return others[-1].plans.last.sizes[-1] if others else None


def rows_of_layers(fast):
    layers = (x for x in fast._program._graph.nodes if "linear" in x.op)
    return [str(math.prod(x.shape[:-1])) for x in layers]


def notes(fast):
    return "\n".join(fast.report().notes)


@pytest.mark.sampled(4)
@pytest.mark.parametrize(
    ("attention", "reader"),
    [
        *((name, "mean") for name in ATTENTIONS),
        *(("sdpa", name) for name in ("max", "first", "gather")),
        *(("causal", name) for name in ("end", "last")),
        *((name, "first") for name in ("relative", "window")),
        ("rotary", "last"),
    ],
)
def test_padding_is_skipped_under_any_mask(attention, reader):
    model = Encoder(ATTENTIONS[attention], READERS[reader])
    fast = fused(model)
    assert not fast.report().torch_ops
    assert "u1000" in rows_of_layers(fast)[0]
    for mask in (MASKS, MASKS[4:5], MASKS[:1], MASKS[:, :2], MASKS[:0], torch.randint(2, (9, 40))):
        agree(fast, model, mask)
    agree(fast, model, MASKS[[0, 0, 3]])
    assert tokens_computed(fast) == (21 if reader == "end" else 13)


def test_a_text_keeps_the_run_from_its_first_needed_token_to_its_last():
    agree(fast := fused(model := Encoder()), model)
    assert tokens_computed(fast) == 3 + 4 + 4 + 7 + 0 + 1
    assert "padding: 6 layers, from layers.0.0, skip padded positions" in notes(fast)


def test_a_query_that_sees_no_key_still_averages_over_all():
    agree(fast := fused(model := Encoder(adding(LEAST), READERS["first"])), model, MASKS[4:5])
    assert tokens_computed(fast) == 7


@pytest.mark.sampled(3)
@pytest.mark.parametrize(
    ("model", "reason"),
    [
        (lambda: Encoder(read=READERS["all"]), '`padded_outputs` is not "zero"'),
        (lambda: Encoder(read=READERS["unmasked"]), "(mean) may read a padded position"),
        (lambda: Encoder(filling(-3.0)), "has no mask that hides keys fully"),
        (
            lambda: Encoder(read=lambda x, mask: (x * (x[..., :1] > 0)).sum(1)),
            "may read a padded position",
        ),
    ],
)
def test_padding_stays_where_an_answer_may_depend_on_it(model, reason):
    agree(fast := fused(model := model()), model)
    assert "u1000" not in rows_of_layers(fast)[0]
    assert reason in notes(fast)


def test_an_added_mask_that_is_too_weak_hides_nothing():
    agree(fast := fused(model := Encoder(adding(-2.0))), model)
    assert tokens_computed(fast) == MASKS.numel()


def test_what_lies_before_a_convolution_stays_padded():
    model = Encoder(between=nn.Conv1d(WIDTH, WIDTH, 3, padding=1))
    agree(fast := fused(model), model)
    assert ["u1000" in rows for rows in rows_of_layers(fast)] == [False, False, True, True]
    assert "between (conv) may read a padded position" in notes(fast)


def test_layers_with_no_attention_skip_padding_too():
    model = Lambda(lambda x, mask, fc: (fc(x).tanh() * mask[..., None]).sum(1), nn.Linear(8, 8))
    inputs = torch.randn(6, 7, 8), MASKS.float()
    fast = fb.optimize(model, inputs)
    torch.testing.assert_close(fast(*inputs), model(*inputs))
    assert tokens_computed(fast) == 19


def test_small_layers_are_not_worth_packing(monkeypatch):
    monkeypatch.setattr(padding, "MIN_WORK", 50_000)
    agree(fast := fused(model := Encoder()), model)
    assert tokens_computed(fast) is None


def test_torchs_own_encoder_with_the_length_first():
    layer = nn.TransformerEncoderLayer(WIDTH, HEADS, 32)
    model = randomise(
        Lambda(
            lambda x, mask, layer: READERS["mean"](
                layer(x, src_key_padding_mask=mask == 0).transpose(0, 1), mask
            ),
            layer,
        )
    )
    inputs = torch.randn(7, 4, WIDTH), MASKS[:4]
    fast = fb.optimize(model, inputs)
    torch.testing.assert_close(fast(*inputs), model(*inputs))
    assert tokens_computed(fast) == 18


@pytest.mark.parametrize("verify", ["0", "1"])
def test_padded_outputs_may_be_zeros(verify, monkeypatch):
    monkeypatch.setenv("FUSION_VERIFY", verify)
    model, (ids, mask) = Encoder(read=READERS["all"]), call(MASKS[[0, 1, 3]])
    fast = fused(model, padded_outputs="zero")
    torch.testing.assert_close(fast(ids, mask), model(ids, mask) * mask[..., None])
    assert tokens_computed(fast) == 14


def test_verify_catches_a_token_that_is_wrongly_left_out(monkeypatch):
    def packing(needs, *sizes, real=padding.packing):
        return real([need for need in needs if not need.is_mask], *sizes)

    monkeypatch.setenv("FUSION_VERIFY", "1")
    monkeypatch.setattr(padding, "packing", packing)
    with pytest.raises(fb.FusionError, match="FUSION_VERIFY"):
        fused(Encoder(read=READERS["first"]), disable_patterns="unread_rows")(*call())


@pytest.mark.parametrize(("precision", "tolerance"), [("bfloat16", 0.01), ("int8", 1e-3)])
def test_low_precision_gives_the_same_with_and_without_padding(precision, tolerance):
    options = {"calib_data": [call() for _ in range(8)]} if precision == "int8" else {}
    fast = fused(Encoder(width=64), precision=precision, **options)
    agree(fast, fast.symbol.bind(disable_patterns="padding"), tolerance=tolerance)
    assert tokens_computed(fast) == 19


def test_a_bad_id_raises_at_a_padded_position_too():
    ids, mask = call()
    ids[0, 6] = 30
    with pytest.raises(IndexError, match="row 0, column 6: id 30"):
        fused(Encoder(read=READERS["first"]))(ids, mask)


def test_a_nan_in_one_text_stays_there():
    model, (ids, mask) = Encoder(), call()
    model.words.weight.data[0], ids = math.nan, ids.clamp(min=1)
    ids[0, 0] = 0
    assert fused(model)(ids, mask).isnan().any(1).tolist() == [True] + [False] * 5


def test_only_the_first_token_goes_through_the_last_layer():
    fast = fused(model := Encoder(read=READERS["first"]), disable_patterns="padding")
    agree(fast, model)
    assert rows_of_layers(fast) == ["d0*d1", "d0*d1", "d0", "d0*d1", "d0"]
    assert "unread_rows: 3 layers" in notes(fast)
    whole = fast.symbol.bind(disable_patterns="padding,unread_rows")
    assert rows_of_layers(whole) == ["d0*d1"] * 4


@pytest.mark.sampled(3)
@pytest.mark.parametrize("reader", ["first", "end", "last"])
def test_a_picked_query_keeps_its_causal_mask(reader):
    def causal(q, k, v, mask):
        return functional.scaled_dot_product_attention(q, k, v, is_causal=True)

    agree(fast := fused(model := Encoder(causal, READERS[reader])), model)
    assert rows_of_layers(fast)[-1] == "d0"


@pytest.mark.sampled(3)
@pytest.mark.parametrize(
    "read",
    [
        lambda x, mask: x[:, 0] + x[:, 1],
        lambda x, mask: x[:, 0] + x.mean(1),
        lambda x, mask: x.softmax(1)[:, 0],
        lambda x, mask: x[..., 0],
        lambda x, mask: x[torch.arange(x.shape[0]), x[..., 0].argmax(1)],
        lambda x, mask: x[mask.sum(1) * 0, mask.sum(1) - 1],
    ],
)
def test_rows_that_are_read_some_other_way_are_computed(read):
    agree(fast := fused(model := Encoder(read=read), disable_patterns="padding"), model)
    assert rows_of_layers(fast)[-1] == "d0*d1"


def test_a_pick_outside_its_text_still_raises():
    model = Encoder(read=lambda x, mask: x[torch.arange(x.shape[0]), mask.sum(1)])
    fast = fb.optimize(model, call(MASKS[:3]))
    with pytest.raises(IndexError):
        fast(*call())


@pytest.mark.parametrize("read", [lambda x, mask: x[:, 0], lambda x, mask: (x * mask).sum(1)])
def test_a_length_that_is_spelt_in_two_ways_is_not_taken_for_a_broadcast(read):
    def function(x, positions, mask, first, second):
        return read(second(first(x[:, ::2]) + positions), mask[:, ::2, None])

    model = Lambda(function, nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH))
    inputs = torch.randn(6, 8, WIDTH), torch.randn(4, WIDTH), functional.pad(MASKS, (0, 1))
    with torch.no_grad():
        torch.testing.assert_close(fb.optimize(model, inputs)(*inputs), model(*inputs))


@pytest.mark.parametrize(
    "read",
    [
        lambda x, mask, count: x[:, :count].sum(1),
        lambda x, mask, count: (x * (mask & (torch.arange(x.shape[1]) < count))[..., None]).sum(1),
    ],
)
def test_positions_may_depend_on_a_count_that_the_layers_decide(read):
    def function(x, mask, layer):
        states = layer(x)
        pooled = (states * mask[..., None]).sum(1)
        count = (pooled[:, 0] > 0).nonzero().shape[0]
        torch._check(count <= x.shape[1])
        return pooled, read(states, mask, count)

    model, inputs = Lambda(function, nn.Linear(WIDTH, WIDTH)), (torch.randn(6, 7, WIDTH), MASKS > 0)
    with torch.no_grad():
        torch.testing.assert_close(fb.optimize(model, inputs)(*inputs), model(*inputs))


def test_one_text_may_be_broadcast_over_a_batch_with_other_padding():
    def function(texts, one, mask, own_mask, layer):
        def encoded(x, mask):
            return by_sdpa(*[layer(x)[:, None]] * 3, mask)[:, 0]

        return (layer(encoded(texts, mask) + encoded(one, own_mask)) * mask[..., None]).sum(1)

    model = Lambda(function, nn.Linear(WIDTH, WIDTH))
    inputs = torch.randn(4, 7, WIDTH), torch.randn(1, 7, WIDTH), MASKS[:4], MASKS[:1]
    with torch.no_grad():
        torch.testing.assert_close(fb.optimize(model, inputs)(*inputs), model(*inputs))
