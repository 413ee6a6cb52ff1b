import numpy as np
import pytest
import torch

from bench import __main__ as command
from bench import chart, inputs, pages, rows, table
from bench.engines import as_tensors
from bench.race import Contestant, EngineError, Settings, judge, relative_error, score
from bench.results import Measurement, Results, RowResult


@pytest.fixture
def results():
    engines = {
        "fusion": Measurement(median=1e-4),
        "eager": Measurement(median=1e-3),
        "inductor": Measurement(median=3e-4),
        "torchscript": Measurement("wrong", "differs", median=1e-6),
        "onnxruntime": Measurement(median=2e-4),
        "openvino": Measurement("missing", "no module"),
    }
    for measured in engines.values():
        measured.peak_mb = measured.ready_peak_mb = 1.0
    machine = {"cpu": "a CPU", "isa": "AVX2", "cores": 2, "versions": {}}
    return Results(machine, {"all": 100.0}, [RowResult("row", "all", False, None, 5e6, engines)])


def cells(text, heading):
    lines = text.partition(heading)[2].splitlines()
    header, _, first = ([cell.strip() for cell in line.split("|")] for line in lines[2:5])
    return dict(zip(header, first, strict=True))


def test_a_peer_that_is_wrong_or_missing_is_named_and_never_the_fastest(results):
    text = table.markdown(results)
    row = cells(text, "Median time")
    assert (row["best peer / fusion"], row["eager / fusion"]) == ("2.00", "10.00")
    assert (row["torchscript"], row["openvino"]) == ("wrong", "missing")
    assert "row, openvino: missing: no module" in text
    assert cells(text, "100 GFLOP/s")["fusion"] == "50%"


def test_saved_results_load_and_draw(results, tmp_path):
    results.save(tmp_path / "race.json")
    assert Results.load(tmp_path / "race.json") == results
    chart.main([str(tmp_path / "race.json"), str(tmp_path / "race.svg")])
    picture = (tmp_path / "race.svg").read_text()
    assert "onnxruntime" in picture
    assert "torchscript" not in picture


@pytest.mark.parametrize(
    ("second", "status"),
    [([1, 2.0001], "ok"), ([1, 2.001], "wrong"), ([1, np.nan], "wrong"), ([[1, 2]], "wrong")],
)
def test_every_output_is_judged_against_eager(second, status):
    expected, measured = np.array([1.0, 2.0]), Measurement()
    judge(measured, relative_error([expected, np.array(second)], [expected, expected]))
    assert measured.status == status


def test_an_int8_engine_is_ranked_against_int8_peers_with_its_accuracy(results):
    expected = [np.array([[3.0, 0.0], [0.0, 0.0]]), np.array([[0.0, 4.0], [0.0, 0.0]])]
    engines = results.rows[0].engines
    for name, median, change in [
        ("fusion-int8", 2e-5, 0.5),
        ("openvino-int8", 3e-5, 0.0),
        ("onnxruntime-int8", 1e-6, 5.0),
        ("onnxruntime-dynamic-int8", 1e-6, np.nan),
    ]:
        engines[name] = Measurement(median=median, peak_mb=1, ready_peak_mb=1)
        score(engines[name], [expected[0] + [[0, 0], [0, change]], expected[1]], expected)
    row = cells(table.markdown(results), "Median time")
    assert row["fusion-int8"] == "20.0 µs (error 10.0%, top-1 75.0%)"
    assert (row["best peer / fusion-int8"], row["fusion / fusion-int8"]) == ("1.50", "5.00")
    assert row["onnxruntime-int8"] == row["onnxruntime-dynamic-int8"] == "wrong"


def test_no_sample_both_calibrates_and_is_scored():
    halves = rows.ROWS["widedeep-256"].samples(None)
    calibrating, scored = ({row.tobytes() for (x,) in half for row in x} for half in halves)
    assert len(calibrating) == len(scored) == 512
    assert not calibrating & scored


def test_rows_are_selected_by_set_name_or_glob():
    assert list(rows.select(["dlrm-*", "vit-1"])) == ["dlrm-1", "dlrm-256", "vit-1"]
    assert rows.select(["compile"])["widedeep-1"] == ["fusion-compile", "eager"]
    assert "openvino" in rows.select(["widedeep-1"])["widedeep-1"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--rows", "dlrn"], "'dlrn' names no row"),
        (["--engines", "tvm"], "'tvm' is not one of fusion,"),
        (["--seconds", "nan"], "--seconds must be"),
        (["--data", "nowhere"], "dev.tsv"),
        (["--rows", "minilm-replay"], "it needs --data"),
    ],
)
def test_a_bad_option_is_refused(arguments, message, capsys):
    with pytest.raises(SystemExit):
        command.main(arguments)
    assert message in capsys.readouterr().err


def test_ids_range_over_every_row_of_their_table():
    _, ids = inputs.dense_and_ids(np.random.default_rng(0), 500, [3, 20])
    assert [set(column) for column in ids.T] == [set(range(3)), set(range(20))]


@pytest.mark.parametrize("name", ["widedeep-16", "deepfm-512", "dlrm-256", "dcn-512"])
@torch.no_grad()
def test_swapping_two_tables_shows_in_a_models_output(name):
    torch.manual_seed(0)
    row = rows.ROWS[name]
    model = rows.WORKLOADS[row.workload].build().eval()
    arguments = as_tensors(row.draw(np.random.default_rng(0)))
    expected = model(*arguments).numpy()
    first, second, *_ = (m for m in model.modules() if isinstance(m, torch.nn.Embedding))
    first.weight, second.weight = second.weight, first.weight
    assert relative_error([model(*arguments).numpy()], [expected]) > 1e-3


def test_an_error_in_a_worker_is_reported_and_so_is_its_end(tmp_path):
    contestant = Contestant("eager", "dlrm", Settings("one", 1, 1, 1, tmp_path, None, {}))
    with pytest.raises(EngineError, match="KeyError: 'no-row'"):
        contestant.ask("prepare", "no-row", [])
    contestant.close()
    with pytest.raises(EngineError, match="ended with status -9"):
        contestant.ask("outputs")


@pytest.mark.slow
def test_a_race_runs_from_end_to_end(tmp_path):
    out = tmp_path / "race.json"
    options = "--rows widedeep-1,widedeep-16 --engines fusion,eager --modes callers --seconds 0.02"
    assert command.main([*options.split(), "--rounds", "2", "--out", str(out)]) == 0
    first, second = Results.load(out).rows
    assert first.flops == 2 * (845 * 1024 + 1024 * 512 + 512 * 256 + 256 * 2)
    assert 0 < first.engines["fusion"].ready_after_export < first.engines["fusion"].ready
    assert second.engines["fusion"].start == "reused"
    assert second.engines["fusion"].error < 1e-5
    assert len(second.engines["eager"].round_medians) == 2
    assert "widedeep-16" in out.with_suffix(".md").read_text()


def test_the_pages_tables_are_those_of_the_results():
    for page in pages.PAGES:
        text = page.read_text(encoding="utf-8")
        assert pages.rewritten(text, pages.all_results()) == text


def test_a_table_is_written_for_each_cpu(results):
    text = pages.rewritten("<!-- brief fusion: row absent -->\nold\n<!-- end -->", [results] * 2)
    assert text.count("| row | 100 µs | 10.00 | 2.00 |") == 2
    assert "old" not in text
