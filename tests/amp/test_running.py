"""Low precision at run time: the exact roundings, on this CPU's kernels or emulated."""

import copy
import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest
import torch
from torch import nn

import fusion_backend as fb
from fusion_backend.runtime import low_precision
from fusion_backend.testing import check_fusion
from tests.differential.recorder import in_place_of_export
from tests.helpers import LIBRARY, Lambda, needs_onednn, randomise

FC = "sg_onednn_fully_connected"
DTYPES = [torch.bfloat16, torch.float16]

pytestmark = needs_onednn


@pytest.fixture(params=["emulated", "stored low"])
def mode(request, monkeypatch):
    """Stored low, a layer takes oneDNN's kernel if the CPU has one, or else widens its source."""
    monkeypatch.setattr(low_precision, "has_kernels", lambda *_: request.param == "stored low")


def assert_same_rounding(ours, theirs, dtype):
    """A sum in another order may round the other way, but only now and then."""
    scale = float(theirs.abs().max())
    assert ((ours - theirs).abs() <= 1e-5 * scale).float().mean() > 0.9
    torch.testing.assert_close(ours, theirs, rtol=0, atol=2 * torch.finfo(dtype).eps * scale)


def rounded_copy(model, dtype):
    return copy.deepcopy(model).to(dtype).float()


@pytest.mark.sampled(2)
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("batch", [1, 70])
@torch.no_grad()
def test_layers_round_their_inputs_and_their_result_and_nothing_between(mode, dtype, batch):
    model = randomise(
        nn.Sequential(nn.Linear(24, 40), nn.Tanh(), nn.Linear(40, 40), nn.ReLU(), nn.Linear(40, 64))
    )
    x, low = torch.randn(batch, 24), rounded_copy(model, dtype)
    hidden = low[2:4](low[:2](x.to(dtype).float()).to(dtype).float())
    ours = fb.optimize(model, x, precision=dtype)(x)
    assert_same_rounding(ours, low[4](hidden.to(dtype).float()), dtype)
    assert (ours - model(x)).abs().max() > 1e-5


@pytest.mark.parametrize("dtype", DTYPES)
@torch.no_grad()
def test_convolutions_with_a_residual_a_pool_and_a_concat(mode, dtype):
    def forward(x, a, b, c, cast=lambda x: x):
        y = cast(a(cast(x)).relu())
        z = nn.functional.max_pool2d(cast((b(y) + y).relu()), 2)
        return c(torch.cat([z, z], 1))

    convs = nn.Conv2d(3, 16, 3), nn.Conv2d(16, 16, 3, padding=1, groups=2), nn.Conv2d(32, 8, 1)
    model, x = randomise(Lambda(forward, *convs)), torch.randn(2, 3, 12, 12)
    fast = fb.optimize(model, x, precision=dtype)
    expected = forward(x, *rounded_copy(model, dtype).children(), lambda x: x.to(dtype).float())
    assert_same_rounding(fast(x), expected, dtype)
    assert not fast.report().torch_ops


@pytest.mark.parametrize("dtype", DTYPES)
@torch.no_grad()
def test_folded_tables_keep_the_rounding(mode, dtype):
    def forward(x, table, fc):
        return fc(torch.cat([table(x[:, 0].long()), x[:, 1:]], 1))

    model = randomise(Lambda(forward, nn.Embedding(3000, 32), nn.Linear(35, 64)))
    x = torch.cat([torch.randint(3000, (9, 1)), torch.randn(9, 3)], 1)
    low_x = torch.cat([x[:, :1], x[:, 1:].to(dtype).float()], 1)
    assert_same_rounding(
        fb.optimize(model, x, precision=dtype)(x), rounded_copy(model, dtype)(low_x), dtype
    )


def test_a_nan_stays_in_its_row(mode):
    model = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 4))
    x = torch.randn(70, 8)
    x[1, 2] = torch.nan
    result = fb.optimize(model, x, precision="bfloat16")(x)
    assert (
        result.isnan().all(1).nonzero().tolist()
        == result.isnan().any(1).nonzero().tolist()
        == [[1]]
    )


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("channels", "groups"), [(1, 1), (3, 1), (19, 1), (6, 6), (6, 2)])
@torch.no_grad()
def test_a_nan_does_not_spread_from_beside_an_odd_channel(mode, dtype, channels, groups):
    layers = [nn.Conv1d(channels, 12, size, groups=groups) for size in (1, 2)]
    layers += [nn.ConvTranspose1d(channels, 12, 2, 2, 0, more, groups) for more in (0, 1)]
    model, x = Lambda(lambda x, *parts: [f(x) for f in parts], *layers), torch.ones(2, channels, 5)
    with in_place_of_export():
        fast = fb.optimize(model, x, precision=dtype, dynamic_shapes={})
    x[1, 0, 0] = x[1, -1, 3] = torch.nan
    for ours, theirs in zip(fast(x), model(x), strict=True):
        torch.testing.assert_close(ours, theirs, rtol=0, atol=0.05, equal_nan=True)


def test_emulation_is_said_once_and_in_the_report_and_strict_refuses_it(monkeypatch, caplog):
    monkeypatch.setattr(low_precision, "has_kernels", lambda *_: False)
    low_precision._warn_once.cache_clear()
    fast = fb.optimize(nn.Linear(4, 4), torch.randn(2, 4), precision="bfloat16")
    assert "bfloat16 is emulated" in str(fast.symbol.bind().report())
    assert caplog.text.count("no faster than float32") == 1
    with pytest.raises(fb.FusionError, match="strict is on, and bfloat16 is emulated"):
        fast.symbol.bind(strict=True)


@pytest.mark.parametrize("cap", ["AVX2", "AVX512_CORE_VNNI"])
def test_a_cpu_without_bfloat16_runs_it_and_says_that_it_is_emulated(cap, tmp_path, monkeypatch):
    """Under the second cap oneDNN does offer kernels, which emulate it too."""
    model, x = randomise(nn.Linear(64, 64)), torch.randn(9, 64)
    fb.optimize(model, x, precision="bfloat16").save(tmp_path / "model.fused")
    np.save(tmp_path / "x.npy", x.numpy())
    script = """if True:
        import numpy, fusion_backend as fb
        numpy.save("y", fb.load("model.fused")(numpy.load("x.npy")))
    """
    monkeypatch.setenv("ONEDNN_MAX_CPU_ISA", cap)
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True)
    assert done.returncode == 0, done.stderr
    assert b"bfloat16 is emulated" in done.stderr
    expected = rounded_copy(model, torch.bfloat16)(x.bfloat16().float()).detach()
    assert_same_rounding(torch.tensor(np.load(tmp_path / "y.npy")), expected, torch.bfloat16)


@pytest.mark.parametrize("dtype", DTYPES)
def test_real_kernels_run_where_the_cpu_has_them(dtype):
    name = str(dtype).removeprefix("torch.")
    if not low_precision.has_kernels(LIBRARY, name):
        pytest.skip(f"this CPU has no {name} kernels")
    x = torch.randn(64, 64)
    fast = fb.optimize(
        nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 64)), x, precision=dtype
    )
    fast(x)
    steps = fast.report().kernels
    assert sum(f"{name} inner_product" in x.detail or "_bf16" in x.kernel for x in steps) == 2


@pytest.mark.sampled(3)
@pytest.mark.parametrize("dtype", DTYPES)
def test_a_model_that_is_in_half_precision_already(mode, dtype):
    def forward(ids, scale, table, layer, fc):
        return fc(layer(table(ids) * 0.3 + scale)).softmax(-1)

    layer = nn.TransformerEncoderLayer(16, 2, 32, activation="gelu", batch_first=True)
    model = randomise(Lambda(forward, nn.Embedding(50, 16), layer, nn.Linear(16, 4))).to(dtype)
    inputs = torch.randint(50, (3, 5)), torch.randn(3, 1, 16).to(dtype)
    expect = {FC: 5, "sg_onednn_attention": 1}
    check_fusion(model, inputs, expect=expect, tolerance=8 * torch.finfo(dtype).eps)


def test_numpy_gets_and_gives_bfloat16_as_numbers():
    fast = fb.optimize(lambda x: x * 2, torch.ones(3, dtype=torch.bfloat16))
    for _ in range(2):
        result = fast(np.array([1.5, -3], ml_dtypes.bfloat16))
        assert (result.dtype, result.tolist()) == (ml_dtypes.bfloat16, [3, -6])


def test_a_rounding_that_the_model_asks_for_is_never_fused_away():
    x = torch.randn(4, 8)
    check_fusion(
        lambda x: (x * 3).bfloat16().float() + 1, x, expect={"sg_elementwise": 1}, tolerance=0
    )


@pytest.mark.parametrize("precision", ["int4", "float64", None])
def test_another_precision_is_refused(precision):
    with pytest.raises(ValueError, match="precision must be"):
        fb.optimize(nn.Linear(4, 4), torch.randn(2, 4), precision=precision)


@pytest.mark.parametrize("dtype", DTYPES)
def test_the_models_own_cast_reads_the_rounded_value(mode, dtype):
    def forward(x):
        return (x.to(dtype) + 1).float()

    x = torch.randn(100)
    assert torch.equal(fb.optimize(forward, x)(x), forward(x))
