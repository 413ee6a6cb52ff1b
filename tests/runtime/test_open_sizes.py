"""A few plans serve all sizes, and each gives eager's answers at every size that it admits."""

import itertools
import operator

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

import fusion_backend as fb
from fusion_backend import native
from fusion_backend.runtime import memory, segment
from fusion_backend.runtime.sizes import Trace, if_at_least, maximum
from tests.helpers import Lambda

EDGES = [0, 1, 2, 3, 4, 5, 31, 32, 33, 63, 64, 65, 96, 257, 1023, 1024, 1025, 2100]


def open_plans(fast):
    return sum(len(part.open_plans) for part in fast._program.whole.segments)


def agree(fast, model, *inputs, tolerance=1e-4):
    with torch.no_grad():
        torch.testing.assert_close(fast(*inputs), model(*inputs), rtol=tolerance, atol=tolerance)


@pytest.fixture
def no_lowering(monkeypatch):
    """After it is called, making an open plan fails the test."""
    return lambda: monkeypatch.setattr(segment.Segment, "_lower", None)


@pytest.mark.parametrize("op", ["add", "sub", "mul", "floordiv", "mod"])
def test_native_arithmetic_is_pythons(op):
    trace, function = Trace({"a": 7, "b": 9}), getattr(operator, op)
    result = function(trace.sizes["a"] - 10, trace.sizes["b"] - 5)
    for a, b in itertools.product(range(20), repeat=2):
        values = trace.program.evaluate([a, b])
        if b == 5 and op in ("floordiv", "mod"):
            assert values is None
        else:
            assert values[result.number] == function(a - 10, b - 5)


@pytest.mark.parametrize(
    ("use", "admitted"),
    [
        (lambda n: n > 4, range(5, 12)),
        (lambda n: n % 3 == 0, [0, 3, 6, 9]),
        (lambda n: max(n, 8), range(8)),
        (lambda n: maximum(n, 8), range(12)),
        (lambda n: n.bit_length(), range(4, 8)),
        (lambda n: int(if_at_least(n, 3, 2, 1)), range(3, 12)),
        *((use, [6]) for use in (range, hash, float, str, np.zeros, lambda n: n / 2)),
        *((use, [6]) for use in (lambda n: 2**n, lambda n: n * 0.5, lambda n: [0] * n)),
    ],
)
def test_whatever_is_asked_of_a_size_becomes_a_guard(use, admitted):
    trace = Trace({"n": 6})
    use(trace.sizes["n"])
    assert [n for n in range(12) if trace.program.evaluate([n])] == list(admitted)


def test_arithmetic_that_overflows_is_not_admitted():
    trace = Trace({"n": 6})
    trace.sizes["n"] * trace.sizes["n"]
    assert trace.program.evaluate([1 << 32]) is None


class Recommender(nn.Module):
    def __init__(self):
        super().__init__()
        self.tables = nn.ModuleList(nn.Embedding(50, 8) for _ in range(3))
        self.first, self.second, self.last = nn.Linear(24, 96), nn.Linear(96, 96), nn.Linear(96, 2)

    def forward(self, ids):
        x = self.first(torch.cat([t(ids[:, k]) for k, t in enumerate(self.tables)], 1)).relu()
        return self.last(self.second(x).sigmoid() * x)


@pytest.mark.parametrize(
    ("precision", "tolerance"), [("float32", 1e-4), ("bfloat16", 0.03), ("int8", 0.05)]
)
def test_any_batch_runs_on_a_few_plans(precision, tolerance):
    model, data = Recommender().eval(), torch.randint(50, (500, 3))
    options = {"calib_data": [data]} if precision == "int8" else {}
    fast = fb.optimize(model, data[:7], precision=precision, **options)
    for rows in (*EDGES, *range(100, 1000, 37)):
        agree(fast, model, torch.randint(50, (rows, 3)), tolerance=tolerance)
    assert open_plans(fast) <= 6


def test_pieces_of_onednn_read_their_own_rows_of_a_post_op(monkeypatch):
    from fusion_backend.runtime.lowering.layers import kernels

    monkeypatch.setitem(kernels.KERNELS, "linear", kernels.KERNELS["linear"][-1:])
    model = Lambda(lambda x, y, fc: fc(x).sigmoid() * y, nn.Linear(40, 48))
    fast = fb.optimize(model, (torch.randn(5, 40), torch.randn(5, 48)))
    for rows in EDGES:
        agree(fast, model, torch.randn(rows, 40), torch.randn(rows, 48))
    assert "inner_product" in fast.report().kernels[0].detail
    assert open_plans(fast) <= 5


def test_any_batch_and_length_run_on_a_few_plans():
    layer = nn.TransformerEncoderLayer(32, 4, 64, batch_first=True)
    model = Lambda(
        lambda x, layer, table: layer(x + table(torch.arange(x.shape[1]))).sum(1) / x.shape[1],
        layer,
        nn.Embedding(200, 32),
    ).eval()
    fast = fb.optimize(model, torch.randn(3, 7, 32))
    for batch, length in itertools.product((1, 2, 3, 5, 8), (1, 2, 4, 5, 17, 32, 33, 90, 200)):
        agree(fast, model, torch.randn(batch, length, 32))
    assert open_plans(fast) <= 14


def test_ragged_bags_of_any_size_share_a_plan():
    model = nn.EmbeddingBag(20, 8, mode="sum")
    fast = fb.optimize(model, (torch.randint(20, (9,)), torch.tensor([0, 2, 5])))
    for ids, bags in itertools.product((2, 7, 300, 5000), (2, 3, 40)):
        offsets = torch.arange(bags) * ids // bags
        agree(fast, model, torch.randint(20, (ids,)), offsets)
    assert open_plans(fast) == 1
    with pytest.raises(IndexError, match="not within the 11 ids"):
        fast(torch.zeros(11, dtype=torch.int64), torch.tensor([0, 12]))


@pytest.mark.parametrize("groups", [1, 8])
def test_a_convolution_along_a_text_has_an_open_length(groups):
    model = nn.Conv1d(8, 8, 3, stride=2, padding=2, dilation=2, groups=groups)
    fast = fb.optimize(model, torch.randn(2, 8, 11))
    for length in range(5, 60):
        agree(fast, model, torch.randn(3, 8, length))
    assert open_plans(fast) <= 4


def test_images_keep_a_plan_for_each_side_and_not_for_each_batch():
    model = nn.Sequential(nn.Conv2d(3, 8, 5), nn.SiLU(), nn.MaxPool2d(2)).eval()
    fast = fb.optimize(model, torch.randn(2, 3, 12, 12))
    for batch, side in itertools.product((2, 3, 4, 7, 33, 70), (12, 15)):
        agree(fast, model, torch.randn(batch, 3, side, side))
    assert open_plans(fast) <= 6


def test_one_row_gets_a_plan_of_its_own():
    fast = fb.optimize(nn.Linear(8, 8), torch.randn(4, 8))
    for rows in (4, 9, 1):
        fast(torch.randn(rows, 8))
    assert open_plans(fast) == 2


def test_a_bad_id_is_placed_by_the_sizes_of_its_own_call():
    fast = fb.optimize(Recommender().eval(), torch.randint(50, (7, 3)))
    fast(torch.randint(50, (7, 3)))
    ids = torch.zeros(12, 3, dtype=torch.int64)
    ids[10, 2] = 50
    with pytest.raises(IndexError, match="row 10, column 2: id 50"):
        fast(ids)


def test_a_size_that_the_model_rules_out_is_refused_by_a_plan_that_would_admit_it():
    model, x = Lambda(lambda x: x * 2 if len(x) < 10 else x), torch.randn(4, 3)
    fast = fb.optimize(model, x)
    fast(x)
    with pytest.raises(fb.InputError, match="has size 10"):
        fast(torch.randn(10, 3))


def test_torch_compile_shares_plans_among_sizes(no_lowering):
    model = nn.Sequential(nn.Linear(8, 8), nn.ReLU()).eval()
    compiled = torch.compile(model, backend="fusion", dynamic=True)
    agree(compiled, model, torch.randn(5, 8))
    no_lowering()
    for rows in range(9, 20):
        agree(compiled, model, torch.randn(rows, 8))


def test_warmup_covers_all_smaller_sizes(no_lowering):
    model = Recommender().eval()
    fast = fb.optimize(model, torch.randint(50, (7, 3)))
    fast.warmup(torch.randint(50, (300, 3)))
    no_lowering()
    for rows in range(1, 301):
        assert fast._run_known((torch.randint(50, (rows, 3)),)) is not None


def test_warmup_covers_two_axes_and_leaves_an_images_sides(no_lowering):
    text, image = nn.Sequential(nn.Linear(8, 8), nn.Softmax(1)), nn.Conv2d(3, 4, 3)
    for_text = fb.optimize(text, torch.randn(2, 3, 8))
    for_image = fb.optimize(image, torch.randn(2, 3, 9, 9))
    for_text.warmup(torch.randn(40, 100, 8))
    for_image.warmup(torch.randn(3, 3, 20, 20))
    assert len(for_image._program.whole.segments[0].plans) == 3
    no_lowering()
    for batch, length in itertools.product((1, 2, 7, 39), (1, 3, 50, 99)):
        agree(for_text, text, torch.randn(batch, length, 8))


MASKED = {
    "rows": lambda x, fc: fc(x[x[:, 0] > 0]).relu(),
    "columns": lambda x, fc: x[:, x.sum(0) > 0] * 2,
    "elements": lambda x, fc: fc(x).masked_select(x[:, :1] > 0),
    "nonzero": lambda x, fc: (x > 1).nonzero(),
    "where": lambda x, fc: torch.where(x > 0)[1] + 1,
    "twice": lambda x, fc: (y := fc(x[x[:, 0] > 0]))[y[:, 1] > 0].sum(0) + x.sum(0),
}


@pytest.mark.parametrize("name", MASKED)
def test_a_size_is_found_inside_the_call(name, monkeypatch, tmp_path):
    model = Lambda(MASKED[name], nn.Linear(4, 4))
    fb.optimize(model, torch.randn(9, 4)).save(tmp_path / "masked.fused")
    fast = fb.load(tmp_path / "masked.fused")
    assert not fast.report().torch_ops
    agree(fast, model, torch.randn(40, 4))
    monkeypatch.setattr(fast, "_run", None)  # the way through Python
    for x in (*torch.randn(12, 40, 4), -torch.ones(40, 4), 2 * torch.ones(40, 4)):
        agree(fast, model, x)


def test_a_mask_beside_an_op_of_torch_is_counted_too():
    model = Lambda(lambda x: torch.special.i0(x[x > 0]) + 1)
    fast = fb.optimize(model, torch.randn(9))
    assert len(fast.report().torch_ops) == 1
    for x in torch.randn(4, 20):
        agree(fast, model, x)


def test_a_models_own_check_of_a_count_is_kept():
    def at_least_three(x):
        kept = x[x > 0]
        torch._check(kept.shape[0] >= 3)
        return kept

    fast = fb.optimize(Lambda(at_least_three), torch.ones(9))
    with pytest.raises(RuntimeError):
        fast(torch.tensor([1.0, -1, -1, -1]))


def test_a_large_batch_runs_in_pieces(monkeypatch):
    monkeypatch.setattr(memory, "MAX_ARENA_BYTES", 100_000)
    model, ids = Recommender().eval(), torch.randint(50, (3001, 3))
    fast = fb.optimize(model, ids[:7])
    agree(fast, model, ids)
    np.testing.assert_allclose(fast(ids.numpy()), fast(ids), atol=1e-6)
    assert fast._context.arenas.nbytes <= 100_000
    ids[2900, 1] = -1
    with pytest.raises(IndexError, match="row 2900, column 1"):
        fast(ids)


def test_rows_that_interact_are_never_cut(monkeypatch):
    monkeypatch.setattr(memory, "MAX_ARENA_BYTES", 1000)
    model = Lambda(lambda x, fc: functional.softmax(fc(x), 0) * 2, nn.Linear(8, 8))
    agree(fb.optimize(model, torch.randn(3, 8)), model, torch.randn(500, 8))


def test_a_large_arena_is_freed_after_small_calls_unless_it_keeps_coming_back():
    fast = fb.optimize(Lambda(lambda x: x.softmax(0).sum(1)), torch.randn(3, 1024))
    large, small, arenas = torch.zeros(9000, 1024), torch.zeros(3, 1024), fast._context.arenas
    held = []
    for _ in range(3):
        for x in (large, small, small, small):
            fast(x)
        held.append(arenas.nbytes > 32 << 20)
    assert held == [False, True, True]


def test_each_size_is_checked_against_its_buffers():
    trace = Trace({"n": 4})
    n = trace.sizes["n"]
    step = native.copy([((0, 0, "float32", (n,), (1,)), (1, 0, "float32", (n,), (1,)))], 1)
    constants, outputs = {0: np.ones(5, np.float32)}, [(1, "float32", (n,))]
    plan = native.OpenPlan(
        trace.program, [], [step], [], outputs, constants, {}, {}, native.Arenas(), 0, 1
    )
    assert plan.at([5]).run([], False)[0].tolist() == [1] * 5
    with pytest.raises(ValueError, match="reads slot 0 up to byte 24 of 20"):
        plan.at([6])


def test_the_check_of_a_loaded_models_shapes_leaves_its_sizes_open(tmp_path):
    fb.optimize(lambda x: x.relu().sum(1), torch.ones(3, 5)).save(tmp_path / "m.fused")
    fast = fb.load(tmp_path / "m.fused")
    for size in range(2, 30):
        assert fast(torch.ones(size, size + 1)).tolist() == [size + 1] * size
    assert open_plans(fast) <= 5


def test_rows_are_cut_into_pieces_where_a_reshape_leaves_the_shape_as_it_was():
    model = Lambda(lambda x, weight: functional.linear(x.reshape(-1, 40), weight))
    x, weight = torch.randn(40, 40), torch.randn(7, 40)
    fast = fb.optimize(model, (x, weight), dynamic_shapes=(({1: torch.export.Dim.DYNAMIC}, None),))
    for columns in (40, 3, 37):
        agree(fast, model, x[:, :columns], weight)
