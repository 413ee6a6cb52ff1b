"""Which nodes become int8, and what they then compute."""

import math
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.nn import functional

import fusion_backend as fb
from fusion_backend.quantization import quantize_symbol
from fusion_backend.runtime import program
from tests.helpers import needs_onednn
from tests.patterns.tools import CONV, FC, each, rows
from tests.quantization.tools import Case, dtypes_of, error_of, has_kernels, reasons_of, steps_of

pytestmark = has_kernels
LOOKUPS = "sg_slice_split_embedding_concat"


def apply(x, *layers):
    return nn.Sequential(*layers)(x)


@pytest.fixture(scope="module")
def mlp():
    layers = nn.Linear(21, 70), nn.ReLU(), nn.Linear(70, 40), nn.GELU(), nn.Linear(40, 9)
    return Case(apply, *layers, draw=rows((21,)))


@pytest.fixture(scope="module")
def residual():
    def net(x, stem, norm, a, b, head):
        x = functional.max_pool2d(norm(stem(x)).relu(), 3, 2, 1)
        x = (b(a(x).relu()) + x).relu()
        return head(functional.avg_pool2d(x, 2))

    convs = nn.Conv2d(16, 8, 1), nn.Conv2d(8, 16, 3, padding=1), nn.Conv2d(16, 5, 1)
    stem = nn.Conv2d(3, 16, 5, 2, 2), nn.BatchNorm2d(16)
    return Case(net, *stem, *convs, draw=rows((3, 16, 16)))


@pytest.mark.parametrize("dtype", ["uint8", "int8"])
def test_data_stays_bytes_from_layer_to_layer(mlp, dtype):
    fast = mlp.check(quantized_dtype=dtype, tolerance=0.05)
    assert dtypes_of(fast) == [("quantize", dtype), (FC, dtype), (FC, dtype), (FC, "float32")]
    assert [detail for _, detail in steps_of(fast)] == [
        *("quantize", "linear + relu + quantize", "linear + gelu + quantize", "linear")
    ]
    assert [x.name for x in fast.symbol.nodes[1:]] == [x.name for x in mlp.sym.nodes]


def test_steps_stand_alone_until_they_are_folded(mlp):
    sym = quantize_symbol(mlp.sym, mlp.batches)
    assert sym.op_counts() == {"quantize": 3, FC: 3}
    (x,) = mlp.draw(9)
    assert error_of(mlp.check(sym)(x), mlp.quantized().bind()(x)) < 2e-3


@pytest.mark.parametrize("pattern", ["fully_connected", "folded_quantize"])
def test_a_pattern_that_is_rolled_back_stays_int8(mlp, pattern):
    fast = mlp.check(mlp.quantized().bind(disable_patterns=[pattern]).symbol)
    assert fast.symbol.op_counts()["quantize"] == 3
    assert [kernel for kernel, _ in steps_of(fast)].count("int8_layer") == 3


def test_unfused_layers_are_quantized_where_they_stand(mlp):
    sym = mlp.sym.get_backend_symbol("ONEDNN", disable_patterns=["fully_connected"])
    fast = mlp.check(quantize_symbol(sym, mlp.batches))
    assert fast.symbol.op_counts()["dequantize_rows"] == fast.symbol.op_counts()["linear"] == 3


def test_no_float_weight_is_kept(mlp):
    assert len(pickle.dumps(mlp.quantized())) < 0.7 * len(pickle.dumps(mlp.sym))


def test_scales_for_each_row_need_no_data_and_never_clip(mlp):
    fast = mlp.check(quantize_symbol(mlp.sym, calib_mode="none"))
    assert dtypes_of(fast) == [(FC, "float32")] * 3
    x = torch.randn(4, 21) * torch.tensor([[1e-3], [1], [1e3], [1e6]])
    assert max(map(error_of, fast(x), mlp.model(x).detach())) < 0.05


@pytest.mark.parametrize("mode", ["naive", "none"])
@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_a_row_that_is_not_finite_gives_no_number_and_harms_no_other(mlp, mode, value):
    fast, (x,) = mlp.quantized(calib_mode=mode).bind(), mlp.draw(5)
    before = fast(x)
    x[2, 7] = value
    after = fast(x)
    assert not after[2].isfinite().any()
    assert error_of(after[[0, 1, 3, 4]], before[[0, 1, 3, 4]]) < 0.01


def with_nan(case, batch=5):
    (x,) = case.draw(batch)
    x[: batch // 2, 0] = math.nan
    return x


def test_a_known_plan_that_meets_a_nan_does_not_run_again(mlp, monkeypatch):
    fast, x = mlp.quantized().bind(), with_nan(mlp)
    expected = fast(x)
    monkeypatch.setattr(fast._program, "run", None)
    for actual in (fast(x), *fast._call_flat([x])):
        torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


def test_threads_that_meet_a_nan_together_widen_the_weights_once(mlp, monkeypatch):
    sym, x, barrier = mlp.quantized(), with_nan(mlp), threading.Barrier(3, timeout=60)
    alone, raced = sym.bind(), sym.bind()
    alone(x)

    def prepare(*args, original=program.prepare, **kwargs):
        barrier.wait()
        return original(*args, **kwargs)

    monkeypatch.setattr(program, "prepare", prepare)
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(raced, [x] * 3))
    assert len(raced._context._cache) == len(alone._context._cache)


def test_a_nan_adds_no_note(mlp):
    sym = mlp.quantized(excluded_sym_names=["part_4"])
    fast = fb.amp.convert_symbol(sym, "float16").bind()
    notes = fast.report().notes
    fast(with_nan(mlp))
    assert len(notes) == 1
    assert fast.report().notes == notes


def test_after_a_nan_sizes_that_depend_on_data_are_found_anew():
    def net(x, *layers):
        return apply(x[torch.rand_like(x[:, 0]) > 0.5], *layers)

    case = Case(net, nn.Linear(8, 8), draw=rows((8,)))
    fast = case.quantized().bind()
    for _ in range(3):
        is_nan = fast(with_nan(case, 400)).isnan().any(1)
        assert 0.4 < is_nan.float().mean() < 0.6


def test_empty_batch_and_strided_input(mlp):
    fast, (x,) = mlp.quantized().bind(), mlp.draw(6)
    assert fast(x[:0]).shape == (0, 9)
    assert torch.equal(fast(x.T.contiguous().T), fast(x))
    assert (fast(x.numpy()) == fast(x).numpy()).all()


@pytest.mark.parametrize("dtype", ["uint8", "int8"])
def test_pooling_and_the_residual_sum_stay_bytes(residual, dtype):
    fast = residual.check(quantized_dtype=dtype, tolerance=0.06)
    ops = ["quantize", CONV, "max_pool", CONV, CONV, "sg_quantized_pooling"]
    assert dtypes_of(fast) == [*((op, dtype) for op in ops), (CONV, "float32")]
    assert ("int8_layer", "conv + dequantize + add + relu + quantize") in steps_of(fast)
    assert ("pool", "int8 max_pool") in steps_of(fast)


@pytest.mark.parametrize("rank", [1, 2, 3])
@pytest.mark.parametrize("kind", ["MaxPool", "AdaptiveMaxPool"])
def test_torch_pools_bytes_too(kind, rank):
    conv, pool = getattr(nn, f"Conv{rank}d"), getattr(nn, f"{kind}{rank}d")
    case = Case(apply, conv(4, 8, 1), pool(2), conv(8, 4, 1), draw=rows((4, *[5] * rank)))
    fast, (inputs,) = case.check(), case.draw(3)
    assert any("max_pool" in op and dtype == "uint8" for op, dtype in dtypes_of(fast))
    torch.testing.assert_close(
        fast.symbol.bind(backend="NONE")(inputs), fast(inputs), atol=0.05, rtol=0
    )


def test_an_excluded_layer_and_the_cheap_ops_beside_it_keep_float32(residual):
    fast = residual.check(excluded_sym_names=["part_0"], excluded_op_names=["avg_pool"])
    assert {("max_pool", "float32"), ("avg_pool", "float32")} <= set(dtypes_of(fast))
    assert reasons_of(fast) == ["it is excluded"]


def test_convolutions_have_no_scales_for_each_row(residual):
    sym = quantize_symbol(residual.sym, calib_mode="none")
    assert set(reasons_of(sym)) == {"a convolution needs calibrated scales"}
    assert str(sym) == str(residual.sym)


CONVS = {
    "1d, dilated": (nn.Conv1d(5, 7, 3, dilation=2, padding=3), (5, 11)),
    "strided 1x1": (nn.Conv2d(8, 70, 1, 2, bias=False), (8, 5, 7)),
    "unpadded": (nn.Conv2d(3, 4, (2, 3), (2, 1)), (3, 7, 6)),
    "even, same": (nn.Conv2d(6, 4, 2, padding="same"), (6, 4, 5)),
    "3d": (nn.Conv3d(2, 3, 3, (1, 2, 1), 1, (2, 1, 1)), (2, 5, 4, 3)),
}


@pytest.mark.filterwarnings("ignore:Using padding")
@pytest.mark.parametrize(("conv", "shape"), **each(CONVS))
def test_convolution(conv, shape):
    fast = Case(apply, conv, draw=rows(shape)).check()
    assert ("int8_layer", "conv") in steps_of(fast)


DEPTHWISE = {
    "3x3": (nn.Conv2d(96, 96, 3, padding=1, groups=96), (96, 7, 6)),
    "strided, dilated": (nn.Conv2d(70, 70, (5, 2), 2, 0, (1, 2), groups=70), (70, 9, 8)),
    "1-D": (nn.Conv1d(64, 64, 7, padding=3, groups=64, bias=False), (64, 11)),
}


@pytest.mark.sampled(2)
@pytest.mark.parametrize("dtype", ["uint8", "int8"])
@pytest.mark.parametrize(("conv", "shape"), **each(DEPTHWISE))
def test_depthwise_convolution(conv, shape, dtype):
    fast = Case(apply, conv, draw=rows(shape)).check(quantized_dtype=dtype)
    assert ("int8_layer", "depthwise conv") in steps_of(fast)


def test_a_depthwise_layer_takes_channels_of_any_range_and_passes_on_bytes():
    """With one scale for all, the small channels would be rounded away."""
    sizes = torch.logspace(-2, 2, 64).reshape(64, 1, 1)
    layers = nn.Conv2d(64, 64, 3, padding=1, groups=64), nn.ReLU6(), nn.Conv2d(64, 8, 1)
    case = Case(apply, *layers, draw=lambda batch: (torch.randn(batch, 64, 5, 5) + 1) * sizes)
    layers[0].weight.data /= sizes[..., None]
    case.sym = fb.capture(case.model, case.draw(3)).get_backend_symbol("ONEDNN")
    assert ("int8_layer", "depthwise conv + clamp + quantize") in steps_of(case.check())


GROUPED = {
    "ResNeXt's first": (nn.Conv2d(128, 128, 3, padding=1, groups=32), (128, 7, 6)),
    "groups across panels": (nn.Conv2d(120, 135, 3, 2, groups=5), (120, 9, 8)),
    "groups of several panels": (nn.Conv2d(16, 300, 1, groups=2, bias=False), (16, 3, 4)),
    "odd starts": (nn.Conv1d(13, 13 * 7, 3, dilation=2, padding=1, groups=13), (13, 11)),
    "deep, with a last panel that reads past the groups": (
        nn.Conv1d(480, 80, 128, groups=5),
        (480, 130),
    ),
    "pairs": (nn.Conv3d(30, 75, 2, groups=15), (30, 3, 4, 3)),
}


@pytest.mark.parametrize("dtype", ["uint8", "int8"])
@pytest.mark.parametrize(("conv", "shape"), **each(GROUPED))
def test_grouped_convolution(conv, shape, dtype):
    fast = Case(apply, conv, draw=rows(shape)).check(quantized_dtype=dtype)
    assert ("int8_layer", "grouped conv") in steps_of(fast)


def test_a_grouped_layer_takes_channels_of_any_range_and_passes_on_bytes():
    sizes = torch.logspace(-2, 2, 64).reshape(64, 1, 1)
    layers = nn.Conv2d(64, 32, 3, padding=1, groups=8), nn.ReLU(), nn.Conv2d(32, 8, 1)
    case = Case(apply, *layers, draw=lambda batch: (torch.randn(batch, 64, 5, 5) + 1) * sizes)
    layers[0].weight.data /= sizes.reshape(8, 8, 1, 1).repeat_interleave(4, 0)
    case.sym = fb.capture(case.model, case.draw(3)).get_backend_symbol("ONEDNN")
    assert ("int8_layer", "grouped conv + relu + quantize") in steps_of(case.check())


def test_what_has_no_kernel_stays_float32_with_its_reason():
    grouped = [nn.Conv2d(34, 34, 3, padding=1, groups=groups) for groups in (2, 17, 34)]
    layers = *grouped, nn.ConvTranspose2d(34, 8, 2), nn.Conv2d(8, 4, 1)
    fast = Case(apply, *layers, draw=rows((34, 5, 5))).check()
    assert reasons_of(fast) == [
        "each group needs 1, 2, 4 or a multiple of 8 inputs for int8, not 17",
        "a convolution of so many small groups is faster in float32",
        "a depthwise convolution of so few channels is faster in float32",
        "a transposed convolution has no int8 kernel",
    ]


@pytest.fixture(scope="module")
def branches():
    def net(x, a, b, c):
        joined = torch.cat([a(x).relu(), 5 * b(x)], 1)
        return functional.max_pool2d(c(joined), 2)

    convs = nn.Conv2d(4, 8, 1), nn.Conv2d(4, 5, 1), nn.Conv2d(13, 6, 1)
    return Case(net, *convs, draw=rows((4, 4, 4)))


def test_the_inputs_of_a_concat_share_a_scale_and_are_written_in_place(branches):
    fast = branches.check(tolerance=0.06)
    assert ("sg_onednn_concat", "uint8") in dtypes_of(fast)
    writers = [x.subgraph.nodes[-1] for x in fast.symbol.nodes if "out_dtype" in x.attrs]
    assert len(writers) == 2
    assert writers[0].attrs == writers[1].attrs
    assert not any("concat" in detail for _, detail in steps_of(fast))


@pytest.mark.parametrize(("mode", "dtype"), [("smart", "float32"), ("full", "uint8")])
def test_a_cheap_op_after_the_last_layer_is_int8_only_in_full(branches, mode, dtype):
    assert ("max_pool", dtype) in dtypes_of(branches.check(quantize_mode=mode, tolerance=0.06))


def test_a_sum_of_its_own_reads_bytes():
    def net(x, a, b, c, d):
        y, z = a(x), b(x)
        return torch.stack([c(y + z), d(y), d(z)])

    case = Case(net, *(nn.Linear(8, 8) for _ in range(4)), draw=rows((8,)))
    assert ("sg_quantized_sum", "uint8") in dtypes_of(case.check(tolerance=0.06))


def test_post_ops_that_the_kernel_lacks_follow_it():
    def net(x, gate, a, b):
        return b((a(x).relu() * gate).sin())

    case = Case(net, nn.Linear(8, 12), nn.Linear(12, 4), draw=rows((3, 8), (1, 12)))
    assert ("elementwise", "mul sin quantize") in steps_of(case.check())


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["naive", "none"])
@needs_onednn
def test_attention_projections_are_merged_and_the_mask_is_untouched(mode):
    def net(x, mask, q, k, v):
        return functional.scaled_dot_product_attention(q(x), k(x), v(x), mask)

    def draw(batch):
        return torch.randn(batch, 6, 16), torch.full((batch, 6, 6), -math.inf).triu(1)

    case = Case(net, *(nn.Linear(16, 16) for _ in range(3)), draw=draw)
    fast = case.check(calib_mode=mode, quantize_mode="full")
    (layer,) = (detail for kernel, detail in steps_of(fast) if kernel == "int8_layer")
    assert "3 sibling layers merged" in layer
    assert fast.symbol.nodes[-1].inputs[-1].op == "input"


@pytest.fixture(scope="module")
def wide_and_deep():
    def net(x, a, b, wide, deep):
        ids = x[:, :2].long()
        joined = torch.cat([x[:, 2:], a(ids[:, 0]), b(ids[:, 1])], 1)
        return deep(joined) + wide(ids).sum(1)

    def draw(batch):
        return torch.cat([torch.randint(900, (batch, 2)), 1000 * torch.rand(batch, 3)], 1)

    tables = nn.Embedding(900, 12), nn.Embedding(900, 40), nn.Embedding(900, 6)
    case = Case(net, *tables, nn.Linear(55, 6), draw=draw)
    with torch.no_grad():
        case.model.part_3.weight[:, :3] /= 1000
    case.sym = fb.capture(case.model, case.draw(3)).get_backend_symbol("ONEDNN")
    return case


@pytest.mark.parametrize("stores", [False, True])
def test_lookups_write_bytes_and_raw_columns_do_not_drown_them(wide_and_deep, stores):
    fast = wide_and_deep.check(quantize_embeddings=stores, tolerance=0.03)
    assert "quantize" not in fast.symbol.op_counts()
    assert [kernel for kernel, _ in steps_of(fast)].count("elementwise") == 0
    assert any(detail.endswith("written as int8") for _, detail in steps_of(fast))
    assert (len(pickle.dumps(fast.symbol)) < 100_000) == stores
    with pytest.raises(fb.IdOutOfRangeError, match="id 900 is outside table 'part_1'"):
        fast(torch.tensor([[0, 900.0, 1, 1, 1]]))


def test_a_nan_does_not_widen_the_tables(wide_and_deep):
    fast, (x,) = wide_and_deep.quantized(quantize_embeddings=True).bind(), wide_and_deep.draw(3)
    before = fast(x)
    x[1, 3] = math.nan
    after = fast(x)
    assert after[1].isnan().all()
    assert error_of(after[::2], before[::2]) < 0.01
    lookups = [x for x in fast._program.emulation._graph.nodes if x.op.endswith("embedding")]
    assert {x.inputs[0].dtype for x in lookups} == {"int8"}


def test_ragged_bags_read_an_int8_table():
    def draw(batch):
        return torch.randint(500, (3 * batch,)), torch.arange(batch) * 2

    case = Case(lambda ids, starts, bag: bag(ids, starts), nn.EmbeddingBag(500, 20), draw=draw)
    fast = case.check(quantize_embeddings=True, tolerance=0.01)
    assert len(pickle.dumps(fast.symbol)) < 20_000


def test_a_layer_whose_results_become_ids_keeps_float32():
    def net(x, pick, table, head):
        return head(table((pick(x).sigmoid() * 999).long()).flatten(1))

    case = Case(net, nn.Linear(4, 2), nn.Embedding(1000, 8), nn.Linear(16, 4), draw=rows((4,)))
    assert reasons_of(case.check(quantize_mode="full")) == ["its results become ids"]
