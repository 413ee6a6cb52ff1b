"""MXNet 1.9.1 is the oracle here. `make mxnet` installs it, in an environment of its own."""

import json
import os
import pickle
import subprocess

import numpy as np
import pytest

import fusion_backend as fb
from bench.mxnet import PYTHON, ROOT
from tests.importers.mxnet.files import published

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not PYTHON.exists(), reason="MXNet is not installed: run `make mxnet`"),
]


def recorded(folder, *arguments):
    command = [PYTHON, "-m", "tests.importers.mxnet.reference", folder, *arguments]
    # MXNet's own fusion changes LFFD's answers by far more than rounding, so it is no oracle.
    unfused = os.environ | {"MXNET_SUBGRAPH_BACKEND": "NONE"}
    subprocess.run(command, cwd=ROOT, env=unfused, check=True)
    cases = {x.parent.name: pickle.loads(x.read_bytes()) for x in folder.glob("*/case.pickle")}
    assert cases
    return cases


def check(symbol_file, shapes, names, calls, answers, params_file=None):
    """One import must give MXNet's answers at every size, to 1e-4 of an output's largest value."""
    fast = fb.from_mxnet(symbol_file, params_file, input_shapes=shapes).bind()
    assert not fast.report().torch_ops
    assert [x.name for x in fast.outputs] == names
    for inputs, expected in zip(calls, answers, strict=True):
        outputs = fast(**inputs) if names[1:] else [fast(**inputs)]
        for name, ours, theirs in zip(names, outputs, expected, strict=True):
            assert ours.shape == theirs.shape, name
            atol = 1e-4 * abs(theirs).max()
            np.testing.assert_allclose(ours, theirs, rtol=0, atol=atol, err_msg=name)
    return fast


def test_operators(tmp_path, subtests):
    for name, case in recorded(tmp_path, "operators").items():
        with subtests.test(name):
            check(*case)


@pytest.mark.parametrize(
    "name",
    "resnet18_v2 resnet50_v1 mobilenet1.0 mobilenetv2_1.0 densenet121 inceptionv3".split(),
)
def test_model_zoo(tmp_path, name):
    fast = check(*recorded(tmp_path, name)[name])
    assert not {"conv", "batch_norm"} & fast.symbol.op_counts().keys()


@pytest.mark.parametrize(
    ("folder", "shapes"),
    [
        ("mtcnn-det1", [(1, 3, 12, 12), (3, 3, 57, 40)]),
        ("mtcnn-det2", [(1, 3, 24, 24), (7, 3, 24, 24)]),
        ("retinaface-mnet25", [(1, 3, 128, 128), (2, 3, 201, 150)]),
        ("lffd-plate-small", [(1, 3, 256, 256), (2, 3, 201, 300)]),
        ("squeezenet-v1.1", [(1, 3, 224, 224), (2, 3, 201, 300)]),
        ("lstm-ptb", [(5, 1), (12, 3)]),
        ("mxnet-legacy-0.8", [(1, 20), (5, 20)]),
    ],
)
def test_published_models(tmp_path, folder, shapes):
    """Those that come without weights get seeded ones."""
    symbol_file, params_file = (
        published(folder, "*.json"),
        next(published(folder).glob("*.params"), ""),
    )
    case = recorded(tmp_path, symbol_file, params_file, json.dumps(shapes))["model"]
    check(*case, params_file=None if params_file else tmp_path / "model/model-0000.params")


def test_wide_and_deep(tmp_path, monkeypatch):
    case = recorded(tmp_path, "wide-deep")["wide-deep"]
    check(*case)
    monkeypatch.setenv("MXNET_SUBGRAPH_BACKEND", "MKLDNN_WIDE_AND_DEEP_INPUT_FUSE")
    fused = check(*case).report().fused
    assert [x.pattern for x in fused] == ["slice_split_embedding_concat"]


def test_intels_fused_symbol_gives_what_mxnet_gives_for_the_unfused_one(tmp_path):
    unfused, *case = recorded(tmp_path, "wide-deep")["wide-deep"]
    symbol_file = published("widedeep-intel", "*.json")
    fast = check(symbol_file, *case, params_file=unfused.with_name("model-0000.params"))
    assert fast.symbol.op_counts()["sg_slice_split_embedding_concat"] == 1
