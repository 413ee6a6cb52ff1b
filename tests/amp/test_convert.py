"""The structure of converted graphs, and their numbers against eager and against torch."""

import copy
import math
import pickle

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

import fusion_backend as fb
from fusion_backend import amp
from fusion_backend.ops import OPS
from tests.helpers import Lambda, randomise, reason_for

FC, CONV, ATTENTION = "sg_onednn_fully_connected", "sg_onednn_conv", "sg_onednn_attention"
DTYPES = ["bfloat16", "float16"]
F32 = "float32"


def converted(model, inputs, dtype="bfloat16", fused=True, fold=True, **arguments):
    """Convert, and check the answers of both the native run and the run in torch."""
    inputs = inputs if isinstance(inputs, tuple) else (inputs,)
    symbol = fb.capture(model, inputs)
    symbol = symbol.get_backend_symbol("ONEDNN") if fused else symbol
    before = str(symbol)
    result = amp.convert_symbol(symbol, dtype, **arguments)
    assert str(symbol) == before
    result = result.get_backend_symbol("ONEDNN_AMP") if fused and fold else result
    with torch.no_grad():
        expected = model(*inputs)
    tolerance = 4 * torch.finfo(getattr(torch, dtype)).eps
    for fast in (result.bind(), result.bind(backend="NONE")):
        for ours, theirs in zip(*map(flat, (fast(*inputs), expected)), strict=True):
            torch.testing.assert_close(
                ours, theirs, rtol=0, atol=tolerance * float(theirs.abs().max())
            )
    assert {x.reason for x in result.report().torch_ops} <= {"oneDNN is not installed"}
    return result


def flat(result):
    return result if isinstance(result, tuple) else (result,)


def types(symbol):
    return [(node.op, node.dtype) for node in symbol.nodes]


def side_by_side(shared=False):
    first = nn.Linear(16, 16)
    return Lambda(
        lambda x, a, b: torch.cat([a(x), b(x)], 1), first, first if shared else nn.Linear(16, 16)
    )


@pytest.mark.parametrize("low", DTYPES)
def test_two_layers_on_one_input_share_a_cast(low):
    symbol = converted(side_by_side(), torch.randn(4, 16), low, cast_params_offline=True)
    assert types(symbol) == [
        ("amp_cast", low),
        (FC, low),
        (FC, low),
        ("sg_onednn_concat", low),
        ("amp_cast", F32),
    ]
    cast, first, second, *_ = symbol.nodes
    assert first.inputs == second.inputs == (cast,)
    assert (first.name, second.name) == (f"{FC}_0", f"{FC}_1")


def test_with_one_layer_excluded_the_other_writes_float32_itself():
    symbol = converted(
        side_by_side(), torch.randn(4, 16), excluded_sym_names=[f"{FC}_1"], cast_params_offline=True
    )
    nodes = {node.name: node for node in symbol.nodes}
    assert symbol.op_counts() == {"amp_cast": 1, FC: 2, "sg_onednn_concat": 1}
    assert [x.op for x in nodes[f"{FC}_0"].inputs] == ["amp_cast"]
    assert [x.op for x in nodes[f"{FC}_1"].inputs] == ["input"]
    assert {nodes[name].dtype for name in (f"{FC}_0", f"{FC}_1", "sg_onednn_concat_0")} == {F32}


@pytest.mark.parametrize(("switch", "layers"), [("1", 1), ("0", 2)])
def test_layers_with_shared_weights_merge(monkeypatch, switch, layers):
    monkeypatch.setenv("FUSION_NODE_ELIMINATION", switch)
    symbol = converted(side_by_side(shared=True), torch.randn(4, 16), cast_params_offline=True)
    assert symbol.op_counts() == {"amp_cast": 2, FC: layers, "sg_onednn_concat": 1}


@pytest.mark.parametrize("low", DTYPES)
def test_a_chain_of_layers_keeps_one_cast_at_its_input(low):
    layers = nn.Sequential(nn.Linear(16, 24), nn.ReLU(), nn.Linear(24, 8))
    assert types(converted(layers, torch.randn(4, 16), low)) == [
        ("amp_cast", low),
        (FC, low),
        (FC, F32),
    ]
    layers = randomise(
        nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Conv2d(8, 4, 1))
    )
    assert types(converted(layers, torch.randn(2, 3, 9, 9), low)) == [
        ("amp_cast", low),
        (CONV, low),
        (CONV, F32),
    ]


def test_a_layer_with_a_low_reader_too_keeps_its_cast():
    model = Lambda(
        lambda x, a, b: (b(y := a(x)), y.softmax(1)), nn.Linear(16, 16), nn.Linear(16, 4)
    )
    symbol = converted(model, torch.randn(4, 16))
    nodes = {node.name: node for node in symbol.nodes}
    assert nodes[f"{FC}_0"].dtype == "bfloat16"
    assert nodes["softmax_0"].inputs[0].op == "amp_cast"
    assert "has 2 readers" in reason_for(symbol, "amp_cast")


def attend(x, mask, fc, spelling):
    q, k, v = fc(x).unflatten(-1, (3, 2, 8)).permute(2, 0, 3, 1, 4)
    additive = (1 - mask[:, None, None]) * torch.finfo(torch.float32).min
    if spelling == "sdpa":
        return functional.scaled_dot_product_attention(q, k, v, additive)
    scores = q @ k.mT / math.sqrt(8)
    if spelling == "fill":
        return (
            scores.masked_fill(mask[:, None, None] == 0, torch.finfo(torch.float32).min).softmax(-1)
            @ v
        )
    return (scores + additive).softmax(-1) @ v


def attention_case(spelling):
    mask = torch.ones(3, 5)
    mask[0, 3:] = mask[1] = 0  # a row that -inf would turn into NaN
    return Lambda(lambda *args: attend(*args, spelling), nn.Linear(16, 48)), (
        torch.randn(3, 5, 16),
        mask,
    )


@pytest.mark.sampled(4)
@pytest.mark.parametrize("low", DTYPES)
@pytest.mark.parametrize("spelling", ["sdpa", "add", "fill"])
@pytest.mark.parametrize("excluded", [[], [f"{FC}_0"]])
def test_an_attention_block_converts_and_its_mask_stays_finite(spelling, excluded, low):
    symbol = converted(*attention_case(spelling), low, excluded_sym_names=excluded)
    (attention,) = (node for node in symbol.nodes if node.op == ATTENTION)
    (layer,) = (node for node in symbol.nodes if node.op == FC)
    assert [x.dtype for x in attention.inputs].count(low) == 3
    assert attention.dtype == F32
    assert layer.dtype == (F32 if excluded else low)


@pytest.mark.sampled(3)
@pytest.mark.parametrize("spelling", ["add", "fill"])
@pytest.mark.parametrize(
    "arguments", [{}, {"target_dtype_ops": ["linear", "matmul", "add", "mul", "where"]}]
)
def test_a_mask_stays_finite_in_a_plain_symbol_whatever_the_lists_say(spelling, arguments):
    symbol = converted(*attention_case(spelling), "float16", fused=False, **arguments)
    assert {node.dtype for node in symbol.nodes if node.op == "matmul"} == {"float16"}


def test_a_plain_symbol_converts_and_then_fuses():
    layers = nn.Sequential(nn.Linear(16, 24), nn.ReLU(), nn.Linear(24, 8))
    symbol = converted(layers, torch.randn(4, 16), fused=False)
    assert symbol.op_counts() == {"amp_cast": 6, "linear": 2, "relu": 1}
    assert symbol.get_backend_symbol("ONEDNN,ONEDNN_AMP").op_counts() == {"amp_cast": 1, FC: 2}


@pytest.mark.sampled(2)
@pytest.mark.parametrize(
    "arguments",
    [
        {"fp32_ops": ["gelu"]},
        {"fp32_ops": [FC]},
        {"conditional_fp32_ops": [("gelu", "approximate", ["tanh"])]},
        {"conditional_fp32_ops": [(FC, "post_ops", ["gelu"])]},
        {"excluded_sym_names": ["gelu_0"]},
        {"excluded_sym_names": ["0"]},
        {"excluded_sym_names": ["0.*"]},
        {"excluded_sym_names": ["0.1"]},
    ],
    ids=str,
)
def test_an_op_inside_a_fused_node_keeps_it_in_float32(arguments):
    layers = nn.Sequential(
        nn.Sequential(nn.Linear(8, 8), nn.GELU("tanh")), nn.Linear(8, 8), nn.ReLU()
    )
    first, *rest = converted(layers, torch.randn(4, 8), fold=False, **arguments).nodes
    assert (first.op, first.dtype, first.inputs[0].op) == (FC, F32, "input")
    assert any(node.dtype == "bfloat16" for node in rest) != (arguments == {"fp32_ops": [FC]})


def test_a_condition_that_fails_leaves_the_op_to_its_default():
    layers = nn.Sequential(nn.Linear(8, 8), nn.GELU())
    rules = [("gelu", "approximate", ["tanh"])]
    assert (FC, "bfloat16") in types(
        converted(layers, torch.randn(4, 8), fold=False, conditional_fp32_ops=rules)
    )


def test_a_given_list_replaces_its_default():
    model = Lambda(lambda x, a: (a(x), (x @ x.t()).softmax(1)), nn.Linear(8, 8))
    arguments = {"target_dtype_ops": ["matmul"], "fp32_ops": []}
    found = dict(types(converted(model, torch.randn(4, 8) / 3, fused=False, **arguments)))
    assert (found["linear"], found["matmul"], found["softmax"]) == (F32, "bfloat16", "bfloat16")
    found = dict(types(converted(model, torch.randn(4, 8) / 3, fold=False, target_dtype_ops=[FC])))
    assert (found[FC], found["sg_batched_matmul"]) == ("bfloat16", F32)


@pytest.mark.parametrize("swap", [False, True])
def test_a_widest_op_gets_the_widest_input_in_either_order(swap):
    def forward(x, a, b):
        order = -1 if swap else 1
        return torch.add(*(a(x), x)[::order]), torch.add(*(a(x), b(x))[::order]) * 0.1

    symbol = converted(
        Lambda(forward, nn.Linear(8, 8), nn.Linear(8, 8)), torch.randn(4, 8), fused=False
    )
    assert [dtype for op, dtype in types(symbol) if op in ("add", "mul")] == [
        F32,
        "bfloat16",
        "bfloat16",
    ]


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("targets", [None, ["linear", "slice", "select", "mul"]])
def test_floats_that_carry_ids_are_never_rounded(fused, targets):
    def forward(x, table, fc):
        return fc(torch.cat([table((x[:, :1] * 1)[:, 0].long()), x[:, 1:]], 1))

    x = torch.cat([torch.arange(4001.0, 4009)[:, None], torch.randn(8, 2)], 1)
    model = Lambda(forward, nn.Embedding(5000, 32), nn.Linear(34, 64))
    converted(model, x, fused=fused, target_dtype_ops=targets)


def test_offline_stores_a_parameter_low_only_where_all_its_readers_want_that():
    model = Lambda(
        lambda x, a, b: (a(x), b(x), x[:, None] + b.weight), nn.Linear(8, 8), nn.Linear(8, 8)
    )
    symbol = converted(model, torch.randn(4, 8), fused=False, cast_params_offline=True)
    first, second = (node.input("weight") for node in symbol.nodes if node.op == "linear")
    assert (first.op, first.dtype, first.value.nbytes) == ("constant", "bfloat16", 128)
    assert (second.op, second.inputs[0].dtype) == ("amp_cast", F32)


def test_inputs_that_are_not_data_are_parameters():
    inputs = torch.randn(4, 8), torch.randn(3, 8)
    arguments = {"fused": False, "cast_params_offline": True}
    model = Lambda(functional.linear)
    assert converted(model, inputs, **arguments).op_counts()["amp_cast"] == 3
    symbol = converted(model, inputs, data_names=["inputs.0"], **arguments)
    assert symbol.op_counts()["amp_cast"] == 2
    fast = symbol.bind()
    assert [spec.dtype for spec in fast.inputs] == [F32, "bfloat16"]
    assert torch.equal(fast(inputs[0], inputs[1].bfloat16()), fast(*inputs))


def test_an_op_that_runs_in_torch_gets_its_original_types():
    model = Lambda(lambda x, fc: fc(x).cummax(-1).values, nn.Linear(8, 8))
    fast = fb.optimize(model, torch.randn(4, 8), precision=torch.bfloat16)
    (scan,) = (node for node in fast.symbol.nodes if "cummax" in node.op)
    assert scan.inputs[0].dtype == F32
    x = torch.randn(5, 8)
    torch.testing.assert_close(fast(x), model(x), atol=0.03, rtol=0)
    assert torch.equal(pickle.loads(pickle.dumps(fast))(x), fast(x))


@pytest.mark.parametrize(
    "low", [torch.float16, np.float16, np.dtype("float16"), torch.bfloat16, "bfloat16"]
)
def test_every_op_is_in_exactly_one_list(low):
    plain = (
        amp.list_lp16_ops,
        amp.list_fp32_ops,
        amp.list_lp16_fp32_ops,
        amp.list_widest_type_cast,
    )
    listed = [op for function in plain for op in function(low)]
    listed += {op for op, _, _ in amp.list_conditional_fp32_ops(low)}
    assert sorted(listed) == sorted(OPS)


@pytest.fixture(scope="module")
def symbol():
    return fb.capture(nn.Sequential(nn.Linear(4, 4)), torch.randn(2, 4)).get_backend_symbol(
        "ONEDNN"
    )


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"target_dtype": "float32"}, ValueError, "float16 or bfloat16, not 'float32'"),
        ({"target_dtype": torch.int8}, ValueError, "not torch.int8"),
        ({"fp32_ops": "relu"}, TypeError, "fp32_ops must be a list of strings"),
        ({"target_dtype_ops": [1]}, TypeError, "target_dtype_ops must be a list of strings"),
        ({"excluded_sym_names": "linear_0"}, TypeError, "excluded_sym_names must be a list"),
        ({"data_names": ["inptu"]}, ValueError, "no input 'inptu'. Did you mean input"),
        ({"widest_dtype_ops": ["concta"]}, ValueError, "no op 'concta'. Did you mean concat"),
        ({"fp32_ops": ["relu"], "target_dtype_ops": ["relu"]}, ValueError, "'relu' is in both"),
        (
            {"fp32_ops": ["elu"], "conditional_fp32_ops": [("elu", "alpha", [1])]},
            ValueError,
            "in both",
        ),
        (
            {"conditional_fp32_ops": [("gelu", "approximate")]},
            TypeError,
            r"\(op, attribute, \[values\]\)",
        ),
        ({"conditional_fp32_ops": [("gelu", "approximate", "tanh")]}, TypeError, "not .'gelu'"),
        ({"conditional_fp32_ops": ("gelu", "approximate", ["tanh"])}, TypeError, "not 'gelu'"),
        ({"conditional_fp32_ops": [("gelu", "kind", ["a"])]}, ValueError, "no attribute 'kind'"),
    ],
)
def test_bad_arguments_are_named(symbol, arguments, error, message):
    with pytest.raises(error, match=message):
        amp.convert_symbol(symbol, **{"target_dtype": "bfloat16", **arguments})


def test_an_unknown_excluded_name_is_a_warning_and_the_lists_are_not_changed(symbol, caplog):
    arguments = {
        "excluded_sym_names": [f"{FC}_7"],
        "fp32_ops": ["exp"],
        "target_dtype_ops": ["linear"],
    }
    before = copy.deepcopy(arguments)
    assert (FC, "bfloat16") in types(amp.convert_symbol(symbol, "bfloat16", **arguments))
    assert f"'{FC}_7' matches no node or module. The nearest: {FC}_0" in caplog.text
    assert arguments == before


def test_converting_twice_changes_nothing_more(symbol):
    once = amp.convert_symbol(symbol, "bfloat16")
    assert types(amp.convert_symbol(once, "bfloat16")) == types(once)


def test_a_bound_that_the_target_dtype_cannot_hold_keeps_its_clamp_in_float32():
    lowest = torch.finfo(torch.float32).min
    model = randomise(Lambda(lambda x, fc: fc(x).clamp(min=lowest), nn.Linear(8, 8)))
    symbol = converted(model, torch.randn(3, 8), "float16", fused=False)
    assert [node.dtype for node in symbol.nodes if node.op == "clamp"] == [F32]


def test_a_disabled_pattern_is_undone_where_its_node_took_in_a_cast():
    symbol = converted(randomise(nn.Linear(8, 8)), torch.randn(3, 8))
    assert symbol.nodes[-1].attrs["out_dtype"] == F32
    counts = symbol.bind(disable_patterns=["fully_connected"]).symbol.op_counts()
    assert (counts[FC], counts["linear"]) == (0, 1)


def test_a_number_that_is_stacked_with_low_values_gets_one_type_with_them():
    symbol = converted(
        lambda x: torch.stack([x @ x, torch.tensor(2.0)]), torch.randn(8), fused=False
    )
    (stack,) = (node for node in symbol.nodes if node.op == "stack")
    assert {x.dtype for x in (stack, *stack.inputs)} == {F32}
