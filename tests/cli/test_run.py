import io
import json
import re
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch

import fusion_backend as fb
from tests.cli import recipes

IDS, NUMBERS = [[1, 2], [9, 0]], [[0.5, 1.0, -2.0], [3.0, 0.0, 0.25]]
PLAIN = json.dumps({"ids": IDS, "numbers": NUMBERS}, indent=1)
REQUEST = [
    {"name": "numbers", "datatype": "FP32", "shape": [2, 3], "data": np.ravel(NUMBERS).tolist()},
    {"name": "ids", "datatype": "INT32", "shape": [2, 2], "data": IDS},
]


@pytest.fixture(scope="module")
def assert_right():
    with torch.no_grad():
        expected = recipes.ranker()[0](torch.tensor(IDS), torch.tensor(NUMBERS))

    def assert_right(outputs):
        assert list(outputs) == list(expected)
        for name, tensor in expected.items():
            np.testing.assert_allclose(outputs[name], tensor, rtol=1e-5, atol=1e-5)

    return assert_right


def packed(save, *arrays, **named):
    save(buffer := io.BytesIO(), *arrays, **named)
    return buffer.getvalue()


FORMS = {
    "plain": PLAIN.encode(),
    "byte-order mark and CRLF": PLAIN.replace("\n", "\r\n").encode("utf-8-sig"),
    "UTF-16": PLAIN.encode("utf-16"),
    "flat, integers for floats": b'{"numbers": [5e-1, 1, -2, 3, 0, 0.25], "ids": [1.0, 2, 9, 0]}',
    "a request": json.dumps({"id": "7", "inputs": REQUEST}).encode(),
    "npz": packed(np.savez, numbers=NUMBERS, ids=IDS),
    "npz with no names": packed(np.savez_compressed, IDS, NUMBERS),
    "other layouts": packed(np.savez, np.array(IDS, ">i2"), np.asfortranarray(NUMBERS)),
}


@pytest.mark.parametrize("form", FORMS)
def test_each_form_of_the_inputs_gives_eagers_answer(run, saved, assert_right, form):
    Path("in=put").write_bytes(FORMS[form])
    code, out, _ = run("run", saved("ranker"), "in=put")
    assert code == 0
    assert_right(json.loads(out))


@pytest.mark.parametrize(
    "files", ["a.npy b.json", "numbers=b.json ids=a.npy", "b.json ids=a.npy", "a.npy -"]
)
def test_a_file_for_each_input(run, saved, assert_right, monkeypatch, files):
    np.save("a.npy", IDS)
    Path("b.json").write_text(json.dumps(NUMBERS))
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(json.dumps(NUMBERS).encode())))
    assert run("run", saved("ranker"), *files.split(), "-o", "out.NPZ")[0] == 0
    with np.load("out.NPZ") as outputs:
        assert_right(outputs)


@pytest.mark.parametrize(
    "document",
    [
        {"row": {"age": [7], "hours": [2], "name": ["x"]}, "extra": [[3], [4]]},
        {"age": 7, "row.hours": [2], "label": [1], "extra.0": [3], "extra.1": [4]},
    ],
)
def test_inputs_inside_arguments_and_columns_that_are_not_read(run, saved, document):
    Path("in.json").write_text(json.dumps(document))
    assert json.loads(run("run", saved("columns"), "in.json")[1]) == {"output_0": [10]}


def test_a_frozen_argument_is_not_taken_for_an_unread_column(run, saved):
    Path("in.json").write_text('{"age": 7, "hours": 2, "extra": [3, 4], "scale": 5}')
    assert "no input 'scale'" in run("run", saved("columns"), "in.json")[2]


def test_nan_and_infinities_are_text_both_ways(run, saved):
    Path("in.json").write_text('[[1, 0, -1], ["Infinity", NaN, 1]]')
    assert run("run", saved("logarithm"), "in.json", "-o", "out.json")[0] == 0
    expected = {"output_0": [[0, "-Infinity", "NaN"], ["Infinity", "NaN", 0]]}
    assert json.loads(Path("out.json").read_text()) == expected


def test_bfloat16_is_written_as_float32(run, saved):
    np.save("in.npy", [[1.5, 2, 3]])
    assert run("run", saved("halves"), "in.npy", "-o", "out.npy")[0] == 0
    np.testing.assert_array_equal(np.load("out.npy"), np.float32([[3, 4, 6]]), strict=True)


def zipped(name, content):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        archive.writestr(name, content)
    return buffer.getvalue()


def with_ids(text):
    return b'{"numbers": [[0, 0, 0]], "ids": %s}' % text


MISTAKES = {
    "is not .npz, .npy or valid JSON: Expecting value": b"",
    "line 2 column 1": b'{"ids":\n',
    "codec can't decode": b"\x80\x81\x82\x83",
    "nested too deeply": b"[" * 100_000,
    "the key 'ids' is given twice": with_ids(b'[[1, 2]], "ids": [[3, 4]]'),
    "no input 'number'. Did you mean numbers?": b'{"number": [1]}',
    "no file gives input 'numbers'": b'{"ids": [[1, 2]]}',
    "'ids' holds 1.5": with_ids(b"[[1.5, 2]]"),
    "'ids' holds (null|None)": with_ids(b"[[null, 2]]"),
    "'ids' holds .1.": with_ids(b'[["1", 2]]'),
    "'ids' holds an object": with_ids(b'[{"a": 1}]'),
    "'ids' .* outside the range": with_ids(b"[[1, 99999999999999999999]]"),
    "1e999 is too large": with_ids(b"[[1, 1e999]]"),
    "'ids' .* not nested as": with_ids(b"[[1, 2], [3]]"),
    r"'ids' has shape \[3\]": with_ids(b"[1, 2, 3]"),
    r"'ids' has shape \[1, 1, 2\]": with_ids(b"[[[1, 2]]]"),
    "'ids', dimension 1 has size 1": with_ids(b"[[1]]"),
    "id 10 is outside table 'table'": with_ids(b"[[1, 10]]"),
    "'numbers' has 3 values, but its shape": json.dumps(
        {"inputs": [{**REQUEST[0], "data": [1, 2, 3]}]}
    ).encode(),
    "cannot read 'input' as .npy or .npz": FORMS["npz"][:-30],
    "cannot read .*: EOF": packed(np.save, IDS)[:-1],
    "Object arrays cannot be loaded": packed(np.savez, ids=np.array([{}])),
    "a zip file, but not of NumPy arrays": zipped("data.pkl", b"torch.save"),
    "'ids' holds text": packed(np.savez, ["a"], NUMBERS),
    "'ids' has 0.5 at": packed(np.savez, NUMBERS, IDS),
    "more arrays than the model has inputs": packed(np.savez, IDS, NUMBERS, IDS),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_bad_file_gets_its_cause_and_the_output_stays(run, saved, message):
    Path("input").write_bytes(MISTAKES[message])
    Path("out.json").write_text("earlier")
    code, _, err = run("run", saved("ranker"), "input", "-o", "out.json")
    assert (code, Path("out.json").read_text()) == (1, "earlier")
    assert re.search(f"^error: .*{message}", err, re.MULTILINE), err


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        ("in.json in.json", 1, "input 'ids' is given twice"),
        ("absent.json", 1, "error: absent.json: No such file or directory"),
        ("in.json -o out.npy", 1, "there are 2: use .npz"),
        ("in.json -o out.csv", 2, "expected a .npz, .npy or .json file"),
        ("in.json -o in.json", 2, "is also read"),
    ],
)
def test_a_mistake_in_the_files(run, saved, arguments, status, message):
    Path("in.json").write_text(PLAIN)
    code, _, err = run("run", saved("ranker"), *arguments.split())
    assert (code, message in err) == (status, True), err


def test_a_misspelt_pattern_is_not_taken_for_a_rollback(saved, caplog):
    misspelt = {"disable_patterns": ["fully_conected"]}
    fb.load(saved("ranker"), **misspelt).symbol.bind(**misspelt)
    assert caplog.text.count("names no pattern. Did you mean fully_connected?") == 2


def test_the_server_blames_no_file_for_a_wrong_backend(run, saved):
    code, _, err = run("serve", saved("ranker"), "--port", 0, "--backend", "ONEDN")
    assert (code, err.startswith("error: backend=ONEDN names no backend")) == (1, True), err


def test_a_damaged_model_and_an_input_that_torch_refuses(run, saved):
    np.save("in.npy", np.ones((3, 3)))
    Path("cut.fused").write_bytes(saved("in_torch").read_bytes()[:-5])
    code, _, err = run("run", "cut.fused", "in.npy")
    assert (code, "cut.fused" in err) == (1, True)
    code, _, err = run("run", saved("in_torch"), "in.npy")
    assert (code, "singular" in err) == (1, True)


@pytest.mark.parametrize(
    "arguments",
    [
        "run -",
        *(pytest.param(x, marks=pytest.mark.slow) for x in ("bench -i -", "explain --html p.html")),
    ],
)
def test_a_saved_model_imports_no_torch(saved, assert_right, tmp_path, arguments):
    if fb.load(saved("ranker")).report().torch_ops:
        pytest.skip("this model needs torch here")
    name, *flags = arguments.split()
    command = [sys.executable, "-X", "importtime", "-m", "fusion_backend", name, saved("ranker")]
    done = subprocess.run(
        [*command, *flags], input=PLAIN, capture_output=True, text=True, check=True, cwd=tmp_path
    )
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "fusion_backend.artifact" in imported
    assert "torch" not in imported
    if name == "run":
        assert_right(json.loads(done.stdout))
