import json
from pathlib import Path

import numpy as np
import pytest

from fusion_backend.cli import bench


def test_bench_times_eager_too_at_each_batch(run):
    flags = "--batch 1 --batch 9 --seconds 0 --threads 1"
    code, out, _ = run("bench", "tests.cli.recipes:ranker", *flags.split(), "--json")
    facts = json.loads(out)
    assert (code, facts["threads"]) == (0, 1)
    assert [x["shapes"] for x in facts["runs"]] == [
        {"ids": [rows, 2], "numbers": [rows, 3]} for rows in (1, 9)
    ]
    for figures in (x[name] for x in facts["runs"] for name in ("fused", "eager")):
        assert (figures["calls"], figures["p99_seconds"]) == (5, None)
        assert figures["median_seconds"] > 0


def test_eager_gets_its_arguments_in_their_own_classes(run):
    flags = "--batch 5 --seconds 0 --json"
    code, out, _ = run("bench", "tests.cli.recipes:own_classes", *flags.split())
    assert (code, json.loads(out)["runs"][0]["eager"]["calls"]) == (0, 5)


def test_bench_prints_the_figures_of_its_times(run, monkeypatch):
    times = {"fused": [n * 1e-6 for n in range(1, 202)], "eager": [0.00202]}
    monkeypatch.setattr(bench, "_race", lambda calls, seconds: times)
    row = run("bench", "tests.cli.recipes:logarithm")[1].splitlines()[1]
    assert " ".join(row.split()) == "x[2, 3] 201 101 µs 199 µs 2.02 ms 20.00x"


@pytest.mark.parametrize(
    ("name", "origin"), [("columns", "made-up ones"), ("one_row_table", "made-up zeros")]
)
def test_a_saved_model_is_timed_on_values_that_it_takes(run, saved, name, origin):
    (timed,) = json.loads(run("bench", saved(name), "--seconds", 0, "--json")[1])["runs"]
    assert timed["inputs"] == origin
    assert "eager" not in timed


def test_a_saved_model_is_timed_at_the_size_of_its_example(run, saved):
    flags = "--batch 3 --size d2=7 --seconds 0 --json"
    (timed,) = json.loads(run("bench", saved("image"), *flags.split())[1])["runs"]
    assert timed["shapes"] == {"input": [3, 16, 20, 7]}


def test_explain_has_the_same_steps_as_text_and_as_json(run, saved):
    np.savez("in.npz", ids=[[1, 2]], numbers=[[1, 2, 3]])
    arguments = ("explain", saved("ranker"), "-i", "in.npz", "--size", "d0=5")
    facts, text = json.loads(run(*arguments, "--json")[1]), run(*arguments)[1]
    assert facts["profile"]["shapes"] == {"ids": [5, 2], "numbers": [5, 3]}
    assert {"hidden", "head"} <= {step["module_path"] for step in facts["profile"]["steps"]}
    assert all(step["kernel"] in text for step in facts["profile"]["steps"])
    assert f"Fused ({len(facts['report']['fused'])})" in text


def test_explain_rolls_a_file_back(run, saved):
    report = json.loads(run("explain", saved("ranker"), "--backend", "none", "--json")[1])["report"]
    assert report["fused"] == []
    assert "linear" in {entry["op"] for entry in report["torch_ops"]}


def test_a_model_that_refuses_made_up_inputs_is_explained_without_times(run, saved):
    code, out, err = run("explain", saved("in_torch"), "--json", "--html", "page.html")
    assert (code, json.loads(out)["profile"]) == (0, None)
    assert "give --input" in err
    assert "linalg_inv" in Path("page.html").read_text()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--size d7=1", "'d7' is no free dimension"),
        ("--size d0", "expected such as d1=128"),
        ("--batch 0", "Invalid value for '--batch'"),
        ("--batch 99999999999999999999", "no memory holds input 'ids'"),
        ("--seconds inf", "a finite number"),
    ],
)
def test_a_bad_size_or_time(run, saved, flags, message):
    code, _, err = run("bench", saved("ranker"), *flags.split())
    assert (code, message in err) == (2, True), err
