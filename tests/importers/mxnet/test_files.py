"""The two formats, sound and damaged."""

import io
import json
import struct
import tracemalloc

import numpy as np
import pytest

import fusion_backend as fb
from fusion_backend.importers.mxnet.params_file import index_arrays, index_params
from tests.importers.mxnet import files

SHAPES = {"data": (1, 3, 8, 8)}
IMAGES = np.random.default_rng(0).normal(size=(2, 3, 8, 8)).astype("float32")
MATRIX = np.arange(6, dtype="float32").reshape(2, 3)


def answer(path, params=None):
    return fb.from_mxnet(path, params, input_shapes=SHAPES).bind()(IMAGES)


def read(record):
    file = io.BytesIO(files.params({"arg:w": record}))
    return index_params(file)["w"].read(file)


@pytest.fixture
def saved(tmp_path):
    return files.classifier().save(tmp_path)


@pytest.mark.parametrize("version", [0, 1, 2, 3])
@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_each_version_of_an_array_is_read_as_float32(version, dtype):
    np.testing.assert_array_equal(
        read(files.dense(MATRIX.astype(dtype), version)), MATRIX, strict=True
    )


def test_rows_that_a_sparse_array_leaves_out_are_zeros():
    assert read(files.row_sparse((4, 3), [1, 3], MATRIX)).tolist() == [
        *([0, 0, 0], [0, 1, 2], [0, 0, 0], [3, 4, 5])
    ]
    assert not read(files.row_sparse((4, 3), [], MATRIX[:0])).any()


def test_mxnets_own_sample_of_its_first_format():
    with files.published("mxnet-legacy-ndarray", "*.v0").open("rb") as file:
        arrays, _ = index_arrays(file)
        assert [x.read(file).tolist() for x in arrays] == [list(range(128))] * 6


@pytest.mark.parametrize("key", ["param", "attr"])
def test_older_symbols_give_the_same(saved, key):
    """0.8 has no batch norm's statistics among its nodes, and the user's notes are in `attr`."""
    expected, symbol = answer(saved), json.loads(saved.read_text())
    for node in symbol["nodes"]:
        node[key] = node.pop("attrs") | {"weight_lr_mult": "2"}
        if key == "param":
            node |= {"attr": {"mood": "calm"}, "inputs": [x[:2] for x in node["inputs"][:3]]}
    saved.write_text(json.dumps(symbol))
    np.testing.assert_array_equal(answer(saved), expected)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_symbol_that_an_editor_saved_and_a_checkpoints_prefixes(saved, encoding):
    expected, weights = answer(saved), files.classifier().weights
    saved.write_text(saved.read_text().replace("}, ", "},\r\n"), encoding=encoding)
    named = {("aux:" if "moving" in name else "arg:") + name: x for name, x in weights.items()}
    saved.with_name("model-0000.params").write_bytes(files.params(named))
    np.testing.assert_array_equal(answer(saved), expected)


def test_the_weights_are_found_beside_the_symbol(saved, caplog):
    expected, first = answer(saved), saved.with_name("model-0000.params")
    first.rename(last := saved.with_name("model-0010.params"))
    for name in ("model-0009.params", "model-b-0020.params", "._model-0030.params"):
        saved.with_name(name).write_bytes(b"not these")
    np.testing.assert_array_equal(answer(saved), expected)
    assert "2 checkpoints. Using the last, model-0010.params" in caplog.text

    renamed = saved.rename(saved.with_name("deploy.json"))
    with pytest.raises(fb.CaptureError, match=r"no deploy-0000\.params.*--params"):
        answer(renamed)
    np.testing.assert_array_equal(answer(renamed, last), expected)
    for name in ("model-0009.params", "model-b-0020.params"):
        saved.with_name(name).unlink()
    np.testing.assert_array_equal(answer(renamed), expected)


def test_every_truncation_of_the_weights_is_refused(saved):
    whole = (path := saved.with_name("model-0000.params")).read_bytes()
    for length in range(0, len(whole), 7):
        path.write_bytes(whole[:length])
        with pytest.raises(fb.CaptureError, match=r"model-0000\.params': it is truncated"):
            answer(saved)


def huge(shape):
    return files.dense(MATRIX).replace(struct.pack("<2q", 2, 3), struct.pack("<2q", *shape))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"fc_bias": None}, r"no weight 'fc_bias'\. Give each input's shape"),
        ({"fc_weight": MATRIX}, r"'fc' \(FullyConnected\): fc_weight .* \[2, 3\], .* \[5, 8\]"),
        ({"bn_beta": MATRIX[0]}, r"bn_beta has the shape \[3\], where it needs \[8\]"),
        ({"fc_bias": np.zeros(5, "int32")}, "we do not run it on int32"),
        ({"fc_weight": huge((2**20, 2**20))}, "needs 4,398,046,511,104 bytes at offset"),
        ({"fc_weight": huge((-2, -3))}, r"has the shape \[-2, -3\]"),
        ({"arg:fc_weight": MATRIX}, "two arrays named 'fc_weight'"),
        ({"fc_weight": files.row_sparse((2**28, 3), [0, 1], MATRIX)}, r"\[268435456, 3\], where"),
        ({"fc_weight": files.row_sparse((5, 8), [0, 1], MATRIX)}, "'fc_weight': its stored rows"),
        ({"fc_bias": files.row_sparse((5,), [0, 1, 5], MATRIX[0])}, "outside its 5 rows"),
        ({"fc_bias": files.row_sparse((5,), [1, 1, 2], MATRIX[0])}, "out of order"),
    ],
)
def test_bad_weights_are_refused_before_memory_is_taken(saved, changes, message):
    weights = {k: x for k, x in (files.classifier().weights | changes).items() if x is not None}
    saved.with_name("model-0000.params").write_bytes(files.params(weights))
    tracemalloc.start()
    try:
        with pytest.raises(fb.CaptureError, match=message):
            answer(saved)
        assert tracemalloc.get_traced_memory()[1] < 20 << 20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"heads"', '"tails"', "lacks the `nodes` and `heads`"),
        ('"heads"', "", "not JSON, or is cut short"),
        ('"inputs": [[0, 0, 0]', '"inputs": [[9, 0, 0]', r"form a cycle: \['conv', 'bn'"),
        ('"inputs": [[0, 0, 0]', '"inputs": [[99, 0, 0]', "names none of the 17 nodes"),
        ('"inputs": [[0, 0, 0]', '"inputs": [[0, 1, 0]', "no output 1 of 'data'"),
        ('"inputs": [[0, 0, 0], ', '"inputs": [', "'conv' .*conv_bias has the shape"),
        ('"8"', "8", "attributes of node 'conv' are not all strings"),
        ('"8"', '"2 * 4"', "its num_filter is '2 \\* 4', where we take a whole number"),
        ("(3L, 3L)", "__import__('os').getpid()", "its kernel is .* whole number"),
        ('"num_hidden"', '"num_shown"', "we do not know its attribute 'num_shown'"),
        ('"num_hidden"', '"__note__"', "missing a required argument: 'num_hidden'"),
        ('"stride": "(2, 2)"', '"stride": "(0, 2)"', r"its stride cannot be \(0, 2\)"),
        ('"relu"', '"gelu"', "its act_type is 'gelu', where we take relu or sigmoid"),
    ],
)
def test_a_bad_symbol_is_refused_with_its_cause(saved, old, new, message):
    assert old in saved.read_text()
    saved.write_text(saved.read_text().replace(old, new))
    with pytest.raises(fb.CaptureError, match=message):
        answer(saved)


def test_files_of_another_kind(saved):
    weights = saved.with_name("model-0000.params")
    for paths, message in [
        ((weights, None), "not JSON"),
        ((saved, saved), "not a file of MXNet 0.8 to 1.9's NDArrays"),
        ((saved.parent, None), "it is not a file"),
        ((saved, saved.with_name("gone.params")), "gone.params': No such file"),
    ]:
        with pytest.raises(fb.CaptureError, match=message):
            answer(*paths)
