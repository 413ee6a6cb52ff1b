"""FUSION_VERIFY: it names a node that is wrong, and is silent on one that only rounds otherwise."""

import math

import numpy as np
import pytest
import torch
from torch import nn

import fusion_backend as fb
from fusion_backend.frontend.tolerance import Reference
from fusion_backend.plugin import FusedOp
from fusion_backend.runtime.builder import PlanBuilder
from tests.differential.recorder import in_place_of_export
from tests.helpers import Lambda, randomise


@pytest.fixture(autouse=True)
def verify(same_start, monkeypatch):
    monkeypatch.setenv("FUSION_VERIFY", "1")


def optimized(model, *inputs, **options):
    with in_place_of_export():
        return fb.optimize(model, inputs, dynamic_shapes={}, **options)


def with_kernel_for_exp(kernel):
    class Exps(fb.SubgraphSelector):
        def select(self, node):
            return node.op == "exp"

    class Exp(fb.SubgraphProperty):
        name = "exp"

        def create_selector(self):
            return Exps()

        def create_node(self, subgraph):
            return FusedOp("sg_exp", kernel=kernel)

    fb.register_backend("MINE", [Exp()])
    return "MINE,ONEDNN"


@pytest.mark.parametrize("as_input", [torch.tensor, np.float32])
def test_it_names_the_first_node_that_differs_on_the_calls_own_values(as_input):
    backend = with_kernel_for_exp(lambda x: np.exp(np.minimum(x, 5)))
    fast = optimized(lambda x: (x.exp() * 2).exp().neg().exp() + 1, torch.zeros(2), backend=backend)
    right = fast(as_input([-1.0, 0.5]))
    assert type(right) is type(as_input([1.0]))
    np.testing.assert_allclose(right, np.exp(-np.exp(2 * np.exp([-1, 0.5]))) + 1, rtol=1e-6)
    with pytest.raises(fb.FusionError, match=r"sg_exp_1 differs .* at \[1\].*PATTERNS=exp"):
        fast(as_input([-1.0, 1.0]))


@pytest.mark.parametrize(
    "kernel", [lambda x: np.exp(x) * np.float32(1.001), lambda x: np.nan_to_num(np.exp(x))]
)
def test_a_small_factor_and_a_lost_nan_are_differences(kernel, monkeypatch):
    backend, x = with_kernel_for_exp(kernel), torch.tensor([1, math.nan])
    with pytest.raises(fb.FusionError, match="sg_exp_0 differs"):
        optimized(torch.exp, x, backend=backend)(x)
    monkeypatch.delenv("FUSION_VERIFY")
    optimized(torch.exp, x, backend=backend)(x)


def test_a_fault_between_nodes_shows_in_the_outputs(monkeypatch):
    def model(x, first, second):
        y = first(x)
        return (second(x.sin()) + y).cumsum(1) * y.cumsum(0)

    def even_if_it_is_read_again(builder, node):
        return not builder.schedule.is_output(node)

    monkeypatch.setattr(PlanBuilder, "can_overwrite", even_if_it_is_read_again)
    x = torch.randn(2, 32, 6, 6)
    fast = optimized(
        randomise(Lambda(model, nn.Conv2d(32, 32, 1), nn.Conv2d(32, 32, 2, 1, 1, 2))), x
    )
    if fast.report().torch_ops:
        pytest.skip("layers run in torch")
    with pytest.raises(fb.FusionError, match="each fused node agrees with its subgraph, but"):
        fast(x)


@pytest.mark.parametrize("precision", ["float32", "bfloat16", "float16"])
def test_rounding_raises_no_alarm(precision):
    layer = nn.TransformerEncoderLayer(32, 4, 64, activation="gelu", batch_first=True)
    model = Lambda(lambda x, net: ((y := net(x)), (y * 8).floor()), nn.Sequential(layer, layer))
    x = torch.randn(4, 9, 32)
    fast = optimized(randomise(model), x, precision=precision)
    torch.testing.assert_close(fast(x)[0], model(x)[0], atol=0.15, rtol=0)


def test_an_overflow_that_only_the_unfused_nodes_have_raises_no_alarm():
    x = torch.tensor([[[300.0, 1.0], [1.0, 2.0]]])
    fast = optimized(lambda x: (x @ x.mT).softmax(-1) @ x, x, precision="float16")
    assert fast.symbol.op_counts()["sg_onednn_attention"] == 1
    torch.testing.assert_close(fast(x), x[:, :1].expand_as(x))


def test_a_nan_that_only_torchs_16_bit_convolution_spreads_raises_no_alarm():
    model, x = nn.Conv2d(3, 3, 3, padding=1), torch.randn(2, 3, 6, 11)
    fast = optimized(model, x, precision="bfloat16")
    x[1, 2, 3, 10] = math.nan
    torch.testing.assert_close(fast(x), model(x), atol=0.05, rtol=0, equal_nan=True)


def test_a_product_that_eager_does_not_round_raises_no_alarm():
    y = torch.rand(999) + 1
    x = 1e-4 - 3 * y
    reference = Reference(lambda: [torch.add(x, y, alpha=3)])
    assert reference.difference([x + 3 * y]) is None
    assert reference.difference([x + 3.001 * y])


def test_either_gelu_of_infinity_raises_no_alarm():
    x = torch.tensor([math.inf] + [1.0] * 99)
    finite = nn.functional.gelu(x)[1:]
    for answer in (math.inf, math.nan):
        reference = Reference(lambda: [nn.functional.gelu(x)])
        assert reference.difference([torch.cat([torch.tensor([answer]), finite])]) is None
    assert optimized(lambda x: nn.functional.gelu(x) + 1, x)(x)[0] == math.inf


def test_a_nan_in_another_reading_excuses_no_number():
    x = torch.tensor([math.inf, 3e38])
    assert Reference(lambda: [nn.functional.gelu(x)]).difference([torch.zeros(2)])


def test_trials_that_give_no_number_condemn_none():
    x = torch.tensor([0.3], dtype=torch.float64)
    reference = Reference(lambda: [(x.sqrt() == x.sqrt()).log() + 5])
    assert reference.values == [5]
    assert reference.difference([torch.tensor([5.001])]) is None


def test_a_softmax_that_loses_subnormals_raises_an_alarm():
    reference = Reference(lambda: [torch.tensor([0.0, -95]).softmax(0).log()])
    assert reference.difference([torch.tensor([0, -math.inf])])


def test_a_tanh_that_reaches_its_limit_sooner_raises_no_alarm():
    reference = Reference(lambda: [1 / (1 + torch.tensor([-8.5, -5]).tanh())])
    near, far = reference.values[0].tolist()
    assert near < math.inf
    assert reference.difference([torch.tensor([math.inf, far])]) is None
    assert reference.difference([torch.tensor([near, math.inf])])


def test_terms_that_cancel_to_just_zero_raise_no_alarm():
    x = torch.tensor([[1.5, -1.5, 2e-8], [1.5, -1.5, 0.25]])
    reference = Reference(lambda: [1 / x.sum(1)])
    assert reference.difference([torch.tensor([math.inf, 4])]) is None
    assert reference.difference([torch.tensor([-1e12, 4])]) is None
    assert reference.difference([torch.tensor([5e7, math.inf])])


def test_a_pole_within_reach_excuses_only_what_is_on_the_way_to_it():
    x = torch.tensor([0.301, 0.8])
    reference = Reference(lambda: [1 / (x * 0.9 - 0.27).relu()], torch.bfloat16)
    near, far = reference.values[0].tolist()
    assert reference.difference([torch.tensor([1e12, far])]) is None
    assert reference.difference([torch.tensor([-1e12, far])])
    assert reference.difference([torch.tensor([near, 1e12])])


def test_random_draws_and_changes_happen_once():
    def model(x):
        return (x.add_(1) * torch.rand(3) + 1).exp(), (x[x > 0] * 2).sin()

    ours, theirs = torch.zeros(3), torch.zeros(3)
    fast = fb.optimize(model, ours, dynamic_shapes={})
    results = []
    for run, x in ((fast, ours), (model, theirs)):
        torch.manual_seed(1)
        results.append((run(x), x, torch.rand(1)))
    torch.testing.assert_close(*results)
