import math

import pytest
import torch
from torch import nn

from tests.patterns.tools import FC, check, each, only, rows

RUN = "sg_elementwise"
ROOT = math.sqrt(2 / math.pi)

ACTIVATIONS = {
    "erf": ("gelu", lambda x: x * 0.5 * (1.0 + torch.erf(x / math.sqrt(2.0)))),
    "erf regrouped": ("gelu", lambda x: (torch.erf(0.70710678 * x) + 1) * x / 2),
    "cube": ("gelu", lambda x: 0.5 * x * (1 + torch.tanh(ROOT * (x + 0.044715 * x.pow(3))))),
    "factored": ("gelu", lambda x: 0.5 * x * (1 + (x * ROOT * (1 + 0.044715 * x * x)).tanh())),
    "swish": ("silu", lambda x: x.sigmoid() * x),
}


@pytest.mark.parametrize(("op", "activation"), **each(ACTIVATIONS))
def test_written_out_activation_becomes_one_op(op, activation):
    assert only(check(activation, inputs=rows([9]), expect={RUN: 1}), RUN).attrs["ops"] == (op,)
    fast = check(lambda x, fc: activation(fc(x)), nn.Linear(9, 7), inputs=rows([9]), expect={FC: 1})
    assert only(fast, FC).attrs["post_ops"] == (op,)


LOOKALIKES = {
    "another factor": lambda x, y: x * 0.6 * (1 + torch.erf(x / math.sqrt(2))),
    "another slope": lambda x, y: x * 0.5 * (1 + torch.erf(x / 1.4)),
    "another offset": lambda x, y: x * 0.5 * (2 + torch.erf(x / math.sqrt(2))),
    "another cubic": lambda x, y: 0.5 * x * (1 + torch.tanh(ROOT * (x + 0.04 * x**3))),
    "a square for the cube": lambda x, y: 0.5 * x * (1 + torch.tanh(ROOT * (x + 0.044715 * x**2))),
    "gated by another tensor": lambda x, y: x * 0.5 * (1 + torch.erf(y / math.sqrt(2))),
    "sigmoid of another tensor": lambda x, y: x * y.sigmoid(),
    "sigmoid of a multiple": lambda x, y: x * (1.702 * x).sigmoid(),
    "a scaled swish": lambda x, y: 2 * x * x.sigmoid(),
    "over the sigmoid": lambda x, y: x / x.sigmoid(),
}


@pytest.mark.parametrize("function", **each(LOOKALIKES))
def test_lookalike_keeps_its_own_ops(function):
    fast = check(function, inputs=rows([9], [9]), expect={RUN: 1})
    assert not {"gelu", "silu"} & set(only(fast, RUN).attrs["ops"])


RUNS = {
    "pow times a number": lambda x, y: x.pow(3) * 0.25,
    "a diamond": lambda x, y: (e := x.exp()).sin() + e.cos() * y,
    "mixed dtypes": lambda x, y: torch.where((x > 0) & (y < 1), x, (x < y).long() + 2),
}


@pytest.mark.parametrize("function", **each(RUNS))
def test_run_is_one_pass(function):
    fast = check(function, inputs=rows([4, 9], [1, 9]), expect={RUN: 1})
    assert len(fast.report().kernels) <= 2  # and one for what is computed at the smaller shape


def test_run_ends_at_a_value_that_is_needed():
    def model(x):
        y = x.abs().sqrt()
        return (y + 1).log(), y.sum(1)

    check(model, inputs=rows([9]), expect={RUN: 2})


def test_run_may_have_two_results():
    fast = check(lambda x: (x.exp() + 1, x.exp() * 2), inputs=rows([9]), expect={RUN: 1, "exp": 0})
    assert only(fast, RUN).attrs["ops"] == ("exp", "add", "mul")


def test_float64_stays_in_torch():
    def model(x):
        return x.double().exp().neg()

    check(model, inputs=rows([9]), expect={"neg": 1}, torch_ops=["exp", "neg"])
