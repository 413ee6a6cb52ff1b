"""OpenAI's and TEI's routes, and BYTES tensors."""

import asyncio
import json
import sys

import huggingface_hub
import numpy as np
import openai
import pytest
import tritonclient.grpc as triton_grpc
import tritonclient.http as triton_http
from tritonclient.utils import InferenceServerException

import fusion_backend as fb
from fusion_backend.calling.text import CLASSIFY, EMBED, RERANK, TASKS
from fusion_backend.serving.model import adapt_texts
from tests.helpers import LIBRARY
from tests.serving.in_process import Routes, stub
from tests.serving.test_clients import WITHOUT_TORCH
from tests.serving.tools import Server
from tests.text.tools import LABELS, TEXTS, expected

PAIRS = [("a query", text) for text in TEXTS]


def close(ours, wanted):
    np.testing.assert_allclose(np.float32(ours), wanted, atol=1e-5, strict=True)


@pytest.fixture(scope="module")
def server(toys):
    start = ("-c", WITHOUT_TORCH) if LIBRARY else ("-m", "fusion_backend")
    with Server(toys, "--grpc-port", 0, python=(sys.executable, *start)) as running:
        yield running


@pytest.fixture
def routes(toys):
    made = Routes(stub())
    for task in TASKS:
        made.service.install(task, adapt_texts(fb.load(toys / f"{task}.fused"), 64))
    return made


def test_the_openai_client(server):
    client = openai.OpenAI(base_url=f"http://{server.url}/v1", api_key="none")
    wanted = expected(EMBED, TEXTS)
    for form in ({}, {"encoding_format": "float"}):  # its own choice is base64
        answer = client.embeddings.create(model="owner/embed", input=TEXTS, **form)
        close([each.embedding for each in answer.data], wanted)
    short = client.embeddings.create(model="embed", input="a cat", dimensions=3)
    close(short.data[0].embedding, wanted[0, :3] / np.linalg.norm(wanted[0, :3]))
    assert (short.model, short.usage.prompt_tokens, short.usage.total_tokens) == ("embed", 6, 6)
    assert [model.id for model in client.models.list()] == sorted(TASKS)
    assert client.models.retrieve("owner/embed").id == "embed"
    with pytest.raises(openai.BadRequestError, match="holds token ids") as refused:
        client.embeddings.create(model="embed", input=[[1, 2]])
    assert refused.value.type == "invalid_request_error"


def test_the_hubs_client(server):
    client = huggingface_hub.InferenceClient(f"http://{server.url}/models/embed", token="none")
    close(client.feature_extraction(TEXTS), expected(EMBED, TEXTS))
    close(client.feature_extraction("a", prompt_name="query"), expected(EMBED, ["q: a"]))
    from_left = client.feature_extraction(TEXTS, truncate=True, truncation_direction="left")
    close(from_left, expected(EMBED, TEXTS, direction="left"))
    url, (wanted,) = f"http://{server.url}/models/classify", expected(CLASSIFY, ["a"])
    (best,) = client.text_classification("a", model=url, top_k=1)
    assert best.label == LABELS[CLASSIFY][wanted.argmax()]
    close(best.score, wanted.max())


@pytest.mark.parametrize("client", ["binary", "json", "grpc"])
def test_bytes_tensors(server, client):
    triton, url = (triton_grpc, server.grpc_url) if client == "grpc" else (triton_http, server.url)

    def ask(model, output, **texts):
        form = {"binary_data": False} if client == "json" else {}
        inputs = [
            triton.InferInput(name, [len(x)], "BYTES").set_data_from_numpy(np.array(x, "O"), **form)
            for name, x in texts.items()
        ]
        with triton.InferenceServerClient(url) as connection:
            return connection.infer(model, inputs).as_numpy(output)

    close(ask("embed", "embeddings", text=TEXTS), expected(EMBED, TEXTS))
    assert ask("embed", "embeddings", text=[]).size == 0
    close(ask("rerank", "logits", query=["a query"], text=TEXTS), expected(RERANK, PAIRS, 1))
    with pytest.raises(InferenceServerException, match="has 2 texts; expected 1 or 7"):
        ask("rerank", "scores", query=["a", "b"], text=TEXTS)
    if client != "json":
        with pytest.raises(InferenceServerException, match="text 1 of 'text' is not UTF-8"):
            ask("embed", "embeddings", text=[b"a", b"\xff"])


@pytest.mark.parametrize("is_raw", [False, True])
def test_rerank_gives_the_best_first(routes, is_raw):
    asked = {"query": "a query", "texts": TEXTS, "raw_scores": is_raw, "return_text": True}
    ranks, wanted = routes(asked, "/rerank").json, expected(RERANK, PAIRS, int(is_raw))
    close([rank["score"] for rank in ranks], np.sort(wanted)[::-1])
    close([rank["score"] for rank in ranks], wanted[[rank["index"] for rank in ranks]])
    assert [rank["text"] for rank in ranks] == [TEXTS[rank["index"]] for rank in ranks]


def test_predict_takes_a_text_a_pair_or_a_batch(routes):
    def in_order(labels):
        return [{x["label"]: x["score"] for x in labels}[name] for name in LABELS[CLASSIFY]]

    wanted = expected(CLASSIFY, ["a", ("a", "b")])
    close(in_order(routes({"inputs": "a"}, "/predict").json), wanted[0])
    close(in_order(routes({"inputs": ["a", "b"]}, "/predict").json), wanted[1])
    close([*map(in_order, routes({"inputs": [["a"], ["a", "b"]]}, "/predict").json)], wanted)


def test_texts_of_any_lengths_share_a_call_up_to_its_budget(routes):
    async def send_all():
        return await asyncio.gather(*(routes.send({"inputs": x}, "/embed") for x in TEXTS * 2))

    close([reply.json[0] for reply in asyncio.run(send_all())], expected(EMBED, TEXTS * 2))
    assert routes.metric("batch_requests_count", model="embed") == 2  # for 104 tokens


def test_many_texts_are_split_on_a_thread_and_run_in_pieces(routes):
    texts = [f"{number} {text}" * 9 for number in range(50) for text in TEXTS]
    close(routes({"inputs": texts}, "/embed").json, expected(EMBED, texts))
    assert routes.metric("batch_requests_count", model="embed") > 100
    reply = routes({"inputs": [*texts, "\ud800"]}, "/embed")
    assert "input 350 is not valid Unicode" in reply.json["error"]
    assert routes.service.budget.used == 0


FAULTS = [
    ("/embed", b'{"inputs": "\xff"}', 400, "not valid JSON"),
    ("/embed", ["a"], 400, "must be a JSON object"),
    ("/embed", {"inputs": []}, 400, '"inputs" must be a string or a list'),
    ("/embed", {"inputs": ["a", 1.5]}, 400, "input 1 is 1.5; expected a text"),
    ("/embed", {"inputs": ["a"] * 2049}, 413, "2049 texts, past the limit of 2048"),
    ("/embed", {"inputs": TEXTS, "truncate": False}, 413, "input 5 is past the model's limit"),
    ("/embed", {"inputs": "a", "truncate": "no"}, 400, "must be true or false"),
    ("/embed", {"inputs": "a", "prompt_name": "x"}, 400, "no prompt 'x'"),
    ("/embed", {"inputs": "a", "model": "rerank"}, 400, "'rerank' is made to rerank"),
    ("/models/m/embed", {"inputs": "a"}, 400, "'m' takes tensors"),
    ("/models/x/embed", {"inputs": "a"}, 404, "no model is named 'x'"),
    ("/", {"inputs": "a"}, 400, "name one of 'classify', 'embed', 'rerank'"),
    ("/embed", None, 405, "takes POST"),
    ("/rerank", {"texts": ["a"]}, 400, 'lacks "query"'),
    ("/rerank", {"query": "a", "texts": [["b"]]}, 400, "expected a pair of texts"),
    ("/predict", {"inputs": ["a", "b", "c"]}, 400, "A batch is as in"),
    ("/v1/embeddings", b'{"input": "\xff"}', 400, "not valid JSON"),
    ("/v1/embeddings", {"input": ["a"] * 2049}, 413, "past the limit of 2048"),
    ("/v1/embeddings", {"input": "a", "dimensions": 7}, 400, "expected from 1 to 6"),
    ("/v1/embeddings", {"input": "a", "encoding_format": "hex"}, 400, "float or base64"),
    ("/v1/models/x", None, 404, "no model of texts is named 'x'"),
]


def test_a_fault_is_named_in_its_routes_own_form(routes):
    for path, body, status, cause in FAULTS:
        reply = routes(body, path)
        if path.startswith("/v1"):
            message, kind = reply.json["error"]["message"], reply.json["error"]["type"]
        else:
            message, kind = reply.json["error"], reply.json["error_type"]
        assert (reply.status, cause in message) == (status, True), message
        assert kind == ("invalid_request_error" if path.startswith("/v1") else "Validation")


def test_a_name_is_needed_only_among_several_models(routes, toys):
    asked = {"input": "a", "model": "text-embedding-3-small"}
    assert routes(asked, "/v1/embeddings").json["model"] == "embed"
    routes.service.install("second", routes.service.find("embed").model)
    assert routes(asked, "/v1/embeddings").status == 404
    assert routes(asked | {"model": "second"}, "/v1/embeddings").json["model"] == "second"


def test_the_token_guards_these_routes_too(toys):
    routes = Routes(adapt_texts(fb.load(toys / "embed.fused")), token="secret")
    body = json.dumps({"input": "a", "inputs": "a"}).encode()
    for given, path in [(body, "/"), (body, "/v1/embeddings"), (None, "/v1/models")]:
        assert routes(given, path).status == 401
        assert routes(given, path, authorization="Bearer secret").status == 200
    assert routes(None, "/health").status == 200
