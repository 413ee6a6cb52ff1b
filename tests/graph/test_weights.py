"""Every constant can be made again from the named weights that it came from."""

import numpy as np
import pytest
import torch
from torch import nn

import fusion_backend as fb
from fusion_backend._util.decline import Decline
from fusion_backend.graph import weights
from fusion_backend.graph.build import constant
from fusion_backend.graph.remaking import with_weights
from fusion_backend.runtime.context import Context
from fusion_backend.runtime.program import Program
from fusion_backend.runtime.rewrites import prepare
from tests.helpers import needs_onednn, randomise


class Derives(nn.Module):
    """It has a folded batch norm, folded tables, merged layers and arithmetic on weights."""

    def __init__(self):
        super().__init__()
        self.tables = nn.ModuleList(nn.Embedding(9, 32) for _ in range(2))
        self.first, self.norm = nn.Linear(64, 16), nn.BatchNorm1d(16)
        self.query, self.key = nn.Linear(16, 16), nn.Linear(16, 16)
        self.gain = nn.Parameter(torch.ones(4, 4))

    def forward(self, ids):
        rows = torch.cat([table(ids[:, n]) for n, table in enumerate(self.tables)], 1)
        hidden = self.norm(self.first(rows)).relu()
        query, key = (layer(hidden).view(-1, 4, 4) for layer in (self.query, self.key))
        return query @ key * self.gain.T.softmax(1)


IDS = torch.randint(9, (20, 2), generator=torch.Generator().manual_seed(0))


def arrays(model):
    return {name: value.numpy() for name, value in model.state_dict().items()}


def converted(model, precision):
    symbol = fb.capture(model, IDS).get_backend_symbol()
    return (
        symbol
        if precision == "float32"
        else fb.amp.convert_symbol(symbol, precision, cast_params_offline=True)
    )


def in_torch(graph, inputs):
    program = Program(graph, Context(fb.config.resolve({})), native=False)
    return program.run(inputs, {}, False)[0]


def lowered(symbol):
    return prepare(symbol._graph, Context(fb.config.resolve({})), native=True, safe=False)


@needs_onednn
@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_new_weights_give_the_constants_that_a_new_capture_does(precision):
    old, new = randomise(Derives(), seed=1), randomise(Derives(), seed=2)
    graph = lowered(converted(old, precision))
    assert precision != "float32" or any(
        x._recipe and x._recipe.note for x in weights.constants_of(graph)
    )
    ours = weights.constants_of(with_weights(graph, arrays(new), in_torch))
    theirs = weights.constants_of(lowered(converted(new, precision)))
    for made_again, captured in zip(ours, theirs, strict=True):
        np.testing.assert_array_equal(made_again.value, captured.value)


def test_quantized_constants_name_their_weights():
    model = randomise(Derives())
    symbol = fb.quantization.quantize_symbol(
        converted(model, "float32"), [IDS], quantize_mode="full", quantize_embeddings=True
    )
    as_bytes = [x for x in weights.constants_of(symbol._graph) if x.dtype == "int8"]
    origins = [set(weights.origins([x])) for x in as_bytes]
    assert {"first.weight", "norm.weight", "norm.running_var"} in origins
    assert {"tables.0.weight"} in origins
    assert set().union(*origins) <= arrays(model).keys()


def test_a_constant_that_no_new_weight_reaches_is_kept():
    graph = converted(randomise(Derives()), "float32")._graph
    changed = with_weights(graph, {"gain": np.zeros((4, 4), "float32")}, in_torch)
    fresh = set(weights.constants_of(changed)) - set(weights.constants_of(graph))
    assert set(weights.origins(fresh)) == {"gain"}


def test_a_large_source_that_was_let_go_must_be_given_again():
    large, small = constant(np.ones((200, 200)), name="large"), constant(np.ones(200), name="small")
    total = weights.without_sources(weights.computed(np.add, large, small))
    graph = fb.plugin.Graph([], [total])
    assert with_weights(graph, {"large": np.zeros((200, 200))}).outputs[0].value.max() == 1
    with pytest.raises(Decline, match="keeps only what it made of 'large'"):
        with_weights(graph, {"small": np.zeros(200)})
