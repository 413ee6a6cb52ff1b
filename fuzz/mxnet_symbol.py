"""Fuzz `from_mxnet` with changed symbols, and call what it imports.

    python -m fuzz.mxnet_symbol CORPUS_DIR -max_total_time=1800

An input picks a small symbol, and says how to change it. Importing may raise CaptureError. What is
imported must bind with no torch op, take the example's shapes, and load again once it is saved.
"""

import collections
import copy
import json
import math
import sys
import tempfile
import typing
from pathlib import Path

import atheris
import numpy as np

with atheris.instrument_imports(include=["fusion_backend.importers.mxnet"]):
    from fusion_backend.importers.mxnet import load  # noqa: F401

import fusion_backend as fb
from fusion_backend.graph import dims
from fusion_backend.importers.mxnet.operators import OPERATORS
from fusion_backend.runtime import memory
from tests.importers.mxnet import files

LARGEST = 1 << 16  # elements, in a value of a model that is called
MAX_RANK = 8  # past which a node runs in torch
NUMBERS = [1, 0, 2, -1, 3, 4, -2, -3, -4, 8, 2**31, 2**59]
TEXTS = [
    "",
    "None",
    "()",
    "(,)",
    "nan",
    "-inf",
    "1e99",
    "0.5",
    "True",
    "float32",
    "int32",
    "9" * 99,
]
ODDITIES = [None, True, 0.5, -1, 10**30, "", "\ud800", [], {}, [[]], [[0]], [[0, 0, 0, 0]]]


def small_graph():
    model = files.Model()
    model.op("elemwise_add", model.input("x"), model.input("y"))
    model.weight("vector", 4), model.weight("matrix", 4, 4), model.weight("filters", 4, 4, 1, 1)
    model.op("relu", [2, 0, 0])
    return model


SEEDS = [
    (files.classifier(), {"data": (2, 3, 8, 8)}),
    (files.wide_and_deep(), {"wide": (2, 20), "deep": (2, 5)}),
    *((small_graph(), dict.fromkeys("xy", shape)) for shape in [(4, 4), (1, 4, 4), (2, 4, 3, 4)]),
]


def text_for(choose, kind):
    """Mostly a value of the attribute's own type, which gets past the parser."""
    origin, parts = typing.get_origin(kind), typing.get_args(kind)
    if not choose(range(16)):
        return choose(TEXTS)
    if origin is typing.Literal:
        return choose(parts)
    if origin is tuple:
        return f"({','.join(text_for(choose, parts[0]) for _ in range(choose([2, 1, 3, 4, 8])))})"
    if origin:
        return choose([text_for(choose, parts[0]), "None"])
    return str(choose({bool: [False, True], str: TEXTS}.get(kind, NUMBERS)))


def attributes_of(op):
    parameters = OPERATORS[op].signature.parameters.values() if op in OPERATORS else ()
    return [x for x in parameters if x.kind is x.KEYWORD_ONLY]


def change(choose, symbol):
    nodes = symbol["nodes"]
    node, how = choose(nodes), choose(["append", "append", "attribute", "input", "note"])
    if how == "append":
        op, inputs = choose(sorted(OPERATORS)), [symbol["heads"][0]]
        inputs += [[choose(range(len(nodes))), 0] for _ in range(choose([0, 1, 2, 3, 4]))]
        given = (x for x in attributes_of(op) if x.default is x.empty or choose([False, True]))
        attrs = {x.name: text_for(choose, x.annotation) for x in given}
        symbol["heads"] = [[len(nodes), 0]]
        nodes.append({"op": op, "name": f"n{len(nodes)}", "attrs": attrs, "inputs": inputs})
    elif how == "attribute" and (attributes := attributes_of(node["op"])):
        attribute = choose(attributes)
        node["attrs"][attribute.name] = text_for(choose, attribute.annotation)
    elif how == "input" and node["inputs"]:
        entry = [choose(range(len(nodes) + 1)), choose([0, 0, 1])]
        node["inputs"][choose(range(len(node["inputs"])))] = entry
    else:
        node["attrs"][choose(["__dtype__", "__storage_type__"])] = text_for(choose, int)


def damaged(choose, symbol):
    owner = choose([symbol, choose(symbol["nodes"]), choose(symbol["nodes"])["attrs"] or symbol])
    owner[choose(list(owner))] = choose(ODDITIES)
    text = json.dumps(symbol)
    return text[: choose([None, None, len(text) // 2])]


def call(symbol):
    limits = symbol._interface.limits
    sizes = {name: allowed.traced or 0 for name, allowed in limits.ranges.items()}
    shapes = [dims.evaluate(x.shape, sizes) for x in (*symbol.nodes, *symbol._graph.outputs)]
    if any(math.prod(shape) > LARGEST or len(shape) > MAX_RANK for shape in shapes):
        return "too large to call"
    symbol.bind(threads=1, strict=True).save(FOLDER / "model.fused")
    fast = fb.load(FOLDER / "model.fused", threads=1)
    results = fast._call_flat(
        [np.zeros(dims.evaluate(x.shape, sizes), x.dtype) for x in fast.inputs]
    )
    assert [x.shape for x in results] == [dims.evaluate(x.shape, sizes) for x in fast.outputs]
    return "answered"


def test_one_input(data):
    provider = atheris.FuzzedDataProvider(data)

    def choose(options):
        return options[provider.ConsumeIntInRange(0, len(options) - 1)]

    model, shapes = choose(SEEDS)
    path, symbol = model.save(FOLDER), copy.deepcopy(model.symbol())
    for _ in range(choose([1, 1, 2, 3])):
        change(choose, symbol)
    path.write_text(damaged(choose, symbol) if choose(range(16)) == 15 else json.dumps(symbol))
    try:
        imported = fb.from_mxnet(path, input_shapes=shapes)
    except fb.CaptureError:
        OUTCOMES["refused"] += 1
    else:
        OUTCOMES[call(imported)] += 1
    if OUTCOMES.total() % 2000 == 0:
        print(dict(OUTCOMES), flush=True)


if __name__ == "__main__":
    memory.GUARD_BYTES = memory.ALIGNMENT
    with tempfile.TemporaryDirectory() as folder:
        FOLDER, OUTCOMES = Path(folder), collections.Counter()
        atheris.Setup([sys.argv[0], "-max_len=64", "-len_control=0", *sys.argv[1:]], test_one_input)
        atheris.Fuzz()
