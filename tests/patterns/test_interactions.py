import math

import pytest
import torch
from torch import nn

from fusion_backend.testing import check_fusion
from tests.helpers import Lambda, reason_for
from tests.patterns.tools import FC, assert_one_node, check, each, only, rows

DOT, FM, CROSS = "sg_dot_interaction", "sg_factorization_machine", "sg_cross_layers"


def fields(*tensors):
    return torch.stack(tensors, 1)


PAIRS = {
    "below the diagonal": lambda: torch.tril_indices(3, 3, -1),
    "on and above it": lambda: torch.triu_indices(3, 3),
    "negative and repeated": lambda: ([-1, 0, 0], [1, -3, -3]),
    "a grid": lambda: (torch.tensor([[0], [2]]), torch.tensor([1, 0, 2])),
}


@pytest.mark.parametrize("pairs", **each(PAIRS))
def test_dot_interaction(pairs):
    def model(a, b, c):
        first, second = pairs()
        # Not symmetric, and not square, so that rows and columns cannot be mistaken.
        return torch.bmm(fields(a, b, c), fields(c, a, a, b).mT)[:, first, second]

    check(model, inputs=rows([5], [5], [5]), expect={DOT: 1})


def test_pairs_that_are_inputs_are_declined():
    inputs = torch.randn(2, 3, 5), torch.tensor([0, 2]), torch.tensor([1, 1])
    fast = check_fusion(lambda t, i, j: (t @ t.mT)[:, i, j], inputs, expect={DOT: 0})
    assert "computed at run time" in reason_for(fast, "index")


def test_pairs_of_other_axes_are_left():
    check_fusion(lambda t: (t @ t.mT)[[0, 2], [1, 1]], torch.randn(3, 3, 3), expect={DOT: 0})


MACHINES = {
    "powers": lambda x: x.sum(1) ** 2 - (x**2).sum(1),
    "products": lambda x: (s := x.sum(1, keepdim=True)) * s - (x * x).sum(1, keepdim=True),
}


@pytest.mark.parametrize("model", **each(MACHINES))
def test_factorization_machine(model):
    assert_one_node(check(model, inputs=rows([7, 5]), expect={FM: 1}))


def test_sums_over_different_axes_are_declined():
    fast = check(lambda x: x.sum(1) ** 2 - (x**2).sum(2), inputs=rows([5, 5]), expect={FM: 0})
    assert "different axes" in reason_for(fast, "sub")


NOT_MACHINES = {
    "the other way round": lambda x, y: (x**2).sum(1) - x.sum(1) ** 2,
    "of two tensors": lambda x, y: x.sum(1) ** 2 - (y**2).sum(1),
    "of a product": lambda x, y: x.sum(1) ** 2 - (x * y).sum(1),
    "a mean": lambda x, y: x.mean(1) ** 2 - (x**2).sum(1),
}


@pytest.mark.parametrize("model", **each(NOT_MACHINES))
def test_lookalike_of_a_factorization_machine(model):
    check(model, inputs=rows([5, 5], [5, 5]), expect={FM: 0})


class Cross(nn.Module):
    """Returns what each of its layers gives."""

    def __init__(self, depth, layer=lambda x0, x, dot, b: x0 * dot + b + x, outputs=1):
        super().__init__()
        self.dots = nn.ModuleList(nn.Linear(6, outputs, bias=n == 1) for n in range(depth))
        self.biases = nn.ParameterList(torch.zeros(6) for _ in range(depth))
        self.layer = layer

    def forward(self, start):
        results = [start]
        for dot, bias in zip(self.dots, self.biases, strict=True):
            results.append(self.layer(start, results[-1], dot(results[-1]), bias))
        return results[1:]


def last(x, cross):
    return cross(x)[-1]


CROSSINGS = {
    "as published": lambda x0, x, dot, b: x0 * dot + b + x,
    "bias last": lambda x0, x, dot, b: x + dot * x0 + b,
    "product last": lambda x0, x, dot, b: (b + x) + x0 * dot,
    "no bias": lambda x0, x, dot, b: x0 * dot + x,
}


@pytest.mark.parametrize("depth", [1, 4])
@pytest.mark.parametrize("layer", **each(CROSSINGS))
def test_cross_layers(layer, depth):
    fast = check(last, Cross(depth, layer), inputs=rows([6]), expect={CROSS: 1})
    assert_one_node(fast)
    assert only(fast, CROSS).attrs["layers"] == depth


def test_cross_layers_of_a_sequence():
    check(last, Cross(2), inputs=rows([6, 6]), expect={CROSS: 1})


def test_cross_layers_keep_an_infinity_whose_terms_have_one_sign():
    cross = Cross(2)
    for parameter in cross.parameters():
        nn.init.ones_(parameter)
    x = torch.tensor([[1, 2, 3, 4, 5, math.inf]] * 2)
    fast = check_fusion(Lambda(last, cross), x, expect={CROSS: 1})
    assert fast(x).isposinf().all()


def test_cross_layers_end_at_a_result_that_is_needed():
    fast = check(
        lambda x, cross: cross(x)[1:], Cross(3), inputs=rows([6]), expect={CROSS: 1, FC: 1}
    )
    assert only(fast, CROSS).attrs["layers"] == 2
    assert "is an output" in reason_for(fast, "add", "cross_layers")


NOT_CROSSINGS = {
    "a matrix": Cross(2, outputs=6),
    "no residual": Cross(2, lambda x0, x, dot, b: x0 * dot + b),
    "a difference": Cross(2, lambda x0, x, dot, b: x0 * dot + b - x),
    "another start": Cross(2, lambda x0, x, dot, b: x0.tanh() * dot + b + x),
}


@pytest.mark.parametrize("cross", **each(NOT_CROSSINGS))
def test_lookalike_of_cross_layers(cross):
    check(last, cross, inputs=rows([6]), expect={CROSS: 0, FC: 2})


def test_bias_of_each_position_is_not_taken_for_one_of_each_feature():
    cross = Cross(2, lambda x0, x, dot, b: x0 * dot + b[:, None] + x)
    check(last, cross, inputs=rows([6, 6]), expect={CROSS: 0})
