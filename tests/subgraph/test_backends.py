import logging
from importlib import metadata

import pytest
import torch
from torch import nn

import fusion_backend as fb
from fusion_backend.subgraph import registry
from tests.helpers import Lambda

FC, LOOKUPS = "sg_onednn_fully_connected", "sg_slice_split_embedding_concat"


def forward(x, a, b, fc):
    ids = x[:, :2].long()
    return fc(torch.cat([a(ids[:, 0]), b(ids[:, 1]), x[:, 2:]], 1)).relu()


@pytest.fixture(scope="module")
def case():
    model = Lambda(forward, nn.Embedding(9, 4), nn.Embedding(9, 3), nn.Linear(10, 16))
    x = torch.rand(5, 5) * 9
    return fb.capture(model, x), x, model(x).detach()


def fused_ops(symbol):
    return {op for op in symbol.op_counts() if op.startswith("sg_")}


@pytest.mark.parametrize("variable", ["FUSION_SUBGRAPH_BACKEND", "MXNET_SUBGRAPH_BACKEND"])
@pytest.mark.parametrize(
    ("name", "ops"),
    [
        ("NONE", set()),
        ("WIDE_AND_DEEP_INPUT_FUSE", {LOOKUPS}),
        ("mkldnn_wide_and_deep_input_fuse", {LOOKUPS}),
        ("ONEDNN", {LOOKUPS, FC}),
        ("MKLDNN", {LOOKUPS, FC}),
        ("wide_and_deep_input_fuse, onednn", {LOOKUPS, FC}),
        ("", {LOOKUPS, FC}),
    ],
)
def test_the_variable_picks_the_graph_and_not_the_answer(case, monkeypatch, variable, name, ops):
    symbol, x, expected = case
    monkeypatch.setenv(variable, name)
    fast = symbol.bind()
    assert fused_ops(fast.symbol) == ops
    assert fused_ops(symbol) == set()
    torch.testing.assert_close(fast(x), expected)
    if name == "NONE":
        assert len(fast.report().torch_ops) == len(symbol.nodes)


def test_an_argument_beats_our_variable_which_beats_mxnets(case, monkeypatch):
    monkeypatch.setenv("MXNET_SUBGRAPH_BACKEND", "NONE")
    monkeypatch.setenv("FUSION_SUBGRAPH_BACKEND", "WIDE_AND_DEEP_INPUT_FUSE")
    assert fused_ops(fb.get_backend_symbol(case[0])) == {LOOKUPS}
    fused = fb.get_backend_symbol(case[0], "ONEDNN")
    assert fused_ops(fused) == fused_ops(fused.bind().symbol) == {LOOKUPS, FC}


def test_an_unknown_backend_is_named_with_its_source_and_the_nearest(case, monkeypatch):
    monkeypatch.setenv("FUSION_SUBGRAPH_BACKEND", "ONEDN")
    message = r"FUSION_SUBGRAPH_BACKEND=ONEDN names no backend\. Did you mean ONEDNN\?"
    with pytest.raises(fb.UnknownBackendError, match=message):
        case[0].bind()
    with pytest.raises(fb.UnknownBackendError, match=r"backend=TPU .* Choose from: NONE, ONEDNN"):
        case[0].get_backend_symbol("TPU")


def test_a_pattern_can_be_disabled_before_or_after_it_fused(case, caplog):
    symbol, x, expected = case
    before = symbol.bind(disable_patterns="Fully_Connected")
    after = symbol.get_backend_symbol().bind(disable_patterns=["fully_connected"])
    for fast in (before, after):
        assert fused_ops(fast.symbol) == {LOOKUPS}
        torch.testing.assert_close(fast(x), expected)
    symbol.get_backend_symbol(disable_patterns="fully_conected")
    assert "Did you mean fully_connected?" in caplog.text


def test_none_rolls_a_fused_symbol_back(case):
    symbol, x, expected = case
    fast = symbol.get_backend_symbol("ONEDNN").bind(backend="NONE")
    assert {node.name for node in fast.symbol.nodes} == {node.name for node in symbol.nodes}
    torch.testing.assert_close(fast(x), expected)


def test_fusing_again_changes_nothing(case):
    fused = case[0].get_backend_symbol("ONEDNN")
    assert str(fused.get_backend_symbol("ONEDNN")) == str(fused)


def test_the_verbose_switch_logs_each_decision(case, monkeypatch, caplog):
    case[0].get_backend_symbol()
    assert not caplog.records
    monkeypatch.setenv("MXNET_SUBGRAPH_VERBOSE", "True")
    case[0].get_backend_symbol()
    assert f"fused {FC}_0 (fully_connected): linear_0, relu_0" in caplog.text
    assert logging.getLogger("fusion_backend").level == logging.NOTSET


@pytest.mark.parametrize(
    ("name", "properties", "error"),
    [("none", [], ValueError), ("a,b", [], ValueError), ("A", [fb.SubgraphProperty], TypeError)],
)
def test_a_bad_registration_is_refused(name, properties, error):
    before = fb.list_backends()
    with pytest.raises(error):
        fb.register_backend(name, properties)
    assert fb.list_backends() == before


@pytest.mark.parametrize("failure", [RuntimeError, SystemExit])
def test_a_broken_plugin_is_named_and_the_rest_works(monkeypatch, failure):
    def half_registers():
        fb.register_backend("HALF")
        raise failure("no licence")

    found = list(metadata.entry_points(group="fusion_backend.patterns"))
    broken = type("Entry", (), {"name": "acme", "module": "acme", "load": lambda _: half_registers})
    monkeypatch.setattr(metadata, "entry_points", lambda group: [broken(), *found])
    monkeypatch.setattr(registry, "_backends", {"NONE": ()})
    monkeypatch.setattr(registry, "_plugins_loaded", False)
    with pytest.warns(UserWarning, match="'acme' is left out.*no licence"):
        assert fb.list_backends() == [
            "NONE",
            "ONEDNN",
            "ONEDNN_AMP",
            "ONEDNN_QUANTIZE",
            "WIDE_AND_DEEP_INPUT_FUSE",
        ]


def test_a_plugins_pattern_that_fails_on_a_graph_is_named_and_the_rest_fuse(monkeypatch):
    class Faulty(fb.SubgraphProperty):
        name = "faulty"

        def create_selector(self):
            raise KeyError("weight")

    def register():
        fb.register_property("ONEDNN", Faulty())

    sym = fb.capture(torch.nn.Linear(4, 4).eval(), torch.ones(2, 4))
    found = list(metadata.entry_points(group="fusion_backend.patterns"))
    entry = type("Entry", (), {"name": "acme", "module": "acme", "load": lambda _: register})
    monkeypatch.setattr(metadata, "entry_points", lambda group: [entry(), *found])
    for name, value in {
        "_backends": {"NONE": ()},
        "_plugins": {},
        "_plugins_loaded": False,
    }.items():
        monkeypatch.setattr(registry, name, value)
    with pytest.warns(UserWarning, match="'faulty' of the plugin 'acme' is left out: KeyError"):
        assert sym.get_backend_symbol().op_counts() == {"sg_onednn_fully_connected": 1}
    with pytest.raises(KeyError):
        sym.get_backend_symbol(strict=True)
