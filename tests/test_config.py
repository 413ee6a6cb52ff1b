"""Options, and the variables behind them."""

from pathlib import Path

import pytest

from fusion_backend import FusionError, config


@pytest.fixture(autouse=True)
def no_variables(monkeypatch):
    for setting in config.SETTINGS:
        for variable in setting.variables:
            monkeypatch.delenv(variable, raising=False)


def test_argument_beats_our_variable_which_beats_mxnets(monkeypatch):
    assert config.resolve({}).backend == ("ONEDNN",)
    monkeypatch.setenv("MXNET_SUBGRAPH_BACKEND", "A")
    monkeypatch.setenv("FUSION_SUBGRAPH_BACKEND", " ")
    assert config.resolve({}).backend == ("A",)
    monkeypatch.setenv("FUSION_SUBGRAPH_BACKEND", "B, C")
    assert config.resolve({"backend": None}).backend == ("B", "C")
    assert config.resolve({"backend": "D"}).backend == ("D",)


@pytest.mark.parametrize(
    ("text", "value"),
    [("0", False), ("False", False), ("OFF", False), ("1", True), ("true", True), (" On", True)],
)
def test_switch_in_any_case(monkeypatch, text, value):
    monkeypatch.setenv("MXNET_NODE_ELIMINATION", text)
    assert config.resolve({}).node_elimination is value
    assert config.resolve({"node_elimination": not value}).node_elimination is not value


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"thread": 2}, "unknown option 'thread'. Did you mean threads"),
        ({"threads": 0}, "threads=0 is not valid: expected a whole number from 1"),
        ({"threads": 1.5}, "threads=1.5"),
        ({"threads": True}, "threads=True"),
        ({"strict": "maybe"}, "strict='maybe'"),
        ({"fold_budget_mb": -1}, "fold_budget_mb=-1"),
        ({"disable_patterns": [1]}, "expected names"),
        ({"cache_dir": 3}, "expected a path"),
    ],
)
def test_wrong_option(options, message):
    with pytest.raises(FusionError, match=message):
        config.resolve(options)


def test_wrong_variable_is_named(monkeypatch):
    monkeypatch.setenv("FUSION_NUM_THREADS", "many")
    with pytest.raises(FusionError, match="FUSION_NUM_THREADS='many'"):
        config.resolve({})


def test_the_docs_have_each_setting_as_the_table_does():
    lines = (Path(__file__).parents[1] / "docs" / "options.md").read_text().splitlines()
    for setting in config.SETTINGS:
        variables = ", ".join(f"`{name}`" for name in setting.variables)
        assert any(f"| {variables} |" in line and setting.help in line for line in lines), setting
