"""The entry points, and the Symbol that passes between them."""

import subprocess
import sys

import pytest
import torch
from torch import nn

import fusion_backend as fb
from tests.eager import assert_like_eager, optimized
from tests.helpers import Lambda, randomise

FC = "sg_onednn_fully_connected"
MODEL = randomise(nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Dropout(), nn.Linear(8, 2)))
X = torch.randn(3, 4)


@pytest.fixture(scope="module")
def symbol():
    return fb.capture(MODEL, X)


def test_import_brings_no_torch_and_changes_nothing():
    script = """if True:
        import logging, os, sys
        before = dict(os.environ)
        import fusion_backend
        assert "ONEDNN" in fusion_backend.list_backends()
        assert "torch" not in sys.modules and dict(os.environ) == before
        assert not logging.getLogger("fusion_backend").hasHandlers()
    """
    subprocess.run([sys.executable, "-c", script], check=True)


def test_step_by_step(symbol):
    fused = fb.get_backend_symbol(symbol, "onednn")
    assert symbol.op_counts() == {"linear": 2, "relu": 1}
    first, second = fused.nodes
    assert (first.name, second.name, first.op) == (f"{FC}_0", f"{FC}_1", FC)
    assert (first.dtype, first.module_path, second.inputs[0]) == ("float32", "0", first)
    assert [node.op for node in first.subgraph.nodes] == ["linear", "relu"]
    assert symbol.nodes[0].subgraph is None
    assert "linear(input, 0.weight, 0.bias)" in str(symbol)
    assert [entry.node for entry in fused.report().fused] == [first.name, second.name]
    assert_like_eager(fused.bind(), MODEL, X)


def test_symbol_is_immutable(symbol):
    with pytest.raises(AttributeError):
        symbol.nodes = ()
    with pytest.raises(AttributeError):
        symbol.nodes[0].op = "relu"


def test_environment_decides_only_for_a_symbol_without_a_backend(symbol, monkeypatch):
    fused = symbol.get_backend_symbol()
    monkeypatch.setenv("FUSION_SUBGRAPH_BACKEND", "none")
    assert FC not in symbol.bind().symbol.op_counts()
    assert len(symbol.bind().report().torch_ops) == 3
    assert fused.bind().symbol.op_counts() == {FC: 2}
    assert symbol.bind(backend="MKLDNN").symbol.op_counts() == {FC: 2}


@pytest.mark.parametrize("options", [{"backend": "NONE"}, {"disable_patterns": "fully_connected"}])
def test_fusion_can_be_rolled_back_at_bind(symbol, options):
    fast = symbol.get_backend_symbol().bind(**options)
    assert fast.symbol.op_counts() == symbol.op_counts()
    assert_like_eager(fast, MODEL, X)


def test_wrong_settings_raise_before_the_model_runs(monkeypatch):
    def model(x):
        pytest.fail("the model ran")

    with pytest.raises(fb.FusionError, match="unknown option 'thread'"):
        fb.capture(model, X, thread=1)
    with pytest.raises(fb.FusionError, match=r"precision.*'int3'"):
        fb.optimize(model, X, precision="int3")
    monkeypatch.setenv("MXNET_SUBGRAPH_BACKEND", "ONEDN")
    with pytest.raises(fb.UnknownBackendError, match=r"MXNET_SUBGRAPH_BACKEND=ONEDN .* ONEDNN\?"):
        fb.optimize(model, X)


@pytest.mark.parametrize(("switch", "count"), [(True, 2), (False, 3)])
def test_node_elimination_merges_one_layer_but_not_its_equal(switch, count):
    twins = (randomise(nn.Linear(4, 2)) for _ in range(2))
    model = Lambda(lambda x, a, b: a(x) * a(x) + b(x), *twins)
    symbol = fb.capture(model, X, node_elimination=switch)
    assert symbol.op_counts()["linear"] == count
    assert_like_eager(symbol.bind(), model, X)


def test_constants_are_folded_and_dead_nodes_dropped():
    model = Lambda(lambda x, table: (x.sin(), x + table.exp().cummax(-1).values)[1], torch.randn(4))
    assert optimized(model, X, backend="NONE").symbol.op_counts() == {"add": 1}


def test_strict_lists_what_would_run_in_torch(monkeypatch):
    symbol = fb.capture(lambda x: x.cummax(-1).values, X)
    monkeypatch.setenv("FUSION_STRICT", "1")
    with pytest.raises(fb.FusionError, match=r"(?s)strict is on.*aten\.cummax.*no such op"):
        symbol.bind()
    assert symbol.bind(strict=False).report().torch_ops
