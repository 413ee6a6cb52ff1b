"""Fuzz the routes for texts: OpenAI's, TEI's, and BYTES tensors over HTTP and gRPC.

    python -m fuzz.text_routes CORPUS_FOLDER -max_total_time=600

Each request goes through the routes, the tokenizer and the queue to a small model. It is a finding
if the server blames itself (5xx), if a refusal is not in its route's form, if memory stays claimed,
or if a vector is not eager's on the tokens that the tokenizer's own library gives.
"""

import asyncio
import json
import sys
from pathlib import Path

import atheris
import numpy as np

with atheris.instrument_imports(
    include=["fusion_backend.serving", "fusion_backend.text"], enable_loader_override=False
):
    from fusion_backend.serving import rpc  # noqa: F401
    from fusion_backend.serving.asgi import App
    from fusion_backend.serving.model import adapt_texts

from fusion_backend.calling.text import EMBED, TASKS
from fusion_backend.serving.messages import CLASSES
from fusion_backend.serving.service import Service
from fusion_backend.serving.settings import Settings
from fuzz import request_body
from fuzz.request_body import BINARY, GRPC, JSON, RAW, SEPARATOR
from tests.text.tools import TEXTS, expected, toy

# A case is one byte for the route, one for the model, and then the body.
PATHS = ("/v1/embeddings", "/embed", "/rerank", "/predict", "/")
ROUTES = (*PATHS, JSON, BINARY, RAW, GRPC)
NAMES = ("", *TASKS)
OPTIONS = {"truncate": True, "truncation_direction": "Right", "prompt_name": None}
request_body.ODD_VALUES += [*TEXTS, *TASKS, "a " * 1500, "query", "left", "base64", "none", "BYTES"]
request_body.ODD_VALUES += [["a"], ["a", "b"], [["a"]], {"top_k": 2}]
request_body.KEYS += "model dimensions normalize raw_scores top_k function_to_apply".split()


def seeds():
    yield 0, "", {"input": TEXTS, "model": "embed", "dimensions": 4, "encoding_format": "base64"}
    yield 1, "", {"inputs": TEXTS}
    yield 1, "embed", {"inputs": "a cat", "normalize": True, **OPTIONS}
    yield 2, "", {"query": "a", "texts": TEXTS, "return_text": True, "raw_scores": False, **OPTIONS}
    yield 3, "", {"inputs": [["a"], ["a", "b"]], **OPTIONS}
    yield 3, "rerank", {"inputs": ["a", "b"]}
    yield 4, "classify", {"inputs": "a", "parameters": {"top_k": 1}}
    for task in TASKS:
        keys = ["query", "text"] if task == "rerank" else ["text"]
        heads = [{"name": key, "datatype": "BYTES", "shape": [2]} for key in keys]
        raw = b"\3\0\0\0\xe6\xbc\xa2\1\0\0\0b"
        sized = [head | {"parameters": {"binary_data_size": len(raw)}} for head in heads]
        typed = [head | {"contents": {"bytes_contents": [b"a", b"b"]}} for head in heads]
        yield 5, task, {"inputs": [head | {"data": ["a", "b c"]} for head in heads]}
        yield 6, task, json.dumps({"inputs": sized}).encode() + SEPARATOR + raw * len(keys)
        yield 7, task, b"a cat"
        for fields in (
            {"inputs": typed},
            {"inputs": heads, "raw_input_contents": [raw] * len(keys)},
        ):
            yield 8, task, CLASSES["InferRequest"](**fields).SerializeToString()


async def over_text_route(path, name, body):
    status, answer = await request_body.post(f"/models/{name}{path}" if name else path, [], body)
    assert status in (200, 400, 404, 413), (status, answer)
    if status != 200:
        form = list(answer["error"]) if path.startswith("/v1") else list(answer)
        assert form in (["message", "type", "param", "code"], ["error", "error_type"]), answer
    elif path == "/embed" and list(asked := json.loads(body)) == ["inputs"]:
        given = asked["inputs"] if isinstance(asked["inputs"], list) else [asked["inputs"]]
        texts = [text if isinstance(text, str) else text[0] for text in given]
        np.testing.assert_allclose(answer, expected(EMBED, texts), atol=1e-4)


def test_one(case):
    if len(case) < 2:
        return
    route, name, body = ROUTES[case[0] % len(ROUTES)], NAMES[case[1] % len(NAMES)], case[2:]
    if route in PATHS:
        loop.run_until_complete(over_text_route(route, name, body))
    elif route == GRPC:
        loop.run_until_complete(request_body.over_grpc(name or EMBED, body))
    else:
        loop.run_until_complete(request_body.over_http(name or EMBED, route, body))
    assert service.budget.used == 0


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    corpus = Path(sys.argv[1])
    corpus.mkdir(parents=True, exist_ok=True)
    for number, (route, name, body) in enumerate(seeds()):
        body = body if isinstance(body, bytes) else json.dumps(body, ensure_ascii=False).encode()
        (corpus / f"seed-{number}").write_bytes(bytes([route, NAMES.index(name)]) + body)
    service, loop = Service(Settings(max_body_mb=1, timeout=3600)), asyncio.new_event_loop()
    for task in TASKS:
        service.install(task, adapt_texts(toy(task), max_batch_tokens=48))
    service.is_ready = True
    request_body.service, request_body.app = service, App(service)
    atheris.Setup(sys.argv, test_one, custom_mutator=request_body.mutate)
    atheris.Fuzz()
