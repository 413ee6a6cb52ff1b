import json

import numpy as np
import pytest

import fusion_backend as fb
from tests.importers.mxnet import files
from tests.serving.tools import Server

SHAPE = "--input-shape", "data=1,3,8,8"
IMAGES = np.random.default_rng(0).normal(size=(2, 3, 9, 7)).astype("float32")


@pytest.fixture
def symbol(tmp_path):
    np.save(tmp_path / "images.npy", IMAGES)
    return files.classifier().save(tmp_path)


@pytest.fixture
def expected(symbol):
    return fb.from_mxnet(symbol, input_shapes={"data": IMAGES.shape}).bind()(IMAGES)


@pytest.mark.parametrize("shape", ["data=1,3,8,8", "data=(1, 3, 8, 8)", "1x3x8x8"])
def test_run(run, symbol, expected, shape):
    code, out, _ = run("run", symbol, "images.npy", "--input-shape", shape)
    assert code == 0
    np.testing.assert_allclose(json.loads(out)["softmax_output"], expected, atol=1e-6)


@pytest.mark.parametrize(
    ("precision", "error"), [("float32", 1e-6), ("bfloat16", 0.02), ("int8", 0.02)]
)
def test_optimize(run, symbol, expected, precision, error):
    weights = symbol.with_name("model-0000.params").rename(symbol.with_name("weights.bin"))
    flags = ["--precision", precision, *["--calib-data", "images.npy"] * (precision == "int8")]
    assert run("optimize", symbol, *SHAPE, "--params", weights, "-o", "m.fused", *flags)[0] == 0
    np.testing.assert_allclose(fb.load("m.fused")(IMAGES), expected, atol=error)


def test_bench_and_explain(run, symbol, tmp_path):
    code, out, _ = run("bench", symbol, *SHAPE, "--batch", 3, "--seconds", 0, "--json")
    assert (code, json.loads(out)["runs"][0]["shapes"]) == (0, {"data": [3, 3, 8, 8]})
    shapes = "--input-shape", "wide=1,20", "--input-shape", "deep=1,5"
    code, out, _ = run("explain", files.wide_and_deep().save(tmp_path), *shapes, "--json")
    assert code == 0
    assert "slice_split_embedding_concat" in out
    assert json.loads(out)["profile"]["steps"]


@pytest.mark.parametrize(
    ("arguments", "code", "message"),
    [
        (["explain", "model-symbol.json"], 1, "--input-shape NAME=1,3,224,224"),
        (["serve", "model-symbol.json"], 1, "--input-shape NAME=1,3,224,224"),
        (["explain", "model-symbol.json", "--input-shape", "data"], 2, "expected such as data="),
        (["explain", "model.fused", *SHAPE], 2, "are for MXNet's model-symbol.json"),
        (["explain", "model-0000.params"], 1, "MXNet's model-symbol.json"),
        (["optimize", "model-symbol.json", *SHAPE, "-o", "model-0000.params"], 2, "is also"),
    ],
)
def test_mistakes(run, symbol, arguments, code, message):
    ended, _, errors = run(*arguments)
    assert ended == code
    assert message in errors


@pytest.mark.slow
def test_serve(symbol, expected):
    with Server(symbol, *SHAPE) as server:
        np.testing.assert_allclose(server.infer("model", data=IMAGES), expected, atol=1e-6)


@pytest.mark.slow
def test_serve_takes_a_csr_input(tmp_path):
    symbol = files.wide_and_deep().save(tmp_path)
    fast = fb.from_mxnet(symbol, input_shapes={"wide": (1, 20), "deep": (1, 5)}).bind()
    tensors = np.array([2, 7]), np.float32([1, 3]), np.array([0, 2]), np.ones((1, 5), "float32")
    named = {spec.name: tensor for spec, tensor in zip(fast.inputs, tensors, strict=True)}
    with Server(symbol, "--input-shape", "wide=1,20", "--input-shape", "deep=1,5") as server:
        expected = fast(tensors[:3], tensors[3])
        np.testing.assert_allclose(server.infer("model", **named), expected, atol=1e-6)
