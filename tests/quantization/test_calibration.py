"""Calibration data, the modes, and what is wrong with either."""

import math
import tracemalloc

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import fusion_backend as fb
from fusion_backend.quantization import quantize_symbol
from fusion_backend.quantization.statistics import Statistics
from tests.helpers import Lambda, randomise
from tests.patterns.tools import each, rows
from tests.quantization.tools import Case, error_of, reasons_of


@pytest.fixture(scope="module")
def case():
    return Case(lambda x, fc: fc(x), nn.Linear(16, 8), draw=rows((16,)))


def top_of(sym):
    """The largest value that the first `quantize` can hold."""
    attrs = next(node.attrs for node in sym.nodes if node.op == "quantize")
    return attrs["scale"] * (255 - attrs["zero_point"])


@pytest.mark.parametrize(
    ("mode", "least", "most"), [("naive", 49.5, 50.5), ("percentile", 3, 5), ("entropy", 3, 15)]
)
def test_only_naive_spends_its_range_on_a_rare_outlier(case, mode, least, most):
    x = torch.randn(20_000, 16)
    x[0] = 50
    assert least < top_of(quantize_symbol(case.sym, x.split(1000), calib_mode=mode)) < most


class Fixed:
    def __init__(self, bounds):
        self.bounds, self.seen = bounds, []

    def collect(self, name, values):
        self.seen.append((name, values.shape))

    def range(self, name):
        return self.bounds


def test_a_collector_sees_each_batch_and_gives_the_range(case):
    collector = Fixed((-1, 4.1))
    assert top_of(case.quantized(calib_mode=collector)) == pytest.approx(4.1)
    assert collector.seen == [(case.sym.nodes[0].inputs[0].name, (64, 16))] * 3


def test_an_endless_stream_is_read_once_and_no_further(case):
    numbers = iter(range(1, 1000))
    stream = (torch.full((2, 16), float(n)) for n in numbers)
    assert top_of(quantize_symbol(case.sym, stream, num_calib_batches=3)) == pytest.approx(3)
    assert next(numbers) == 4


def test_memory_does_not_grow_with_the_data(case):
    def peak(count):
        tracemalloc.start()
        quantize_symbol(case.sym, (np.ones((8192, 16), "f") for _ in range(count)))
        _, found = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return found

    assert peak(40) < 1.2 * peak(4)


def test_the_sample_is_drawn_evenly_from_all_batches():
    statistics = Statistics(1, 64)
    for value in range(10):
        statistics.add(np.full((8, 64, 25, 5), value, np.float32))
    counts = np.bincount(statistics.sample[:, 0].astype(int))
    assert counts.sum() == 4096
    assert abs(counts - 409.6).max() < 70
    assert statistics.mean == pytest.approx(4.5)


def test_a_loader_with_labels_needs_calib_input_fn(case):
    x = torch.randn(40, 16)
    loader = DataLoader(TensorDataset(x, torch.zeros(40)), 8)
    with pytest.raises(fb.InputError, match=r"batch 0 of calib_data.*calib_input_fn"):
        quantize_symbol(case.sym, loader)
    expected = str(quantize_symbol(case.sym, [x]))
    assert str(quantize_symbol(case.sym, loader, calib_input_fn=lambda pair: pair[0])) == expected
    assert str(quantize_symbol(case.sym, DataLoader(TensorDataset(x), 8))) == expected


class Columns(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(4, 4)

    def forward(self, features):
        return self.fc(features["a"] + features["b"])


def test_a_mapping_is_the_keywords_or_the_one_argument():
    features = {"a": torch.ones(3, 4), "b": torch.ones(3, 4)}
    sym = fb.capture(Columns().eval(), features)
    for batch in (features, (features,), {"features": features}, features | {"label": 1}):
        assert top_of(quantize_symbol(sym, [batch])) == pytest.approx(2)


def planted(value):
    return [torch.ones(2, 16), torch.ones(2, 16).index_fill(1, torch.tensor([3]), value)]


BAD_DATA = {
    "none": (None, ValueError, "calib_mode='naive' needs calib_data"),
    "empty": ([], fb.InputError, "calib_data is empty"),
    "no rows": ([torch.ones(0, 16)], fb.InputError, "have no rows"),
    "one tensor": (torch.ones(4, 16), ValueError, r"pass \[batch\]"),
    "a number": (3, ValueError, "must be an iterable"),
    "nan": (planted(math.nan), fb.InputError, "batch 1 of calib_data: input .* holds NaN or inf"),
    "inf": (planted(math.inf), fb.InputError, "batch 1 of calib_data: input .* holds NaN or inf"),
    "-inf": (planted(-math.inf), fb.InputError, "batch 1 of calib_data gives NaN or inf"),
    "a mask's": (planted(-3e38), fb.InputError, "batch 1 of calib_data gives .* for int8"),
    "shape": ([torch.ones(2, 16), torch.ones(2, 15)], fb.InputError, "batch 1 .* dimension 1"),
    "dtype": ([torch.ones(2, 16).long()], fb.InputError, "batch 0 .*int64"),
    "text": (["hello"], fb.InputError, "batch 0 .*not str"),
}


@pytest.mark.parametrize(("data", "error", "message"), **each(BAD_DATA))
def test_bad_data(case, data, error, message):
    with pytest.raises(error, match=message):
        quantize_symbol(case.sym, data)


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("calib_mode", "entropi", "Did you mean entropy"),
        ("calib_mode", object(), "collect"),
        ("calib_mode", Fixed((0, math.inf)), "not finite"),
        ("calib_mode", Fixed(None), "not finite"),
        ("quantized_dtype", torch.int16, "int16"),
        ("quantize_mode", None, "smart"),
        ("quantize_granularity", "row", "channel-wise"),
        ("num_calib_batches", 0, "at least 1"),
        ("excluded_sym_names", "fc", "list of strings"),
        ("excluded_op_names", ["linar"], "Did you mean linear"),
        ("calib_input_fn", 0, "function"),
    ],
)
def test_bad_argument(case, name, value, message):
    with pytest.raises(fb.FusionError, match=f"{name}.*{message}"):
        case.quantized(**{name: value})


def test_a_bad_id_names_its_batch():
    model = nn.Sequential(nn.Embedding(5, 8), nn.Linear(8, 8)).eval()
    ids = torch.tensor([1, 2])
    with pytest.raises(fb.IdOutOfRangeError, match=r"batch 1 of calib_data.*id 5"):
        fb.optimize(model, ids, precision="int8", calib_data=[ids, ids + 3])


def test_only_a_float_symbol_is_quantized(case):
    with pytest.raises(fb.FusionError, match="int8 already"):
        quantize_symbol(case.quantized(), case.batches)
    with pytest.raises(TypeError, match="expected a Symbol"):
        quantize_symbol(case.model, case.batches)
    low = fb.amp.convert_symbol(case.sym, "bfloat16")
    assert reasons_of(quantize_symbol(low, case.batches)) == ["it is bfloat16, not float32"]


@torch.no_grad()
def test_optimize_moves_an_encoders_outliers_into_the_weights():
    parts = nn.LayerNorm(64), nn.Linear(64, 512), nn.Linear(512, 64), nn.Linear(64, 1)
    model = randomise(Lambda(lambda x, *layers: nn.Sequential(*layers)(x), *parts))
    parts[0].weight[:2] *= 100
    parts[1].weight[:, :2] /= 100
    x, calibration = torch.randn(2, 8, 20, 64)
    smoothed = fb.optimize(model, x, precision="int8", calib_data=[calibration])
    plain = quantize_symbol(fb.capture(model, x), calib_mode="none").bind()
    assert error_of(smoothed(x), model(x)) < 0.04 < 0.15 < error_of(plain(x), model(x))
    assert "quantize" not in smoothed.symbol.op_counts()
    assert reasons_of(smoothed) == ["it is too small to gain from int8"]
    assert "part_1" in str(fb.compare(model, plain, x)).splitlines()[-1]


def test_optimize_says_when_calib_data_is_missing_or_of_no_use():
    conv, x = nn.Conv1d(2, 2, 1).eval(), torch.ones(1, 2, 3)
    with pytest.raises(ValueError, match="int8 needs calib_data"):
        fb.optimize(conv, x, precision=torch.int8)
    with pytest.raises(ValueError, match="calib_data is for precision='int8'"):
        fb.optimize(conv, x, calib_data=[x])
