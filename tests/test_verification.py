"""FUSION_VERIFY: it names a node that is wrong, and is silent on one that only rounds otherwise."""

import math

import numpy as np
import pytest
import torch
from torch import nn

import fusion_backend as fb
from fusion_backend.checking.tolerance import Reference
from fusion_backend.plugin import FusedOp
from fusion_backend.runtime import low_precision
from fusion_backend.runtime.builder import PlanBuilder
from fusion_patterns import folding
from tests.differential import planted
from tests.differential.blocks import write_program
from tests.differential.real_sizes import write_real_program
from tests.differential.recorder import in_place_of_export
from tests.helpers import Lambda, needs_onednn, randomise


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


@pytest.mark.sampled(3)
@pytest.mark.parametrize("precision", planted.ERRORS)
def test_an_error_in_one_layer_is_caught(precision):
    found = planted.outcomes(write_program, precision, 12)
    found += planted.outcomes(write_real_program, precision, 2)
    assert found["caught"] >= 11, found
    assert found["missed"] <= 1, found


@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
def test_an_error_in_a_pattern_is_caught_in_16_bits(precision, monkeypatch):
    model = randomise(nn.Sequential(nn.Linear(8, 4), nn.BatchNorm1d(4)))
    x, scale = torch.randn(3, 8), folding._scale_outputs
    optimized(model, x, precision=precision)(x)
    monkeypatch.setattr(folding, "_scale_outputs", lambda *a, **k: scale(*a, **k) * 1.003)
    with pytest.raises(fb.FusionError, match=r"fully_connected_0 .*differs"):
        optimized(model, x, precision=precision)(x)


def test_a_batch_norm_that_is_folded_into_stored_16_bit_weights_raises_no_alarm():
    model = randomise(nn.Sequential(nn.Conv2d(8, 16, 3), nn.BatchNorm2d(16), nn.ReLU()))
    x = torch.randn(2, 8, 9, 9)
    fused = fb.capture(model, x, dynamic_shapes={}).get_backend_symbol("ONEDNN")
    fast = fb.amp.convert_symbol(fused, "bfloat16", cast_params_offline=True).bind()
    torch.testing.assert_close(fast(x), model(x), atol=0.05, rtol=0)


@needs_onednn
def test_a_layer_that_tables_are_folded_through_rounds_once_at_its_end():
    layers = nn.Sequential(nn.Embedding(9, 32), nn.Linear(32, 64, bias=False), nn.Tanh())
    model, ids = randomise(layers), torch.arange(9)
    torch.testing.assert_close(
        optimized(model, ids, precision="bfloat16")(ids), model(ids), atol=0.02, rtol=0
    )


def test_a_sum_in_another_order_may_tip_a_rounding_and_no_more():
    """As bfloat16 instructions do: they add pairs of products in float32, and drop subnormals."""
    x, weight = (torch.randn(size, 4096).bfloat16().float() for size in (64, 256))
    x[0] = 2.0**-130
    reference = Reference(lambda: [(x @ weight.T).bfloat16()], same_roundings=True)
    pairs = zip(x.where(x.abs() > 2.0**-127, 0).split(2, 1), weight.split(2, 1), strict=True)
    total = sum(a @ b.T for a, b in pairs)
    assert not torch.equal(total.bfloat16()[1:], reference.values[0][1:])
    assert reference.difference([total.bfloat16()]) is None
    assert reference.difference([(total * 1.003).bfloat16()])


@needs_onednn
def test_values_that_are_stored_in_16_bits_raise_no_alarm(monkeypatch):
    """A CPU with the instructions stores them so. On any other, its layers then widen them."""
    monkeypatch.setattr(low_precision, "has_kernels", lambda library, dtype: dtype == "bfloat16")
    assert planted.outcomes(write_program, "bfloat16", 8, first=100)["caught"] >= 6


@pytest.mark.parametrize(
    ("precision", "error"), [("float32", 1e-5), ("bfloat16", 0.15), ("float16", 0.02)]
)
def test_rounding_raises_no_alarm(precision, error):
    layer = nn.TransformerEncoderLayer(32, 4, 64, activation="gelu", batch_first=True)
    model = Lambda(lambda x, net: ((y := net(x)), (y * 8).floor()), nn.Sequential(layer, layer))
    x = torch.randn(4, 9, 32)
    fast = optimized(randomise(model), x, precision=precision)
    torch.testing.assert_close(fast(x)[0], model(x)[0], atol=error, rtol=0)


@pytest.mark.parametrize("precision", ["bfloat16", "int8"])
def test_roundings_that_tip_others_through_many_layers_raise_no_alarm(precision):
    layers = [x for _ in range(10) for x in (nn.Conv2d(32, 32, 3, padding=1), nn.ReLU())]
    model = randomise(Lambda(lambda x, net: (y := net(x), y.argmax(1)), nn.Sequential(*layers)))
    x = torch.randn(4, 32, 20, 20)
    answer = planted.converted(model, (x,), precision).bind()(x)[0]
    assert (answer - model(x)[0]).norm() < 0.05 * answer.norm()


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


def test_trials_that_give_no_number_excuse_only_what_is_near():
    x = torch.full([9], 0.3)
    reference = Reference(lambda: [(x.sqrt() == x.sqrt()).log().sum(0, True) + 5])
    assert reference.values == [5]
    assert reference.difference([torch.tensor([5.001])]) is None
    assert reference.counts == {"compared": 1, "within noise": 0, "excused": 1}
    assert reference.difference([torch.tensor([5.1])])


def test_a_nan_that_noise_can_cure_excuses_only_the_numbers_that_the_trials_gave():
    x = torch.tensor([0.3])
    reference = Reference(lambda: [(x * 3 - 0.9000002).sqrt() + 2])
    assert reference.values[0].isnan()
    assert reference.difference([torch.tensor([2.0])]) is None
    assert reference.difference([torch.tensor([2.1])])


def test_an_overflow_that_noise_can_cure_excuses_only_large_numbers():
    x = torch.tensor([88.72285])
    reference = Reference(lambda: [(x * 1.0000001).exp()])
    assert reference.values == [math.inf]
    assert reference.difference([torch.tensor([3.4e38])]) is None
    assert reference.difference([torch.tensor([1e38])])


def test_an_infinity_may_have_either_sign_only_where_noise_decides_its_zero():
    x = torch.tensor([-5.2, -1])
    reference = Reference(lambda: [1 / nn.functional.gelu(x).relu()])
    near, far = reference.values[0].tolist()
    assert reference.difference([torch.tensor([-near, far])]) is None
    assert reference.difference([torch.tensor([near, -far])])


def test_a_long_sum_may_be_more_exact_than_eagers_and_not_far_less():
    x = torch.full((1, 1, 300, 300), 0.7)
    reference = Reference(lambda: [nn.functional.avg_pool2d(x, 300)])
    assert reference.difference([x[..., :1, :1]]) is None
    assert Reference(lambda: [x.mean((2, 3), True)]).difference(reference.values)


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


@pytest.mark.parametrize(("pixel", "passes"), [(5, True), (6, False)])
def test_only_an_infinity_of_next_to_no_weight_may_be_resized_to_nan(pixel, passes):
    x = torch.full((1, 1, 1), -math.inf)
    reference = Reference(lambda: [torch.nn.functional.interpolate(x, 11, mode="linear")])
    answer = reference.values[0].clone()
    answer[..., pixel] = math.nan
    assert (reference.difference([answer]) is None) == passes


def test_a_written_out_gelu_of_infinity_passes_in_16_bits(monkeypatch):
    model = Lambda(lambda x, fc: (y := fc(x)) * 0.5 * (1 + (y / 2**0.5).erf()), nn.Linear(32, 32))
    symbol = fb.optimize(model, x := torch.randn(4, 32), precision="bfloat16").symbol
    monkeypatch.setenv("FUSION_VERIFY", "1")
    x[0, 0] = math.inf
    assert torch.equal(symbol.bind()(x).isposinf(), model(x).isposinf())


def test_products_that_cancel_to_just_zero_raise_no_alarm():
    x = torch.tensor([[1.5, -1.5, 2e-8], [1.5, -1.5, 1e-3]])
    reference = Reference(lambda: [1 / (x @ torch.ones(3, 1))])
    assert reference.difference([torch.tensor([[-1e12], [1e3]])]) is None
    assert reference.difference([torch.tensor([[5e7], [1e12]])])


def test_a_causal_mask_may_hide_a_nan_from_a_query_that_sees_only_minus_infinity():
    query, key, value = torch.ones(3, 1, 1, 2, 4)
    query, key = query.clone(), key.clone()
    query[..., 0, 0], key[..., 1, 0], value = -math.inf, math.nan, value[..., :3]
    attend = nn.functional.scaled_dot_product_attention
    reference = Reference(lambda: [attend(query, key, value, is_causal=True)])
    assert reference.difference([torch.tensor([[[[0] * 3, [math.nan] * 3]]])]) is None
    assert reference.difference([torch.tensor([[[[9.0] * 3, [math.nan] * 3]]])])


def test_an_inverse_root_within_reach_of_its_pole_may_be_any_large_number():
    x = torch.tensor([0.3003, 0.8])
    reference = Reference(lambda: [(x * 0.9 - 0.27) ** -0.5], torch.bfloat16)
    near, far = reference.values[0].tolist()
    assert reference.difference([torch.tensor([1e6, far])]) is None
    assert reference.difference([torch.tensor([-1e6, far])])
    assert reference.difference([torch.tensor([near, far * 1.3])])


def test_only_a_product_of_zero_may_have_either_sign():
    reference = Reference(lambda: [1 / (torch.tensor([[0.0], [2]]) @ torch.tensor([[-1.0]]))])
    for zero in (math.inf, -math.inf):
        assert reference.difference([torch.tensor([[zero], [-0.5]])]) is None
    assert reference.difference([torch.tensor([[math.inf], [0.5]])])


@pytest.mark.parametrize(("gap", "passes"), [(1.5e-6, True), (1e-4, False)])
def test_a_divisor_may_cross_zero_only_within_the_margin_of_its_noise(gap, passes):
    x = torch.tensor([0.3])
    reference = Reference(lambda: [3 / (x * 0.9 - (0.27 - gap))])
    assert (reference.difference([torch.tensor([-1e9])]) is None) == passes
