"""Models as sentence-transformers saves them, small and random, against its answers."""

import json
import os
import socket
import subprocess
import sys

import numpy as np
import pytest
import torch

import fusion_backend as fb
from fusion_backend.cli import main
from tests.helpers import LIBRARY, randomise
from tests.serving.tools import Server
from tests.text.tools import MAX_TOKENS, TEXTS, WORDS, word_pieces

slow = pytest.mark.slow
PAIRS = [("a query", text) for text in TEXTS]
SIZES = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2}


def save_transformer(folder, kind="BertModel", side="right", **config):
    import transformers as hf

    model = getattr(hf, kind)
    config = model.config_class(vocab_size=len(WORDS), num_hidden_layers=1, **SIZES, **config)
    randomise(model(config)).save_pretrained(folder)
    names = ["input_ids", "attention_mask", *["token_type_ids"] * kind.startswith("Bert")]
    hf.PreTrainedTokenizerFast(
        tokenizer_object=word_pieces(),
        pad_token="[PAD]",
        model_max_length=MAX_TOKENS,
        model_input_names=names,
        padding_side=side,
    ).save_pretrained(folder)
    return str(folder)


def save_embedder(folder, pooling, include_prompt=True, **transformer):
    import sentence_transformers as st
    from sentence_transformers.sentence_transformer import modules

    stages = [
        modules.Transformer(save_transformer(folder / "base", **transformer)),
        modules.Pooling(16, pooling, include_prompt=include_prompt),
        randomise(modules.Dense(16, 12)),
        modules.Normalize(),
    ]
    prompts = {"query": "find: ", "document": "d: "}
    model = st.SentenceTransformer(modules=stages, prompts=prompts, default_prompt_name="document")
    model.save(str(folder / "model"), create_model_card=False)
    return model.eval(), folder / "model"


DECODER = {"kind": "Qwen3Model", "side": "left", "num_key_value_heads": 1, "head_dim": 8}


@pytest.mark.parametrize(
    ("pooling", "form"),
    [
        ("mean", {"include_prompt": False}),
        pytest.param("mean", {}, marks=slow),
        pytest.param("cls", {}, marks=slow),
        pytest.param("max", {}, marks=slow),
        pytest.param("lasttoken", DECODER, marks=slow),
    ],
)
def test_an_embedder_gives_the_librarys_vectors(tmp_path, pooling, form):
    model, folder = save_embedder(tmp_path, pooling, **form)
    fb.optimize(folder, strict=LIBRARY is not None).save(tmp_path / "m.fused")
    fast = fb.load(tmp_path / "m.fused")
    for prompt in (None, "query"):
        wanted = model.encode(TEXTS, prompt_name=prompt)
        np.testing.assert_allclose(fast(TEXTS, prompt_name=prompt), wanted, atol=1e-5)
    assert str(tmp_path).encode() not in (tmp_path / "m.fused").read_bytes()
    fast.update_weights(randomise(model, 1).state_dict())
    np.testing.assert_allclose(fast(TEXTS), model.encode(TEXTS), atol=1e-5)


@slow
def test_a_reranker_gives_the_librarys_scores(tmp_path):
    import sentence_transformers as st

    folder = save_transformer(tmp_path, "BertForSequenceClassification", num_labels=1)
    model = st.CrossEncoder(folder).eval()
    np.testing.assert_allclose(fb.optimize(model)(PAIRS), model.predict(PAIRS), atol=1e-5)


@slow
@pytest.mark.parametrize("problem", [None, "multi_label_classification"])
def test_a_classifier_gives_the_pipelines_scores(tmp_path, problem):
    import transformers as hf

    labels = {"id2label": dict(enumerate("xyz")), "problem_type": problem}
    folder = save_transformer(tmp_path, "BertForSequenceClassification", **labels)
    answers = hf.pipeline("text-classification", folder, top_k=None)(TEXTS, truncation=True)
    wanted = [[x["score"] for x in sorted(row, key=lambda x: x["label"])] for row in answers]
    np.testing.assert_allclose(fb.optimize(folder)(TEXTS), wanted, atol=1e-5)


@slow
@pytest.mark.parametrize("precision", ["bfloat16", "float16", "int8"])
def test_each_precision_from_the_command_line(tmp_path, precision):
    model, folder = save_embedder(tmp_path, "mean")
    (tmp_path / "texts.txt").write_text("a cat\nsat on the mat\n")
    data = ["--calib-data", tmp_path / "texts.txt"] if precision == "int8" else []
    command = ["optimize", folder, "-o", tmp_path / "m.fused", "--precision", precision, *data]
    with pytest.raises(SystemExit, match=r"^0$"):
        main([*map(str, command)])
    fast = fb.load(tmp_path / "m.fused")
    assert fast.report().deviation.precision == precision
    np.testing.assert_allclose(fast(TEXTS), model.encode(TEXTS), atol=0.05)


@slow
def test_serve_builds_a_folder_and_holds_no_torch(tmp_path):
    model, folder = save_embedder(tmp_path, "mean")
    with Server(folder) as server:
        answer = json.loads(server.fetch("/v1/embeddings", {"input": TEXTS})[1])
        areas = [area.path for worker in server.workers for area in worker.memory_maps()]
    assert (answer["model"], any("libtorch" in x for x in areas)) == ("model", LIBRARY is None)
    vectors = [each["embedding"] for each in answer["data"]]
    np.testing.assert_allclose(vectors, model.encode(TEXTS), atol=1e-5)


def test_a_model_of_another_task_is_refused(tmp_path):
    (tmp_path / "config.json").write_text('{"architectures": ["BertForTokenClassification"]}')
    with pytest.raises(fb.CaptureError, match=r"is a BertForTokenClassification\. Only embedders"):
        fb.optimize(tmp_path)


@pytest.mark.parametrize("place", ["config.json", "modules.json"])
def test_a_models_own_code_is_not_run_unasked(tmp_path, place):
    _, folder = save_embedder(tmp_path, "mean")
    (folder / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    document = json.loads((folder / place).read_text())
    if place == "config.json":
        document |= {"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}
    else:
        document[1]["type"] = "own.Pooling"
    (folder / place).write_text(json.dumps(document))
    with pytest.raises(fb.CaptureError, match="--trust-remote-code"):
        fb.optimize(folder)
    assert not (tmp_path / "ran").exists()


def test_a_model_that_does_more_to_a_text_than_tokenize_it_is_refused(tmp_path, monkeypatch):
    model, _ = save_embedder(tmp_path, "mean")
    real = model.preprocess
    monkeypatch.setattr(model, "preprocess", lambda x, **k: real([f"x {t}" for t in x], **k))
    with pytest.raises(fb.CaptureError, match="in a way that a saved file cannot"):
        fb.optimize(model)


def test_a_model_whose_answer_depends_on_padding_is_refused(tmp_path):
    model, _ = save_embedder(tmp_path, "mean")
    model[1].forward = lambda x: {"sentence_embedding": torch.mean(x["token_embeddings"], 1)}
    with pytest.raises(fb.CaptureError, match="changes when the text is padded"):
        fb.optimize(model)


@slow
@pytest.mark.parametrize("hub", ["absent", "empty"])
def test_no_network_and_an_unknown_name_are_told_apart(tmp_path, hub):
    """The hub is a port of loopback, with nothing behind it or with an empty folder."""
    with socket.create_server(("127.0.0.1", 0)) as spare:
        port = str(spare.getsockname()[1])
    env = os.environ | {"HF_ENDPOINT": f"http://127.0.0.1:{port}", "HF_HOME": str(tmp_path)}
    files = [sys.executable, "-m", "http.server", port, "-b", "127.0.0.1", "-d", tmp_path]
    with subprocess.Popen(files if hub == "empty" else ["true"]) as mock:
        command = [sys.executable, "-m", "fusion_backend", "serve", "owner/name", "--port", "0"]
        done = subprocess.run(command, env=env, capture_output=True, text=True)
        mock.terminate()
    cause = "the hub has no such model" if hub == "empty" else "the hub cannot be reached"
    assert (done.returncode, cause in done.stderr) == (1, True), done.stderr
    assert "Traceback" not in done.stderr
