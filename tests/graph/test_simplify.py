import pytest
import torch
from torch import nn

import fusion_backend as fb
from fusion_backend.testing import check_fusion
from tests.helpers import Lambda

FC = "sg_onednn_fully_connected"


def twice(x, fc):
    return fc(x).relu(), fc(x).relu()


def test_common_nodes_merge_and_each_output_is_still_its_own():
    x = torch.randn(3, 8)
    first, second = check_fusion(Lambda(twice, nn.Linear(8, 4)), x, expect={FC: 1})(x)
    assert first.data_ptr() != second.data_ptr()


@pytest.mark.parametrize(
    ("variable", "value"), [("FUSION_NODE_ELIMINATION", "OFF"), ("MXNET_NODE_ELIMINATION", "0")]
)
def test_merging_has_a_switch(monkeypatch, variable, value):
    monkeypatch.setenv(variable, value)
    check_fusion(Lambda(twice, nn.Linear(8, 4)), torch.randn(3, 8), expect={FC: 2})


def test_layers_with_equal_but_separate_weights_do_not_merge():
    a, b = nn.Linear(8, 4), nn.Linear(8, 4)
    b.load_state_dict(a.state_dict())
    check_fusion(Lambda(lambda x, a, b: (a(x), b(x)), a, b), torch.randn(3, 8), expect={FC: 2})


def test_nodes_that_differ_in_a_number_or_an_attribute_do_not_merge():
    def model(x):
        return x * 2, x * 2, x * 3, 1 / (x * 0.0), 1 / (x * -0.0), x.softmax(0), x.softmax(1)

    symbol = fb.capture(model, torch.rand(3, 3))
    assert symbol.op_counts()["softmax"] == 2
    check_fusion(model, torch.rand(3, 3), expect={"mul": 2})


def test_random_nodes_neither_merge_nor_fold():
    fast = fb.optimize(lambda x: (x + torch.rand(4), x + torch.rand(4)), torch.zeros(2, 4))
    first, second = fast(torch.zeros(2, 4))
    assert not torch.equal(first, second)
    assert not torch.equal(first, fast(torch.zeros(2, 4))[0])


def test_constants_fold_and_dead_nodes_go():
    def model(x, fc):
        x.cos().sort()
        weight = (fc.weight.sort(1).values * 2).t().tanh()
        return x @ weight

    model = Lambda(model, nn.Linear(8, 4))
    assert fb.capture(model, torch.randn(3, 8)).op_counts() == {"linear": 1}
    check_fusion(model, torch.randn(3, 8), expect={FC: 1})


def test_a_layer_on_flattened_rows_takes_the_post_op_after_the_view():
    def model(x, fc):
        return fc(x.view(-1, 8)).view(*x.shape[:2], 4).relu()

    others = [torch.randn(1, 1, 8), torch.randn(4, 2, 8)]
    model = Lambda(model, nn.Linear(8, 4))
    expect = {FC: 1, "relu": 0, "reshape": 0}
    check_fusion(model, torch.randn(3, 5, 8), expect=expect, other_inputs=others)
