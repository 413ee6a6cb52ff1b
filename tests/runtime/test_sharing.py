"""The rewrite of shared values, on models that expand a row themselves or have shared inputs."""

import math

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import fusion_backend as fb
from fusion_backend.ops import LAYERS, LOOKUPS
from fusion_backend.testing import check_fusion
from tests.helpers import Lambda, needs_onednn, randomise
from tests.patterns.tools import each

pytestmark = needs_onednn


def operands(rows, length=5):
    return torch.randn(1, 8), torch.randn(1, length, 8), torch.randn(rows, 8)


def check(function, *parts, **options):
    """`function` gets a user [N, 8], a history [N, L, 8] and items [N, 8]."""

    def model(user, history, item, *parts):
        rows = item.shape[0]
        return function(user.expand(rows, -1), history.expand(rows, -1, -1), item, *parts)

    free = torch.export.Dim.AUTO
    return check_fusion(
        randomise(Lambda(model, *parts)),
        operands(3),
        other_inputs=[operands(1, 2), operands(70, 9)],
        dynamic_shapes={"inputs": [None, {1: free}, {0: free}]},
        expect={},
        **options,
    )


def work(fast):
    """The shape of what each layer and lookup reads, with N for the rows and L for the length."""
    graph = fast._context.graphs[0]
    names = {graph.inputs[2].shape[0]: "N", graph.inputs[1].shape[1]: "L"}
    sources = [x.inputs[x.op in LOOKUPS] for x in graph.nodes if x.op in LAYERS | LOOKUPS]
    return sorted("x".join(str(names.get(n, n)) for n in x.shape) for x in sources)


def notes(fast):
    return "\n".join(fast.report().notes)


def test_a_tower_runs_on_one_row():
    tower = nn.Sequential(nn.Linear(8, 6), nn.BatchNorm1d(6), nn.ReLU(), nn.Linear(6, 8))
    fast = check(lambda user, _, item, tower: (F.normalize(tower(user)) * item).sum(1), tower)
    assert work(fast) == ["1x6", "1x8"]
    assert "2 of the layers and 0 of the lookups run once" in notes(fast)


def test_an_encoder_that_merges_rows_and_heads_runs_on_one_row():
    def model(user, history, item, encoder):
        return encoder(history, src_key_padding_mask=history[..., 0] > 9).mean(1) * item

    fast = check(model, nn.TransformerEncoderLayer(8, 2, 16, batch_first=True))
    assert not any("N" in shape or "d" in shape for shape in work(fast))


def test_a_recurrent_layer_runs_on_one_row():
    fast = check(
        lambda _, history, item, gru: gru(history)[1][0] * item, nn.GRU(8, 8, 1, True, True)
    )
    (node,) = (x for x in fast._context.graphs[0].nodes if x.op == "gru")
    assert node.inputs[0].shape[0] == 1


def test_rows_that_pick_from_themselves_stay_shared():
    def model(user, history, item, layer):
        return layer(history[torch.arange(item.shape[0]), 1]) * item

    assert work(check(model, nn.Linear(8, 8))) == ["1x8"]


ORDERS = {
    "shared first": lambda u, i: torch.cat([u, u.sin(), i], 1),
    "interleaved": lambda u, i: torch.cat([i[:, :3], u, i[:, 3:], u.sin()], 1),
    "nested": lambda u, i: torch.cat([torch.cat([u, i], 1), u.sin()], 1),
    "stacked": lambda u, i: torch.stack([u, i, u.sin()], 1).flatten(1),
}


@pytest.mark.parametrize("joined", **each(ORDERS))
def test_a_layer_over_a_concat_is_split(joined):
    fast = check(lambda user, _, item, fc: fc(joined(user, item)).relu(), nn.Linear(24, 5))
    assert work(fast) == ["1x16", "Nx8"]
    assert "part_0 is split" in notes(fast)
    assert "linear + add + relu" in [step.detail for step in fast.report().kernels]


@pytest.mark.parametrize("flattens", [False, True])
def test_attention_of_din_multiplies_only_the_product_for_each_pair(flattens):
    def model(user, keys, item, fc):
        q = item[:, None].expand_as(keys)
        x = torch.cat([q, keys, q - keys, q * keys], -1)
        return fc(x.flatten(0, 1) if flattens else x).relu()

    fast = check(model, nn.Linear(32, 5))
    assert work(fast) == ["1xLx16", "Nx1x16", "NxLx8"]
    assert "add add relu" in [step.detail for step in fast.report().kernels]


def test_a_difference_of_large_numbers_is_not_split():
    def model(user, keys, item, fc):
        age = (item[:, None] + 1e6) - (keys + 1e6)
        return fc(torch.cat([age, keys], -1))

    assert work(check(model, nn.Linear(16, 5))) == ["1xLx8", "NxLx8"]


def test_sums_over_fields_are_split():
    def model(user, history, item):
        fields = torch.stack([user, item, user.sin(), item.cos()], 1)
        return fields.sum(1) ** 2 - (fields**2).sum(1)

    graph = check(model)._context.graphs[0]
    assert {x.inputs[0].shape[1] for x in graph.nodes if x.kind == "reduction"} == {2}


PRODUCTS = {
    "scores": (lambda keys, item: keys @ item[..., None], "1xLx8"),
    "pooling": (lambda keys, item: item[:, None] @ keys.mT, "1xNx8"),
    "attention": (lambda keys, x: F.scaled_dot_product_attention(x[:, None], keys, keys), "1xNx8"),
}


@pytest.mark.parametrize(("product", "shape"), **each(PRODUCTS))
def test_vectors_against_one_matrix_are_one_product(product, shape):
    assert work(check(lambda _, keys, item: product(keys, item))) == [shape]


NOT_SHARED = {
    "a sum over the rows": lambda user: user.cumsum(0),
    "a row's number": lambda user: user + torch.arange(user.shape[0])[:, None],
    "rows that are padded": lambda user: F.pad(user, (0, 0, 1, 0))[:-1],
    "rows and columns cut anew": lambda user: user.T.reshape(-1, 8),
    "a softmax over the rows": lambda user: user.softmax(0),
}


@pytest.mark.parametrize("function", **each(NOT_SHARED))
def test_what_tells_rows_apart_is_not_shared(function):
    assert work(check(lambda user, _, item, fc: fc(function(user)), nn.Linear(8, 4))) == ["Nx8"]


def test_a_layer_with_little_to_spare_is_not_split():
    def model(user, _, item, fc):
        return fc(torch.cat([item, user[:, :1], item.sin()], 1))

    fast = check(model, nn.Linear(17, 4))
    assert work(fast) == ["Nx17"]
    assert "is not split, as only 1 of its 17 inputs are shared" in notes(fast)


def test_an_op_in_torch_gets_every_row_and_the_report_says_so():
    fast = check(lambda user, _, item: user.atan() * item, torch_ops=["aten.atan.default"])
    assert "atan_0 reads shared values alone" in notes(fast)


def test_turned_off_by_name():
    def model(user, _, item, fc):
        return fc(torch.cat([user, item], 1))

    fast = check(model, nn.Linear(16, 4), disable_patterns=["shared_values"])
    assert work(fast) == ["Nx16"]
    assert not notes(fast)


def test_nan_in_one_candidate_stays_in_its_row():
    def model(user, item, fc):
        return fc(torch.cat([user.expand_as(item), item], 1)).relu()

    user, _, item = operands(4)
    planted = item.clone()
    planted[2, 1] = math.nan
    model = Lambda(model, nn.Linear(16, 4))
    fast = check_fusion(model, (user, item), other_inputs=[(user, planted)], expect={})
    assert fast(user, planted).isnan().any(1).tolist() == [False, False, True, False]


def test_verify_catches_a_wrong_split(monkeypatch):
    from fusion_backend.runtime.rewrites.sharing import splits

    monkeypatch.setenv("FUSION_VERIFY", "1")
    monkeypatch.setattr(splits, "_signed_columns", lambda weight, columns, _: weight[:, columns])

    def model(user, keys, item, fc):
        q = item[:, None].expand_as(keys)
        return fc(torch.cat([q, keys, q - keys], -1))

    with pytest.raises(fb.FusionError, match=r"FUSION_VERIFY.*shared_values"):
        check(model, nn.Linear(24, 5))


def test_a_split_layer_in_16_bits_rounds_where_the_whole_one_does():
    def model(query, keys, fc):
        rows = torch.cat([query[:, None].expand_as(keys), keys], -1).flatten(0, 1)
        return fc(rows).sum(-1)

    inputs = torch.randn(3, 16), torch.randn(3, 5, 16)
    fast = fb.optimize(randomise(Lambda(model, nn.Linear(32, 5))), inputs, precision="bfloat16")
    whole = fast.symbol.bind(disable_patterns="shared_values")
    assert "is split" in str(fast.report())
    torch.testing.assert_close(fast(*inputs), whole(*inputs), rtol=1e-5, atol=1e-5)
