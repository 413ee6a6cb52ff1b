import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from fusion_backend import native
from fusion_backend.onednn import Eltwise
from fusion_backend.runtime.lowering.layers import panels
from fusion_backend.runtime.lowering.layers.post_ops import agrees_with_ours
from tests.helpers import Lambda
from tests.runtime.lowering.layers.support import check, kernels, steps


@pytest.fixture(params=["own", "inner_product"])
def name(request, prefer):
    """What the steps of this kernel are called."""
    prefer(request.param)
    return "linear" if request.param == "own" else request.param


def test_any_batch(name):
    others = [torch.randn(rows, 45) for rows in (0, 1, 2, 17, 70, 301)]
    fast = check(nn.Sequential(nn.Linear(45, 67), nn.ReLU()), torch.randn(5, 45), others=others)
    assert steps(fast) == ([name, "relu"] if name == "inner_product" else [f"{name} + relu"])


@pytest.mark.parametrize(("depth", "columns"), [(0, 3), (1, 1), (1, 40), (300, 1), (2100, 30)])
@pytest.mark.filterwarnings("ignore:Initializing zero-element")
def test_odd_sizes(name, depth, columns):
    layer = nn.Linear(depth, columns)
    nn.init.normal_(layer.bias)
    check(layer, torch.randn(9, depth))


def test_vector_sliced_transposed_and_broadcast_inputs(name):
    def model(x, fc):
        inputs = (
            x[0, 0, :6],
            x[..., 2:8],
            x.transpose(0, 1)[..., :6],
            x.mT,
            x[..., :1].expand(-1, -1, 6),
        )
        return [fc(part).relu() for part in inputs]

    check(Lambda(model, nn.Linear(6, 5, bias=False)), torch.randn(3, 6, 9))


def test_a_weight_that_is_computed_at_run_time():
    inputs = torch.randn(7, 9), torch.randn(9, 5), torch.randn(5)
    check(Lambda(lambda x, weight, bias: F.linear(x, weight.T, bias).relu()), *inputs)


ACTIVATIONS = [
    *(
        F.relu,
        F.relu6,
        F.leaky_relu,
        F.elu,
        F.selu,
        F.gelu,
        F.silu,
        F.mish,
        F.softplus,
        F.hardswish,
    ),
    *(F.hardsigmoid, torch.sigmoid, torch.tanh, torch.abs, torch.exp, torch.square, torch.neg),
    lambda y: F.gelu(y, approximate="tanh"),
    lambda y: y.abs().sqrt(),
    lambda y: (2 - y) * 3 / 7 - 1,
    lambda y: y.clamp(2, 1),
]


def test_each_activation_keeps_a_nan_in_its_row(name):
    layers = [nn.Linear(6, 19) for _ in ACTIVATIONS]
    model = Lambda(
        lambda x, *fcs: [f(fc(x)) for f, fc in zip(ACTIVATIONS, fcs, strict=True)], *layers
    )
    x = torch.randn(9, 6) * 5
    spoiled = x.clone()
    spoiled[4, 2] = math.nan
    check(model, x, others=[spoiled])


def test_relu_gives_a_positive_zero(name):
    check(Lambda(lambda x, fc: 1 / fc(x).relu() > 0, nn.Linear(8, 40)), torch.randn(9, 8))


def test_each_activation_gives_a_zero_its_sign(name):
    def model(x, *fcs):
        return [1 / f(fc(x)) > 0 for f, fc in zip(ACTIVATIONS, fcs, strict=True)]

    layers = [nn.Linear(8, 40, bias=False) for _ in ACTIVATIONS]
    check(Lambda(model, *layers), torch.zeros(9, 8))


def test_the_probe_tells_a_post_op_that_loses_nan(library):
    assert agrees_with_ours(library, Eltwise("abs"), "abs")
    assert not agrees_with_ours(library, Eltwise("abs"), "square")
    if library.isa == "avx2":
        assert not agrees_with_ours(library, Eltwise("relu"), "relu")


@pytest.mark.sampled(3)
@pytest.mark.parametrize("shape", [(1, 1, 1), (7,), (4, 3, 7), (4, 3, 1), (3, 7), (2, 4, 3, 7)])
def test_operands_of_every_broadcast(name, shape):
    def model(x, z, *fcs):
        a, b, c, d, e = (fc(x) for fc in fcs)
        return (a + z).relu(), z * b, c - z, z - d, e / z

    layers = [nn.Linear(5, 7) for _ in range(5)]
    check(Lambda(model, *layers), torch.randn(4, 3, 5), torch.rand(shape) + 1)


def test_a_result_that_is_read_twice_or_changes_its_dtype(name):
    def model(x, a, b):
        return (y := a(x).relu()) * y.sigmoid(), b(x).relu() > 0.25

    check(Lambda(model, nn.Linear(5, 7), nn.Linear(5, 7)), torch.randn(6, 5))


@pytest.mark.parametrize(
    "model",
    [
        lambda x, a, b: (b(x.cos()) + x.sin()).relu(),
        lambda x, a, b: b(y := a(x)) + y,
        lambda x, a, b: (b(x) + (y := x.cumsum(1)), y.sum(1)),
        lambda x, a, b: (b(x) + (y := x.cumsum(1))) * y,
        lambda x, a, b: a(x) + x,
        lambda x, a, b: (b(x) + x.cumsum(1)).exp(),
    ],
    ids=["dead", "source", "read later", "read by the tail", "input", "dead with a tail"],
)
def test_an_addend_is_overwritten_only_when_dead(name, model):
    x = torch.randn(6, 8)
    check(Lambda(model, nn.Linear(8, 8), nn.Linear(8, 8)), x, others=[x])


def test_an_addend_that_is_a_view_leaves_its_base_alone(name):
    """Each view is dense and has no other reader, so only its base forbids the overwriting."""

    def model(x, z, a, b):
        base = z.cumsum(2)
        y = (b(x) + base.flatten(1)).softmax(1)
        return (a(y) + z.flatten(1)).softmax(1), y.view_as(base) * base

    inputs = torch.randn(6, 8), torch.randn(6, 2, 4)
    check(Lambda(model, nn.Linear(8, 8), nn.Linear(8, 8)), *inputs, others=[inputs])


def test_our_kernel_writes_into_a_concat(prefer):
    prefer("own")
    model = Lambda(
        lambda x, z, a, b: torch.cat([a(x).relu(), b(z)], 1), nn.Linear(4, 5), nn.Linear(3, 9)
    )
    fast = check(model, torch.randn(6, 4), torch.randn(6, 3))
    assert kernels(fast) == ["fully_connected"] * 2


def test_one_packed_copy_serves_every_batch(library, monkeypatch):
    if native.isa() == "portable":
        pytest.skip("oneDNN has no panels here")
    packs = []
    for owner, function in ((type(library), "pack"), (panels, "_pack")):
        original = getattr(owner, function)
        monkeypatch.setattr(owner, function, lambda *args, f=original: packs.append(f) or f(*args))
    others = [torch.randn(rows, 96) for rows in (3, 16, 40, 300, 1000)]
    fast = check(nn.Linear(96, 200), torch.randn(1, 96), others=others)
    assert steps(fast) == ["linear"]
    assert len(packs) == 1
