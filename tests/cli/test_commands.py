import json
import os
import re
import subprocess
import sys

import pytest

from fusion_backend import config, onednn
from fusion_backend.cli import demo


@pytest.fixture(autouse=True)
def short_demo(monkeypatch):
    monkeypatch.setattr(demo, "_MOST_CALLS_IN_A_ROUND", 1)


@pytest.mark.parametrize("arguments", [["--help"], ["demo", "--help"], ["info"]])
def test_help_and_info_import_no_torch(arguments):
    command = [sys.executable, "-X", "importtime", "-m", "fusion_backend", *arguments]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "fusion_backend.cli" in imported
    assert "torch" not in imported


def test_info_as_json_says_which_variable_gave_a_value(run, monkeypatch):
    monkeypatch.setenv("MXNET_SUBGRAPH_BACKEND", "none")
    monkeypatch.setenv("FUSION_NUM_THREADS", "1")
    code, out, _ = run("info", "--json")
    facts = json.loads(out)
    assert (code, facts["threads"], facts["backends_in_use"]) == (0, 1, ["NONE"])
    assert facts["settings"]["backend"]["set_by"] == "MXNET_SUBGRAPH_BACKEND"
    assert facts["settings"]["strict"]["set_by"] is None
    assert "fully_connected" in facts["backends"]["ONEDNN"]


def test_info_lists_every_variable_and_prints_values_as_they_are(run, monkeypatch):
    monkeypatch.setenv("FUSION_CACHE_DIR", "[/bold]:smile:" + os.fsdecode(b"\xff"))
    code, out, _ = run("info")
    assert code == 0
    assert "[/bold]:smile:\N{REPLACEMENT CHARACTER} (set)" in out
    assert "ONEDNN (in use)" in out
    assert all(setting.variables[0] in out for setting in config.SETTINGS)


def test_info_says_when_there_is_no_onednn(run, monkeypatch):
    monkeypatch.setattr(onednn, "load", lambda path: None)
    assert re.search(r"oneDNN +not found", run("info")[1])
    assert json.loads(run("info", "--json")[1])["onednn"] is None


@pytest.mark.parametrize("command", ["info", "demo"])
@pytest.mark.parametrize(
    ("variable", "value", "message"),
    [
        ("FUSION_SUBGRAPH_BACKEND", "ONEDN", "Did you mean ONEDNN?"),
        ("FUSION_NUM_THREADS", "[/red]", "FUSION_NUM_THREADS='[/red]' is not valid"),
        ("FUSION_ONEDNN_LIBRARY", "/nowhere/libdnnl.so.3", "cannot be loaded from /nowhere"),
    ],
)
def test_a_bad_variable_gives_one_line(run, monkeypatch, command, variable, value, message):
    monkeypatch.setenv(variable, value)
    code, _, errors = run(command)
    (line,) = errors.splitlines()
    assert code == 1
    assert line.startswith("error: ")
    assert message in line


@pytest.mark.parametrize("arguments", [["[/x]"], ["demo", "--threads=0"], ["info", "--yaml"]])
def test_a_bad_argument_is_a_usage_error_that_names_it(run, arguments):
    code, _, errors = run(*arguments)
    assert code == 2
    assert arguments[-1].partition("=")[0] in errors


def test_the_demo_shows_both_graphs_on_one_page_and_agrees_with_eager(run):
    code, out, _ = run("demo", "--threads", "1")
    before, _, after = out.partition("After ONEDNN")
    assert code == 0
    assert re.search(r"26 x +embedding", before)
    assert "sg_slice_split_embedding_concat" in after
    assert "sg_onednn_fully_connected" in after
    assert len(out.splitlines()) < 60
    differences = [float(text) for text in re.findall(r"\dx +(\S+) *$", after, re.MULTILINE)]
    assert len(differences) == 3
    assert max(differences) < 1e-5


def test_the_demo_takes_a_backend_and_lists_every_node(run):
    code, out, _ = run("demo", "--backend", "none", "--full")
    assert code == 0
    assert out.count("= embedding(") == 2 * 27
    assert "sg_" not in out
