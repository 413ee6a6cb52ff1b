import math

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from fusion_backend.testing import check_fusion
from tests.helpers import Lambda, randomise, reason_for
from tests.patterns.tools import FC, assert_one_node, check, each, only, rows

WEIGHT, BIAS = torch.linspace(-1, 1, 40).cos().view(8, 5) * torch.arange(-2.5, 2), torch.arange(5.0)

POST_OPS = {
    "relu": F.relu,
    "relu in place": torch.relu_,
    "leaky_relu": lambda y: F.leaky_relu(y, 0.2),
    "elu": lambda y: F.elu(y, 0.7),
    "selu": F.selu,
    "gelu tanh": lambda y: F.gelu(y, approximate="tanh"),
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
    "silu": F.silu,
    "mish": F.mish,
    "softplus": F.softplus,
    "softplus with a low threshold": lambda y: F.softplus(y, 2, 1),
    "hardswish": F.hardswish,
    "hardsigmoid": F.hardsigmoid,
    "relu6": lambda y: F.relu6(4 * y),
    "clamp": lambda y: y.clamp(-0.5, 0.25),
    "clamp on one side": lambda y: y.clamp(max=0.25),
    "abs": torch.abs,
    "exp": torch.exp,
    "sqrt": torch.sqrt,
    "square": torch.square,
    "scalar arithmetic": lambda y: (3 - y * 0.5) / 7 + 1,
    "number over": lambda y: 2 / (y.abs() + 1),
    "y + y": lambda y: y + y,
    "a fork that joins": lambda y: y.tanh() * y.exp() - y,
    "where": lambda y: torch.where(y > 0, y, 0.1 * y),
}


@pytest.mark.sampled(2)
@pytest.mark.parametrize("post_op", **each(POST_OPS))
def test_post_op(post_op):
    fast = check(lambda x, fc: post_op(fc(x)), nn.Linear(8, 19), inputs=rows([8]), expect={FC: 1})
    assert_one_node(fast)


def test_gelu():
    # At infinity, eager's own kernels for gelu disagree.
    model = nn.Sequential(nn.Linear(8, 19), nn.GELU())
    fast = check(lambda x, m: m(x), model, inputs=rows([8]), special=[math.nan], expect={FC: 1})
    assert only(fast, FC).attrs["post_ops"] == ("gelu",)


SPELLINGS = {
    "linear": lambda x, w, b: F.linear(x, w.T, b),
    "linear with no bias": lambda x, w, b: F.linear(x, w.T),
    "addmm": lambda x, w, b: torch.addmm(b, x, w),
    "addmm with factors": lambda x, w, b: torch.addmm(b, x, w, beta=0.5, alpha=2),
    "addmm with a row": lambda x, w, b: torch.addmm(b[None], x, w),
    "addmm with a computed addend": lambda x, w, b: torch.addmm(x[:, :5], x, w),
    "mm": lambda x, w, b: b + x.mm(w),
    "matmul with a transposed weight": lambda x, w, b: x @ w.T.contiguous().T + b,
    "matmul with a weight worked out from constants": lambda x, w, b: x @ (w * b).softmax(0),
    "matmul of rank 4": lambda x, w, b: x[:, None, None].expand(-1, 2, 3, -1) @ w + b,
    "matmul of a vector": lambda x, w, b: x[-1] @ w + b,
    "einsum": lambda x, w, b: torch.einsum("bld,de->ble", x[:, None], w) + b,
    "flattened and back": lambda x, w, b: torch.addmm(b, x.view(-1, 4), w[:4]).view(-1, 2, 5),
    "a strided weight and bias": lambda x, w, b: F.linear(x, w.T[::2], b[::2]),
    "an expanded weight": lambda x, w, b: F.linear(x, w[:, 0].expand(5, 8), b[:1].expand(5)),
}


@pytest.mark.parametrize("layer", **each(SPELLINGS))
def test_spelling(layer):
    fast = check(lambda *a: layer(*a).tanh(), WEIGHT, BIAS, inputs=rows([8]), expect={FC: 1})
    assert_one_node(fast)


BINARY = {
    "y + z": torch.add,
    "z + y": lambda y, z: z + y,
    "alpha on y": lambda y, z: torch.add(z, y, alpha=0.875),
    "y - z": torch.sub,
    "z - y": lambda y, z: z - y,
    "y * z": torch.mul,
    "y / z": lambda y, z: y / z,
    "z / y": lambda y, z: z / y.exp(),
    "z twice": lambda y, z: (y + z).relu() * z,
    "in place": lambda y, z: y.add_(z).relu_(),
}


@pytest.mark.parametrize("op", **each(BINARY))
def test_tensor_operand_keeps_its_order_and_factor(op):
    inputs = rows([8], [5])
    fast = check(lambda x, z, fc: op(fc(x), z), nn.Linear(8, 5), inputs=inputs, expect={FC: 1})
    assert_one_node(fast)


@pytest.mark.parametrize("shape", [(), (4,), (4, 1), (4, 1, 1), (4, 1, 4), (1, 4, 4)], ids=str)
@pytest.mark.parametrize("is_constant", [False, True])
def test_operand_broadcasts_along_its_own_axes(shape, is_constant):
    x, z, fc = torch.randn(4, 4, 4), torch.randn(shape), nn.Linear(4, 4)
    model = Lambda(lambda x, z, fc: (fc(x) + z).relu() * z, *[z][:is_constant], fc)
    assert_one_node(check_fusion(model, x if is_constant else (x, z), expect={FC: 1}))


def test_addend_keeps_its_alpha():
    def model(x, z, fc):
        return torch.add(fc(x), z, alpha=0.875)

    check(model, nn.Linear(8, 5), inputs=rows([8], [5]), expect={FC: 1, "add": 0})


def test_addend_larger_than_the_result_stays_out():
    inputs = rows([1, 8], [3, 5])
    fast = check(lambda x, z, fc: fc(x) + z, nn.Linear(8, 5), inputs=inputs, expect={"add": 1})
    assert "larger than" in reason_for(fast, "add")


def test_addend_that_is_read_again_is_not_overwritten():
    def model(x, first, second, third):
        a = first(x)
        b = second(a) + a
        return third(b) + x[:, 2:7], a * b

    layers = nn.Linear(8, 5), nn.Linear(5, 5), nn.Linear(5, 5)
    check(model, *layers, inputs=rows([8]), sizes=[(3,), (3,), (3,), (9,)], expect={FC: 3})


def test_sum_of_two_layers():
    layers = nn.Linear(8, 5), nn.Linear(8, 5)
    check(lambda x, f, g: F.silu(f(x)) * g(x), *layers, inputs=rows([8]), expect={FC: 2, "mul": 0})


def test_activation_stays_out_when_the_fc_has_a_second_reader():
    model = Lambda(lambda x, fc: (y := fc(x)).relu() + y.sum(), nn.Linear(8, 4))
    fast = check_fusion(model, torch.randn(3, 8), expect={FC: 1})
    assert "has 2 readers" in reason_for(fast, "relu")


def test_chain_ends_at_an_output():
    def model(x, fc):
        y = fc(x).relu()
        return y, y.exp()

    fast = check(model, nn.Linear(8, 4), inputs=rows([8]), expect={FC: 1, "relu": 0, "exp": 1})
    assert "is an output" in reason_for(fast, "exp")


def test_chain_ends_before_another_dtype():
    def model(x, fc):
        return (fc(x) * 9).long()

    fast = check(model, nn.Linear(8, 4), inputs=rows([8]), special=(), expect={FC: 1, "mul": 0})
    assert "gives int64" in reason_for(fast, "cast")


def test_very_long_chain_is_cut():
    def model(x, fc):
        y = fc(x)
        for _ in range(20):
            y = y.tanh() + 0.1
        return y

    check(model, nn.Linear(8, 4), inputs=rows([8]), expect={FC: 1, "sg_elementwise": 1})


@pytest.mark.parametrize("change", [torch.relu_, lambda y: y.add_(2)], ids=["relu_", "add_"])
def test_live_view_sees_a_change_in_place(change):
    def model(x, fc):
        y = fc(x)
        view = y[:, :2]
        change(y)
        return view * 2, y

    check(model, nn.Linear(8, 4), inputs=rows([8]), expect={FC: 1})


@pytest.mark.parametrize("affine", [True, False])
@pytest.mark.parametrize("bias", [True, False])
def test_batch_norm_is_folded(bias, affine):
    model = nn.Sequential(nn.Linear(8, 5, bias), nn.BatchNorm1d(5, 0.1, affine=affine), nn.ReLU())
    fast = check(lambda x, m: m(x), model, inputs=rows([8]), expect={FC: 1})
    assert_one_node(fast)
    assert only(fast, FC).attrs["post_ops"] == ("relu",)


def test_batch_norm_is_folded_past_an_added_bias():
    parts = WEIGHT, BIAS, nn.BatchNorm1d(5)
    assert_one_node(
        check(lambda x, w, b, n: n(x @ w + b), *parts, inputs=rows([8]), expect={FC: 1})
    )


UNFOLDED = {
    "of another axis": (lambda y, norm: norm(y), [5, 8], "scales axis 1"),
    "after an activation": (lambda y, norm: norm(y.relu()), [8], "not the layer"),
    "beside another reader": (lambda y, norm: norm(y) + y, [8], "has 2 readers"),
}


@pytest.mark.parametrize(("tail", "shape", "reason"), **each(UNFOLDED))
def test_batch_norm_stays_out(tail, shape, reason):
    parts, expect = (nn.Linear(8, 5), nn.BatchNorm1d(5)), {FC: 1, "sg_batch_norm": 1}
    model = randomise(Lambda(lambda x, fc, norm: tail(fc(x), norm), *parts))
    fast = check_fusion(model, torch.randn(5, *shape), expect=expect)
    assert reason in reason_for(fast, "batch_norm")


def test_weight_that_is_an_input_is_declined():
    fast = check_fusion(F.linear, (torch.randn(3, 8), torch.randn(4, 8)), expect={FC: 0})
    assert "weight is computed at run time" in reason_for(fast, "linear")


def test_float64_layer_runs_in_torch():
    model, x = nn.Linear(8, 4).double(), torch.randn(3, 8).double()
    fast = check_fusion(model, x, expect={FC: 0}, torch_ops=["linear"])
    assert "float64" in reason_for(fast, "linear")


def test_integer_layer_runs_in_torch():
    model = Lambda(torch.matmul, torch.randint(9, (8, 4)))
    check_fusion(model, torch.randint(9, (3, 8)), expect={FC: 0}, torch_ops=["linear"])


@pytest.mark.filterwarnings("ignore:Initializing zero-element")
@pytest.mark.parametrize("widths", [(8, 4), (0, 1), (8, 0)], ids=str)
def test_empty_batch_or_layer(widths):
    fc, inputs, sizes = nn.Linear(*widths), rows(widths[:1]), [(3,), (0,), (5,)]
    check(lambda x, fc: fc(x).exp(), fc, inputs=inputs, sizes=sizes, special=(), expect={FC: 1})


STORED = {
    "transposed": lambda w, b: (w.T, b),
    "strided": lambda w, b: (w[::2], b[1::2]),
    "expanded": lambda w, b: (w[:1].expand(8, 8), b[:1].expand(8)),
    "one row with an odd stride": lambda w, b: (w.as_strided((1, 8), (3, 2)), b[2::9]),
}


@pytest.mark.parametrize("lay_out", **each(STORED))
def test_weight_and_bias_that_are_stored_with_any_strides(lay_out):
    """The second layer has the same memory, read plainly."""

    def model(x, odd, plain):
        return odd(x).relu(), plain(x)

    odd, plain = nn.Linear(8, 8), nn.Linear(8, 8)
    odd.weight, odd.bias = map(nn.Parameter, lay_out(plain.weight, plain.bias))
    check_fusion(Lambda(model, odd, plain), torch.randn(3, 8), expect={FC: 2})


def test_input_of_any_strides():
    model = randomise(nn.Sequential(nn.Linear(8, 5), nn.ReLU()))
    others = [
        torch.randn(8, 3, 4).permute(2, 1, 0),
        torch.randn(4, 6, 16)[:, ::2, ::2],
        torch.randn(8).expand(4, 3, 8),
        torch.randn(64).as_strided((1, 1, 8), (7, 3, 1)),
    ]
    check_fusion(model, torch.randn(2, 5, 8), other_inputs=others, expect={FC: 1})


def test_a_matrix_times_columns_is_a_layer_with_its_post_ops():
    """As DCNv2's mixture of experts spells it."""

    def model(x, first, second, bias):
        column = x[:, :, None]
        return column * (second[1] @ (first.T @ column).tanh() + bias)

    parts = torch.randn(8, 3), torch.randn(2, 8, 3), torch.randn(8, 1)
    expect = {FC: 2, "sg_batched_matmul": 0, "tanh": 0, "mul": 0, "sg_elementwise": 0}
    check(model, *parts, inputs=rows([8]), expect=expect)


def test_a_matrix_times_wider_matrices_stays_a_product():
    expect = {FC: 0, "sg_batched_matmul": 1}
    check(lambda x, weight: weight @ x, torch.randn(3, 8), inputs=rows([8, 2]), expect=expect)
