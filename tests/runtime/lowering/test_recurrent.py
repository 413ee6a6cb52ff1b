import pytest
import torch
from torch import nn

import fusion_backend as fb
from fusion_backend.graph.rows import why_rows_interact
from fusion_backend.testing import check_fusion
from tests.helpers import Lambda, randomise

pytestmark = pytest.mark.filterwarnings("ignore:LSTM with projections")

LAYERS = {
    "lstm": lambda: nn.LSTM(7, 19, 2, batch_first=True, bidirectional=True),
    "projected lstm": lambda: nn.LSTM(7, 40, 2, batch_first=True, bias=False, proj_size=9),
    "gru": lambda: nn.GRU(7, 64, batch_first=True, bidirectional=True),
    "rnn": lambda: nn.RNN(7, 50, 3, batch_first=True, nonlinearity="relu"),
    # Its weights are so large that threads share them at a small batch.
    "wide gru": lambda: nn.GRU(7, 230, batch_first=True),
}


@pytest.mark.sampled(3)
@pytest.mark.parametrize("name", LAYERS)
def test_layer_at_any_batch_and_length(name):
    layer = randomise(LAYERS[name]())
    count = layer.num_layers * (1 + layer.bidirectional)
    others = [torch.randn(*sizes, 7) for sizes in [(1, 1), (3, 40), (17, 2), (131, 9), (0, 3)]]
    expect = {name.split()[-1]: count}
    check_fusion(layer, torch.randn(1, 5, 7), expect=expect, other_inputs=others, threads=2)


def test_given_states_with_time_first():
    def call(length, batch):
        return torch.randn(length, batch, 4), (torch.randn(4, batch, 6), torch.randn(4, batch, 6))

    layer = randomise(nn.LSTM(4, 6, 2, bidirectional=True))
    check_fusion(layer, call(5, 3), expect={"lstm": 4}, other_inputs=[call(2, 9), call(8, 1)])


def test_sequence_without_a_batch():
    check_fusion(
        randomise(nn.GRU(4, 6)),
        torch.randn(5, 4),
        expect={"gru": 1},
        other_inputs=[torch.randn(9, 4)],
    )


def test_nan_stays_in_its_row_and_after_its_step():
    x = torch.randn(3, 6, 4)
    x[1, 2, 0], x[2, 3, 1] = torch.nan, torch.inf
    layer = randomise(nn.GRU(4, 6, batch_first=True))
    out, _ = check_fusion(layer, torch.randn(3, 6, 4), expect={}, other_inputs=[x])(x)
    assert out.isnan().any(2).nonzero().tolist() == [[1, 2], [1, 3], [1, 4], [1, 5]]


@pytest.mark.parametrize("batch_first", [True, False])
def test_requests_share_a_call_unless_rows_are_time(batch_first):
    model = Lambda(lambda x, layer: layer(x)[0], nn.LSTM(4, 6, 2, batch_first=batch_first))
    graph = fb.capture(model, torch.randn(3, 5, 4))._graph
    assert (why_rows_interact(graph) is None) == batch_first


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["bfloat16", "int8"])
def test_projection_takes_the_precision_and_the_state_does_not(precision):
    model = Lambda(lambda x, layer: layer(x)[0], randomise(nn.LSTM(64, 64, batch_first=True)))
    x = torch.randn(8, 20, 64)
    fast = fb.optimize(
        model, x, precision=precision, calib_data=[x] if precision == "int8" else None
    )
    assert not fast.report().torch_ops
    assert 1e-4 < (fast(x) - model(x)).abs().max() < 0.05


def test_float64_stays_in_torch():
    layer, x = nn.GRU(4, 3).double().eval(), torch.randn(5, 2, 4).double()
    check_fusion(layer, x, expect={"gru": 0}, torch_ops=["aten.gru.input"])


def test_one_plan_serves_many_batches_and_lengths():
    layer = randomise(nn.GRU(4, 6, 2, batch_first=True, bidirectional=True))
    fast = fb.optimize(layer, torch.randn(3, 5, 4), threads=1)
    for batch in range(3, 8):
        x = torch.randn(batch, batch + 1, 4)
        torch.testing.assert_close(fast(x), layer(x))
    assert sum(len(part.open_plans) for part in fast._program.whole.segments) <= 2
