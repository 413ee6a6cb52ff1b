"""Angles, and blocks that turn autocast off, keep float32 in every low precision."""

import math

import pytest
import torch
from torch import nn

import fusion_backend as fb
from tests.helpers import Lambda, randomise
from tests.patterns.tools import each
from tests.quantization.tools import error_of

PRECISIONS = ("bfloat16", "float16", "int8")
ANGLES, AUTOCAST = "its results become angles", "the model turns autocast off for it"
RATES = 1 / 10000 ** (torch.arange(32) / 32)


@pytest.fixture(autouse=True)
def _no_grad():
    with torch.no_grad():
        yield


def lowered(symbol, precision, *inputs):
    """Step by step, so that a model is captured once for all precisions."""
    if precision == "int8":
        return fb.quantization.quantize_symbol(symbol, [inputs]).bind(backend="ONEDNN_QUANTIZE")
    fused = symbol if symbol.report().backends else symbol.get_backend_symbol()
    return fb.amp.convert_symbol(fused, precision).bind(backend="ONEDNN_AMP")


def kept(fast, reason):
    """The modules of the layers that the report says keep float32 for this reason."""
    names = {x.node for x in fast.report().declined if x.reason == reason}
    return [x.module_path for x in fast.symbol.nodes if x.name in names]


def waves(angles):
    return torch.cat([angles.sin(), angles.cos()], -1)


def fc(inputs=32, outputs=32):
    return nn.Linear(inputs, outputs)


# Each gets positions of shape [batch, 40, 1].
FEATURES = {
    "rotary": (lambda t: waves(torch.cat([x := (RATES[None, :, None] @ t.mT).mT, x], -1)),),
    "einsum": (lambda t: waves(torch.einsum("bti,j->btj", t, RATES)),),
    "product with a constant": (lambda t: waves(2 * math.pi * (t @ RATES[None])),),
    "linear": (lambda t, a: waves(a(t)), fc(1)),
    "linear beside itself": (lambda t, a: torch.cat([(x := a(t)) / 5000, x.sin()], -1), fc(1)),
    "conv": (lambda t, a: waves(a(t.mT)), nn.Conv1d(1, 8, 3)),
    "two projections": (lambda t, a, b: waves(b(torch.cat([a(t), t], -1))), fc(1, 7), fc(8)),
    "wrapped": (lambda t, a: waves(a(t).abs() % (2 * math.pi)), fc(1)),
    "polar": (lambda t, a: torch.view_as_real(torch.polar(torch.ones(32), a(t))), fc(1)),
    "complex exp": (lambda t, a: torch.view_as_real(torch.exp(1j * a(t))), fc(1)),
    "tan": (lambda t, a: a(t / 10).tan().atan().square(), fc(1)),
}


@pytest.mark.sampled(3)
@pytest.mark.parametrize("parts", **each(FEATURES))
def test_angles_are_not_rounded(parts):
    model, t = randomise(Lambda(*parts)), 5000 * torch.rand(2, 40, 1)
    symbol = fb.capture(model, t)
    for precision in PRECISIONS:
        assert error_of(lowered(symbol, precision, t)(t), model(t)) < 2e-3, precision


def test_a_table_of_angles_is_not_stored_in_int8():
    table, ids = nn.Embedding(20, 16), torch.arange(20)
    table.weight *= 100
    model = Lambda(lambda ids, table: waves(table(ids)), table)
    symbol = fb.capture(model, ids)
    fast = fb.quantization.quantize_symbol(symbol, [ids], quantize_embeddings=True).bind()
    assert error_of(fast(ids), model(ids)) < 1e-4


def residual(x, a, b, c, d):
    for first, second in ((a, b), (c, d)):
        x = x + second(first(x).relu())
    return waves(x)


def snake(x, *layers):
    for layer in layers:
        x = layer(x).relu() if layer is layers[0] else (y := layer(x)) + y.sin() ** 2
    return x


AROUND = {
    "before and after": (lambda x, a, b, c, d: d(waves(c(b(a(x).relu()).relu()))[:, ::2]), [2]),
    "beside": (lambda x, a, b, c, d: d(a(x) * (y := b(x)).cos() + c(x) * y.sin()), [1]),
    "a residual stream": (residual, [3]),
    "an activation with a sine in it": (snake, []),
    "no angle": (lambda x, a, b, c, d: d(c(b(a(x))).tanh()), []),
}


@pytest.mark.sampled(2)
@pytest.mark.parametrize(("function", "expected"), **each(AROUND))
def test_the_network_around_an_angle_is_still_rounded(function, expected):
    model, x = randomise(Lambda(function, fc(), fc(), fc(), fc())), torch.randn(64, 32)
    symbol = fb.capture(model, x)
    for precision in PRECISIONS:
        fast = lowered(symbol, precision, x)
        assert kept(fast, ANGLES) == [f"part_{index}" for index in expected]
        assert 1e-5 < error_of(fast(x), model(x)) < 0.06


@pytest.mark.parametrize("name", ["Llama", pytest.param("ModernBert", marks=pytest.mark.slow)])
def test_rotary_positions_of_transformers(name):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "vocab_size": 50}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2}
    config = getattr(transformers, f"{name}Config")(
        **sizes, **heads, pad_token_id=0, use_cache=False
    )
    model = randomise(getattr(transformers, f"{name}Model")(config))
    call = {"input_ids": torch.randint(50, (1, 24)), "position_ids": torch.arange(2000, 2024)[None]}
    fast = fb.optimize(model, (), call, precision="bfloat16", dynamic_shapes={})
    assert set(kept(fast, ANGLES)) <= {"rotary_emb"}  # in some releases, it has a matmul
    assert 1e-4 < error_of(fast(**call)[0], model(**call)[0]) < 0.02


def guarded(x, a, b, c, d):
    """The third layer takes a small difference of large numbers."""
    x = a(x).relu()
    with torch.autocast("cpu", enabled=False):
        x = c(b(x.float()) + 1000)
    return d(x.tanh())


def nested(*parts):
    with torch.autocast("cuda"):  # which torch turns off where there is no GPU
        return guarded(*parts)


def with_guard(function=guarded):
    model = randomise(Lambda(function, fc(), fc(), fc(), fc()))
    model.part_2.weight -= model.part_2.weight.mean(1, keepdim=True)
    return model, torch.randn(64, 32)


@pytest.mark.filterwarnings("ignore:CUDA is not available")
@pytest.mark.parametrize("function", [guarded, nested])
def test_a_block_that_turns_autocast_off_is_not_rounded(function):
    model, x = with_guard(function)
    symbol = fb.capture(model, x)
    for precision in PRECISIONS:
        fast = lowered(symbol, precision, x)
        assert len(kept(fast, AUTOCAST)) == 2
        assert 1e-5 < error_of(fast(x), model(x)) < 0.04


def test_a_block_that_turns_autocast_on_is_not_marked():
    def forward(x, a):
        with torch.autocast("cpu"):
            return a(x)

    symbol = fb.capture(randomise(Lambda(forward, fc())), torch.randn(4, 32))
    assert not any(node._autocast_off for node in symbol.nodes)


def test_a_layer_in_the_block_is_not_merged_with_its_twin_outside():
    def forward(x, a):
        outside = a(x)
        with torch.autocast("cpu", enabled=False):
            return outside, a(x)

    model, x = randomise(Lambda(forward, fc())), torch.randn(8, 32)
    outside, inside = fb.optimize(model, x, precision="bfloat16")(x)
    assert error_of(inside, model(x)[1]) < 1e-6 < error_of(outside, model(x)[0])


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_the_block_is_seen_in_a_program_a_saved_model_and_torch_compile(tmp_path):
    model, x = with_guard()
    program = torch.export.export(model, (x,))
    torch.export.save(program, tmp_path / "model.pt2")
    fb.optimize(program).save(tmp_path / "model.fused")
    assert not any("forward" in vars(module) for module in program.graph_module.modules())

    torch.compiler.reset()
    for fast in (
        fb.optimize(tmp_path / "model.pt2", precision="bfloat16"),
        lowered(fb.load(tmp_path / "model.fused").symbol, "bfloat16"),
        torch.compile(model, backend="fusion", options={"precision": "bfloat16"}),
    ):
        assert 1e-4 < error_of(fast(x), model(x)) < 0.02
