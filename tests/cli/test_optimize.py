import json
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import fusion_backend as fb
from fusion_backend import config
from fusion_backend.cli.calibration import read_batches
from fusion_backend.drawing.cards import precision
from fusion_backend.quantization.batches import Batches
from fusion_backend.quantization.settings import Settings
from tests.cli import recipes
from tests.helpers import needs_onednn

RANKER = "tests.cli.recipes:ranker"


def test_a_function_becomes_a_file_with_eagers_answers(run):
    code, out, err = run("optimize", RANKER, "-o", "m.fused", "--json")
    facts = json.loads(out)
    assert (code, facts["bytes"]) == (0, Path("m.fused").stat().st_size)
    assert facts["inputs"][0] == {"name": "ids", "dtype": "int64", "shape": ["d0", 2]}
    assert "building" in err
    model, inputs = recipes.ranker()
    fast = fb.load("m.fused")
    assert fast.symbol.op_counts()["sg_onednn_fully_connected"] == 2
    torch.testing.assert_close(fast(*inputs), model(*inputs))


@pytest.mark.parametrize("is_free", [True, False])
@needs_onednn
def test_a_pt2_file_and_a_warning_where_its_batch_is_fixed(run, is_free):
    model, inputs = recipes.ranker()
    shapes = [{0: torch.export.Dim("batch")}] * 2 if is_free else None
    torch.export.save(torch.export.export(model, inputs, dynamic_shapes=shapes), "m.pt2")
    code, out, err = run("optimize", "m.pt2", "-o", "m.fused")
    assert (code, "every size is fixed" in err) == (0, not is_free)
    assert "0 in torch" in out
    torch.testing.assert_close(fb.load("m.fused")(*inputs), model(*inputs))
    assert "the model's example" in run("explain", "m.pt2")[1]


def test_precision_exclusions_outputs_and_options_reach_the_file(run, monkeypatch):
    monkeypatch.setenv("FUSION_SUBGRAPH_BACKEND", "NONE")
    flags = "--precision bfloat16 --exclude he* --output-name score --backend ONEDNN"
    code, out, _ = run("optimize", RANKER, "-o", "m.fused", *flags.split(), "--safe-accumulation")
    assert (code, "Precision: bfloat16 gives an error of" in out) == (0, True)
    monkeypatch.delenv("FUSION_SUBGRAPH_BACKEND")
    fast = fb.load("m.fused")
    layers = {x.module_path: precision(x) for x in fast.symbol.nodes if "fully_connected" in x.op}
    assert layers == {"hidden": "bfloat16", "head": "float32"}
    assert [output.name for output in fast.outputs] == ["score"]
    assert fast.report().safe_accumulation


def test_int8_is_calibrated_on_every_row_of_every_file(run):
    model, _ = recipes.image()
    images = torch.rand(70, 16, 6, 6)
    images[-1] *= 4
    np.savez("first.npz", input=images[:3].double().numpy())
    np.save("rest.npy", images[3:].numpy())
    flags = "--precision int8 --calib-data first.npz --calib-data rest.npy --json"
    code, out, _ = run("optimize", "tests.cli.recipes:image", "-o", "m.fused", *flags.split())
    assert (code, json.loads(out)["precision"]) == (0, "int8")
    expected = model(images).detach()
    assert (fb.load("m.fused")(images) - expected).abs().max() < 0.05 * expected.abs().max()


@pytest.mark.parametrize(
    ("recipe", "shapes", "sizes"), [("columns", None, [24, 23, 23]), ("logarithm", {}, [2] * 35)]
)
def test_calibration_rows_are_cut_into_calls(tmp_path, recipe, shapes, sizes):
    symbol = fb.capture(*getattr(recipes, recipe)(), dynamic_shapes=shapes)
    interface = symbol._interface
    arrays = [np.random.rand(70, *spec.shape[1:]) for spec in interface.limits.inputs]
    np.savez(path := tmp_path / "rows.npz", *arrays)
    batches = list(Batches(read_batches(interface, [str(path)]), interface, Settings()))
    assert [len(batch.tensors[0]) for batch in batches] == sizes
    np.testing.assert_allclose(np.concatenate([x.tensors[-1] for x in batches]), arrays[-1], 1e-6)


def test_a_file_in_another_folder_may_import_its_neighbours(run):
    Path("my models").mkdir()
    Path("my models/neighbour_of_net.py").write_text("from tests.cli.recipes import logarithm")
    Path("my models/some_net.py").write_text("from neighbour_of_net import logarithm as make")
    assert run("optimize", "my models/some_net.py:make", "-o", "m.fused")[0] == 0
    assert fb.load("m.fused")(torch.ones(1, 3)).tolist() == [[0, 0, 0]]


@pytest.mark.parametrize("name", ["net.v2.py", "json.py", "link.py"])
def test_the_file_that_is_named_is_the_one_that_runs(run, name):
    Path("versions").mkdir()
    Path("versions/link.py").write_text("from tests.cli.recipes import halves as make")
    for file in ("net.v2.py", "json.py", "versions/second.py"):
        Path(file).write_text("from tests.cli.recipes import logarithm as make")
    Path("link.py").symlink_to("versions/second.py")
    assert run("optimize", f"{name}:make", "-o", "m.fused")[0] == 0
    assert fb.load("m.fused")(torch.ones(1, 3)).tolist() == [[0, 0, 0]]
    assert sys.modules["json"] is json


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        ("absent.pt2", 1, "No such file"),
        ("junk.pt2", 1, "cannot read 'junk.pt2' as a .pt2 file"),
        ("weights.pth", 1, "expected a .pt2 file from torch.export.save"),
        ("absent.py:make", 1, "there is no file 'absent.py'"),
        ("absent_module:make", 1, "No module named 'absent_module'"),
        ("typo.py:make", 1, "importing typo raised SyntaxError"),
        ("tests.cli.recipes:rankr", 1, "no function 'rankr'. Did you mean ranker?"),
        ("tests.cli.recipes:no_example", 1, "returned Ranker; expected (model, example_inputs)"),
        ("tests.cli.recipes:broken", 1, f"raised RuntimeError at {recipes.__file__}, line"),
        ("tests.cli.recipes:training", 1, "eval()"),
        ("tests.cli.recipes:in_torch --strict", 1, "would run in torch"),
        (f"{RANKER} --backend ONEDN", 1, "Did you mean ONEDNN?"),
        (f"{RANKER} --output-name scor", 1, "Did you mean score?"),
        (f"{RANKER} --precision fp8", 2, "precision must be"),
        (f"{RANKER} --calib-data junk.pt2", 2, "is for precision='int8'"),
        (f"{RANKER} --precision int8 --calib-data junk.pt2", 1, "is not .npz, .npy or valid"),
        ("tests.cli.recipes:image --precision int8", 1, "int8 needs calib_data"),
        (f"{RANKER} --threads 0", 2, "a whole number from 1 up"),
        (f"{RANKER} -o absent/m.fused", 2, "there is no folder 'absent'"),
        ("junk.pt2 -o ./junk.pt2", 2, "is also read"),
        ("typo.py:make -o typo.py", 2, "is also read"),
    ],
)
def test_a_mistake_gets_its_cause_and_loses_no_file(run, caplog, arguments, status, message):
    files = {"junk.pt2": "junk", "typo.py": "def (", "m.fused": "earlier"}
    for name, text in files.items():
        Path(name).write_text(text)
    code, out, err = run("optimize", "-o", "m.fused", *arguments.split())
    assert (code, out) == (status, "")
    assert message in err
    assert "Traceback" not in err + caplog.text
    assert {name: Path(name).read_text() for name in files} == files


@pytest.mark.parametrize("command", ["optimize", "run", "bench", "explain"])
def test_help_has_every_option_and_its_variable(run, command):
    code, out, _ = run(command, "--help")
    assert code == 0
    for setting in filter(lambda x: x.is_option, config.SETTINGS):
        assert f"--{setting.name.replace('_', '-')}" in out
        assert setting.variables[0] in out


def test_ctrl_c_exits_with_130_and_writes_nothing(run):
    Path("impatient.py").write_text("def make(): raise KeyboardInterrupt")
    assert run("optimize", "impatient:make", "-o", "m.fused")[0] == 130
    assert not Path("m.fused").exists()


def test_shared_inputs_are_saved_and_explained(run):
    code, out, _ = run("optimize", RANKER, "-o", "m.fused", "--shared-input", "id*")
    assert (code, "shared: one row" in out) == (0, True)
    model, (ids, numbers) = recipes.ranker()
    expected = model(ids[:1].expand_as(ids), numbers)
    torch.testing.assert_close(fb.load("m.fused")(ids[:1], numbers), expected)
    assert "ids[1, 2], numbers[9, 3]" in run("explain", "m.fused", "--batch", "9")[1]
    assert run("explain", "m.fused", "--html", "m.html")[0] == 0
    assert "hidden is split" in Path("m.html").read_text()
    code, _, err = run("optimize", RANKER, "-o", "other.fused", "--shared-input", "user")
    assert (code != 0, "'user' names no input" in err) == (True, True)
