"""`optimize` measures a low precision against float32, and complains when it is far off."""

import json
import math

import pytest
import torch
from torch import nn

import fusion_backend as fb
from fusion_backend.precision import deviation
from tests.helpers import Lambda, randomise
from tests.patterns.tools import each
from tests.quantization.tools import error_of, has_kernels


@pytest.fixture(autouse=True)
def _no_grad():
    with torch.no_grad():
        yield


def network(end=lambda y: y, *, offset=0, outputs=8):
    """With an offset, `part_1` takes a small difference of large numbers."""

    def forward(x, a, b, c):
        return end(c(b(a(x).tanh() + offset).relu()))

    layers = nn.Linear(32, 32), nn.Linear(32, 32), nn.Linear(32, outputs)
    model = randomise(Lambda(forward, *layers))
    model.part_1.weight -= model.part_1.weight.mean(1, keepdim=True)
    return model


def measured(model, x, precision="bfloat16", **options):
    fast = fb.optimize(model, x, precision=precision, dynamic_shapes={}, **options)
    return fast.report().deviation


def complaints(caplog):
    return [message for message in caplog.messages if "far off" in message]


@pytest.mark.parametrize("precision", ["bfloat16", "float16", "int8"])
def test_the_report_has_the_error_that_a_caller_would_find(precision, caplog, tmp_path):
    model, x = network(), torch.randn(64, 32)
    fast = fb.optimize(model, x, precision=precision)
    report = fast.report()
    assert report.deviation.error == pytest.approx(error_of(fast(x), model(x)), rel=0.01)
    assert f"{precision} gives an error of {report.deviation.error:.2%} on the ex" in str(report)
    assert json.loads(json.dumps(report.to_dict()))["deviation"] == vars(report.deviation)
    assert not report.deviation.is_large
    assert not report.kernels
    assert not complaints(caplog)

    fast.save(tmp_path / "model.fused")
    assert fb.load(tmp_path / "model.fused").report().deviation == report.deviation
    assert fb.amp.convert_symbol(fast.symbol, "bfloat16").report().deviation is None


def test_float32_is_not_measured():
    assert measured(network(), torch.randn(4, 32), "float32") is None


@pytest.mark.parametrize(("precision", "offset"), [("bfloat16", 300), ("float16", 3000)])
def test_a_large_error_names_the_layer_whose_exclusion_mends_it(precision, offset, caplog):
    model, x = network(offset=offset), torch.randn(64, 32)
    assert measured(model, x, precision).worst_layer == "part_1"
    (warning,) = complaints(caplog)
    assert "'part_1' adds the most" in warning
    with pytest.raises(fb.FusionError, match=r"strict is on, and .* far off, and 'part_1'"):
        measured(model, x, precision, strict=True)
    assert not measured(model, x, precision, exclude=["part_0", "part_1"]).is_large


def test_int8_names_a_layer_that_reads_and_writes_bytes():
    model, x = network(offset=300), torch.randn(64, 32)
    assert measured(model, x, "int8", calib_data=[x]).worst_layer == "part_1"


def test_float16_that_overflows():
    fast = fb.optimize(network(offset=1e3), 1e6 * torch.randn(4, 32), precision="float16")
    assert "float16 gives NaN or inf" in str(fast.report())
    assert fast.report().to_dict()["deviation"]["error"] is None


def raw_columns(outputs=32):
    units = torch.logspace(-2, 4, 32)
    model = network(outputs=outputs)
    model.part_0.weight /= units
    return model, torch.randn(64, 32) * units


@pytest.mark.parametrize(("rows", "outputs"), [(64, 32), (1, 1)])
def test_int8_asks_for_data_where_it_needs_some(rows, outputs):
    model, x = raw_columns(outputs)
    with pytest.raises(fb.FusionError, match=r"int8 needs calib_data here.*'part_0'"):
        measured(model, x[:rows], "int8")
    assert not measured(model, x[:rows], "int8", calib_data=x.split(rows)).is_large


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_a_program_and_torch_compile_are_measured_on_their_own_examples(tmp_path):
    model, x = raw_columns()
    torch.export.save(program := torch.export.export(model, (x,)), tmp_path / "model.pt2")
    with pytest.raises(fb.FusionError, match="int8 needs calib_data"):
        fb.optimize(tmp_path / "model.pt2", precision="int8")
    torch.compiler.reset()
    with pytest.raises(fb.FusionError, match="int8 needs calib_data"):
        torch.compile(model, backend="fusion", options={"precision": "int8"})(x)
    program.example_inputs = None
    assert fb.optimize(program, precision="int8").report().deviation is None


def test_a_program_whose_example_cannot_run_is_not_measured():
    model = randomise(nn.Sequential(nn.Embedding(4, 8), nn.Linear(8, 8)))
    program = torch.export.export(model, (torch.tensor([1, 99]),))
    assert fb.optimize(program, precision="bfloat16").report().deviation is None


@has_kernels
def test_an_example_beyond_the_calibrated_range(caplog):
    model, x = network(), torch.randn(64, 32)
    assert measured(model, x, "int8", calib_data=[x / 20]).data == "the example"
    assert "calib_data must cover the range" in complaints(caplog)[0]


def test_a_stream_that_reuses_its_buffer_is_measured_as_it_was():
    def stream():
        yield (buffer := torch.randn(64, 32))
        yield buffer.zero_()

    model = network(offset=300)
    model.part_0.bias.zero_()
    found = measured(model, torch.full((64, 32), math.nan), "int8", calib_data=stream())
    assert (found.data, found.is_large) == ("calib_data", True)


ENDS = {
    "saturated": lambda y: (y + 30).sigmoid()[:, 0],
    "tiny probabilities": lambda y: (30 * y).softmax(1)[:, :1],
    "classes": lambda y: y.argmax(1),
    "decisions": lambda y: (y > 0).float(),
    "chosen rows": lambda y: y[y[:, 0] > 0],
    "masked": lambda y: y.masked_fill(torch.arange(8) < 2, -1e9),
    "partly NaN": lambda y: y * torch.tensor([math.nan, math.inf, *[1] * 6]),
    "beside zeros": lambda y: (y, y * 0),
    "random": lambda y: y + torch.randn_like(y),
}


@pytest.mark.sampled(3)
@pytest.mark.parametrize("end", **each(ENDS))
def test_an_output_neither_hides_an_error_nor_makes_one_up(end):
    x = torch.randn(256, 32)
    state = torch.get_rng_state()
    good, bad = network(end), network(end, offset=3000)
    torch.set_rng_state(state)
    assert 0 < measured(good, x).error < 0.02
    assert measured(bad, x).is_large
    assert torch.equal(torch.get_rng_state(), state)


def test_one_number_that_is_near_zero_by_chance_is_no_alarm():
    model, x = network(outputs=1), torch.randn(1, 32)
    low = fb.optimize(model, x, precision="int8")
    model.part_2.bias += 2 * (low(x) - model(x))[0].abs() - model(x)[0]
    fast = fb.optimize(model, x, precision="int8")
    assert error_of(fast(x), model(x)) > 0.3
    assert not fast.report().deviation.is_large


def test_state_is_judged_and_left_as_it_was():
    def forward(x, inner, total):
        total += inner(x)
        return x + 1

    x, model = torch.randn(64, 32), Lambda(forward, network(offset=300), torch.zeros(64, 8))
    fast = fb.optimize(model, x, precision="bfloat16")
    assert fast.report().deviation.is_large
    assert not fast._buffers.committed()[0].any()


def test_large_data_is_measured_in_part(monkeypatch):
    rows = []

    def values_of(graph, interface, nodes, batches, context, original=deviation.values_of):
        rows.append([len(batch.tensors[0]) for batch in batches])
        return original(graph, interface, nodes, batches, context)

    monkeypatch.setattr(deviation, "values_of", values_of)
    monkeypatch.setattr(deviation, "_BUDGET", 100 * (32 + 32 + 8))
    x = torch.randn(1000, 32)
    fb.optimize(network(), x, precision="int8", calib_data=x.split(40))
    assert rows == [[100], [100], [40, 40], [40, 40]]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_checkpoint_in_16_bits_is_told_how_to_get_float32(dtype, caplog):
    model, x = nn.Linear(8, 8).to(dtype), torch.randn(4, 8, dtype=dtype)
    fb.optimize(model, x, precision=dtype)
    assert "model.float()" not in caplog.text
    assert fb.optimize(model, x, precision="float32")(x).dtype == dtype
    assert "To get float32, convert the model with model.float()" in caplog.text
    caplog.clear()
    fb.optimize(model.float(), x.float(), precision="float32")
    assert "model.float()" not in caplog.text
