"""The rules for other processors, forced on the one at hand."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fusion_backend as fb
from fusion_backend import native
from fusion_backend.runtime import low_precision, processor
from fusion_backend.runtime.lowering.layers import probe
from tests.helpers import Lambda, randomise
from tests.runtime.lowering.layers.support import check, steps

pytestmark = pytest.mark.skipif(native.isa() == "portable", reason="oneDNN then runs each layer")


@pytest.fixture
def pretend(library, monkeypatch):
    def pretend(*features, isa="avx512_core_bf16"):
        monkeypatch.setattr(processor, "features", lambda: {*native.cpu_features(), *features})
        if "bf16" in library.isa or "amx" in library.isa:
            monkeypatch.setattr(library, "isa", isa)

    return pretend


@pytest.fixture
def needs_bfloat16(library):
    if not low_precision.has_kernels(library, "bfloat16") or native.isa() != "avx512":
        pytest.skip("it needs AVX-512 BF16")


def names(fast):
    return [kernel.kernel for kernel in fast.report().kernels]


@pytest.mark.parametrize(
    ("identity", "expected"),
    [
        (("AuthenticAMD", "26", "2"), {"measured", "idle_adders"}),
        (("GenuineIntel", "6", "106"), {"measured"}),
        (("GenuineIntel", "6", "143"), set()),
        (("aarch64",), set()),
    ],
)
def test_which_processors_have_rules(monkeypatch, identity, expected):
    monkeypatch.undo()
    monkeypatch.setattr(processor, "identity", lambda: identity)
    monkeypatch.setattr(native, "cpu_features", lambda: ["avx512"])
    assert processor.features() == {"avx512", *expected}


@pytest.mark.parametrize(("seconds", "leads"), [(0.5, True), (0.95, False), (2, False)])
def test_on_an_unknown_processor_a_measurement_decides(pretend, monkeypatch, seconds, leads):
    def measure(plans, really=probe.measure):
        return really(plans) | {"ours": 1, "oneDNN": seconds}

    pretend()
    monkeypatch.setattr(probe, "measure", measure)
    monkeypatch.setattr(probe, "onednn_leads", probe.onednn_leads.__wrapped__)
    model = nn.Sequential(nn.Linear(300, 64), nn.Linear(64, 40))
    fast = check(model, torch.randn(70, 300))
    assert steps(fast) == ["inner_product" if leads else "linear", "linear"]
    assert steps(check(model, torch.randn(3, 300))) == ["linear", "linear"]


def test_a_processor_with_rules_is_not_measured(pretend, monkeypatch):
    pretend("measured")
    monkeypatch.setattr(probe, "onednn_leads", lambda library: pytest.fail("it was measured"))
    assert steps(check(nn.Linear(300, 64), torch.randn(70, 300))) == ["linear"]


@pytest.mark.parametrize(
    ("features", "sides", "rows", "options", "is_paired"),
    [
        (["idle_adders"], (384, 432), 100, {}, True),
        (["idle_adders"], (384, 432), 100, {"safe_accumulation": True}, False),
        (["idle_adders"], (384, 432), 20, {}, False),
        (["idle_adders"], (384, 400), 100, {}, False),
        (["idle_adders"], (96, 432), 100, {}, False),
        ([], (384, 432), 100, {}, False),
    ],
)
def test_where_the_product_is_paired(pretend, features, sides, rows, options, is_paired):
    pretend("measured", *features)
    fast = check(
        nn.Sequential(nn.Linear(*sides), nn.GELU()), torch.randn(rows, sides[0]), **options
    )
    assert steps(fast) == ["linear + gelu"]
    assert names(fast)[0].endswith("_paired") == is_paired


def test_one_plan_is_plain_for_few_rows_and_paired_for_many(pretend):
    pretend("measured", "idle_adders")
    others = [torch.randn(rows, 384) for rows in (200, 0, 95, 96, 1)]
    check(nn.Linear(384, 384), torch.randn(5, 384), others=others)


@torch.no_grad()
def test_a_paired_layer_follows_an_update_of_its_rows(pretend):
    pretend("measured", "idle_adders")
    model, x = nn.Linear(384, 432), torch.randn(100, 384)
    fast = fb.optimize(model, x)
    ids, rows = torch.tensor([3, 400]), torch.randn(2, 384) * torch.tensor([[0.03], [1e4]])
    for _ in range(2):  # the second is written in place
        fast(x)
        model.weight[ids] = rows = rows.roll(1, 1)
        fast.update_rows("weight", ids, rows)
        error = (fast(x) - model(x)).abs() / model.weight.norm(dim=1)
        assert error.max() < 1e-5


def rounded(x):
    return x.bfloat16().float()


@torch.no_grad()
def test_bfloat16_stays_in_16_bits_between_our_layers(pretend, needs_bfloat16):
    def block(x, a, b, c, cast=lambda x: x):
        y = cast(a(cast(x)).relu())
        return a(cast((c(cast(F.gelu(b(y)))) + y).relu())[:, :19])

    convs = nn.Conv2d(19, 64, 1), nn.Conv2d(64, 35, 1), nn.Conv2d(35, 64, 1)
    model, x = randomise(Lambda(block, *convs)).bfloat16().float(), torch.randn(2, 19, 5, 7)
    expected = block(x, *model.children(), rounded)
    for isa, kernel in (("avx512_core_amx", "bfloat16 convolution"), ("avx512_core_bf16", "conv")):
        pretend("measured", isa=isa)
        fast = fb.optimize(model, x, precision="bfloat16")
        torch.testing.assert_close(fast(x), expected, rtol=0.01, atol=0.01)
        assert any(step.partition(" +")[0] == kernel for step in steps(fast))
    assert [step for step in steps(fast) if step.startswith("conv")] == [
        "conv + relu + cast",
        "conv + gelu + cast",
        "conv + cast + add + relu + cast",
        "conv",
    ]


@pytest.mark.parametrize(
    ("side", "isa", "on_onednn"),
    [(48, "amx", True), (48, "bf16", False), (256, "bf16", True), (9, "amx", False)],
)
def test_a_product_in_bfloat16(pretend, needs_bfloat16, side, isa, on_onednn):
    pretend("measured", isa=f"avx512_core_{isa}")
    a, b = rounded(torch.randn(5, side, side + 1)), rounded(torch.randn(5, side + 3, side + 1))
    free_batch = {"inputs": [{0: torch.export.Dim.AUTO}] * 2}
    model = Lambda(lambda a, b: a @ b.mT)
    fast = fb.optimize(model, (a, b), precision="bfloat16", dynamic_shapes=free_batch)
    a[1, 2, 0] = b[3, 1, 0] = torch.nan  # beside the odd last input of the row before
    for batch in (2, 5):
        ours, theirs = fast(a[:batch], b[:batch]), model(a[:batch], b[:batch])
        torch.testing.assert_close(ours, theirs, rtol=2**-8, atol=1e-4, equal_nan=True)
    assert any("bfloat16 matmul" in step for step in steps(fast)) == on_onednn


@pytest.mark.parametrize(
    ("isa", "settings", "axis", "on_onednn"),
    [
        ("amx", {}, 0, True),
        ("bf16", {}, 0, False),
        ("amx", {}, 2, False),
        ("amx", {"is_causal": True}, 0, False),
        ("amx", {"attn_mask": torch.rand(197, 197) > 0.1}, 0, False),
    ],
)
def test_attention_in_bfloat16(pretend, needs_bfloat16, isa, settings, axis, on_onednn):
    pretend("measured", isa=f"avx512_core_{isa}")
    model = Lambda(lambda *operands: F.scaled_dot_product_attention(*operands, **settings))
    operands = tuple(rounded(torch.randn(2, 3, 197, 64)) for _ in range(3))
    free = {"inputs": [{axis: torch.export.Dim.AUTO}] * 3}
    fast = fb.optimize(model, operands, precision="bfloat16", dynamic_shapes=free)
    operands[1][1, 2].abs_()
    operands[0][1, 2, 7, 0] = -torch.inf  # so that this query sees no key
    operands[2][1, 1, 0, 0] = operands[0][0, 0, 5, 0] = torch.nan
    torch.testing.assert_close(
        fast(*operands), model(*operands), rtol=0.01, atol=0.004, equal_nan=True
    )
    assert sum("bfloat16 matmul" in step for step in steps(fast)) == 2 * on_onednn
    assert any(name.startswith("attention") for name in names(fast)) != on_onednn


def test_attention_that_the_model_widens_itself_stays_float32(pretend, needs_bfloat16):
    def model(x, fc):
        wide = fc(x).float()
        return F.scaled_dot_product_attention(wide, x.float(), x.float()), wide

    pretend("measured", isa="avx512_core_amx")
    layer, x = nn.Linear(64, 64).bfloat16(), torch.randn(2, 2, 64, 64).bfloat16()
    result, wide = fb.optimize(Lambda(model, layer), x, dynamic_shapes={})(x)
    torch.testing.assert_close(result, F.scaled_dot_product_attention(wide, x.float(), x.float()))
