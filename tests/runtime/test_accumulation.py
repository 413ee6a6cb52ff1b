"""Safe accumulation: what it changes, where it holds, and how the setting travels."""

import copy
import itertools
import math
import pickle

import pytest
import torch
import torch.nn.functional as F

import fusion_backend as fb
from fusion_backend import config, native
from tests.helpers import Lambda

VARIABLES = next(row.variables for row in config.SETTINGS if row.name == "safe_accumulation")
CANCELLING = torch.tensor([1e8, 1, -1e8]).repeat(1000)


@pytest.fixture(autouse=True)
def no_variables(monkeypatch):
    for variable in VARIABLES:
        monkeypatch.delenv(variable, raising=False)


def in_float64(function, inputs):
    return function(*(x.double() if x.is_floating_point() else x for x in inputs))


def error(actual, exact):
    """The largest one, in units of float32's last place."""
    assert actual.dtype == torch.float32
    units = (actual - exact).abs() / (exact.abs() * torch.finfo().eps)
    return units.where(actual != exact, 0).nan_to_num(math.inf).max().item()


def bind_safely(symbol, backend):
    fast = symbol.bind(backend=backend, safe_accumulation=True)
    assert backend == "NONE" or not fast.report().torch_ops
    return fast


def written_out_layer_norm(x):
    centred = x - x.mean(-1, keepdim=True)
    return centred / (centred.square().mean(-1, keepdim=True) + 1e-5).sqrt()


TABLE = torch.tensor([[1e8], [1], [-1e8]]).repeat(1, 5)
IDS = torch.arange(3).repeat(2, 10)
ROWS = CANCELLING.repeat(2, 1)
HUGE = torch.linspace(1e25, 2e25, 24).reshape(2, 4, 3)
# Added one by one, the small terms vanish beside the first.
SMALL_TERMS = F.pad(torch.full((2, 4000), 5e-8), (1, 0), value=1)
SCORES = F.pad(torch.full((40, 30), -16.75), (1, 0))
LONG_SCORES = F.pad(torch.full((2, 511), -16.75), (1, 0))
ONE_HOT = torch.eye(512, 2)

# Inputs on which float32 loses: a function, its inputs, and the fused op that must be among them.
HARD_CASES = {
    "sum": (lambda x: x.sum(), [CANCELLING], None),
    "sum of columns": (lambda x: x.sum(0), [ROWS.T.contiguous()], None),
    "mean": (lambda x: x.mean(1), [ROWS], None),
    "L1 norm": (lambda x: x.norm(1, dim=1), [-SMALL_TERMS], None),
    "L2 norm": (lambda x: x.norm(), [HUGE], None),
    "normalize": (lambda x: F.normalize(x, dim=1), [HUGE], "sg_l2_normalize"),
    "softmax": (lambda x: x.softmax(1), [SCORES], None),
    "log-softmax": (lambda x: x.log_softmax(0), [SCORES.T.contiguous()], None),
    "layer norm": (lambda x: F.layer_norm(x, (4, 3)), [HUGE], None),
    "RMS norm": (lambda x: F.rms_norm(x, (3,), eps=1e-6), [HUGE], None),
    "group norm": (lambda x: F.group_norm(x, 2), [HUGE], None),
    "residual layer norm": (
        lambda x: F.layer_norm(x + x.abs(), (4, 3)),
        [HUGE],
        "sg_residual_layer_norm",
    ),
    "written-out layer norm": (
        written_out_layer_norm,
        [torch.tensor([[1e8, 1, -1e8, 3] * 16] * 2)],
        "sg_layer_norm",
    ),
    "sum of lookups": (lambda w, ids: F.embedding(ids, w).sum(1), [TABLE, IDS], None),
    "lookups added": (
        lambda w, ids: sum(F.embedding(ids[:, k], w) for k in range(3)),
        [TABLE, IDS],
        None,
    ),
    "bag": (lambda w, ids: F.embedding_bag(ids, w, mode="mean"), [TABLE, IDS], None),
    "ragged bag": (
        lambda w, ids, starts: F.embedding_bag(ids, w, starts, mode="sum"),
        [TABLE, IDS[0], torch.tensor([0, 6, 6])],
        None,
    ),
    "padded bag": (
        lambda w, ids, mask: (F.embedding(ids, w) * mask[..., None]).sum(1),
        [TABLE, IDS, torch.ones(2, 30)],
        "sg_padded_embedding_bag",
    ),
    "masked pooling": (
        lambda x, mask: (x * mask[..., None]).sum(1),
        [TABLE[IDS], torch.ones(2, 30)],
        "sg_masked_pooling",
    ),
    "attention": (
        lambda q, k, v, mask: F.scaled_dot_product_attention(q, k, v, mask),
        [torch.zeros(2, 2, 4), torch.zeros(2, 512, 4), ONE_HOT.repeat(2, 1, 1), LONG_SCORES],
        "sg_onednn_attention",
    ),
}


@pytest.mark.sampled(3)
@pytest.mark.parametrize("case", HARD_CASES)
def test_right_only_when_on(case):
    function, inputs, fused_op = HARD_CASES[case]
    symbol, exact = fb.capture(Lambda(function), tuple(inputs)), in_float64(function, inputs)
    plain = symbol.bind(backend="ONEDNN")
    assert fused_op is None or fused_op in plain.symbol.op_counts()
    # With four lanes, the plain softmax happens to add these terms in a harmless order.
    is_lucky = case == "softmax" and native.isa() == "portable"
    if not is_lucky:
        assert error(plain(*inputs), exact) > 2
    for backend in ("ONEDNN", "NONE"):
        # The log of a sum near 1 keeps the error of float32's powers, which is small but not nil.
        assert error(bind_safely(symbol, backend)(*inputs), exact) <= (2 if "log" in case else 1.5)


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["ONEDNN", "NONE"])
def test_decomposed_ops_agree_with_eager(backend):
    def model(q, k, keep, bias, weight):
        written_out = (q @ k.mT / 3 + bias).masked_fill(~keep, -1e9).softmax(-1) @ k
        return (
            written_out,
            F.scaled_dot_product_attention(q, k, k),
            F.scaled_dot_product_attention(q, k, k, keep, scale=0.3),
            F.scaled_dot_product_attention(q, k, k, bias),
            F.scaled_dot_product_attention(q.transpose(1, 2), k[:, :1], k[:, :1], is_causal=True),
            F.group_norm(q, 2, weight, weight + 1),
        )

    def inputs(batch, queries, keys):
        q, k = torch.randn(batch, 4, queries, 8), torch.randn(batch, 4, keys, 8)
        keep, bias = torch.rand(batch, 1, queries, keys) < 0.7, torch.randn(queries, keys)
        keep[0, 0, 0], bias[1], q[1, 0, 2, 0] = False, -math.inf, math.nan
        return q, k, keep, bias, torch.randn(4)

    fast = bind_safely(fb.capture(model, inputs(2, 5, 7)), backend)
    for args in (inputs(2, 5, 7), inputs(3, 9, 6)):
        with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
            torch.testing.assert_close(fast(*args), model(*args), equal_nan=True)


@pytest.mark.parametrize("safe", [False, True])
def test_integers_add_up_in_int64(safe):
    x = torch.full((2, 300), 2**31 - 1, dtype=torch.int32)
    fast = fb.optimize(lambda x: (x.sum(1), (x > 0).sum()), x, safe_accumulation=safe, strict=True)
    torch.testing.assert_close(fast(x), (torch.full((2,), 300 * (2**31 - 1)), torch.tensor(600)))


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64], ids=str)
def test_norm_of_every_order_axis_and_dtype(dtype):
    wider = [
        x for x in (torch.float16, torch.float32, torch.float64) if x.itemsize >= dtype.itemsize
    ]
    cases = list(itertools.product([1, 2], [None, -1, (0, 2)], [False, True], [None, *wider]))

    def norms(x):
        return [
            torch.linalg.vector_norm(x, order, axes, keepdim, dtype=out)
            for order, axes, keepdim, out in cases
        ]

    # The squares of these overflow float16.
    x = (torch.randn(3, 5, 7) * 300).to(dtype)
    symbol = fb.capture(norms, x)
    assert set(symbol.op_counts()) <= {"norm", "cast"}
    for safe, backend in itertools.product([False, True], ["ONEDNN", "NONE"]):
        fast = symbol.bind(backend=backend, safe_accumulation=safe)
        torch.testing.assert_close(fast(x), norms(x))


def test_every_spelling_of_norm():
    def norms(x):
        return (
            x.norm(),
            x.norm(1, dim=(0, 1), keepdim=True),
            x.half().norm(2, dim=1, dtype=torch.float32),
            torch.norm(x, "fro", dim=(1, 2)),
            torch.norm(x.half(), 1, dtype=torch.float32),
            torch.linalg.norm(x),
            torch.linalg.norm(x, 1, dim=2),
            torch.linalg.norm(x, dim=(0, 2), keepdim=True),
            torch.linalg.norm(x[0], "fro"),
            torch.linalg.matrix_norm(x),
            torch.linalg.vector_norm(x, 1),
            torch.ops.aten.norm(x.half(), 2, dtype=torch.float32),
            torch.ops.aten.norm(x.half(), 1, [1], True, dtype=torch.float32),
            torch.ops.aten.frobenius_norm(x, [0, 1]),
        )

    x = torch.randn(3, 4, 5)
    fast = fb.optimize(norms, x)
    assert not fast.report().torch_ops
    torch.testing.assert_close(fast(x), norms(x))


def test_norms_of_matrices_stay_in_torch():
    def norms(x):
        return torch.linalg.norm(x, 1), torch.linalg.norm(x, 2), torch.linalg.norm(x, "nuc")

    x = torch.randn(3, 4)
    fast = fb.optimize(norms, x)
    assert "norm" not in fast.symbol.op_counts()
    torch.testing.assert_close(fast(x), norms(x))


def total(x):
    return x.sum()


def is_safe(fast):
    report, is_exact = fast.report(), fast(CANCELLING).item() == 1000
    assert report.safe_accumulation == ("Safe accumulation: on" in str(report)) == is_exact
    return is_exact


@pytest.fixture
def symbol(no_variables):
    return fb.capture(total, CANCELLING)


def test_option_at_each_step(symbol):
    assert not is_safe(symbol.bind())
    assert is_safe(fb.optimize(total, CANCELLING, safe_accumulation=True))
    assert is_safe(symbol.get_backend_symbol().bind(safe_accumulation=True))
    captured = fb.capture(total, CANCELLING, safe_accumulation=True)
    for kept in (captured, symbol.get_backend_symbol(safe_accumulation=True)):
        assert kept.report().safe_accumulation
        assert is_safe(kept.bind())
        assert is_safe(kept.get_backend_symbol("NONE").bind())
        assert not is_safe(kept.bind(safe_accumulation=False))


@pytest.mark.parametrize("variable", VARIABLES)
def test_variable_yields_to_an_argument_and_to_a_symbol(symbol, monkeypatch, variable):
    fused, unsafe = symbol.get_backend_symbol(), symbol.get_backend_symbol(safe_accumulation=False)
    monkeypatch.setenv(variable, "1")
    assert is_safe(symbol.bind())
    assert is_safe(fused.bind())
    assert not is_safe(symbol.bind(safe_accumulation=False))
    assert not is_safe(unsafe.bind())


@pytest.mark.parametrize(("before", "after"), [("1", ""), ("1", "0"), ("", "1")])
def test_copies_keep_the_setting(symbol, monkeypatch, before, after):
    monkeypatch.setenv(VARIABLES[0], before)
    fast = symbol.bind()
    monkeypatch.setenv(VARIABLES[0], after)
    for twin in (copy.deepcopy(fast), pickle.loads(pickle.dumps(fast))):
        assert is_safe(twin) == bool(before)


def test_constants_are_folded_safely():
    model, x = Lambda(lambda x, weights: x + weights.sum(), CANCELLING), torch.zeros(2)
    fast = fb.optimize(model, x, safe_accumulation=True)
    assert "sum" not in fast.symbol.op_counts()
    assert fast(x).tolist() == [1000, 1000]
