import json
import math

import pytest
import torch
from torch import nn

import fusion_backend as fb
from fusion_backend.quantization import tune_accuracy
from tests.patterns.tools import FC, rows
from tests.quantization.tools import Case, error_of, reasons_of


@pytest.fixture(scope="module")
def case():
    """Its third layer reads small numbers on a large offset, and so loses most."""

    def net(x, a, b, c, d, e):
        y = b(a(x).relu()) + 30
        return e(d((c(y) - 30 * c.weight.sum(1)).relu()).relu())

    case = Case(net, *(nn.Linear(32, 32) for _ in range(5)), draw=rows((32,)))
    (x,) = case.draw(200)
    expected = case.model(x).detach()
    case.evaluate = lambda model: 1 - error_of(model(x), expected)
    return case


def test_the_layer_that_adds_most_error_goes_back_alone(case):
    sym = tune_accuracy(case.sym, iter(case.batches), case.evaluate, max_loss=0.025)
    assert [x.name for x in sym.nodes if x.op == FC and "quantized" not in x.attrs] == [f"{FC}_2"]
    assert reasons_of(sym) == ["tune_accuracy returned it to float32"]
    report = sym.bind().report()
    all_int8, chosen, all_float = report.trade_off
    assert all_int8.loss > 0.025 > chosen.loss > all_float.loss == 0
    assert (chosen.chosen, chosen.int8_share) == (True, pytest.approx(0.8))
    assert chosen.score == case.evaluate(sym.bind())
    assert f"back in float32: {FC}_2" in str(report)
    assert json.dumps(report.to_dict())


@pytest.mark.parametrize(("max_loss", "returned"), [(0.5, 0), (0, 5)])
def test_a_loose_limit_returns_none_and_a_tight_one_all(case, max_loss, returned):
    assert (
        len(reasons_of(tune_accuracy(case.sym, case.batches, case.evaluate, max_loss))) == returned
    )


def test_the_share_in_int8_where_there_is_little_to_count(case):
    def shares(batches, **settings):
        sym = tune_accuracy(case.sym, batches, case.evaluate, 0.5, **settings)
        return [trial.int8_share for trial in sym.report().trade_off]

    assert shares([case.draw(0), *case.batches]) == [1, 0]
    assert shares(case.batches, excluded_sym_names=["*"]) == [0]
    assert shares(case.batches, excluded_sym_names=[f"{FC}_2"]) == [pytest.approx(0.8), 0]


def test_the_share_counts_a_layer_whose_weight_has_a_free_size():
    def net(x, layer):
        return nn.functional.linear(y := layer(x), y)

    case = Case(net, nn.Linear(32, 32), draw=rows((32,)))
    sym = tune_accuracy(case.sym, [case.draw(96)], lambda model: 1)
    assert sym.report().trade_off[0].int8_share == pytest.approx(32 / (32 + 96))


def test_int8_may_change_how_many_rows_pass_a_threshold():
    def net(x, first, second):
        y = first(x)
        return second(y[y[:, 0] > 0])

    def evaluate(model):
        return 1 - 0.1 * sum("quantized" in node.attrs for node in model.symbol.nodes)

    case = Case(net, nn.Linear(8, 8), nn.Linear(8, 8), draw=rows((8,)))
    sym = tune_accuracy(case.sym, [case.draw(20_000)], evaluate, max_loss=0.15)
    assert [x.float32_nodes for x in sym.report().trade_off if x.chosen] == [(f"{FC}_0",)]


def test_a_negative_score_loses_by_its_magnitude(case):
    sym = tune_accuracy(case.sym, case.batches, lambda model: case.evaluate(model) - 2, 0.025)
    assert len(reasons_of(sym)) == 1


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"evaluate": lambda model: None}, "must return a number"),
        ({"evaluate": lambda model: torch.tensor(math.nan)}, "gave nan for the float32 model"),
        ({"evaluate": 0.9}, "must be a function"),
        ({"max_loss": -1}, "max_loss"),
        ({"calib_data": None}, "needs calib_data"),
        ({"calib_mod": "naive"}, "Did you mean calib_mode"),
    ],
)
def test_bad_argument(case, change, message):
    with pytest.raises(fb.FusionError, match=message):
        tune_accuracy(case.sym, **{"calib_data": case.batches, "evaluate": case.evaluate, **change})
