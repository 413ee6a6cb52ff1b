"""Fuzz what a client can send: JSON, the binary extension, compression and gRPC messages.

    python fuzz/request_body.py CORPUS_FOLDER -max_total_time=600

Each request goes through the routes and the queue to a real model. It is a finding if the server
blames itself (5xx), if a refusal is not `{"error": ...}`, or if the model that echoes its input
gives other values than NumPy reads from the same request.
"""

import asyncio
import json
import math
import random
import sys
import zlib
from pathlib import Path

import atheris
import numpy as np
import torch
from torch import nn

import fusion_backend as fb

with atheris.instrument_imports(include=["fusion_backend.serving"], enable_loader_override=False):
    from fusion_backend.serving import rpc
    from fusion_backend.serving.asgi import App
    from fusion_backend.serving.messages import CLASSES
    from fusion_backend.serving.model import adapt
    from fusion_backend.serving.refusal import Refusal, as_refusal
    from fusion_backend.serving.service import Service
    from fusion_backend.serving.settings import Settings
    from fusion_backend.serving.tensors import DATATYPES

# A case is one byte for the kind of request, one for the model, and then the body.
JSON, BINARY, RAW, DEFLATED, GRPC = KINDS = range(5)
SEPARATOR = b"\0\0\0"  # between the JSON and the bytes of a binary case
ODD_VALUES = [
    *(None, True, False, "", "NaN", "-Infinity", "1", "\ud800", "x", "ids", "output_0", "null"),
    *(0, 1, -1, 2, 3, 10, 128, 256, 2**31, 2**53 + 1, 2**63, -(2**63), 2**64, 10**400),
    *(0.5, -0.0, 3.0, 65520.0, 3.5e38, 1e308, math.inf, math.nan, [], [[]], [0, 2**31], {}),
    *(name for name, _ in DATATYPES.values()),
]
KEYS = "id parameters outputs data shape name timeout binary_data binary_data_size".split()
KEYS += ["binary_data_output", "classification"]


class Lookup(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.layer = nn.Embedding(10, 3), nn.Linear(3, 2)

    def forward(self, ids, x):
        return {"score": self.layer(self.table(ids).sum(1) + x), "seen": ids > 0}


def examples():
    yield "lookup", Lookup().eval(), {"ids": torch.ones(2, 2).long(), "x": torch.ones(2, 3)}
    for dtype in DATATYPES:
        yield dtype, lambda x: x.clone(), {"x": torch.ones(2, 3, dtype=getattr(torch, dtype))}


def seeds(name, tensors):
    def entry(key, **rest):
        datatype = DATATYPES[str(tensors[key].dtype).removeprefix("torch.")][0]
        return {"name": key, "datatype": datatype, "shape": list(tensors[key].shape), **rest}

    raw = {key: x.view(torch.uint8).numpy().tobytes() for key, x in tensors.items()}
    flat = {"inputs": [entry(key, data=x.flatten().tolist()) for key, x in tensors.items()]}
    nested = {"inputs": [entry(key, data=x.tolist()) for key, x in tensors.items()], "id": "7"}
    sized = [entry(key, parameters={"binary_data_size": len(raw[key])}) for key in raw]
    binary = {"inputs": sized, "parameters": {"binary_data_output": True, "timeout": 10**7}}
    wanted = [{"name": service.find(name).model.signature.outputs[0].name}]
    message = CLASSES["InferRequest"](inputs=[entry(key) for key in raw], outputs=wanted)
    yield JSON, json.dumps(flat).encode()
    yield JSON, json.dumps(nested | {"outputs": wanted}).encode()
    yield BINARY, json.dumps(binary).encode() + SEPARATOR + b"".join(raw.values())
    yield RAW, raw["x"]
    yield DEFLATED, zlib.compress(json.dumps(flat).encode())
    with_bytes = CLASSES["InferRequest"](raw_input_contents=raw.values())
    yield GRPC, message.SerializeToString() + with_bytes.SerializeToString()
    for tensor in message.inputs:
        if field := rpc._CONTENTS.get(tensor.datatype):
            getattr(tensor.contents, field).extend(tensors[tensor.name].flatten().tolist())
    message.parameters.add(key="timeout").value.int64_param = 10**7
    yield GRPC, message.SerializeToString()


def mutate(case, max_size, seed):
    """Most changes to bytes only break the JSON, so half of the changes are made to its values."""
    rng = random.Random(seed)
    text, separator, rest = case[2:].partition(SEPARATOR)
    try:
        places = list(places_in(document := json.loads(text)))
    except (ValueError, RecursionError):
        places = []
    if not places or rng.random() < 0.5:
        return atheris.Mutate(case, max_size)
    owner, key = rng.choice(places)
    other, other_key = rng.choice(places)
    value = json.loads(json.dumps(rng.choice([rng.choice(ODD_VALUES), other[other_key]])))
    if (choice := rng.random()) < 0.6:
        owner[key] = value
    elif choice < 0.7:
        del owner[key]
    elif isinstance(owner, dict):
        owner[rng.choice(KEYS)] = value
    else:
        owner.insert(key, value)
    return (case[:2] + json.dumps(document).encode() + separator + rest)[:max_size]


def places_in(value):
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from places_in(value[key])


async def post(path, headers, body):
    """The status, and the JSON of the answer."""
    sent = []

    async def receive():
        return {"type": "http.request", "body": body}

    async def send(message):
        sent.append(message)

    await app({"type": "http", "method": "POST", "path": path, "headers": headers}, receive, send)
    reply = b"".join(part["body"] for part in sent[1:])
    json_length = dict(sent[0]["headers"]).get(b"inference-header-content-length", len(reply))
    return sent[0]["status"], json.loads(reply[: int(json_length)])


async def over_http(name, kind, body):
    headers = []
    if kind in (BINARY, RAW):
        text, _, rest = body.partition(SEPARATOR) if kind == BINARY else (b"", b"", body)
        body, headers = text + rest, [(b"inference-header-content-length", b"%d" % len(text))]
    elif kind == DEFLATED:
        headers = [(b"content-encoding", b"deflate")]
    status, answer = await post(f"/v2/models/{name}/infer", headers, body)
    assert status in (200, 400, 413, 504), (status, answer)
    if status != 200:
        assert list(answer) == ["error"], answer
    elif kind == JSON and name in DATATYPES and "data" in (output := answer["outputs"][0]):
        check_echo(name, json.loads(body)["inputs"][0], output)


def check_echo(dtype, given, echoed):
    assert echoed["shape"] == given["shape"], (given, echoed)
    if "float" in dtype:
        values = [torch.tensor(np.array(x["data"], float).ravel()) for x in (given, echoed)]
        ours, theirs = (x.to(getattr(torch, dtype)).double().numpy() for x in values)
        # torch rounds to float16 by way of float32, and so now and then to the other neighbour.
        slack = {"rtol": 2**-10, "atol": 2**-24} if dtype == "float16" else {"rtol": 0}
        np.testing.assert_allclose(theirs, ours, **slack)
    else:
        assert echoed["data"] == np.array(given["data"], object).ravel().tolist(), (given, echoed)


async def over_grpc(name, body):
    exchange = service.begin()
    try:
        request = rpc.parse("InferRequest", body)
        request.model_name = name
        await rpc.infer(service, request, exchange)
    except (Refusal, fb.InputError) as error:
        if as_refusal(error).status not in (400, 404, 413, 504):
            raise
        str(error).encode()
    finally:
        exchange.hold(0)


def test_one(case):
    if len(case) >= 2:
        kind, name, body = case[0] % len(KINDS), names[case[1] % len(names)], case[2:]
        loop.run_until_complete(
            over_grpc(name, body) if kind == GRPC else over_http(name, kind, body)
        )


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    corpus = Path(sys.argv[1])
    corpus.mkdir(parents=True, exist_ok=True)
    service, names = Service(Settings(max_body_mb=1)), []
    for name, function, tensors in examples():
        service.install(name, adapt(fb.optimize(function, tuple(tensors.values()), threads=1)))
        for number, (kind, body) in enumerate(seeds(name, tensors)):
            (corpus / f"seed-{name}-{number}").write_bytes(bytes([kind, len(names)]) + body)
        names.append(name)
    app, loop = App(service), asyncio.new_event_loop()
    atheris.Setup(sys.argv, test_one, custom_mutator=mutate)
    atheris.Fuzz()
