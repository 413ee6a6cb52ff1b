"""Each verdict is held against eager: a batch either is its rows' own answers, or is not."""

import functools

import pytest
import torch
import transformers as hf
from torch import nn
from torch.nn import functional as F

import fusion_backend as fb
from examples.census import NUMBERS, WideDeep
from fusion_backend.graph import Graph
from fusion_backend.graph.rows import why_rows_interact
from tests.helpers import randomise
from tests.models import recommenders
from tests.models.tools import text_in_two_segments

TABLE = torch.randn(16, 4, generator=torch.Generator().manual_seed(0))
attend = F.scaled_dot_product_attention


def ids(x):
    return (x.abs() * 9).long() % 4


def own(x):
    return torch.arange(x.shape[0])


def time_major(x):
    return x.transpose(0, 1).reshape(-1, 4)


# x is [batch, length, 4].
APART = {
    "batch and length merged": lambda x: x.reshape(-1, 4).softmax(1).reshape(x.shape),
    "length before batch": lambda x: time_major(x).cumsum(1).reshape(x.shape[1], -1, 4).sum(0),
    "a longer length merged": lambda x: (
        F.pad(x, (0, 0, 1, 0)).reshape(-1, 4).softmax(1).reshape(x.shape[0], -1)
    ),
    "a place of its own": lambda x: x[own(x), 0, ids(x[:, 0, 0])],
    "a shared token": lambda x: torch.cat([TABLE[:1].expand(x.shape[0], 1, 4), x], 1),
    "causal attention": lambda x: attend(x, x, x, is_causal=True),
    "rows as queries": lambda x: attend(x[:, 0], TABLE, TABLE),
    "rows as columns": lambda x: (TABLE @ x[:, 0].T).T,
    "stacked in front": lambda x: torch.stack([x, x.exp()]).mean(0),
    "flipped in time": lambda x: x.flip(1),
    "positions in time": lambda x: x + torch.arange(x.shape[1])[:, None],
    "lookups": lambda x: F.embedding(ids(x), TABLE).sum(2) + x.gather(2, ids(x)),
    "images": lambda x: F.max_pool1d(F.conv1d(x.mT, TABLE[..., None]).mT, 2),
}
MIXED = {
    "mean": (lambda x: x - x.mean(0), "combines the rows"),
    "softmax": (lambda x: x.softmax(0), "across the rows"),
    "cumsum": (lambda x: x.cumsum(0), "across the rows"),
    "merged softmax": (lambda x: x.reshape(-1, 4).softmax(0).reshape(x.shape), "across the rows"),
    "attention": (lambda x: attend(x[:, 0], x[:, 0], x[:, 0]), "across the rows"),
    "causal queries": (lambda x: attend(x[:, 0], TABLE, TABLE, is_causal=True), "across the rows"),
    "similarity": (lambda x: (x[:, 0] @ x[:, 0].T).sum(1), "pairs each row"),
    "flip": (lambda x: x.flip(0), "positions in the batch"),
    "position added": (lambda x: x + own(x)[:, None, None], "position in the batch"),
    "position returned": (own, "position in the batch"),
    "position as a column": (lambda x: x[own(x), 0, own(x)], "position in the batch"),
    "position in a table": (lambda x: TABLE[own(x)], "position in the batch"),
    "gathered by position": (lambda x: TABLE.gather(1, ids(x[:, 0])), "position in the batch"),
    "size": (lambda x: x / x.shape[0], "size of the batch"),
    "first row": (lambda x: x + x[0], "picks among them"),
    "row by value": (lambda x: x[-(x[:, 0, 0] > -99).long()], "across the rows"),
    "reshaped across": (lambda x: time_major(x).reshape(x.shape), "spreads"),
    "two orders": (
        lambda x: (time_major(x) + x.reshape(-1, 4)).reshape(x.shape),
        "different orders",
    ),
    "doubled": (lambda x: torch.cat([x, -x]).reshape(x.shape[0], -1), "across the rows"),
    "norm": (lambda x: F.group_norm(x[None], 1)[0], "across the rows"),
    "torch op": (lambda x: x.cummax(0).values, "runs in torch"),
    "random": (lambda x: x + torch.rand(4), "random"),
}
CASES = APART | {name: case for name, (case, _) in MIXED.items()}


@functools.cache
def graphs():
    """One capture for them all, cut into a graph for each."""
    symbol = fb.capture(lambda x: [case(x) for case in CASES.values()], torch.randn(3, 5, 4))
    whole = symbol._graph
    return {name: Graph(whole.inputs, [x]) for name, x in zip(CASES, whole.outputs, strict=False)}


def rows_are_apart(case):
    x = torch.randn(3, 5, 4)
    return torch.allclose(case(x), torch.cat([case(row[None]) for row in x]), atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("name", APART)
def test_rows_that_are_apart_are_proved_so(name):
    assert rows_are_apart(APART[name])
    assert why_rows_interact(graphs()[name]) is None


@pytest.mark.parametrize("name", MIXED)
def test_rows_that_mix_are_refused_with_the_reason(name):
    case, reason = MIXED[name]
    assert not rows_are_apart(case)
    assert reason in why_rows_interact(graphs()[name])


def test_every_input_and_output_needs_rows():
    x = torch.randn(3, 4)
    fixed = fb.capture(torch.mul, (x, torch.tensor(2.0)))._graph
    assert "has no free number of rows" in why_rows_interact(fixed)
    both = fb.capture(lambda x: (x.T, x.reshape(-1), TABLE), x)._graph
    for output in both.outputs:
        assert "one row for each row" in why_rows_interact(Graph(both.inputs, [output]))


def census():
    rows = torch.cat([torch.randint(5, (3, 2)), torch.randn(3, len(NUMBERS))], 1)
    return WideDeep([5, 5]), (rows,)


def deep_fm():
    model, inputs = recommenders.rechub("DeepFM")
    return model, inputs(3, 4)


def encoder(attention):
    sizes = {"hidden_size": 16, "num_attention_heads": 2, "intermediate_size": 16}
    config = hf.BertConfig(
        vocab_size=99, num_hidden_layers=1, attn_implementation=attention, **sizes
    )
    return hf.BertModel(config), None, text_in_two_segments(2, 7)


def torchs_encoder():
    return nn.TransformerEncoderLayer(8, 2, 8, batch_first=True), torch.randn(3, 5, 8)


@pytest.mark.sampled(3)
@pytest.mark.parametrize(
    "build",
    [
        census,
        deep_fm,
        pytest.param(lambda: encoder("sdpa"), id="bert"),
        pytest.param(lambda: encoder("eager"), id="written-out bert", marks=pytest.mark.slow),
        pytest.param(torchs_encoder, marks=pytest.mark.slow),
    ],
)
def test_models_that_are_served_are_proved(build):
    model, *example = build()
    fused = fb.capture(randomise(model), *example).get_backend_symbol()
    assert why_rows_interact(fused._graph) is None
