"""A saved model of texts, from Python and from `run`."""

import json
import os
import pickle
from pathlib import Path

import numpy as np
import pytest
from safetensors import safe_open

import fusion_backend as fb
from fusion_backend.artifact import container
from fusion_backend.calling.text import CLASSIFY, EMBED, RERANK
from fusion_backend.cli import main
from tests.text.tools import TEXTS, expected

PAIRS = [("a query", text) for text in TEXTS]


def close(ours, wanted):
    np.testing.assert_allclose(ours, wanted, atol=1e-5, strict=True)


@pytest.mark.parametrize(
    ("task", "items"), [(EMBED, TEXTS), (RERANK, PAIRS), (CLASSIFY, TEXTS + PAIRS)]
)
def test_it_is_called_on_one_item_or_on_many(toys, task, items):
    fast, wanted = fb.load(toys / f"{task}.fused"), expected(task, items)
    close(fast(items), wanted)
    close(fast(items[0]), wanted[0])
    close(pickle.loads(pickle.dumps(fast))(iter(items)), wanted)
    close(fast([]), wanted[:0])


def test_it_takes_a_prompt_an_array_of_strings_and_tensors(toys):
    fast = fb.load(toys / "embed.fused")
    close(fast(np.array(["a", "b c"]), prompt_name="query"), expected(EMBED, ["q: a", "q: b c"]))
    ids = np.array([[2, 3]])
    close(fast(ids, ids * 0 + 1, ids * 0)["embeddings"], expected(EMBED, [""]))


@pytest.mark.parametrize(
    ("given", "options", "cause"),
    [
        (["a", None], {}, "input 1 is None; expected a text"),
        ([("a", "b")], {}, "expected a text"),
        (b"a", {}, "input 0 is b'a'"),
        ("\ud800", {}, "not valid Unicode"),
        ("a", {"prompt_name": "qeury"}, "Did you mean query?"),
        ("a", {"batch_size": 2}, "not batch_size"),
    ],
)
def test_a_wrong_call_is_named(toys, given, options, cause):
    with pytest.raises(fb.InputError, match=cause):
        fb.load(toys / "embed.fused")(given, **options)


def test_the_sample_of_version_2_loads():
    path = Path(__file__).parents[1] / "artifact/version-2-text.fused"
    assert safe_open(path, "np").metadata()["version"] == "2"
    close(fb.load(path)(PAIRS), expected(RERANK, PAIRS))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"task": "sing"}, "task 'sing' is unknown"),
        ({"task": EMBED}, "outputs are not its task's"),
        ({"labels": ["one"]}, "has no row for each text"),
        ({"max_tokens": -1}, "out of range"),
        ({"max_tokens": 2}, "no room for a text"),
        ({"tokenizer": "head.bias"}, "inconsistent"),
    ],
)
def test_a_file_whose_text_part_is_wrong_is_refused(toys, tmp_path, change, cause):
    contents = container.read(toys / "classify.fused")
    document = json.loads(contents.metadata["model"])
    document["text"] |= change
    tensors = {k: container.Tensor(x.dtype, x.shape, x.copy) for k, x in contents.tensors.items()}
    container.write(tmp_path / "m", {"version": "2", "model": json.dumps(document)}, tensors)
    with pytest.raises(fb.ArtifactError, match=cause):
        fb.load(tmp_path / "m")


def run(*arguments):
    with pytest.raises(SystemExit) as ended:
        main(["run", *map(str, arguments)])
    return ended.value.code


LINES = ["a cat", "", "漢 \x0c\u2028 b"]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("t.txt", "\n".join(LINES).encode()),
        ("t.txt", "\r\n".join([*LINES, ""]).encode("utf-8-sig")),
        ("t.txt", "\r\n".join([*LINES, ""]).encode("utf-16")),
        ("t.json", json.dumps(LINES).encode()),
        ("t.jsonl", "\n".join(map(json.dumps, LINES)).encode()),
    ],
    ids=range(5),
)
def test_run_reads_a_file_of_texts(toys, tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    assert run(toys / "embed.fused", tmp_path / name, "-o", tmp_path / "out.npy") == 0
    close(np.load(tmp_path / "out.npy"), expected(EMBED, LINES))


@pytest.mark.parametrize(
    ("content", "said"),
    [
        (b"a\tb\tc\n", None),
        (b"a\tb\nc\n", "line 2 of"),
        (b"a\tb\ncaf\xe9\tb\n", "is not UTF-8: invalid continuation byte, on line 2"),
    ],
)
def test_run_reads_pairs_or_names_the_line_at_fault(toys, tmp_path, capsys, content, said):
    (tmp_path / "t.tsv").write_bytes(content)
    assert run(toys / "rerank.fused", tmp_path / "t.tsv") == (1 if said else 0)
    out, err = capsys.readouterr()
    if said:
        assert said in err
    else:
        close(np.float32(json.loads(out)["scores"]), expected(RERANK, [("a", "b\tc")]))


def test_run_leaves_the_old_output_if_it_cannot_write_the_new(toys, tmp_path, monkeypatch):
    def full(_):
        raise OSError(28, "No space left on device")

    (texts := tmp_path / "t.txt").write_text("a")
    (output := tmp_path / "out.json").write_text("old")
    monkeypatch.setattr(os, "fsync", full)
    assert run(toys / "embed.fused", texts, "-o", output) == 1
    assert (output.read_text(), len(list(tmp_path.iterdir()))) == ("old", 2)
